import random
import time
from datetime import UTC, datetime

import pytest
from fastapi.testclient import TestClient

from redraft import Conflict, Fail, InvalidInput, Job, NotFound, Policy
from redraft.web.server import create_server
from tests.support.basics import until

DAY = 86400


class Receiver:
    """A post step whose other end can be down. `got` has what has arrived."""

    def __init__(self, job, name="send", **options):
        self.is_down, self.tries, self.got = False, 0, []
        job.step(self.send, name=name, phase="post", **options)

    async def send(self, input, ctx):
        self.tries += 1
        if self.is_down:
            raise ConnectionError("It is down.")
        self.got.append((ctx.event, ctx.result.status, ctx.result.output))


def writing(score=1, **policy):
    async def write(input):
        job.calls += 1
        return f"About {input['name']}."

    job = Job(write, policy=Policy(max_attempts=1, **policy))
    job.calls = 0
    job.scorer(lambda: score, name="quality")
    return job


def late(harness):
    overview = harness.client.overview()
    return overview.wrapping, overview.behind, overview.undelivered


MUG = {"name": "mug"}
PASSED = ("result", "passed", "About mug.")


def test_a_result_arrives_after_an_outage_of_two_days(forgiving):
    receiver = Receiver(job := writing())
    receiver.is_down = True
    result = forgiving.run(job, MUG)
    assert (result.status, result.delivery, result.delivered) == ("passed", "behind", False)
    assert result.post_errors == {"send": "ConnectionError: It is down."}
    assert forgiving.client.wait(result.session_id, timeout=0) == result
    assert 140 < (result.due_at - result.updated_at).total_seconds() < 220
    assert late(forgiving) == (0, 1, 0)
    forgiving.advance(2 * DAY)
    receiver.is_down = False
    forgiving.advance(220)
    result = forgiving.client.get(result.session_id)
    assert (result.delivery, result.delivered, result.post_errors) == ("delivered", True, {})
    assert (receiver.got, job.calls, late(forgiving)) == ([PASSED], 1, (0, 0, 0))


def test_after_three_days_it_is_kept_and_only_the_step_that_failed_is_sent_again(new_harness):
    harness, job = new_harness(raise_errors=False, result_ttl=60), writing()
    job.step(lambda: "facts", name="look_up", phase="pre")
    job.step(lambda: "receipt", name="bill", phase="post")
    steady, receiver, seen = Receiver(job, "steady"), Receiver(job), []
    job.step(
        lambda _, ctx: seen.append(ctx.outputs), name="last", phase="post", after=["send", "bill"]
    )
    receiver.is_down = True
    id = harness.run(job, MUG).session_id
    harness.advance(3 * DAY - 3600)
    assert harness.client.get(id).delivery == "behind"
    harness.advance(3600)
    tries = receiver.tries
    harness.advance(30 * DAY)
    result = harness.client.get(id)
    assert (result.delivery, receiver.tries, late(harness)) == ("undelivered", tries, (0, 0, 1))
    assert [each.session_id for each in harness.client.list(delivery="undelivered")] == [id]
    assert not harness.client.list(delivery="behind").items
    receiver.is_down = False
    assert harness.client.redeliver() == 1
    harness.drain()
    assert (harness.client.get(id).delivered, late(harness)) == (True, (0, 0, 0))
    assert receiver.got == steady.got == [PASSED]
    assert seen == [{"look_up": "facts", "bill": "receipt", "send": None}]
    harness.advance(61)
    with pytest.raises(NotFound):
        harness.client.get(id)


