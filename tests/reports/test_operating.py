"""What an operator is told: standings, troubles, schedules' runs, row filters and the search."""

import json
from pathlib import Path

import pytest
from fastapi.testclient import TestClient

from redraft import Fail, InvalidInput, Job
from redraft.web.server import create_server
from tests.schedules.test_schedules import add, fire
from tests.support.basics import free_port
from tests.support.model_server import Failure

ROWS = [{"id": n, "prompt": f"row {n}"} for n in range(3)]
BAD_KEY = Failure(401, "invalid_api_key", "Incorrect API key provided.")


@pytest.fixture
def served(new_harness, model):
    Path("in.jsonl").write_text("".join(json.dumps(row) + "\n" for row in ROWS))
    return new_harness(model="m", base_url=model.url, max_output_tokens=50)


def troubles(harness, **which):
    return [each for each in harness.client.troubles(**which) if "No worker" not in each.what]


def test_a_batch_whose_key_is_refused_says_so_until_the_key_works(served, model):
    model.script(BAD_KEY)
    batch = served.client.submit_batch("generate", ROWS[:1], name="b")
    served.advance(0)
    (trouble,) = troubles(served)
    assert "refused the API key" in trouble.detail
    model.script("OK")
    served.drain()
    assert (batch.status().standing, troubles(served)) == ("done", [])


@pytest.mark.parametrize(
    ("outcomes", "standing", "action"),
    [
        ("pp", "done", None),
        ("pe", "done", None),
        ("ee", "needs_attention", None),
        ("pf", "needs_attention", "rerun"),
        ("ff", "failed", "rerun"),
    ],
)
def test_a_batch_is_done_only_if_rows_passed_and_none_failed(harness, outcomes, standing, action):
    def write(input):
        if input["ends"] == "f":
            raise Fail("It broke.")
        return input["ends"]

    job = Job(write)
    job.scorer(lambda input, draft: draft == "p")
    harness.include(job)
    batch = harness.client.submit_batch(job, [{"id": n, "ends": e} for n, e in enumerate(outcomes)])
    harness.drain()
    assert batch.status().standing == standing
    assert [each.action for each in troubles(harness)] == [action] * (standing != "done")


def test_a_cancelled_batch_says_so_on_its_own_page_only(harness):
    batch = harness.client.submit_batch("generate", ROWS, name="b")
    assert batch.cancel().standing == "cancelled" and troubles(harness) == []
    assert "was cancelled" in troubles(harness, batch="b")[0].what


def test_no_workers_a_budget_and_an_outage_each_have_a_next_step(served, model):
    served.client.submit_batch("generate", ROWS, name="b", budget_tokens=5)
    assert served.client.troubles()[0].what == "No worker is alive, so 3 sessions cannot go on."
    served.drain()
    assert [each.action for each in troubles(served)] == ["raise_budget"]
    served.client.batch("b").purge(force=True)
    model.script(Failure(503))
    single = served.client.submit("generate", ROWS[0])
    held = served.client.submit_batch("generate", ROWS[:1])
    served.advance(0)
    assert held.status().standing == "held_up"
    assert [(each.action, "503" in each.detail) for each in troubles(served)] == [
        (None, True),
        ("pause", True),
    ]
    held.cancel()
    single.cancel()


def test_a_night_in_which_every_row_failed_has_failed_and_the_runs_are_listed(served, model):
    add(served, batch="night")
    for reply in (Failure(400), "OK"):
        model.script(reply)
        fire(served, hours=1)
        served.drain()
        if reply != "OK":
            assert served.client.schedules.list()[0].last_status == "failed"
            assert "run_schedule" in [each.action for each in troubles(served, batch="night")]
    runs = served.client.schedules.list()[0].runs
    assert [(run.standing, run.rows) for run in runs] == [("done", {"passed": 3}), ("failed", {})]
    assert "3 failed" in runs[1].error and troubles(served) == []


@pytest.mark.parametrize("budget", [None, 5])
def test_a_tick_leaves_alone_a_batch_that_an_operator_has_paused(served, model, budget):
    batch = served.client.submit_batch("generate", ROWS, name="night", budget_tokens=budget)
    if budget:
        served.drain()
    batch.pause()
    add(served, batch="night", budget_tokens=1000)
    fire(served, hours=1)
    served.drain()
    assert (batch.status().state, model.requests) == ("paused", [])
    assert "operator has paused" in served.client.schedules.list()[0].runs[0].error
    batch.resume()
    served.client.schedules.run("hourly")
    served.drain()
    assert batch.status().standing == "done"


def test_a_paused_schedule_starts_no_tick_even_when_it_is_stored_again(harness):
    schedules = harness.client.schedules
    add(harness)
    schedules.pause("hourly")
    schedules.add("hourly", "0 * * * *", file="other.jsonl")
    assert (fire(harness, hours=5), schedules.list()[0].next_tick) == (0, None)
    schedules.run("hourly")
    harness.drain()
    assert schedules.list()[0].paused
    schedules.resume("hourly")
    assert [fire(harness), fire(harness, hours=1)] == [1, 2]
    harness.drain()


