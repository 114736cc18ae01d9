"""How a batch's rows rest in the database: spilled, retired, counted again, and read in parts."""

import asyncio

import pytest

from redraft import AsyncClient, Client, Conflict
from redraft.storage.redis import link
from redraft.storage.redis.scripts import ScriptRunner
from redraft.storage.sql import sessions as session_queries
from tests.batches.test_batches import by_script, counts, run
from tests.storage.test_memory_limit import rows, writing
from tests.support.model_server import words
from tests.support.storage import hand_over, query

DAY = 86400
AWKWARD = [
    '\x01!\x02"',
    "a\x00b",
    "'; DROP TABLE sessions; --",
    "é漢🙂",
    "a\nb",
    "%1 %(x)s",
    "k" * 900,
]


def keys(harness, kind):
    return harness.db.keys(f"{harness.prefix}{kind}:*")


def test_a_finished_row_takes_no_memory_in_redis(harness):
    harness.model.default = words(200)
    inputs = [{"id": f"row-{n}", "prompt": "p" * 200, "min_words": 1} for n in range(400)]
    batch = harness.client.submit_batch("generate", inputs)
    harness.drain()
    assert counts(batch) == {"passed": 400}
    left = harness.db.keys(f"{harness.prefix}*")
    assert sum(harness.db.memory_usage(key, samples=0) for key in left) / 400 < 100


def test_a_row_at_rest_reads_as_it_did_in_redis(forgiving, monkeypatch):
    inputs = [{"id": text, "text": text, text: [text], "scores": [0, 1]} for text in AWKWARD]
    forgiving.include(job := by_script(keep_drafts=True))
    batch = forgiving.client.submit_batch(job, [*inputs, {"id": "f", "fail": True}, {"id": "f"}])

    def everything():
        results = list(batch.results())
        return results, [forgiving.client.session(each.session_id).log() for each in results]

    with monkeypatch.context() as patch:
        patch.setattr("redraft.storage.hand_over.SqlStore.hand_over", lambda _: asyncio.sleep(0))
        forgiving.drain()
        before = everything()
    assert len(keys(forgiving, "session")) == 8
    hand_over(forgiving.client)
    assert (keys(forgiving, "session"), everything()) == ([], before)
    assert [each.key for each in before[0][:7]] == AWKWARD


def test_a_row_that_runs_again_keeps_its_attempts_and_events(harness):
    batch = run(harness, by_script(max_attempts=1), [{"id": 1, "scores": [0, 1]}])
    assert keys(harness, "session") == []
    batch.reprocess()
    harness.drain()
    (result,) = batch.results()
    assert [each.score for each in result.attempts] == [0, 1]
    assert [each.id for each in harness.client.session(result.session_id).events()] == [
        *range(1, 6)
    ]


def test_a_job_is_stored_once(harness):
    run(harness, by_script(max_attempts=7), [{"id": n} for n in range(30)])
    used = "SELECT policy FROM job_specs WHERE id IN (SELECT job_spec_id FROM sessions)"
    [(policy,)] = query(harness.client, used)
    assert '"max_attempts":7' in policy
    assert query(harness.client, "SELECT id FROM sessions WHERE state LIKE '%max_attempts%'") == []


@pytest.fixture
def small_window(new_redis, new_harness):
    """Over its high-water mark, Redis keeps only 50 of a backlog's first attempts, and 50 of its retries."""
    server = new_redis("--maxmemory", "100mb")
    harness = new_harness(redis_url=server.url, memory_high_water=0.001)
    harness.db = server.db
    return harness


def test_a_backlog_waits_in_the_database_and_keeps_its_order(small_window):
    harness = small_window
    harness.include(job := by_script(backoff={"initial": 0}))
    inputs = [{"id": n, "scores": [0, 1]} for n in range(120)]
    batch = harness.client.submit_batch(job, inputs, budget_tokens=10**6, breaker=False)
    assert (len(keys(harness, "session")), counts(batch)) == (50, {"queued": 120})
    assert len(harness.client.list(status="queued", limit=1000)) == 120
    assert harness.client.overview().queues[0].depth == 120
    harness.drain()
    assert (counts(batch), len(job.calls)) == ({"passed": 120}, 240)
    drafts = harness.client.history(kind="draft", limit=1000)
    assert [each.attempt for each in drafts] == [1] * 120 + [2] * 120


@pytest.mark.parametrize("stop", ["cancel", "deadline", "retire"])
def test_a_stop_reaches_the_rows_that_wait_in_the_database(small_window, stop):
    harness = small_window
    harness.include(job := by_script())
    batch = harness.client.submit_batch(job, rows(200), name="b", deadline=60)
    batch.pause()
    if stop == "cancel":
        batch.cancel()
    elif stop == "retire":
        harness.client.submit_batch(job, rows(1), name="b", allow_shrink=True)
    harness.advance(61)
    harness.drain()
    ended = {"cancel": {"cancelled": 200}, "deadline": {"expired": 200}, "retire": {"passed": 1}}
    assert (counts(batch), keys(harness, "session")) == (ended[stop], [])


