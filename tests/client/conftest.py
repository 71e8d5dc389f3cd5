import openai
import pytest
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
