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


def test_a_refused_key_pauses_a_batch_with_its_calls_kept_and_fails_a_single(worker, provider):
    provider.on_create = lambda batch: Failure(401, "invalid_api_key", "Incorrect API key.")
    assert state(worker.run("generate", rows(1)[0], policy=BATCH)) == ("failed", "bad_key")
    batch = submit(worker, rows(4))
    wait_until(worker, lambda: batch.status().reason == "bad_key")
    provider.on_create = lambda batch: None
    batch.resume()
    finish(worker, provider, batch, 4)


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
