"""Real worker processes at ordinary work."""

import asyncio
import re
import signal
import time

import httpx2
import pytest
from kombu.transport.redis import Channel

from redraft import AsyncClient
from tests.support.basics import until
from tests.support.deployment import kill, submit_many
from tests.support.redis_server import leaks


@pytest.mark.long
def test_two_workers_finish_500_sessions_and_redis_then_holds_results_only(fleet, shared_redis):
    fleet.set(concurrency=40)
    workers = fleet.workers(2)
    sessions = submit_many(fleet, "work", [{"scores": [0.1, 0.5, 0.9], "sleep": 0.01}] * 500)
    assert {session.wait(60).output for session in sessions} == {"draft 3"}
    starts = fleet.ledger.lines("start")
    assert len(starts) == len({(id, attempt) for id, attempt, *_ in starts}) == 1500
    assert {int(line[2]) for line in starts} == {worker.pid for worker in workers}
    assert leaks(shared_redis.db, fleet.namespace) == []
    assert fleet.logs() == ""


@pytest.mark.long
def test_one_process_holds_1000_awaiting_attempts_in_under_200_mb_and_no_more_than_its_concurrency(
    fleet,
):
    worker = fleet.worker()
    sessions = submit_many(fleet, "work", [{"hang_at": 1}] * 1010)
    until(lambda: len(fleet.ledger.lines("start")) == 1000)
    assert worker.memory_info().rss < 200 * 2**20
    assert fleet.client.overview().sessions["queued"] == 10
    (fleet.folder / "go").touch()
    assert all(session.wait(60).passed for session in sessions)


def test_a_wait_holds_no_slot(fleet):
    fleet.set(concurrency=1)
    fleet.worker()
    backing_off = fleet.client.submit(
        "work", {"scores": [0, 1]}, policy={"backoff": {"initial": 600}}
    )
    asking = fleet.client.submit("asks", "How many?")
    assert fleet.client.submit("work", {}).wait(30).passed
    assert (backing_off.get().status, asking.get().status) == ("waiting", "paused")


def test_wait_and_events_are_pushed_not_polled(fleet, shared_redis, monkeypatch):
    monkeypatch.setattr("redraft.storage.redis.watch.RECHECK_SECONDS", 600)
    fleet.worker()

    async def follow():
        async with AsyncClient(settings=fleet.settings) as client:
            session = await client.submit("work", {"scores": [0, 1], "hang_at": 2})
            waiting, seen = asyncio.ensure_future(session.wait()), []
            async for event in session.events():
                seen.append(event.status or event.score)
                (
                    fleet.folder / "go"
                ).touch()  # the second attempt goes on only once we have heard of the first
            return seen, await waiting

    seen, result = asyncio.run(asyncio.wait_for(follow(), 40))
    assert (seen, result.status) == ([0, "queued", 1, "passed"], "passed")


def test_a_worker_takes_only_its_own_queues(fleet):
    fleet.worker("gpu")
    elsewhere = fleet.client.submit("work", {})
    assert fleet.client.submit("work", {}, queue="gpu").wait(30).passed
    assert (elsewhere.get().status, fleet.client.overview().stalled) == ("queued", 1)


@pytest.mark.parametrize(
    "pool",
    [[], pytest.param(["--pool", "threads", "--concurrency", "4"], marks=pytest.mark.long)],
    ids=["own pool", "threads"],
)
def test_the_stock_celery_command_works_and_stops_cleanly(fleet, pool):
    worker = fleet.start(
        "celery", "-A", "tests.support.jobs:celery", "worker", "--without-mingle", *pool
    )
    assert fleet.client.submit("work", {"scores": [0, 1]}).wait(60).passed
    fleet.run(
        "celery", "-A", "tests.support.jobs:celery", "call", "ordinary", "--args", '["hello"]'
    )
    until(lambda: fleet.ledger.lines("ordinary") == [["hello"]])
    worker.send_signal(signal.SIGTERM)
    assert worker.wait(30) == 0


@pytest.mark.long
def test_redraft_runs_beside_another_celery_app_on_the_same_redis(new_redis, new_deployment):
    server = new_redis()
    fleet = new_deployment(server.url)
    (fleet.folder / "theirs.py").write_text(
        "from celery import Celery\n"
        "from tests.support.jobs import ledger\n"
        f"app = Celery(broker={server.url!r})\n"
        "app.conf.task_default_queue = 'default'\n"
        "@app.task(name='theirs')\ndef theirs(): ledger.write('theirs')\n"
    )
    fleet.start("celery", "-A", "theirs:app", "worker", "--pool", "solo", "--without-mingle")
    fleet.worker()
    fleet.run("celery", "-A", "theirs:app", "call", "theirs")
    until(lambda: fleet.ledger.lines("theirs"))
    assert all(session.wait(30).passed for session in submit_many(fleet, "work", [{}] * 50))
    assert "unregistered" not in fleet.logs() and "Dropped" not in fleet.logs()


