import asyncio

import pytest

from redraft import Checks, Job, Policy, RetryLater
from redraft.batches.options import BatchOptions
from redraft.core.ids import draft_key
from tests.support.scripted import failing, scoring, state


def test_relax_is_exact_at_the_boundary_and_each_attempt_records_its_bar(harness):
    result = harness.run(scoring(0.1, 0.1, 0.7, relax={}), None)
    assert result.passed
    assert [attempt.threshold for attempt in result.attempts] == [0.8, 0.75, 0.7]


def test_an_earlier_draft_passes_once_the_bar_comes_down_to_it(harness):
    result = harness.run(scoring(0.76, 0.2, relax={}), None)
    assert (result.status, result.output, result.best_attempt) == ("passed", "draft 1", 1)


def test_a_plateau_stops_early(harness):
    result = harness.run(scoring(0.3, 0.5, 0.51, 1, max_attempts=9, plateau={}), None)
    assert (*state(result), result.output, result.attempts_exhausted) == (
        "exhausted",
        "plateau",
        "draft 3",
        False,
    )


@pytest.mark.parametrize(
    ("scores", "ends"),
    [((0.3, 0.4, 0.1), ("paused", "review")), ((0.6, 0.1, 0.1), ("exhausted", "max_attempts"))],
)
def test_review_goes_by_the_best_score_not_the_last(harness, scores, ends):
    assert state(harness.run(scoring(*scores, review_below=0.5), None)) == ends


def test_candidates_run_side_by_side_and_the_best_one_counts(forgiving, app):
    together = asyncio.Barrier(4)

    @app.job(policy=Policy(candidates=4, timeout=10))
    async def many(input, ctx) -> float:
        await together.wait()
        return [0.3, 0.9, 0.95, None][ctx.candidate] * 1  # the last candidate raises

    many.scorer(lambda input, draft: 1 / 0 if draft == 0.95 else draft)
    result = forgiving.run(many, None)
    assert (result.status, result.output, len(result.attempts)) == ("passed", 0.9, 1)


def test_a_candidate_that_hangs_or_waits_does_not_lose_the_others(forgiving, app, time_out):
    started, later = [], failing(1, RetryLater())

    async def hang():
        time_out(after=draft_key(0))
        await asyncio.Event().wait()

    @app.job(policy=Policy(candidates=3))
    async def many(input, ctx):
        started.append(ctx.candidate)
        await {1: later, 2: hang}.get(ctx.candidate, failing(0))()
        return ctx.candidate

    assert forgiving.run(many, None).passed
    assert started.count(0) == 1


def test_later_attempts_climb_the_ladder_and_the_judge_stays(harness):
    harness.model.default = lambda r: (
        {"issues": [], "score": 0} if r.schema else f"draft {len(harness.model.requests)}"
    )
    result = harness.run(
        "generate", {"prompt": "p", "rubric": "r"}, policy={"models": ["small", "large"]}
    )
    assert [attempt.model for attempt in result.attempts] == ["small", "large", "large"]
    assert {request.model for request in harness.model.requests if request.schema} == {"scripted"}


def test_max_age_bounds_a_session_and_it_keeps_its_best_draft(harness):
    result = harness.run(
        scoring(*[0.5] * 9, max_attempts=9, max_age=100, backoff={"initial": 60}), None
    )
    assert (*state(result), result.output, len(result.attempts)) == (
        "expired",
        "max_age",
        "draft 1",
        2,
    )
    assert (result.updated_at - result.created_at).total_seconds() == pytest.approx(100, abs=10)


def test_max_age_ends_an_endless_outage(harness):
    result = harness.run(
        Job(failing(10**6, RetryLater()), name="job"), None, policy={"max_age": 600}
    )
    assert state(result) == ("expired", "max_age")


def test_time_in_the_queue_or_with_a_person_does_not_age_a_session(harness, app):
    @app.job(policy=Policy(max_age=60, stale_after=60, review_below=1, max_attempts=1))
    async def patient(input, ctx):
        return await ctx.ask("Well?")

    patient.scorer(lambda input, draft: draft == "second")
    harness.include(patient)
    session = harness.client.submit(patient, None)
    harness.advance(10**6)
    for answer in ("first", "second"):
        harness.advance(10**6)
        harness.client.answer(session.id, session.get().question.id, answer)
        harness.advance(10**6)
        harness.advance(10**6)
        if answer == "first":
            harness.client.retry(session.id)
    assert session.get().passed


def test_time_in_a_paused_batch_or_behind_the_rate_limit_does_not_age_a_session(new_harness):
    harness = new_harness(rate_limits={"*": {"requests_per_minute": 0.5}})
    harness.model.default = lambda request: (
        f"{'cat' * ('Use the word' in request.messages[0].content)}!"
    )
    rows = [{"id": n, "prompt": "p", "contains": "cat"} for n in range(3)]
    batch = harness.client.submit_batch("generate", rows, policy={"max_age": 30})
    harness.advance(0)
    batch.pause()
    harness.advance(10**6)
    batch.resume()
    harness.drain()
    assert batch.status().counts["passed"] == 3


def test_a_changed_input_restarts_and_the_old_pass_cannot_commit(harness, app):
    @app.job
    def changing(input: str, ctx) -> str:
        if (input, ctx.attempt) == ("old", 2):
            harness.client.submit("changing", "new", key="k", on_change="restart")
        return (
            f"{input} {ctx.attempt} {len(ctx.history)} {ctx.best}"
            if input == "new"
            else f"old {ctx.attempt}"
        )

    changing.scorer(lambda input, draft: 0.7 if draft == "old 1" else 1)
    result = harness.run(changing, "old", key="k")
    assert (result.input, result.output, len(result.attempts)) == ("new", "new 1 0 None", 1)


@pytest.mark.parametrize(
    ("model", "name"),
    [
        *((Policy, name) for name in ("max_attempts", "threshold", "max_cost", "temperature")),
        *((BatchOptions, name) for name in ("budget_tokens", "deadline", "target", "sample")),
        *((Checks, name) for name in ("max_words", "items", "unique")),
    ],
)
def test_true_is_no_number(model, name):
    with pytest.raises(ValueError, match="not true or false"):
        model.model_validate({name: True})
