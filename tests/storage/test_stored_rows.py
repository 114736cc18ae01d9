"""How rows rest in Redis: packed, retired, counted again, and read in parts."""

import asyncio

import pytest

from redraft import AsyncClient, Client, Conflict, Job, Policy
from redraft.storage.redis import link
from redraft.storage.redis.scripts import ScriptRunner
from tests.batches.test_batches import by_script, counts, run
from tests.storage.test_memory_limit import rows, writing
from tests.support.model_server import words

DAY = 86400
AWKWARD = ['\x01!\x02"', ',"number":', "12:", "é漢🙂", "a\nb", "%1", "k" * 900]


def keys(harness, kind):
    return harness.db.keys(f"{harness.prefix}{kind}:*")


@pytest.mark.parametrize("size", [200, 1000, 4000])
def test_a_finished_row_takes_little_more_than_its_text(new_redis, new_harness, size):
    server = new_redis()
    harness = new_harness(redis_url=server.url)
    harness.model.default = words(size // 5)
    inputs = [{"id": f"row-{n}", "prompt": "p" * 200, "min_words": 1} for n in range(200)]
    batch = harness.client.submit_batch("generate", inputs)
    harness.drain()
    assert counts(batch) == {"passed": 200}
    stored = sum(server.db.memory_usage(key, samples=0) for key in server.db.scan_iter())
    assert stored / 200 < 1.5 * (200 + size) + 1500


def test_a_packed_row_reads_as_it_did_and_can_be_spread_again(new_harness):
    plain = new_harness(pack_rows=False, raise_errors=False)
    packing = new_harness(namespace=plain.settings.namespace)
    inputs = [{"id": text, "text": text, text: [text], "scores": [0, 1]} for text in AWKWARD]
    job = by_script(keep_drafts=True)
    batch = run(plain, job, [*inputs, {"id": "f", "fail": True}, {"id": "f"}])

    def everything():
        results = list(batch.results())
        return results, [plain.client.session(each.session_id).log() for each in results]

    before = everything()
    assert keys(plain, "packed") == []
    for harness, packed in ((packing, 7), (plain, 0)):
        assert harness.client.submit_batch(job, inputs, name="b").submitted.kept == 7
        assert len(keys(plain, "packed")) - 2 == packed  # two have left the input
        results, logs = everything()
        assert (results, logs) == (before[0][:7], before[1][:7])


def test_a_packed_row_that_runs_again_keeps_its_attempts_and_events(harness):
    batch = run(harness, by_script(max_attempts=1), [{"id": 1, "scores": [0, 1]}])
    assert len(keys(harness, "packed")) == 1
    batch.reprocess()
    assert keys(harness, "packed") == []
    harness.drain()
    (result,) = batch.results()
    assert [each.score for each in result.attempts] == [0, 1]
    assert [each.id for each in harness.client.session(result.session_id).events()] == [
        *range(1, 6)
    ]


def test_rows_stay_whole_when_their_batch_has_more_words_than_codes(harness):
    async def write(row, ctx):
        return "text"

    job = Job(write, name="scripted", policy=Policy(max_attempts=1))
    names = [f"check_{a}{b}" for a in "abcdefghijklmno" for b in "abcdefghijklmno"]
    for name in names:
        job.scorer(lambda row, draft, ctx: 1, name=name)
    for result in run(harness, job, [{"id": 1}, {"id": 2}]).results():
        assert list(result.attempts[0].scores) == names


@pytest.mark.parametrize("damage", ["packed", "words", "cut"])
def test_a_damaged_pack_shows_as_a_failed_row_and_a_rerun_redoes_it(harness, damage):
    batch = run(harness, job := by_script(), [{"id": 1}])
    (key,) = keys(harness, "words" if damage == "words" else "packed")
    if damage == "cut":
        harness.db.eval("redis.call('SET', KEYS[1], redis.call('GET', KEYS[1]):sub(1, -9))", 1, key)
    else:
        harness.db.delete(key)
    assert [(each.status, each.reason) for each in batch.results()] == [("failed", "corrupt")]
    assert [each.output for each in run(harness, job, [{"id": 1}]).results()] == ["draft 2"]


def test_rows_that_left_a_nightly_file_are_counted_until_they_expire(harness):
    job = by_script()
    for night in range(10):
        batch = run(harness, job, [{"id": f"{night}-{n}"} for n in range(3)] + [{"id": "stays"}])
        assert (batch.status().rows, batch.status().retired) == (4, 3 * min(night, 7))
        harness.advance(DAY - 60 * (night == 9))
        harness.drain()
    assert len(keys(harness, "session")) == len(keys(harness, "packed")) == 4 + 21
    calls = len(job.calls)
    batch = run(harness, job, [{"id": "8-0"}, {"id": "stays"}])
    harness.advance(8 * DAY)
    harness.drain()
    assert (batch.status().retired, counts(batch), len(job.calls)) == (0, {"passed": 2}, calls)
    assert len(keys(harness, "session")) == 2 and not harness.db.exists(f"{harness.prefix}leaving")


def test_a_retired_row_stays_with_no_time_limit_or_while_a_person_has_yet_to_decide(new_harness):
    for harness, job in (
        (new_harness(result_ttl=0), by_script()),
        (new_harness(), by_script(review_below=0.8, max_attempts=1)),
    ):
        run(harness, job, [{"id": 1, "scores": [0.5]}])
        batch = run(harness, job, [{"id": 2}])
        harness.advance(30 * DAY)
        harness.drain()
        assert (batch.status().retired, len(keys(harness, "session"))) == (1, 2)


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


def test_a_recount_puts_back_a_row_that_fell_out_of_the_backlog(harness):
    harness.include(job := by_script())
    batch = harness.client.submit_batch(job, rows(3))
    harness.db.delete(f"{harness.prefix}backlog:{batch.id}")
    batch.recount()
    harness.drain()
    assert counts(batch) == {"passed": 3}


def test_no_script_reads_more_than_a_few_megabytes(harness, monkeypatch, tmp_path):
    harness.include(job := writing(1_000_000))
    batch = harness.client.submit_batch(job, rows(24))
    harness.drain()
    sizes, replies_in = [], link._replies_in

    def weighing(response, group):
        sizes.append(len(str(response)))
        return replies_in(response, group)

    async def all_at_once():
        async with AsyncClient(settings=harness.settings) as client:
            return await asyncio.gather(*(client.get(id) for id in ids))

    monkeypatch.setattr(link, "_replies_in", weighing)
    ids = [each.session_id for each in batch.page()]
    assert [each.key for each in asyncio.run(all_at_once())] == [str(n) for n in range(24)]
    assert batch.export(tmp_path / "out.jsonl") == 24
    assert sum(sizes) > 72e6 and max(sizes) < 6e6


def test_a_listing_by_job_looks_at_a_bounded_number_of_sessions(harness, monkeypatch):
    monkeypatch.setattr("redraft.client.searching._MOST_LOOKS", 1)
    rare = harness.client.submit("rare", {})
    harness.client.submit_batch("common", rows(1200))
    first = harness.client.list(job="rare")
    assert first.items == [] and first.cursor
    assert [r.session_id for r in harness.client.list(job="rare", cursor=first.cursor)] == [rare.id]


def test_a_retired_row_that_is_decided_late_is_kept_for_its_whole_time(harness):
    job = by_script(review_below=0.8, max_attempts=1)
    (row,) = run(harness, job, [{"id": 1, "scores": [0.5]}]).results()
    batch = run(harness, job, [{"id": 2}])
    harness.advance(8 * DAY)
    harness.client.approve(row.session_id)
    for days, retired in ((6, 1), (2, 0)):
        harness.advance(days * DAY)
        assert batch.status().retired == retired


def test_a_recount_writes_nothing_if_rows_moved_meanwhile(harness, monkeypatch):
    batch = harness.client.submit_batch("nobodys", rows(600))
    first, send = batch.page()[0].session_id, ScriptRunner.run

    def with_a_move(scripts, name, /, **arguments):
        if "mark" in arguments:
            send(scripts, "session/cancel", id=first, reason="caller")
        return send(scripts, name, **arguments)

    harness.client.cancel(batch.page()[1].session_id)
    monkeypatch.setattr(ScriptRunner, "run", with_a_move)
    with Client(settings=harness.settings) as client, pytest.raises(Conflict, match="Pause it"):
        client.batch(batch.name).recount()
    assert counts(batch) == {"queued": 598, "cancelled": 2}