@pytest.mark.long
def test_a_single_submit_starts_within_a_second_of_a_slot_coming_free_behind_a_large_batch(fleet):
    fleet.set(concurrency=4)
    batch = fleet.client.submit_batch("work", ({"id": n, "sleep": 0.1} for n in range(5000)))
    fleet.worker()
    until(lambda: batch.status().finished > 8)
    session = fleet.client.submit("work", {})
    submitted = time.time()
    session.wait(30)
    assert float(fleet.ledger.lines("start", session.id)[0][-1]) - submitted < 1.1
    assert batch.cancel().counts["cancelled"] > 4000


@pytest.mark.long
def test_rate_limits_hold_across_the_whole_fleet(fleet_with_model, model):
    fleet = fleet_with_model
    fleet.set(rate_limits='{"stand-in": {"requests_per_minute": 1200, "in_flight": 3}}')
    model.reply = lambda body: time.sleep(0.05) or "OK"
    fleet.workers(2)
    assert all(
        session.wait(90).passed
        for session in submit_many(fleet, "generate", [{"prompt": "p"}] * 60)
    )
    times = sorted(request["at"] for request in model.requests)
    assert (len(times), model.most_in_flight <= 3) == (60, True)
    assert (
        times[-1] - times[0] > (60 - 3 - 6) / 20
    )  # less those in flight at the start, and the burst


@pytest.mark.long
def test_a_schedule_ticks_once_on_two_workers_and_through_a_restart(fleet):
    (fleet.folder / "config").mkdir()
    (fleet.folder / "in.csv").write_text("id,text\n1,tea\n")
    (fleet.folder / "config/schedules.toml").write_text(
        '[often]\ncron = "*/2 * * * * *"\nfile = "in.csv"\njob = "work"\nout = "out.csv"\n'
    )

    def runs(status=None):
        return [result.key for result in fleet.client.list(job="redraft.schedule", status=status)]

    workers = fleet.workers(2)
    until(lambda: len(runs("passed")) >= 2)
    kill(*workers)
    before = len(runs())
    fleet.workers(2)
    until(lambda: len(runs("passed")) > before)
    assert fleet.client.overview().total("submitted") - 1 <= len(runs()), (
        "no tick was started twice"
    )
    assert "tea 1" in (fleet.folder / "out.csv").read_text()
    assert len(fleet.ledger.lines("start")) == 1


@pytest.mark.long
def test_the_pump_reports_what_it_cannot_move_and_goes_on_once_that_is_mended(fleet, shared_redis):
    batch = fleet.client.submit_batch("work", [{}])
    backlog, db = f"{fleet.namespace}:backlog:{batch.id}", shared_redis.db
    db.rename(backlog, f"{backlog}:aside")
    db.set(backlog, "overwritten by something else")
    db.zadd(f"{fleet.namespace}:due", {f"b:{batch.id}": 0})
    worker = fleet.worker()
    until(lambda: f"The batch {batch.id} is due but cannot move on" in worker.log.read_text())
    assert fleet.client.submit("work", {}).wait(60).passed
    findings = fleet.command("doctor", "--no-call", code=1).stdout
    assert re.search(f"fail pump +The batch {batch.id} .*(WRONGTYPE|Wrong)", findings)
    metrics = httpx2.get(f"{fleet.server('redraft', 'serve')}/metrics", trust_env=False).text
    assert re.search(r"(?m)^redraft_pump_errors_total [1-9]", metrics)
    db.rename(f"{backlog}:aside", backlog)
    until(lambda: not fleet.client.overview().pump_errors)
    assert batch.wait(60).counts["passed"] == 1
    assert worker.log.read_text().count("cannot move on") == 1


def test_batch_rows_wait_in_the_list_of_kombus_lowest_priority(fleet, shared_redis):
    fleet.client.submit_batch("generate", [{"prompt": "p"}], queue="unserved")
    fleet.worker()
    lowest = f"{Channel.sep}{Channel.priority_steps[-1]}"
    assert until(lambda: shared_redis.db.llen(f"{fleet.namespace}:celery:unserved{lowest}")) == 1
