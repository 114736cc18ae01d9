import json

import pytest

from tests.support.batch_calls import Batch, Call
from tests.support.batch_provider import MODELS
from tests.support.delivery import (
    BATCH,
    answer,
    change_key,
    every_provider,
    finish,
    number,
    rows,
    sent,
    submit,
    wait_until,
)
from tests.support.model_server import DROP, Failure
from tests.support.scripted import state
from tests.support.storage import empty_redis


@every_provider
def test_what_an_expired_batch_finished_is_kept_and_the_rest_goes_again(worker, provider):
    batch = sent(worker, provider, [{"id": n, "prompt": f"row {n} \u2028 x"} for n in range(6)])
    provider.end(provider.latest, "expired", after=2)
    wait_until(worker, lambda: len(provider.sizes) == 2)
    provider.end(provider.latest, "expired", after=0)
    finish(worker, provider, batch, 6)
    assert provider.sizes == [6, 4, 4]


@every_provider
def test_a_rejected_call_fails_its_row_and_one_that_stumbles_goes_again(worker, provider):
    stumbles = iter([Failure(500)])

    def reply(call):
        failures = {0: Failure(400, "invalid_request_error", "Not this."), 2: Failure(500)}
        return failures.get(number(call)) or (number(call) == 4 and next(stumbles, None)) or "cat"

    provider.reply = reply
    batch = submit(worker, rows(6))
    worker.drain()
    rejected, _, hopeless, *others = batch.results()
    assert (*state(rejected), "Not this." in rejected.error) == ("failed", "bad_request", True)
    assert (*state(hopeless), "5 batches" in hopeless.error) == ("failed", "max_errors", True)
    assert all(result.passed for result in others)
    assert provider.sizes == [6, 2, 1, 1, 1]


def test_one_bad_line_that_fails_a_whole_batch_fails_only_its_own_row(worker, provider):
    batch = sent(worker, provider, rows(4, contains="row"), policy=BATCH | {"max_errors": 1})
    provider.latest.errors = [{"code": "invalid_request", "message": "Bad line.", "line": 3}]
    culprit = number(provider.latest.calls[2])
    provider.end(provider.latest, "failed", after=0)
    finish(worker, provider, batch, 3)
    assert state(list(batch.results())[culprit]) == ("failed", "bad_request")


@pytest.mark.parametrize("kind", ["openai", "anthropic"])
def test_a_round_too_large_for_the_queue_is_sent_in_parts(worker, provider, kind):
    def limited(batch):
        waiting = sum(len(b.calls) for b in provider.batches.values() if b.state == "in_progress")
        if waiting + len(batch.calls) <= 12:
            return None
        if kind == "anthropic":
            return Failure(429, message="Too many requests are waiting.")
        batch.errors = [
            {"code": "token_limit_exceeded", "message": "Enqueued token limit reached."}
        ]
        return provider.end(batch, "failed", after=0)

    provider.on_create = limited
    finish(worker, provider, submit(worker, rows(40), policy=BATCH | {"max_errors": 1}), 40)
    assert len(provider.sizes) < 12


@every_provider
@pytest.mark.parametrize("fate", [DROP, Failure(503)], ids=["made", "not_made"])
def test_an_upload_that_got_no_answer_is_looked_for_before_it_is_sent_again(
    worker, provider, kind, fate
):
    fates = iter([fate])
    provider.on_create = lambda batch: next(fates, None)
    id = {"openai": "batch_0", "anthropic": "msgbatch_0", "google": "batches/0"}[kind]
    model = MODELS[kind].partition(":")[2]
    others = [Call(f"c{n}", model, {"input": "x", "max_tokens": 9}, outcome="x") for n in range(4)]
    provider.batches[id] = Batch(id, "ours", others)
    finish(worker, provider, submit(worker, rows(4, contains="row")), 4)
    assert provider.sizes == [4, 4]


@every_provider
def test_a_cancel_reaches_the_provider_and_what_had_run_is_billed(worker, provider):
    batch = sent(worker, provider, rows(6))
    provider.run(provider.latest.calls[0])
    assert batch.cancel().counts["cancelled"] == 6
    worker.advance(0)
    assert provider.latest.state == "cancelled"
    worker.drain()
    status = batch.status()
    assert (status.usage.calls, status.at_provider) == (1, [])
    assert status.spent_cost == pytest.approx(provider.bill)
    submit(worker, rows(6))
    finish(worker, provider, batch, 6)


