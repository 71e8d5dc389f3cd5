import openai
import pytest
from agent_kit import TEMPLATE
from live_server import LiveServer, make_model
from tiny_model import CONTEXT_TOKENS, MAX_SEQUENCES


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return make_model("qwen35-tiny", tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="session")
def server(model):
    with LiveServer(
        "-m", model, "-c", CONTEXT_TOKENS, "-np", MAX_SEQUENCES, "-t", 1, "-a", "tiny", "--metrics"
    ) as live:
        yield live


@pytest.fixture(scope="session")
def client(server):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0, _strict_response_validation=True)


@pytest.fixture(scope="session")
def agent_server(model):
    """With tools and reasoning. In steps of up to 16 rows, neither companions nor the cache change a reply."""
    with LiveServer("-m", model, "-c", 4096, "-t", 1, "-ub", 16, "--chat-template-file", TEMPLATE) as live:
        yield live


@pytest.fixture(scope="session")
def agent(agent_server):
    url = f"{agent_server.url}/v1"
    return openai.OpenAI(base_url=url, api_key="none", max_retries=0, _strict_response_validation=True)
