"""What a service sees that has redraft in its own code and its own tests."""

import asyncio
import sys

import pytest

from redraft import AsyncClient, Client, Job
from tests.support.basics import until

MADE_AT_IMPORT = Client()


async def shout(text: str) -> str:
    return text.upper()


def test_under_the_fixture_a_plain_client_reaches_the_fixtures_store(
    redraft, monkeypatch, tmp_path
):
    monkeypatch.setenv("REDRAFT_REDIS_URL", "redis://127.0.0.1:1")

    async def in_async_code():
        async with AsyncClient() as client:
            return await (await client.submit(Job(shout), "c")).wait()

    first = MADE_AT_IMPORT.submit(Job(shout), "a")
    assert redraft.client.get(first.id).status == "queued"
    with Client() as client:
        assert client.submit(Job(shout), "b").wait().output == "B"
        assert client.submit_batch("shout", ["d"]).wait().counts["passed"] == 1
    assert asyncio.run(in_async_code()).output == "C"
    assert [each.output for each in redraft.client.list()] == ["C", "D", "B", "A"]
    assert not (tmp_path / ".redraft").exists()


PRODUCER = """
from redraft import Client
client = Client()
sessions = [client.submit("work", {}) for _ in range(3)]
print(sessions[-1].id)
"""


def test_a_submit_that_no_worker_reads_says_so_once_and_runs_when_one_starts(new_deployment):
    here = new_deployment(None)
    early = here.run(sys.executable, "-c", PRODUCER)
    [warning] = early.stderr.splitlines()
    assert "REDRAFT_REDIS_URL is not set" in warning and str(here.folder / ".redraft") in warning
    worker = here.start("redraft", "worker")
    assert "passed" in here.cli("show", "--follow", early.stdout.strip()).stdout
    assert here.run(sys.executable, "-c", PRODUCER).stderr == ""
    worker.terminate()  # as the last to leave, it stops the embedded Redis
    assert worker.wait(60) == 0


THEIRS = """
from celery import Celery, shared_task
from redraft import App

app = App()
celery = app.celery
theirs = Celery("theirs", broker={url!r})
theirs.conf.task_default_queue = {queue!r}

@shared_task
def notify(): ...

@app.job
def plain(input) -> str:
    return notify.delay().id

@app.job
async def awaited(input) -> str:
    return notify.delay().id
"""


@pytest.mark.parametrize("how", ["redraft", "celery", "without celery"])
def test_a_shared_task_goes_to_the_services_own_celery_app(fleet, shared_redis, how):
    code = THEIRS.format(url=fleet.url, queue=f"theirs-{fleet.namespace}")
    if how == "without celery":
        code += "from redraft.worker import celery_guest\ncelery_guest._NEEDED['celery'] = '0.'\n"
    (fleet.folder / "service.py").write_text(code)
    fleet.set(app="service:app")
    if how == "celery":
        fleet.start("celery", "-A", "service:celery", "worker", "--without-mingle")
        until(lambda: fleet.client.overview().workers)
    else:
        fleet.worker()
    assert all(fleet.client.submit(job, None).wait(60).passed for job in ("plain", "awaited"))
    assert shared_redis.db.llen(f"theirs-{fleet.namespace}") == 2
