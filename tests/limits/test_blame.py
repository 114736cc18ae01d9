"""A fault of the server or the account fails no row, and a fault of one row stops no other."""

import threading
import time
from collections import Counter

import pytest

from redraft import App, Job
from redraft.engine import chat as canary
from tests.support.basics import new_namespace
from tests.support.marks import long
from tests.support.model_server import DROP, Failure, Raw, last_prompt
from tests.support.scripted import state

pytestmark = pytest.mark.usefixtures("either_client")
CANARY = "Say OK."


@pytest.fixture
def served(new_harness, model):
    return new_harness(model="m", base_url=model.url, max_output_tokens=50)


def rows(count):
    return [{"id": n, "prompt": f"row {n}"} for n in range(count)]


def counts(batch):
    return {status.value: n for status, n in batch.status().counts.items() if n}


def failing_after(served, answers, fault, seconds):
    """Answers so many calls, then gives the fault to every call for a time."""
    answered, lock = [], threading.Lock()

    def reply(body):
        with lock:
            if len(answered) >= answers and served._clock.offset < seconds:
                return fault
            answered.append(last_prompt(body))
            return "A cat."

    return reply, answered


GENERAL = {
    "500": Failure(500),
    "dropped": DROP,
    "key": Failure(401),
    "credit": Failure(429, "insufficient_quota"),
    "403 in new words": Failure(403, message="This workspace is on hold."),
    "400 in new words": Failure(400, message="This workspace is on hold."),
}


@pytest.mark.parametrize("fault", GENERAL)
@pytest.mark.parametrize(("left", "seconds"), [(3, 30), *long((1, 200), (12, 700))])
def test_a_fault_of_all_calls_fails_none_of_a_batchs_last_rows(served, model, fault, left, seconds):
    model.reply, answered = failing_after(served, 20 - left, GENERAL[fault], seconds)
    batch = served.client.submit_batch("generate", rows(20), first_wave=4)
    served.drain()
    assert counts(batch) == {"passed": 20} and served._clock.offset < seconds + 30
    assert max(Counter(each for each in answered if each != CANARY).values()) == 1


def test_two_seconds_of_a_refused_key_fail_no_single_session(served, model):
    model.reply, answered = failing_after(served, 0, Failure(401), 2)
    sessions = [served.client.submit("generate", {"prompt": f"row {n}"}) for n in range(30)]
    served.drain()
    assert all(each.get().passed for each in sessions) and len(answered) == 30


def test_a_server_that_hangs_fails_no_session(served, model, time_out, monkeypatch):
    def reply(body):
        if len(model.requests) > 12:
            return "A cat."
        if last_prompt(body) != CANARY:
            time_out()
        return model.hang(body)

    monkeypatch.setattr(canary, "_CANARY_SECONDS", 0.1)
    model.reply = reply
    assert served.run("generate", {"prompt": "Go."}).passed


@pytest.mark.parametrize(
    ("fault", "reason", "seconds"),
    [
        (Raw(403, {"error": "Content violates usage guidelines."}), "bad_request", 1),
        (Failure(403, message="Policy P7 forbids this."), "bad_request", 25),
        (Failure(404, message="The picture was not found."), "bad_request", 25),
        (Failure(400, message="Policy P7 forbids this."), "bad_request", 1),
        (Failure(500), "max_errors", 100),
    ],
    ids=["named", "403", "404", "400", "500"],
)
@pytest.mark.parametrize("bad", [{3, 9, 15}, *long({0}, {19})], ids=["some", "first", "last"])
def test_a_fault_of_one_row_ends_that_row_and_pauses_nothing(
    served, model, fault, reason, seconds, bad
):
    model.reply = lambda body: fault if last_prompt(body) in {f"row {n}" for n in bad} else "A cat."
    batch = served.client.submit_batch("generate", rows(20), first_wave=4)
    served.drain()
    assert (batch.status().reason, counts(batch)["passed"]) == (None, 20 - len(bad))
    assert {state(each) for each in batch.results() if not each.passed} == {("failed", reason)}
    assert served._clock.offset < seconds