def test_redeliver_sends_one_again_or_all_since_a_time(harness):
    receiver = Receiver(job := writing(review_below=0))
    old = harness.run(job, {"name": "old"})
    harness.advance(DAY)
    since = datetime.fromtimestamp(time.time() + DAY - 60, UTC)
    harness.run(job, MUG, key="mug", tenant="acme")
    harness.run(job, MUG, key="mug", tenant="acme", rerun=True)
    harness.run(job, {"name": "cup"})
    quiet = harness.run(Job(lambda: "Text.", name="quiet"), None)
    assert quiet.delivery is None

    def sent(*id, **which):
        receiver.got.clear()
        count = harness.client.redeliver(*id, **which)
        harness.drain()
        assert count == len(receiver.got)
        return sorted(output for *_, output in receiver.got)

    assert sent() == []
    assert sent(old.session_id) == ["About old."]
    assert sent(since=since) == ["About cup.", "About mug."]
    assert sent(since="2020-01-01", tenant="acme") == ["About mug."]
    assert job.calls == 4
    with pytest.raises(Conflict, match="no post step"):
        sent(quiet.session_id)
    with pytest.raises(Conflict, match="no result"):
        sent(harness.client.submit(job, MUG).id)
    with pytest.raises(NotFound):
        sent("nothing")
    with pytest.raises(InvalidInput, match="not a time"):
        sent(since="yesterday")


def test_operators_see_a_delivery_that_is_behind_and_send_it_again(forgiving):
    receiver = Receiver(job := writing())
    receiver.is_down = True
    id = forgiving.run(job, MUG, key="mug-1").session_id
    [trouble] = [each for each in forgiving.client.troubles() if each.delivery]
    assert trouble.what == "The delivery of 1 result is behind."
    assert trouble.detail == "send: ConnectionError: It is down."
    with TestClient(create_server(forgiving.settings), base_url="http://localhost") as web:
        assert 'redraft_late_deliveries{delivery="behind"} 1.0' in web.get("/metrics").text
        assert trouble.what in web.get("/").text
        assert "mug-1" in web.get("/sessions?delivery=behind").text
        assert "It is down." in web.get(f"/sessions/{id}").text
        assert web.get("/v1/sessions?delivery=behind").json()["items"][0]["delivered"] is False
        assert web.post("/v1/sessions/redeliver").json() == {"sent": 1}
        assert web.post(f"/v1/sessions/{id}/redeliver").json() == {"sent": 1}
    receiver.is_down = False
    forgiving.advance(0)
    assert receiver.got == [PASSED]
    assert not [each for each in forgiving.client.troubles() if each.delivery]


def test_a_delivery_waits_for_a_worker_that_knows_the_job(forgiving):
    receiver = Receiver(job := writing())
    forgiving.include(job)
    del forgiving._jobs["write"]
    session = forgiving.client.submit(job, MUG)
    session.cancel()
    forgiving.drain()
    assert "No worker knows the job" in session.wait(0).post_errors["write"]
    forgiving.include(job)
    forgiving.drain()
    assert (receiver.got, session.get().delivered) == ([("result", "cancelled", None)], True)


def test_a_step_that_says_fail_is_not_tried_again(harness):
    def refuse():
        raise Fail("The product is gone.")

    (job := writing()).step(refuse, phase="post")
    result = harness.run(job, MUG)
    assert (result.delivery, result.post_errors) == (
        "undelivered",
        {"refuse": "The product is gone."},
    )


def test_a_new_save_or_a_decision_takes_the_place_of_a_result_that_is_behind(forgiving):
    receiver = Receiver(job := writing())
    receiver.is_down = True
    forgiving.run(job, {"name": "cup"}, key="k")
    result = forgiving.run(job, MUG, key="k", on_change="restart")
    forgiving.client.approve(result.session_id, edit="Mine.", seen=result.revision)
    receiver.is_down = False
    forgiving.drain()
    assert (receiver.got, late(forgiving)) == ([("result", "passed", "Mine.")], (0, 0, 0))