def test_calls_that_nobody_waits_for_are_not_sent_and_a_purge_cancels(worker, provider):
    first, second = (worker.client.submit("generate", row, policy=BATCH) for row in rows(2))
    worker.advance(0)
    first.cancel()
    worker.drain()
    assert (provider.sizes, second.get().passed) == ([1, 1], True)
    sent(worker, provider, rows(3)).purge(force=True)
    worker.drain()
    assert provider.latest.state == "cancelled"
    assert not worker.db.keys(f"{worker.prefix}batch:*")


@every_provider
def test_a_cancel_at_the_provider_pauses_the_batch(worker, provider):
    batch = sent(worker, provider, rows(6, contains="row"))
    provider.end(provider.latest, "cancelled", after=2)
    worker.drain()
    assert "was cancelled at the provider" in batch.status().message
    assert provider.sizes == [6]
    batch.resume()
    finish(worker, provider, batch, 6)
    assert provider.sizes == [6, 4]


@every_provider
def test_another_accounts_key_pauses_and_loses_nothing(worker, provider, monkeypatch):
    batch = sent(worker, provider, rows(4))
    change_key(worker, monkeypatch, "theirs-1")
    wait_until(worker, lambda: batch.status().state == "paused")
    status = batch.status()
    assert (status.reason, provider.latest.id in status.message) == ("bad_key", True)
    change_key(worker, monkeypatch, "ours-2")
    batch.resume()
    finish(worker, provider, batch, 4)


def test_a_batch_that_is_out_of_reach_is_written_off_by_a_cancel(worker, provider, monkeypatch):
    batch = sent(worker, provider, rows(4, contains="row"))
    change_key(worker, monkeypatch, "theirs-1")
    wait_until(worker, lambda: batch.status().state == "paused")
    batch.cancel()
    provider.holds = False
    submit(worker, rows(4, contains="row"))
    worker.drain()
    assert (batch.status().usage.lost_calls, batch.status().counts["passed"]) == (4, 4)


def test_a_refused_key_pauses_a_batch_with_its_calls_kept_and_a_single_waits(worker, provider):
    provider.on_create = lambda batch: Failure(401, "invalid_api_key", "Incorrect API key.")
    single = worker.client.submit("generate", rows(9)[8], policy=BATCH)
    batch = submit(worker, rows(4))
    wait_until(worker, lambda: batch.status().reason == "bad_key")
    provider.on_create = lambda batch: None
    batch.resume()
    worker.drain()
    assert single.get().passed and batch.status().counts["passed"] == 4


def test_rows_that_fail_a_round_before_the_others_pass_do_not_trip_the_breaker(worker, provider):
    provider.reply = lambda call: Failure(400) if number(call) < 22 else answer(call)
    finish(worker, provider, submit(worker, rows(50, contains="row", rubric="Plain.")), 28)


def test_a_schema_that_the_model_rejects_is_left_out_of_the_next_batch(worker, provider):
    rejection = Failure(400, "invalid_request_error", "Invalid schema for response_format.")
    provider.reply = lambda call: (
        rejection if "json_schema" in json.dumps(call.body) else '{"a": 1}'
    )
    row = {"prompt": "An object.", "json_schema": {"type": "object"}}
    assert worker.run("generate", row, policy=BATCH).passed
    assert provider.sizes == [1, 1]


@pytest.mark.parametrize("ending", ["failed", "cancelled"])
@pytest.mark.parametrize("file", [None, "not json"], ids=["deleted", "garbled"])
def test_another_tools_batch_holds_up_nothing_and_is_left_alone(worker, provider, ending, file):
    fates = iter([Failure(503)])
    provider.on_create = lambda batch: next(fates, None)
    others = [Call(f"c{n}", "gpt-4o-mini", {}) for n in range(4)]
    provider.batches["batch_0"] = Batch("batch_0", "ours", others, "file-0", ending)
    provider.files |= {"file-0": file} if file else {}
    finish(worker, provider, submit(worker, rows(4, contains="row")), 4)
    touched = [each for each in provider.asked if each.endswith(("file-0", "batch_0/cancel"))]
    assert touched == [] and ("GET /v1/batches/batch_0" in provider.asked) == (ending != "failed")