def test_a_lone_session_that_crashes_the_server_ends_and_its_canaries_are_counted(served, model):
    model.reply = lambda body: "OK" if last_prompt(body) == CANARY else Failure(500)
    result = served.run("generate", {"prompt": "Go."})
    assert (*state(result), result.usage.tokens) == ("failed", "max_errors", model.tokens)
    assert 0 < model.tokens < 20 and 60 < served._clock.offset < 100


@pytest.mark.parametrize("words", ["Context size has been exceeded.", "The decoder gave up."])
def test_rows_that_fail_only_beside_others_all_pass(served, model, words):
    def reply(body):
        time.sleep(0.03)
        return Failure(500, message=words) if model.in_flight > 2 else "A cat."

    model.reply = reply
    batch = served.client.submit_batch("generate", rows(24))
    served.drain()
    assert counts(batch) == {"passed": 24}


def test_a_row_that_does_not_fit_even_alone_fails(served, model):
    full = Failure(500, message="Context size has been exceeded.")
    model.reply = lambda body: full if last_prompt(body) == "row 2" else "A cat."
    batch = served.client.submit_batch("generate", rows(8))
    served.drain()
    [failed] = [each for each in batch.results() if not each.passed]
    assert (failed.key, failed.reason) == ("2", "bad_request") and "Context size" in failed.error


def test_a_batch_whose_account_stays_empty_pauses_before_its_rows_expire(served, model):
    model.script(Failure(429, "insufficient_quota"))
    batch = served.client.submit_batch("generate", rows(5), policy={"max_age": 600})
    served.drain()
    status = batch.status()
    assert (status.state, status.reason, status.active) == ("paused", "quota", 5)
    model.script("A cat.")
    batch.resume()
    served.drain()
    assert counts(batch) == {"passed": 5}


@pytest.mark.long
@pytest.mark.parametrize("either_client", ["direct", "sdk"], indirect=True)
def test_a_run_in_the_callers_process_stops_for_a_key_that_never_worked(shared_redis, model):
    model.script(Failure(401))
    app = App(shared_redis.url, namespace=new_namespace(), model="m", base_url=model.url)

    @app.job
    async def write(input, ctx):
        return await ctx.chat(f"row {input}")

    status = app.map(write, range(5), name="b", progress=False, timeout=60).status()
    assert (status.state, status.reason, status.active) == ("paused", "bad_key", 5)
    assert state(app.run(write, 7, key="k", timeout=60)) == ("failed", "bad_key")
    model.script("A cat.")
    assert app.run(write, 7, key="k", timeout=60).passed
    assert counts(app.map(write, range(5), name="b", progress=False, timeout=60)) == {"passed": 5}


def test_a_resubmit_goes_on_after_a_failure_that_was_not_the_sessions_own(served, model):
    def submit(key):
        asked = {"prompt": key, "contains": "cat"}
        return served.client.submit("generate", asked, key=key, policy={"max_age": 60})

    model.script("A dog.", Failure(503))
    submit("outage")
    served.drain()
    assert state(submit("outage").get())[0] == "queued"
    model.script("A cat.")
    served.drain()
    result = submit("outage").get()
    assert result.passed and [each.passed for each in result.attempts] == [False, True]

    model.script(Failure(400, "context_length_exceeded"), "A cat.")
    submit("too long")
    served.drain()
    assert state(submit("too long").get()) == ("failed", "bad_request")


def test_failed_single_sessions_are_retried_in_bulk(served, model):
    async def other(input, ctx):
        return await ctx.chat("Go.")

    model.script(Failure(400, "context_length_exceeded"))
    served.include(job := Job(other))
    client = served.client
    singles = [client.submit("generate", {"prompt": f"row {n}"}) for n in range(3)]
    of_acme = client.submit("generate", {"prompt": "Go."}, tenant="acme")
    of_other, batch = client.submit(job, None), client.submit_batch("generate", rows(2))
    served.drain()
    model.script("A cat.")
    assert (client.retry_failed(tenant="acme"), client.retry_failed(job="generate")) == (1, 3)
    served.drain()
    assert all(each.get().passed for each in (*singles, of_acme)) and not of_other.get().passed
    assert (client.retry_failed(), client.retry_failed(), counts(batch)) == (1, 0, {"failed": 2})
