"""A Redis that is near its `maxmemory`, or at it."""

import pytest

from redraft import Job, Unavailable
from tests.support.redis_server import leaks
from tests.support.scripted import scoring


def writing(size):
    async def write(row, ctx):
        job.calls += 1
        return f"{row['id']} {job.calls} ".ljust(size, "x")

    job = Job(write, name="writing")
    job.calls = 0
    return job


def rows(count, size=100):
    return [{"id": n, "text": "y" * size} for n in range(count)]


@pytest.fixture
def own(new_redis, new_harness):
    server = new_redis()
    harness = new_harness(redis_url=server.url)
    harness.db = server.db
    return harness


def used(harness):
    return harness.db.info("memory")["used_memory"]


def test_a_full_redis_says_why_work_stopped_and_goes_on_when_there_is_room(own):
    own.include(job := writing(10))
    batch, single = own.client.submit_batch(job, rows(5)), own.client.submit(job, {"id": "s"})
    own.db.config_set("maxmemory", 1)
    own.advance(0)
    assert job.calls == 0
    assert "Redis is full" in batch.status().waiting_for
    assert (single.get().status, single.get().error[:13]) == ("waiting", "Redis is full")
    own.db.config_set("maxmemory", 0)
    own.drain()
    assert (batch.status().counts["passed"], batch.status().waiting_for, job.calls) == (5, None, 6)
    assert (single.get().passed, single.get().error) == (True, None)


def test_a_full_redis_can_be_paused_cancelled_exported_and_purged(own, tmp_path):
    own.include(job := writing(10))
    done = own.client.submit_batch(job, rows(5))
    own.drain()
    waiting = own.client.submit_batch(job, rows(700), fresh=True)
    single = own.client.submit(job, {"id": "s"}, tenant="acme")
    own.db.config_set("maxmemory", 1)
    own.db.script_flush()
    with pytest.raises(Unavailable, match="near its memory limit"):
        own.client.submit(job, {"id": "t"})
    assert waiting.pause().state == "paused"
    assert waiting.resume().state == "running"
    assert waiting.cancel().counts["cancelled"] == 700
    assert single.cancel().status == "cancelled"
    assert done.export(tmp_path / "out.csv") == done.report().batch.counts["passed"] == 5
    done.purge(), waiting.purge(), own.client.tenant("acme").purge()
    assert leaks(own.db, own.settings.namespace) == own.db.keys("*:session:*") == []


def test_a_reply_that_arrives_when_redis_is_full_is_stored(own):
    async def write(row, ctx):
        own.db.config_set("maxmemory", 1)
        return await ctx.chat("Hello?")

    own.model.default = "A paid reply."
    assert own.run(Job(write), {}).output == "A paid reply."


def test_a_batch_that_is_larger_than_redis_runs(own):
    own.include(job := writing(20_000))
    own.db.config_set("maxmemory", used(own) + 8 * 2**20)
    batch = own.client.submit_batch(job, rows(700, 20_000))
    own.drain()
    assert batch.status().counts["passed"] == job.calls == 700


def test_a_session_that_has_begun_ends_though_redis_is_full(own):
    own.include(job := scoring(0, 1, backoff={"initial": 60}))
    session = own.client.submit(job, None)
    own.advance(0)
    own.db.config_set("maxmemory", 1)
    own.advance(70)
    assert session.get().passed and own.db.keys("*:session:*") == []
