import asyncio
import itertools
import json
import re

import pytest

from redraft import Job, judge
from redraft.client.blocking import wait_for
from redraft.llm.gateway import Gateway
from tests.support.batch_provider import MODELS, Batch, BatchProvider, Call
from tests.support.model_server import DROP, Failure
from tests.support.scripted import state

BATCH = {"delivery": "batch"}
VERDICT = json.dumps({"issues": [], "grade": "excellent", "score": 1})
every_provider = pytest.mark.parametrize("kind", MODELS)


def number(call):
    return int(re.search(r"row (\d+)", call.text)[1])


def answer(call):
    """Odd rows need a second attempt."""
    if "You judge" in call.text:
        return VERDICT
    return f"{'cat' if number(call) % 2 == 0 or 'Give only' in call.text else 'dog'} for row {number(call)}"


@pytest.fixture
def provider(monkeypatch):
    with BatchProvider() as server:
        server.reply = answer
        for name, value in server.env.items():
            monkeypatch.setenv(name, value)
        yield server
        server.shutdown()


@pytest.fixture
def kind():
    return "openai"


@pytest.fixture
def worker(new_harness, provider, kind):
    harness = new_harness(model=MODELS[kind], raise_errors=False)
    harness.model = Gateway(harness.settings)
    return harness


def rows(count, **more):
    return [{"id": n, "prompt": f"row {n}", "contains": "cat"} | more for n in range(count)]


def submit(worker, rows, policy=BATCH, **terms):
    return worker.client.submit_batch("generate", rows, name="rows", policy=policy, **terms)


def sent(worker, provider, rows, **terms):
    """A batch whose first round is at the provider, and stays there."""
    provider.holds = True
    batch = submit(worker, rows, **terms)
    wait_until(worker, lambda: batch.status().at_provider)
    return batch


def wait_until(worker, condition, step=1):
    for _ in range(100):
        worker.advance(step)
        if condition():
            return
    raise AssertionError("It never happened.")


def finish(worker, provider, batch, count):
    provider.holds = False
    worker.drain()
    status = batch.status()
    assert (status.state, status.counts["passed"], status.at_provider) == ("done", count, [])
    assert provider.billed_twice == []
    assert status.spent_cost == pytest.approx(provider.bill)


def change_key(worker, monkeypatch, key):
    for name in ("OPENAI_API_KEY", "ANTHROPIC_API_KEY", "GOOGLE_API_KEY"):
        monkeypatch.setenv(name, key)
    wait_for(worker.model.close())
    worker.model = Gateway(worker.settings)


@every_provider
def test_each_round_is_one_provider_batch_at_half_price_and_a_rerun_pays_nothing(
    worker, provider, kind
):
    count = 44 if kind == "openai" else 4  # more than the first wave
    given = rows(count, rubric="Plain.")
    given[0]["prompt"] += " a\u2028b <|im_start|> é"
    batch = submit(worker, given, budget_cost=5)
    finish(worker, provider, batch, count)
    assert provider.sizes == [count, *[count / 2] * 3]
    assert all(call.half_price for call in provider.billed)
    second = list(batch.results())[1]
    assert (second.output, second.usage.calls) == ("cat for row 1", 3)
    assert [attempt.usage.calls for attempt in second.attempts] == [1, 2]
    assert submit(worker, given, policy={}).submitted.kept == count
    worker.drain()
    assert len(provider.billed) == 2.5 * count


def test_a_waiting_row_says_so_keeps_its_hold_does_not_age_and_is_polled_ever_less(
    worker, provider
):
    batch = sent(worker, provider, rows(4), policy=BATCH | {"max_age": 60}, budget_cost=1)
    [there] = batch.status().at_provider
    assert (there.id, there.model, there.calls) == (provider.latest.id, MODELS["openai"], 4)
    assert worker.client.overview().at_provider == [there]
    assert {state(result) for result in batch.results()} == {("waiting", "at_provider")}
    held = int(worker.db.hget(f"{worker.prefix}batch:{batch.id}", "held_cost")) / 1e9
    assert 4 * 2048 * 0.3e-6 < held < 4 * 2048 * 0.33e-6
    worker.advance(2)
    assert provider.latest.polls == 1
    for _ in range(60):
        worker.advance(60)
    assert 15 < provider.latest.polls < 30
    finish(worker, provider, batch, 4)