def fail_whole(provider, batch, **error):
    batch.errors = [error]
    provider.end(batch, "failed", after=0)


def test_a_call_that_is_larger_than_the_whole_queue_fails_and_the_others_go(worker, provider):
    said = "Enqueued token limit reached for gpt-4o-mini. Limit: 500 enqueued tokens."

    def limited(batch):
        if sum(len(call.text.split()) for call in batch.calls) > 500:
            fail_whole(provider, batch, code="token_limit_exceeded", message=said)

    provider.on_create, given = limited, rows(5, contains="row")
    given[2]["prompt"] += " long" * 600
    batch = submit(worker, given)
    finish(worker, provider, batch, 4)
    result = list(batch.results())[2]
    assert (*state(result), "Limit: 500" in result.error) == ("failed", "bad_request", True)
    assert len(provider.sizes) < 12


def test_a_small_call_waits_for_a_queue_that_others_have_filled(worker, provider):
    said = "Enqueued token limit reached for gpt-4o-mini. Limit: 90,000 enqueued tokens."
    provider.on_create = lambda batch: (
        fail_whole(provider, batch, code="token_limit_exceeded", message=said)
        if len(provider.sizes) < 9
        else None
    )
    finish(worker, provider, submit(worker, rows(1)), 1)


ERRORS = {"openai": {"code": "invalid_request", "line": None}, "google": {"code": 3}}


@pytest.mark.parametrize("kind", ERRORS)
def test_a_failure_that_names_no_call_fails_no_row_and_its_reason_is_shown(worker, provider, kind):
    provider.on_create = lambda batch: fail_whole(
        provider, batch, message="Region closed.", **ERRORS[kind]
    )
    batch = submit(worker, rows(8))
    worker.drain()
    status = batch.status()
    assert (status.state, status.active, "Region closed." in status.message) == ("paused", 8, True)
    provider.on_create = lambda batch: None
    batch.resume()
    finish(worker, provider, batch, 8)


@pytest.mark.parametrize("kind", ERRORS)
def test_the_one_call_that_makes_every_batch_fail_is_found(worker, provider, kind):
    def check(batch):
        if any(number(call) == 5 for call in batch.calls):
            fail_whole(provider, batch, message="Bad input.", **ERRORS[kind])

    provider.on_create = check
    batch = submit(worker, rows(16, contains="row"))
    finish(worker, provider, batch, 15)
    assert state(list(batch.results())[5]) == ("failed", "bad_request")


@pytest.mark.parametrize("kind", ["google"])
def test_a_gemini_job_that_fails_for_an_empty_account_pauses_at_once(worker, provider):
    said = "Your prepayment credits are depleted."
    provider.on_create = lambda batch: fail_whole(provider, batch, code=8, message=said)
    batch = submit(worker, rows(3))
    worker.drain()
    assert (batch.status().reason, said in batch.status().message, provider.sizes) == (
        "quota",
        True,
        [3],
    )


@pytest.mark.parametrize("kind", ["google"])
def test_a_redirect_of_the_download_is_followed(worker, provider):
    provider.redirects = True
    finish(worker, provider, submit(worker, rows(2)), 2)


def test_calls_at_a_provider_are_collected_after_redis_is_emptied(worker, provider):
    provider.holds = True
    rows = [{"id": n, "prompt": f"row {n}"} for n in range(4)]
    batch = worker.client.submit_batch(
        "generate", rows, policy={"delivery": "batch"}, budget_cost=1
    )
    for _ in range(5):
        worker.advance(10)
    reserved = batch.status().reserved_cost
    empty_redis(worker)
    assert (provider.sizes, batch.status().reserved_cost) == ([4], reserved)
    provider.holds = False
    worker.drain()
    status = batch.status()
    assert (status.counts["passed"], provider.sizes, status.reserved_cost) == (4, [4], 0)
    assert worker.client.spend()[0].cost == status.spent_cost == pytest.approx(provider.bill)
    assert worker.client.history(kind="call")[0].prompt[-1].content.startswith("row ")
