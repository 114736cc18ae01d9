import asyncio
import itertools
import re
from pathlib import Path

import pytest

from redraft import Job, judge
from tests.support.batch_calls import Call
from tests.support.batch_provider import MODELS
from tests.support.delivery import (
    BATCH,
    every_provider,
    finish,
    number,
    rows,
    sent,
    submit,
    wait_until,
)
from tests.support.model_server import words
from tests.support.scripted import state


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
    provider.reply = lambda call: f"cat {number(call)} " + words(200 if number(call) == 150 else 30)
    budget = 200 * 2048 * 0.3e-6 / 40
    batch = submit(worker, rows(200), budget_cost=budget)
    worker.drain()
    assert batch.status().counts["passed"] == 200
    assert budget * 0.6 < provider.bill <= budget
    assert len(provider.sizes) < 16
    assert [number(Call("", "", {"input": text})) for text in provider.billed_twice] == [150]


def test_parallel_calls_that_change_with_each_replay_are_not_paid_for_without_end(worker, provider):
    serial = itertools.count()

    async def write(input: int, ctx) -> str:
        return str(await asyncio.gather(*(ctx.chat(f"row {next(serial)}") for _ in "ab")))

    result = worker.run(Job(write), 1, policy=BATCH)
    assert (*state(result), provider.sizes) == ("failed", "job_failed", [2, 2])
    assert "ctx.step" in result.error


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
    assert sum(each.usage.cost for each in batch.results()) == pytest.approx(provider.bill)


def test_a_model_that_only_thinks_is_asked_again_with_more_room(worker, provider):
    provider.reply = lambda call: "<think>" + "hm " * 3000 + "</think> cat"
    assert worker.run("generate", rows(1)[0], policy=BATCH).output == "cat"
    assert [call.limit for call in provider.billed] == [2048, 8192]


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


def test_each_stage_of_a_pipeline_is_a_round_at_half_price(worker, provider):
    provider.reply = lambda call: f"A cat for row {number(call)}."
    Path("pipe.toml").write_text(
        '[stages.a]\nprompt = "Write about row {id}."\n[stages.b]\nprompt = "Go on from: {a}"\n'
        'guards = false\n[stages.c]\nprompt = "Sum up row {id}: {a}"\nguards = false'
    )
    batch = worker.client.submit_batch("pipe.toml", [{"id": n} for n in range(60)], policy=BATCH)
    finish(worker, provider, batch, 60)
    assert provider.sizes == [60, 120] and all(call.half_price for call in provider.billed)