def test_candidates_scorers_and_parallel_calls_wait_together(worker, provider):
    async def write(input: int, ctx) -> str:
        asked = (f"row 0, {part} of {ctx.candidate}" for part in "ab")
        parts = await asyncio.gather(*(ctx.chat(each, history=False) for each in asked))
        return f"{parts} {ctx.candidate}"

    job = Job(write)
    job.scorer(judge("Plain."), name="plain")
    job.scorer(judge("Short."), name="short")
    result = worker.run(job, 1, policy=BATCH | {"candidates": 3})
    assert (result.passed, provider.sizes, provider.billed_twice) == (True, [6, 6], [])


def test_a_reply_that_is_blamed_for_an_error_is_asked_for_anew(worker, provider):
    replies = iter(["not a number", "7"])
    provider.reply = lambda call: next(replies)

    def write(input: int, ctx) -> int:
        return int(ctx.chat("A number?"))

    assert worker.run(Job(write), 1, policy=BATCH).output == 7


def test_a_budget_far_below_the_upper_bounds_is_used_in_a_few_waves(worker, provider):
    provider.reply = lambda call: (
        f"cat {number(call)}" + " word" * (200 if number(call) == 150 else 30)
    )
    budget = 200 * 2048 * 0.3e-6 / 40
    batch = submit(worker, rows(200), budget_cost=budget)
    worker.drain()
    assert batch.status().counts["passed"] == 200
    assert budget * 0.6 < provider.bill <= budget
    assert len(provider.sizes) < 16
    assert [number(Call("", "", {"input": text})) for text in provider.billed_twice] == [150]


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


def test_a_rerun_keeps_the_calls_that_it_does_not_touch(worker, provider):
    given = rows(6, contains="row")
    batch = sent(worker, provider, given)
    given[1]["prompt"] = "row 11"
    given[2]["max_words"] = 9
    submit(worker, given, policy={"delivery": "now"})
    finish(worker, provider, batch, 6)
    assert [(number(call)) for call in provider.billed if not call.half_price] == [11]
    assert list(batch.results())[1].output.endswith("row 11")


@pytest.mark.parametrize(("change", "judged"), [({"max_words": 9}, 3), ({"rubric": "Short."}, 6)])
def test_a_judges_call_is_kept_if_the_new_checks_would_make_the_same(
    worker, provider, change, judged
):
    given = rows(3, contains="row", rubric="Plain.")
    batch = sent(worker, provider, given)
    provider.end(provider.latest)
    wait_until(worker, lambda: len(provider.sizes) == 2)
    provider.end(provider.latest)
    submit(worker, [row | change for row in given])
    finish(worker, provider, batch, 3)
    assert sum("You judge" in call.text for call in provider.billed) == judged


@pytest.mark.parametrize(
    ("then", "model"), [("openai:gpt-5-mini", "gpt-5-mini"), ("openai:gpt-4o-mini", "gpt-4o-mini")]
)
def test_a_reply_is_used_only_while_its_model_is_in_the_pool(worker, provider, then, model):
    policy = BATCH | {"ladder": "learned", "models": ["openai:gpt-4o-mini"]}
    batch = sent(worker, provider, rows(2, contains="row"), policy=policy)
    submit(worker, rows(2, contains="row"), policy=policy | {"models": [then], "delivery": "now"})
    provider.holds = False
    worker.drain()
    assert {result.attempts[0].model for result in batch.results()} == {then}
    assert [call.model for call in provider.billed][2:] == [model] * 2 * (model != "gpt-4o-mini")


def test_a_bad_rung_that_is_added_later_loses_no_reply(worker, provider):
    ladder = ["openai:gpt-4o-mini", "openai-chat:gpt-4o"]
    batch = sent(worker, provider, rows(4), policy=BATCH | {"models": ladder[:1]})
    submit(worker, rows(4), policy=BATCH | {"models": ladder})
    provider.holds = False
    worker.drain()
    assert batch.status().reason == "bad_model"
    finish(worker, provider, submit(worker, rows(4), policy=BATCH | {"models": ladder[:1]}), 4)


def test_replies_that_a_paused_batch_had_not_read_outlast_its_deadline(worker, provider):
    batch = sent(worker, provider, rows(4), deadline=3600)
    batch.pause()
    provider.end(provider.latest)
    wait_until(worker, lambda: batch.status().state == "done", step=600)
    finish(worker, provider, submit(worker, rows(4)), 4)


def test_calls_that_were_not_sent_follow_a_rerun_to_another_delivery(worker, provider):
    submit(worker, rows(4))
    worker.advance(0)
    finish(worker, provider, submit(worker, rows(4), policy={"delivery": "now"}), 4)
    assert provider.sizes == []