def test_rows_are_filtered_page_by_page_and_picked_for_another_round(harness, monkeypatch):
    monkeypatch.setattr("redraft.batches.store._FILTER_REACH", 4)
    job = Job(lambda input: "x", name="graded")
    job.scorer(lambda input: input["score"])
    harness.include(job)
    rows = [{"id": n, "score": 1 if n % 7 else n / 100} for n in range(30)]
    batch = harness.client.submit_batch(job, rows, policy={"max_attempts": 1})
    harness.drain()
    for which, expected in [
        ({"status": "exhausted"}, [0, 7, 14, 21, 28]),
        ({"below": 0.1}, [0, 7]),
    ]:
        found, page = [], batch.page(limit=2, **which)
        while (found := [*found, *page]) and page.cursor:
            page = batch.page(limit=2, cursor=page.cursor, **which)
        assert [int(each.key) for each in found] == expected
    other = harness.run(job, {"score": 0}).session_id
    assert batch.reprocess(session_ids=[batch.page()[1].session_id, other]) == 1
    batch.pause()
    assert (
        batch.reprocess(status="exhausted", keep_paused=True) == 5
        and batch.status().paused_by_operator
    )
    batch.resume()
    harness.drain()


def test_the_search_finds_a_key_in_any_batch_or_job_and_an_id_by_its_start(harness):
    client = harness.client
    old = client.submit_batch("generate", ROWS[:1], name="old")
    for n in range(51):
        client.submit_batch("generate", ROWS[1:2], name=f"newer-{n}").cancel()
    single = client.submit("undescribed", 1, key="0")
    assert {each.session_id for each in client.find("0")} == {single.id, old.page()[0].session_id}
    assert [len(client.find(text)) for text in ("1", single.id[:12], single.id[:3], "*", "")] == [
        50,
        1,
        0,
        0,
        0,
    ]
    old.cancel()
    client.purge(single.id, force=True)


def test_what_if_can_tell_for_rows_that_were_reprocessed(harness):
    scores = iter([0.1, 0.2, 0.6, 0.7])
    job = Job(lambda: next(scores), name="scored", policy={"max_attempts": 2, "threshold": 0.9})
    job.scorer(lambda input, draft: draft)
    harness.include(job)
    batch = harness.client.submit_batch(job, [1])
    harness.drain()
    batch.reprocess()
    harness.drain()
    cases = ["threshold=0.6", "threshold=0.8", "threshold=0.6,max_attempts=2", "max_attempts=5"]
    found = [
        (c.passed, c.not_passed, c.unknown, c.attempts) for c in batch.report(what_if=cases).what_if
    ]
    assert found == [(1, 0, 0, 3), (0, 1, 0, 4), (0, 1, 0, 2), (0, 0, 1, 4)]


@pytest.mark.parametrize("damage", [{"best": "{"}, {"status": "odd"}])
def test_one_damaged_row_breaks_no_page(harness, damage):
    harness.model.default = "dog"
    rows = [row | {"contains": "cat"} for row in ROWS]
    batch = harness.client.submit_batch("generate", rows, policy={"review_below": 1})
    harness.drain()
    id = harness.client.inbox()[0].session_id
    harness.db.hset(f"{harness.prefix}session:{id}", mapping=damage)
    with TestClient(create_server(harness.settings), base_url="http://localhost") as web:
        for path in (
            "/inbox",
            "/inbox/sheet",
            f"/sessions/{id}",
            f"/batches/{batch.id}/report",
            "/",
        ):
            assert web.get(path).status_code == 200, path


def test_a_submit_that_was_cut_off_is_trouble_until_it_has_been_applied(harness, monkeypatch):
    async def seal(*arguments):
        raise OSError("The network is gone.")

    with monkeypatch.context() as patch, pytest.raises(OSError) as raised:
        patch.setattr("redraft.batches.store.BatchStore.seal", seal)
        harness.client.submit_batch("nobodys", [{"id": 1}], name="b")
    assert "stored whole" in raised.value.__notes__[0]
    (trouble,) = [each for each in harness.client.troubles(batch="b") if each.batch]
    assert "is still loading" in trouble.what and "resume" in trouble.next_step


def test_a_tenants_key_is_found_with_its_tenant(harness):
    session = harness.client.submit("generate", {"prompt": "Hi"}, key="k-1", tenant="acme")
    assert [each.session_id for each in harness.client.find("k-1", tenant="acme")] == [session.id]
    assert harness.client.find("k-1") == []


def test_a_batch_is_moved_only_from_a_private_queue(harness):
    with pytest.raises(InvalidInput, match="submit it again with that queue"):
        harness.client.submit_batch("nobodys", [{}]).move("default", "other")


def test_health_says_whether_a_worker_on_this_host_is_alive_or_a_url_answers(fleet):
    assert "No worker on this host" in fleet.command("health", code=1).stderr
    fleet.worker()
    assert fleet.command("health").stdout == "ok\n"
    assert fleet.command("health", f"{fleet.server('redraft', 'serve')}/health").stdout == "ok\n"
    assert "refused" in fleet.command("health", f"http://127.0.0.1:{free_port()}", code=1).stderr
    assert "http://" in fleet.command("health", "file:///etc/hostname", code=1).stderr


def waiting_for_workers(client):
    [queue] = [each for each in client.overview().queues if each.name == "default"] or [None]
    return (queue.depth, round(queue.oldest_wait / 60)) if queue else (0, 0)


def test_the_queue_metrics_count_what_more_workers_could_run(new_harness):
    harness, ask = (
        new_harness(rate_limits={"scripted": {"requests_per_minute": 0.01}}),
        {"prompt": "Hi"},
    )
    harness.model.default, client = "Fine.", harness.client
    for tenant in (None, "acme", "globex") * 10:
        client.submit("generate", ask, tenant=tenant)
    batch = client.submit_batch("generate", [ask | {"id": n} for n in range(300)])
    harness._clock.offset += 600
    assert waiting_for_workers(client) == (330, 10)
    batch.pause()
    assert waiting_for_workers(client) == (30, 10)
    batch.resume()
    harness.advance(0)
    harness.advance(60)
    assert (batch.status().counts["queued"], waiting_for_workers(client)) == (260, (0, 0))
