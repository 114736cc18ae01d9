import asyncio
import gc
import os
import signal
from contextlib import closing

import pytest

from redraft import App
from redraft.client.synchronous import wait_for
from redraft.llm.direct import DirectClient
from redraft.llm.gateway import Gateway
from redraft.testing import Harness
from redraft.worker.run import Run
from tests.support.basics import new_namespace
from tests.support.browser import browser_page
from tests.support.deployment import Deployment
from tests.support.model_server import ModelServer
from tests.support.postgres import Postgres
from tests.support.redis_server import RedisServer, leaks
from tests.support.scripted import use_real_models
from tests.support.shop import Shop
from tests.support.storage import hand_over

for _name in [
    name
    for name in os.environ
    if name.startswith(("REDRAFT_", "OTEL_")) or name.lower().endswith("_proxy")
]:
    del os.environ[_name]

# A shell's background job ignores SIGINT, and so would each process that a test stops with it.
signal.signal(signal.SIGINT, signal.default_int_handler)


_MARKERS = {
    "shared_redis": "redis",
    "new_redis": "redis",
    "new_deployment": "processes",
    "page": "browser",
}


def pytest_itemcollected(item):
    """Marks each test with what its fixtures need, for `-m "not processes"` and the like."""
    for fixture in _MARKERS.keys() & {*item.fixturenames}:
        is_a_parameter = fixture in getattr(getattr(item, "callspec", None), "params", ())
        if not is_a_parameter:
            item.add_marker(_MARKERS[fixture])


def pytest_collection_finish():
    """As in a worker, the collector leaves the imported libraries alone."""
    gc.freeze()
    gc.set_threshold(50_000)


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    """So that no test reads the developer's .env or writes into the checkout."""
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def shared_redis(tmp_path_factory):
    server = RedisServer(tmp_path_factory.mktemp("redis"))
    yield server
    server.kill()


@pytest.fixture
def new_redis(tmp_path):
    """Makes Redis servers that a test may kill."""
    servers = []

    def start(*flags, **options):
        servers.append(RedisServer(tmp_path / f"redis-{len(servers)}", *flags, **options))
        return servers[-1]

    yield start
    for server in servers:
        server.kill()


@pytest.fixture(scope="session")
def shared_postgres():
    with closing(Postgres()) as server:
        yield server


@pytest.fixture
def new_database(request):
    """Makes a deployment's `database_url`, which is None for SQLite. TEST_DATABASE=postgres changes that."""
    if os.environ.get("TEST_DATABASE") == "postgres":
        return request.getfixturevalue("shared_postgres").new_database
    return lambda: None


@pytest.fixture
def app():
    return App()


@pytest.fixture
def new_harness(shared_redis, new_database, tmp_path_factory):
    """In-process passes on the real Redis. Once all is final, no session may be left in it."""
    made, folder = [], tmp_path_factory.mktemp("data")

    def make(**settings):
        usual = {"redis_url": shared_redis.url, "namespace": new_namespace(), "data_dir": folder}
        if "namespace" not in settings:
            usual["database_url"] = new_database()
        made.append(Harness(**usual | settings))
        made[-1].db, made[-1].prefix = shared_redis.db, f"{made[-1].settings.namespace}:"
        if "base_url" in settings:
            use_real_models(made[-1])
        return made[-1]

    yield make
    for harness in made:
        with harness:
            if isinstance(harness.model, Gateway):
                wait_for(harness.model.close())
            overview = harness.client.overview()
            if not overview.wrapping and not any(
                overview.sessions[s] for s in ("queued", "running", "waiting", "paused")
            ):
                hand_over(harness.client)
                assert leaks(shared_redis.db, harness.settings.namespace) == []


@pytest.fixture
def harness(new_harness):
    return new_harness()


@pytest.fixture
def forgiving(new_harness):
    """A job's exception is counted as in production, not raised to the test."""
    return new_harness(raise_errors=False)


@pytest.fixture
def model():
    with ModelServer() as server:
        yield server
        server.shutdown()


@pytest.fixture
def time_out(monkeypatch):
    """Ends the latest pass as its timeout would, once the checkpoint `after` is stored.

    A short real timeout races with the machine: on a busy one, it cuts the pass somewhere else.
    """
    passes, start_clock = [], Run.start_clock

    def note(run):
        start_clock(run)
        passes.append((run, asyncio.get_running_loop()))

    async def end(run, after):
        while after and after not in run.session.checkpoints:
            await asyncio.sleep(0.01)
        run._timeout.reschedule(-1)

    def ask(after=None):
        run, loop = passes[-1]
        asyncio.run_coroutine_threadsafe(end(run, after), loop)

    monkeypatch.setattr(Run, "start_clock", note)
    return ask


@pytest.fixture(params=["direct", pytest.param("sdk", marks=pytest.mark.long)])
def either_client(request, monkeypatch):
    """Runs a test twice: as calls go by default, and with all of them left to pydantic-ai."""
    if request.param == "sdk":
        monkeypatch.setattr(DirectClient, "takes", lambda *arguments: False)


@pytest.fixture
def new_deployment(tmp_path, new_database):
    made = []

    def make(url, namespace=None):
        (folder := tmp_path / f"deployment-{len(made)}").mkdir()
        made.append(Deployment(folder, url, new_database(), namespace))
        return made[-1]

    yield make
    for each in made:
        each.close()
        print(each.logs()[-6000:])


@pytest.fixture
def fleet(new_deployment, shared_redis):
    return new_deployment(shared_redis.url)


@pytest.fixture
def fleet_with_model(fleet, model):
    fleet.set(model="stand-in", base_url=model.url)
    return fleet


@pytest.fixture(params=["at hand", "by name"])
def shop(request, harness):
    return Shop(harness, request.param == "at hand")


@pytest.fixture
def page():
    with browser_page() as page:
        yield page
    assert (page.errors, len(page.hosts)) == ([], 1)