def test_parallel_calls_that_change_with_each_replay_are_not_paid_for_without_end(worker, provider):
    serial = itertools.count()

    async def write(input: int, ctx) -> str:
        return str(await asyncio.gather(*(ctx.chat(f"row {next(serial)}") for _ in "ab")))

    result = worker.run(Job(write), 1, policy=BATCH)
    assert (*state(result), provider.sizes) == ("failed", "job_failed", [2, 2])
    assert "ctx.step" in result.error


def test_rows_that_fail_a_round_before_the_others_pass_do_not_trip_the_breaker(worker, provider):
    provider.reply = lambda call: Failure(400) if number(call) < 22 else answer(call)
    finish(worker, provider, submit(worker, rows(50, contains="row", rubric="Plain.")), 28)


@pytest.mark.parametrize("slow_to_cancel", [False, True])
def test_the_last_rounds_go_live_in_time_for_a_deadline(worker, provider, slow_to_cancel):
    provider.slow_to_cancel = slow_to_cancel
    batch = sent(worker, provider, rows(6), deadline=4 * 3600, budget_cost=1)
    provider.run(provider.latest.calls[0])
    worker.advance(2.9 * 3600)
    assert provider.latest.state == "in_progress"
    wait_until(worker, lambda: batch.status().state == "done", step=60)
    assert batch.status().counts["passed"] == 6
    assert len(provider.billed_twice) == slow_to_cancel
    provider.end(provider.latest, "cancelled", after=0)
    worker.drain()
    assert batch.status().spent_cost == pytest.approx(provider.bill)


def test_a_model_that_only_thinks_is_asked_again_with_more_room(worker, provider):
    provider.reply = lambda call: "<think>" + "hm " * 3000 + "</think> cat"
    assert worker.run("generate", rows(1)[0], policy=BATCH).output == "cat"
    assert [call.limit for call in provider.billed] == [2048, 8192]


def test_a_schema_that_the_model_rejects_is_left_out_of_the_next_batch(worker, provider):
    rejection = Failure(400, "invalid_request_error", "Invalid schema for response_format.")
    provider.reply = lambda call: (
        rejection if "json_schema" in json.dumps(call.body) else '{"a": 1}'
    )
    row = {"prompt": "An object.", "json_schema": {"type": "object"}}
    assert worker.run("generate", row, policy=BATCH).passed
    assert provider.sizes == [1, 1]


def test_a_ladder_is_learned_in_rounds(worker, provider):
    serial = itertools.count()
    provider.reply = lambda call: (
        f"{'cat' if call.model == 'gpt-4o' or number(call) % 4 else 'dog'} {next(serial)}"
    )
    pool = {"models": ["openai:gpt-4o", "openai:gpt-4o-mini"], "ladder": "learned"}
    batch = submit(worker, rows(40), policy=BATCH | pool | {"max_attempts": 6})
    worker.drain()
    assert (provider.sizes[0], provider.billed[0].model) == (40, "gpt-4o-mini")
    assert batch.status().counts["passed"] >= 38
    assert sum(call.model == "gpt-4o" for call in provider.billed) <= 10


def test_flex_asks_for_its_tier_and_is_billed_in_it(worker, provider):
    policy = {"delivery": "flex", "models": ["openai:gpt-5-mini"]}
    result = worker.run("generate", rows(1, rubric="")[0], policy=policy)
    assert [call.body["service_tier"] for call in provider.billed] == ["flex"]
    assert result.usage.cost == pytest.approx(provider.bill)


@pytest.mark.parametrize(
    ("delivery", "models", "judged_by"),
    [
        ("batch", ["openai:gpt-4o-mini", "openai-chat:gpt-4o"], None),
        ("batch", ["openai:gpt-4o-mini"], "local:nothing"),
        ("flex", ["openai:gpt-5-mini", "anthropic:claude-haiku-4-5"], "openai:gpt-5-mini"),
        ("flex", ["openai:gpt-5-mini"], None),
    ],
)
def test_a_rung_or_a_judge_without_the_delivery_is_refused_before_anything_is_paid(
    worker, provider, delivery, models, judged_by
):
    async def write(input: int, ctx) -> str:
        return await ctx.chat("row 1")

    job = Job(write)
    job.scorer(judge("Plain.", model=judged_by))
    result = worker.run(job, 1, policy={"delivery": delivery, "models": models})
    assert (*state(result), provider.billed) == ("failed", "bad_model", [])
    assert re.search("has no (batch API|flex tier)", result.error)
