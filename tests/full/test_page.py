"""The built-in page in Chromium, against the real program.

A random model cannot be made to say a given thing, so some tests put a proxy between the two that scripts the reply.
"""

import json
import queue
import shutil
import threading
from contextlib import closing
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from live_server import PATIENCE_S, LiveServer, make_model, wait_until

webdriver = pytest.importorskip("selenium.webdriver")
pytestmark = pytest.mark.skipif(not shutil.which("chromedriver"), reason="needs the package chromium-driver")
Keys = webdriver.Keys

MARKUP = '<img src=x onerror="document.title=1"><script>document.title=2</script> &amp; **é🙂**'
FLAGS = ["-c", 2048, "-t", 1]
# The page has no such option, and a random model may end its turn at any time.
BAN_END_TOKENS = """
    const send = fetch;
    window.fetch = (url, request) => send(url, {...request, body: request.body?.replace("{", '{"ignore_eos":true,')});
"""


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return make_model("qwen35-tiny", tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def server(model):
    with LiveServer("-m", model, *FLAGS, "-a", MARKUP, "--spec-type", "ngram-simple", "--spec-policy", "fixed") as live:
        yield live


@pytest.fixture(scope="module")
def browser():
    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium")
    for flag in (
        "--headless",
        "--no-sandbox",  # which cannot start as root, as in a container
        "--disable-dev-shm-usage",
        "--disable-gpu",
        "--window-size=1280,860",
        "--no-proxy-server",
        "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    ):
        options.add_argument(flag)
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    with webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver"))) as driver:
        yield driver


class Page:
    def __init__(self, browser):
        self.browser = browser

    def open(self, url):
        self.browser.get(url)
        self.wait_for("#state", "Ready")

    def find(self, selector):
        return self.browser.find_element("css selector", selector)

    def texts(self, selector):
        script = "return [...document.querySelectorAll(arguments[0])].map((found) => found.textContent)"
        return self.browser.execute_script(script, selector)

    def wait_for(self, selector, part):
        wait_until(lambda: any(part in text for text in self.texts(selector)), f"{part!r} in {selector}")

    def press(self, *keys):
        """To whatever has the focus."""
        self.browser.switch_to.active_element.send_keys(*keys)

    def set_options(self, **values):
        self.find("#options summary").click()
        for name, value in values.items():
            self.find(f"#{name.replace('_', '-')}").send_keys(str(value))
        self.find("#message").click()

    def ask(self, text):
        """Returns once the reply has ended."""
        self.press(text, Keys.ENTER)
        wait_until(self.find("#send").is_displayed, "the end of the reply")


@pytest.fixture
def page(browser):
    yield Page(browser)
    browser.get("about:blank")
    # A script's error or a breach of the policy. A refused request has the source "network".
    assert [entry for entry in browser.get_log("browser") if entry["source"] != "network"] == []


class ScriptedHandler(BaseHTTPRequestHandler):
    """Passes GET /behind/... on. A POST gets what the test puts in `parts`, until None."""

    def do_GET(self):
        with closing(self.server.upstream.connect()) as connection:
            connection.request("GET", self.path.removeprefix("/behind") if "/behind/" in self.path else "/missing")
            response = connection.getresponse()
            self.send_response_only(response.status)
            for header in response.getheaders():
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(response.read())

    def do_POST(self):
        self.server.bodies.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
        self.wfile.write(b"HTTP/1.0 200 OK\r\nContent-Type: text/event-stream\r\n\r\n")
        while (part := self.server.parts.get(timeout=PATIENCE_S)) is not None:
            self.wfile.write(part)


@pytest.fixture
def proxy(server, page):
    with ThreadingHTTPServer(("127.0.0.1", 0), ScriptedHandler) as scripted:
        scripted.upstream, scripted.parts, scripted.bodies = server, queue.Queue(), []
        threading.Thread(target=scripted.serve_forever, daemon=True).start()
        try:
            page.open(f"http://127.0.0.1:{scripted.server_port}/behind/")
            yield scripted
        finally:
            scripted.parts.put(None)
            scripted.shutdown()


def event(**delta):
    return f"data: {json.dumps({'choices': [{'delta': delta}]}, ensure_ascii=False)}\n\n".encode()


def test_two_turns_by_keyboard_read_as_through_the_api(page, server):
    page.open(server.url)
    page.set_options(system="be brief", temperature=0, max_tokens=12)
    page.press("a", Keys.SHIFT, Keys.ENTER, Keys.NULL)
    page.ask("b")
    page.ask("c")
    messages = [{"role": "system", "content": "be brief"}]
    for question in ("a\nb", "c"):
        messages.append({"role": "user", "content": question})
        reply = server.post("/v1/chat/completions", {"messages": messages, "temperature": 0, "max_tokens": 12})
        messages.append(reply["choices"][0]["message"])
    assert page.texts(".content") == [message["content"] for message in messages[1:]]
    assert page.texts(".note")[-1].startswith(f"{reply['usage']['completion_tokens']} tokens")
    page.find("#new-chat").click()
    assert page.texts("article") == []


def test_the_figures_follow_the_server(page, server):
    page.open(server.url)
    assert page.texts("#model") == [MARKUP]
    repeating = {"prompt": [300] * 40, "n_predict": 50, "logit_bias": [[300, 100]]}
    wait_until(
        lambda: server.post("/completion", repeating) and page.texts("#generated-rate")[0] not in "–0", "a rate above 0"
    )
    status = server.get("/status")
    assert status["accepted_draft_tokens"] > 0
    page.wait_for("#generated", f"{status['generated_tokens']:,}")
    assert page.texts("#acceptance") == [
        f"{int(100 * status['accepted_draft_tokens'] / status['draft_tokens'] + 0.5)}%"
    ]
    assert page.texts(".pool .name") == [pool["name"] for pool in status["pools"]] != []
    weights = page.texts('dt[data-purpose="weights"] + dd')
    assert f"{status['pools'][-1]['used_bytes']['weights'] / 2**20:.1f} MiB" in weights


def test_a_refusal_is_shown_and_the_question_comes_back(page, server):
    page.open(server.url)
    too_long = "!" * 3000
    page.browser.execute_script("document.getElementById('message').value = arguments[0]", too_long)
    page.ask("")
    _, reply = server.request("/v1/chat/completions", {"messages": [{"role": "user", "content": too_long}]})
    assert page.find("#error").text == json.loads(reply)["error"]["message"]
    assert (page.texts("article"), page.find("#message").get_property("value")) == ([], too_long)


@pytest.mark.parametrize("how", ["button", "key"])
def test_stopping_ends_the_work(page, model, how):
    with LiveServer("-m", model, "-c", 65536, "-t", 1, "--metrics") as endless:
        page.open(endless.url)
        page.browser.execute_script(BAN_END_TOKENS)
        page.press("go", Keys.ENTER)
        wait_until(lambda: page.texts(".assistant .content") != [""], "a token")
        page.find("#stop").click() if how == "button" else page.press(Keys.ESCAPE)
        page.wait_for(".note", "Stopped")
        wait_until(lambda: endless.metrics()['outrider_requests_total{outcome="abandoned"}'] == 1, "the cancellation")
        assert page.browser.switch_to.active_element == page.find("#message")
    wait_until(lambda: page.texts("#state") == ["The server cannot be reached"], "the page to notice")


def test_it_asks_for_the_key_under_a_prefix(page, model):
    with LiveServer("-m", model, *FLAGS, "--api-key", "sécret", "--api-prefix", "/llm", "-n", 3) as locked:
        page.browser.get(f"{locked.url}/llm")
        wait_until(page.find("#key").is_displayed, "the question")
        assert not page.find("#key-refused").is_displayed()
        page.press("wrong", Keys.ENTER)
        wait_until(page.find("#key-refused").is_displayed, "the refusal")
        page.press("sécret", Keys.ENTER)
        page.wait_for("#state", "Ready")
        page.ask("hello")
        page.wait_for(".note", "tokens/s")
        page.open(f"{locked.url}/llm/")  # a reload does not ask again


def test_the_reasoning_of_the_real_program_is_shown_apart(page, model):
    template = (
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.reasoning_content %}<think>\n"
        "{{ m.reasoning_content }}\n</think>\n\n{% endif %}{{ m.content }}<|im_end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n<think>\n{% endif %}"
    )
    with LiveServer("-m", model, *FLAGS, "--chat-template", template, "--temp", 0, "-n", 8) as thinking:
        page.open(thinking.url)
        page.ask("why")
        reply = thinking.post("/v1/chat/completions", {"messages": [{"role": "user", "content": "why"}]})
    assert page.texts(".assistant .reasoning div") == [reply["choices"][0]["message"]["reasoning_content"]]
    assert page.texts(".assistant .content") == [""]


def test_text_streams_in_and_stays_text(page, proxy):
    page.press("<b>bold</b>", Keys.ENTER)
    proxy.parts.put(b": a comment\n\n" + event(reasoning_content=MARKUP))
    page.wait_for(".reasoning div", MARKUP)
    assert page.find(".assistant .reasoning div").is_displayed()
    answer = event(content=MARKUP)
    inside_a_character = answer.index("🙂".encode()) + 2
    proxy.parts.put(event(content="so ") + answer[:inside_a_character])
    page.wait_for(".content", "so ")
    for part in (answer[inside_a_character:], b"data: [DONE]\n\n", None):
        proxy.parts.put(part)
    wait_until(page.find("#send").is_displayed, "the end of the reply")
    assert page.texts(".content") == ["<b>bold</b>", f"so {MARKUP}"]
    assert (page.texts(".content *, .reasoning div *"), page.browser.title) == ([], "Outrider")

    page.press("more", Keys.ENTER)
    wait_until(lambda: len(proxy.bodies) == 2, "the next request")
    assert proxy.bodies[1]["messages"][1] == {
        "role": "assistant",
        "content": f"so {MARKUP}",
        "reasoning_content": MARKUP,
    }


@pytest.mark.parametrize(
    ("ending", "shown"),
    [(f"data: {json.dumps({'error': {'code': 500, 'message': MARKUP}})}\n\n", MARKUP), ("", "connection was lost")],
    ids=["error", "cut"],
)
def test_a_stream_that_fails_keeps_its_text_and_says_so(page, proxy, ending, shown):
    for part in (event(content="half"), ending.encode(), None):
        proxy.parts.put(part)
    page.ask("hello")
    assert shown in page.find("#error").text
    assert (page.texts(".assistant .content"), page.texts(".assistant .note")) == (["half"], ["Incomplete"])


def test_the_browser_enforces_the_policy(page, server):
    page.open(server.url)
    with pytest.raises(Exception, match="TrustedHTML"):
        page.browser.execute_script("document.body.innerHTML = '<p>'")
    page.browser.get_log("browser")  # which has the breach


def test_it_follows_the_colour_scheme_and_fits_a_phone(page, server):
    page.open(server.url)
    command = page.browser.execute_cdp_cmd
    backgrounds = set()
    for scheme in ("dark", "light"):
        command("Emulation.setEmulatedMedia", {"features": [{"name": "prefers-color-scheme", "value": scheme}]})
        backgrounds.add(page.find("body").value_of_css_property("background-color"))
    command("Emulation.setDeviceMetricsOverride", {"width": 360, "height": 700, "deviceScaleFactor": 1, "mobile": True})
    width = page.browser.execute_script("return document.documentElement.scrollWidth")
    command("Emulation.clearDeviceMetricsOverride", {})
    assert (len(backgrounds), width) == (2, 360)
