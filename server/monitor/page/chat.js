// The conversation.
import { call, readEvents } from "./api.js";
import { byId, formatCount, formatRate, formatShare, fromTemplate, setNotice } from "./dom.js";

const FOLLOW_PIXELS = 60;

let messages = []; // as the API takes them
let running = null; // the AbortController of the reply that is coming

// Keeps the end in view, unless the reader has scrolled away from it.
function followEnd(change) {
  const scroller = byId("scroller");
  const wasAtEnd = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < FOLLOW_PIXELS;
  change();
  if (wasAtEnd) scroller.scrollTop = scroller.scrollHeight;
}

// Adds only what is new, which keeps a selection in the rest.
function extendText(view, whole) {
  if (whole && !view.firstChild) view.append("");
  view.firstChild?.appendData(whole.slice(view.firstChild.length));
}

// One message and its place on the page.
class Turn {
  #view = fromTemplate("turn");
  #frame = null;

  constructor(role, content = "") {
    this.message = { role, content };
    this.#view.className = role;
    this.#view.setAttribute("aria-label", role === "user" ? "You" : "Model");
    byId("turns").append(this.#view);
    this.draw();
  }

  get isEmpty() {
    return !this.message.content && !this.message.reasoning_content;
  }

  set isBusy(isBusy) {
    this.#view.setAttribute("aria-busy", isBusy);
  }

  set note(text) {
    followEnd(() => (this.#view.querySelector(".note").textContent = text));
  }

  // Drawn once a frame. A layout for every token would let a fast model freeze the page.
  add({ content, reasoning_content: reasoning }) {
    if (reasoning) this.message.reasoning_content = (this.message.reasoning_content ?? "") + reasoning;
    this.message.content += content ?? "";
    this.#frame ??= requestAnimationFrame(() => this.draw());
  }

  draw() {
    this.#frame = null;
    const { content, reasoning_content: reasoning = "" } = this.message;
    const reasoningView = this.#view.querySelector(".reasoning");
    const contentView = this.#view.querySelector(".content");
    followEnd(() => {
      reasoningView.hidden = !reasoning;
      if (content && !contentView.hasChildNodes()) reasoningView.open = false;
      extendText(reasoningView.lastElementChild, reasoning);
      extendText(contentView, content);
    });
  }

  remove() {
    this.#view.remove();
  }
}

function requestBody(question) {
  const system = byId("system").value;
  const number = (id) => (byId(id).value === "" ? undefined : byId(id).valueAsNumber);
  return {
    messages: [...(system.trim() ? [{ role: "system", content: system }] : []), ...messages, question],
    temperature: number("temperature"),
    max_tokens: number("max-tokens"),
    stream: true,
  };
}

function describeEnd(timings, finishReason) {
  const parts = [`${formatCount(timings.predicted_n)} tokens`, `${formatRate(timings.predicted_per_second)} tokens/s`];
  if (timings.cache_n) parts.push(`${formatCount(timings.cache_n)} prompt tokens from cache`);
  if (timings.draft_n) parts.push(`${formatShare(timings.draft_n_accepted, timings.draft_n)} of drafts accepted`);
  if (finishReason === "length") parts.push("cut off at the token or context limit");
  return parts.join(" · ");
}

async function receive(body, answer, signal) {
  for await (const event of readEvents(await call("v1/chat/completions", { body, signal }))) {
    const choice = event.choices?.[0];
    answer.add(choice?.delta ?? {});
    if (event.timings) answer.note = describeEnd(event.timings, choice?.finish_reason);
  }
}

function setRunning(controller) {
  const isOnButton = [byId("send"), byId("stop")].includes(document.activeElement);
  running = controller;
  byId("send").hidden = Boolean(running);
  byId("stop").hidden = !running;
  if (isOnButton) byId("message").focus(); // since that button has gone
}

async function send() {
  const box = byId("message");
  if (running || !box.value.trim()) return;
  const conversation = messages;
  const question = new Turn("user", box.value);
  const answer = new Turn("assistant");
  box.value = "";
  setNotice("error", "");
  byId("scroller").scrollTop = byId("scroller").scrollHeight;

  setRunning(new AbortController());
  answer.isBusy = true;
  const failure = await receive(requestBody(question.message), answer, running.signal).catch((error) => error);
  const wasStopped = running.signal.aborted;
  answer.draw();
  answer.isBusy = false;
  setRunning(null);
  if (conversation !== messages) return; // a new chat began

  if (failure && !wasStopped) setNotice("error", failure.message);
  if (failure && answer.isEmpty) {
    // Nothing came of it, so the question goes back to be edited or sent again.
    question.remove();
    answer.remove();
    box.value = [question.message.content, box.value].filter(Boolean).join("\n");
    return;
  }
  if (failure) answer.note = wasStopped ? "Stopped" : "Incomplete";
  messages.push(question.message, answer.message);
}

function startOver() {
  running?.abort();
  messages = [];
  byId("turns").replaceChildren();
  setNotice("error", "");
  byId("message").focus();
}

export function setUpChat() {
  const composer = byId("composer");
  composer.addEventListener("submit", (event) => {
    event.preventDefault();
    send();
  });
  // The browser cannot point at a bad field that is folded away.
  composer.addEventListener("invalid", () => (byId("options").open = true), { capture: true });
  byId("message").addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    composer.requestSubmit();
  });
  document.addEventListener("keydown", (event) => {
    if (event.key === "Escape" && !event.isComposing && !byId("key-dialog").open) running?.abort();
  });
  byId("stop").addEventListener("click", () => running?.abort());
  byId("new-chat").addEventListener("click", startOver);
}