def test_a_batch_ends_while_its_receiver_is_down_and_a_rerun_loses_no_delivery(forgiving):
    receiver, rows = Receiver(job := writing()), [{"name": name} for name in "abc"]
    receiver.is_down = True
    forgiving.include(job)
    batch = forgiving.client.submit_batch(job, rows, name="all")
    forgiving.drain()
    assert (batch.wait(0).state, batch.status().undelivered) == ("done", 3)
    job.scorer(lambda: True, name="one_more", gate=True)
    forgiving.include(job)
    assert forgiving.client.submit_batch(job, rows, name="all").submitted.to_check == 3
    forgiving.drain()
    batch.recount()
    assert batch.status().undelivered == 3
    receiver.is_down = False
    forgiving.drain()
    assert (len(receiver.got), job.calls, batch.status().undelivered) == (3, 3, 0)


@pytest.mark.parametrize("in_a_batch", [False, True])
def test_only_a_step_that_asks_hears_of_a_pause_for_review_and_of_an_undo(harness, in_a_batch):
    job, client = writing(0, review_below=1), harness.client
    usual, curious = Receiver(job), Receiver(job, "hear", on=["result", "review", "undo"])
    harness.include(job)
    client.submit_batch(job, [MUG], name="all") if in_a_batch else client.submit(job, MUG)
    harness.drain()
    [waiting] = client.inbox()
    id = waiting.session_id
    for act in (client.approve, client.undo, client.approve):
        act(id)
        harness.drain()
    client.approve(id, seen=client.get(id).revision)
    client.undo(id)
    harness.drain()
    assert [each[:2] for each in curious.got] == [
        ("review", "paused"),
        ("result", "passed"),
        ("undo", "paused"),
        ("result", "passed"),
        ("undo", "passed"),
    ]
    assert (usual.got, job.calls) == ([PASSED, PASSED], 1)


@pytest.mark.parametrize(("act", "status"), [("approve", "passed"), ("cancel", "cancelled")])
def test_a_person_need_not_wait_for_a_notice_that_is_behind(forgiving, act, status):
    receiver = Receiver(job := writing(0, review_below=1), on=["review", "result"])
    receiver.is_down = True
    result = forgiving.run(job, MUG)
    assert (result.status, result.reason, result.delivery) == ("paused", "review", "behind")
    assert [each.session_id for each in forgiving.client.inbox()] == [result.session_id]
    getattr(forgiving.client, act)(result.session_id)
    receiver.is_down = False
    forgiving.drain()
    assert receiver.got == [("result", status, "About mug.")]
    assert (forgiving.client.inbox().items, late(forgiving)) == ([], (0, 0, 0))


def test_a_step_hears_only_of_what_there_is():
    with pytest.raises(InvalidInput, match="undo, review, result"):
        Receiver(writing(), on="pause")
    with pytest.raises(InvalidInput, match="for post steps"):
        writing().step(lambda: "", name="early", on="undo")


def save(fleet, number, **more):
    policy = more.pop("policy", None)
    input = {"number": number, **more}
    return fleet.client.submit("saved", input, key="k", on_change="restart", policy=policy)


def stored(fleet):
    return [int(number) for (number,) in fleet.ledger.lines("stored")]


def test_quick_saves_never_conflict_and_arrive_in_order(fleet):
    fleet.workers(2)
    for number in range(30):
        session = save(fleet, number, seconds=random.choice([0, 0.2]))
        if number % 3:
            until(lambda: fleet.ledger.lines("sending", number))  # noqa: B023
    assert session.wait(60).delivered
    assert stored(fleet) == sorted(stored(fleet))
    assert (len(stored(fleet)) >= 20, stored(fleet)[-1]) == (True, 29)


@pytest.mark.parametrize("policy", [None, {"timeout": 0.3}])
@pytest.mark.long
def test_a_newer_result_waits_for_an_older_that_outlasts_its_lease_or_its_timeout(fleet, policy):
    fleet.set(lease_seconds=2)
    fleet.worker()
    old = save(fleet, 1, hangs=True, policy=policy)
    until(lambda: old.get().post_errors if policy else fleet.ledger.lines("sending"))
    new = save(fleet, 2)
    with pytest.raises(TimeoutError):
        new.wait(3)
    (fleet.folder / "go").touch()
    assert new.wait(60).delivered
    assert stored(fleet) == [1, 2]
