import pytest

from tests.support.batch_provider import MODELS, BatchProvider
from tests.support.delivery import answer
from tests.support.scripted import use_real_models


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
    use_real_models(harness)
    return harness
