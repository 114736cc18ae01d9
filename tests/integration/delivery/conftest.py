import pytest

from redraft.llm.gateway import Gateway
from tests.support.batch_provider import MODELS, BatchProvider
from tests.support.delivery import answer


@pytest.fixture
def provider(monkeypatch):
    with BatchProvider() as server:
        server.reply = answer
        for name, value in server.env.items():
            monkeypatch.setenv(name, value)
        yield server
        server.shutdown()


@pytest.fixture
def kind():
    return "openai"


@pytest.fixture
def worker(new_harness, provider, kind):
    harness = new_harness(model=MODELS[kind], raise_errors=False)
    harness.model = Gateway(harness.settings)
    return harness