def test_with_a_time_limit_rows_that_left_a_nightly_file_are_counted_until_they_expire(new_harness):
    harness, job = new_harness(result_ttl=7 * DAY), by_script()
    for night in range(10):
        batch = run(harness, job, [{"id": f"{night}-{n}"} for n in range(3)] + [{"id": "stays"}])
        assert (batch.status().rows, batch.status().retired) == (4, 3 * min(night, 7))
        harness.advance(DAY - 60 * (night == 9))
    assert len(harness.client.list()) == 4 + 21
    calls = len(job.calls)
    batch = run(harness, job, [{"id": "8-0"}, {"id": "stays"}])
    harness.advance(8 * DAY)
    assert (batch.status().retired, counts(batch), len(job.calls)) == (0, {"passed": 2}, calls)
    assert len(harness.client.list()) == 2


def test_a_retired_row_stays_by_default_or_while_a_person_has_yet_to_decide(new_harness):
    for harness, job in (
        (new_harness(), by_script()),
        (new_harness(result_ttl=DAY), by_script(review_below=0.8, max_attempts=1)),
    ):
        run(harness, job, [{"id": 1, "scores": [0.5]}])
        batch = run(harness, job, [{"id": 2}])
        harness.advance(3000 * DAY)
        assert (batch.status().retired, len(harness.client.list())) == (1, 2)


def test_a_retired_row_that_is_decided_late_is_kept_for_its_whole_time(new_harness):
    harness, job = new_harness(result_ttl=7 * DAY), by_script(review_below=0.8, max_attempts=1)
    (row,) = run(harness, job, [{"id": 1, "scores": [0.5]}]).results()
    batch = run(harness, job, [{"id": 2}])
    harness.advance(8 * DAY)
    harness.client.approve(row.session_id)
    for days, retired in ((6, 1), (2, 0)):
        harness.advance(days * DAY)
        assert batch.status().retired == retired


@pytest.mark.parametrize("mend", ["recount", "submit"])
def test_a_batchs_counters_are_rebuilt_from_its_rows(harness, mend):
    inputs = [{"id": n, "scores": [n % 2]} for n in range(520)]
    batch = run(harness, job := by_script(max_attempts=1), inputs)
    right = batch.status()
    wrong = {"passed": 7, "queued": 30, "running": -2, "first": 0, "sent": 4, "wrapping": 1}
    harness.db.hset(f"{harness.prefix}batch:{batch.id}", mapping=wrong)
    assert batch.status().state == "running"
    status = batch.recount() if mend == "recount" else run(harness, job, inputs).status()
    assert (status.state, status.counts, status.passed_first) == ("done", right.counts, 260)
    assert len(job.calls) == 520


@pytest.mark.parametrize("lost", ["backlog", "session"])
def test_a_recount_puts_back_rows_that_redis_has_lost(harness, lost):
    harness.include(job := by_script())
    batch = harness.client.submit_batch(job, rows(3))
    harness.db.delete(*keys(harness, lost))
    batch.recount()
    harness.drain()
    assert counts(batch) == {"passed": 3}
    harness.db.hdel(f"{harness.prefix}stats", "sessions:queued")  # that cannot follow a deletion


def test_no_read_takes_more_than_a_few_megabytes(harness, monkeypatch, tmp_path):
    harness.include(job := writing(1_000_000))
    sizes, replies_in, load = [], link._replies_in, session_queries.load

    def weighing(read):
        return lambda *arguments: sizes.append(len(str(value := read(*arguments)))) or value

    async def all_at_once():
        async with AsyncClient(settings=harness.settings) as client:
            return await asyncio.gather(*(client.get(id) for id in ids))

    monkeypatch.setattr(link, "_replies_in", weighing(replies_in))
    monkeypatch.setattr(session_queries, "load", weighing(load))
    batch = harness.client.submit_batch(job, rows(24))
    harness.drain()
    ids = [each.session_id for each in batch.page()]
    assert [each.key for each in asyncio.run(all_at_once())] == [str(n) for n in range(24)]
    assert batch.export(tmp_path / "out.jsonl") == 24
    assert sum(sizes) > 96e6 and max(sizes) < 12e6


def test_a_listing_by_a_status_that_only_redis_knows_looks_at_a_bounded_number(
    harness, monkeypatch
):
    monkeypatch.setattr("redraft.client.searching._MOST_LOOKS", 1)
    rare = harness.client.submit("rare", {}, delay=60)
    harness.client.submit_batch("common", rows(1200))
    assert [each.session_id for each in harness.client.list(job="rare")] == [rare.id]
    first = harness.client.list(status="waiting")
    assert first.items == [] and first.cursor
    second = harness.client.list(status="waiting", cursor=first.cursor)
    assert [each.session_id for each in second] == [rare.id]


def test_a_recount_writes_nothing_if_rows_moved_meanwhile(harness, monkeypatch):
    batch = harness.client.submit_batch("nobodys", rows(600))
    moving, send = [each.session_id for each in batch.page()[2:4]], ScriptRunner.run

    def with_a_move(scripts, name, /, **arguments):
        if "mark" in arguments:
            send(scripts, "session/cancel", id=moving.pop(), reason="caller")
        return send(scripts, name, **arguments)

    harness.client.cancel(batch.page()[1].session_id)
    monkeypatch.setattr(ScriptRunner, "run", with_a_move)
    with Client(settings=harness.settings) as client, pytest.raises(Conflict, match="Pause it"):
        client.batch(batch.name).recount()
    assert counts(batch) == {"queued": 597, "cancelled": 3}
