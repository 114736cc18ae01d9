"""A Redis that is near its `maxmemory`, or at it."""

import pytest

from redraft import Job, Unavailable
from tests.support.redis_server import leaks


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
    waiting = own.client.submit_batch(job, rows(700))
    single = own.client.submit(job, {"id": "s"}, tenant="acme")
    own.db.config_set("maxmemory", 1)
    own.db.script_flush()
    for start in (
        lambda: own.client.submit(job, {"id": "t"}),
        lambda: done.reprocess(status="passed"),
    ):
        with pytest.raises(Unavailable, match="near its memory limit"):
            start()
    assert waiting.pause().state == "paused"
    assert waiting.resume().state == "running"
    assert waiting.cancel().counts["cancelled"] == 700
    assert single.cancel().status == "cancelled"
    assert done.export(tmp_path / "out.csv") == done.report().batch.counts["passed"] == 5
    done.purge(), waiting.purge(), own.client.tenant("acme").purge()
    assert leaks(own.db, own.settings.namespace) == own.db.keys("*:session:*") == []
    assert own.db.keys("*:packed:*") == own.db.keys("*:words:*") == []


def test_a_reply_that_arrives_when_redis_is_full_is_stored(own):
    async def write(row, ctx):
        own.db.config_set("maxmemory", 1)
        return await ctx.chat("Hello?")

    own.model.default = "A paid reply."
    assert own.run(Job(write), {}).output == "A paid reply."


@pytest.mark.parametrize(("text", "draft", "known"), [(2000, 2000, False), (50, 9000, True)])
def test_every_row_that_is_admitted_can_finish(own, text, draft, known, monkeypatch):
    monkeypatch.setattr("redraft.batches.loading._CHUNK_ROWS", 50)  # as this Redis is so small
    own.include(job := writing(draft))
    if known:
        own.client.submit_batch(job, rows(100, text))
        own.drain()
    own.db.config_set("maxmemory", limit := used(own) + 8 * 2**20)
    fit = int(own.client.server_info()["rows_that_fit"])
    with pytest.raises(Unavailable, match=r"The first [\d,]+ rows are in"):
        own.client.submit_batch(job, rows(20_000, text), name="big")
    own.advance(0)
    status = own.client.batch("big").status()
    assert status.counts["passed"] == status.rows and 0.6 * fit < status.rows < 1.1 * fit
    assert 0.4 * limit < used(own) < limit
    assert (status.state, "near its memory limit" in status.message) == ("paused", True)
    assert own.client.batch("big").resume().state == "done"


def test_a_rerun_that_starts_nothing_is_admitted_above_the_mark_and_one_that_does_is_not(own):
    own.include(job := writing(10))
    own.client.submit_batch(job, rows(5), name="b")
    own.drain()
    own.db.config_set("maxmemory", int(used(own) * 1.2))
    assert own.client.submit_batch(job, rows(5), name="b").submitted.kept == 5
    with pytest.raises(Unavailable, match="near its memory limit"):
        own.client.submit_batch(job, rows(5, size=7), name="b")
    assert own.client.batch("b").wait(0).counts["passed"] == 5


def test_large_drafts_keep_small_rows_out_neither_when_few_nor_once_purged(own):
    own.db.config_set("maxmemory", 64 * 2**20)
    own.include(large := writing(400_000))
    for count in (1, 30):
        batch = own.client.submit_batch(large, rows(count))
        own.drain()
        if count > 1:
            batch.purge()
        small = own.client.submit_batch("small", rows(500))
        assert small.submitted.started == 500
        small.purge(force=True)
