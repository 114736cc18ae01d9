import asyncio
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import pytest
from pydantic import BaseModel, field_validator

from redraft import Conflict, InvalidInput, Job
from tests.support.scripted import failing, scoring, state

BRIEF = {"contains": ["cat", "dog"]}


class Even(BaseModel):
    number: int

    @field_validator("number")
    @classmethod
    def is_even(cls, number):
        assert number % 2 == 0, "it must be even"
        return number


def asking(**options):
    async def asks(input, ctx):
        return await ctx.ask("How many?", int, **options)

    return Job(asks)


def flags(result):
    return [
        name
        for name in ("passed", "can_retry", "attempts_exhausted", "is_best_so_far", "done")
        if getattr(result, name)
    ]


def test_a_caller_drives_the_attempts_and_the_flags_say_what_to_do(harness):
    first = harness.review("review", "a cat", key="k", input=BRIEF)
    assert (*state(first), first.feedback) == ("paused", "caller", 'Use the word "dog".')
    assert flags(first) == ["can_retry", "is_best_so_far"]
    assert len(harness.review("review", "a cat", key="k").attempts) == 1
    second = harness.review("review", "a cow", key="k")
    assert (flags(second), second.output) == (["can_retry"], "a cat")
    third = harness.review("review", "a cat and a dog", key="k", input=BRIEF)
    assert flags(third) == ["passed", "attempts_exhausted", "is_best_so_far", "done"]
    assert harness.review("review", "a cat and a dog", key="k") == third
    with pytest.raises(Conflict, match="rerun=True"):
        harness.review("review", "another", key="k")
    assert len(harness.review("review", "another", key="k", rerun=True).attempts) == 1


def test_review_works_with_any_jobs_scorers_and_never_runs_its_generator(harness, app):
    @app.job
    async def typed(input) -> Even:
        raise AssertionError("the generator ran")

    typed.scorer(lambda input, draft: draft.number > 2)
    assert "must be even" in harness.review(typed, {"number": 3}, key="k", input=1).feedback
    assert harness.review(typed, Even(number=4), key="k").output == Even(number=4)


def test_review_refuses_another_input_or_a_missing_one(harness):
    with pytest.raises(InvalidInput, match="needs an input"):
        harness.review("review", "x", key="k")
    harness.review("review", "x", key="k", input=BRIEF)
    with pytest.raises(Conflict, match="another input"):
        harness.review("review", "y", key="k", input={})
    assert harness.review("review", "y", key="k", input={}, on_change="restart").best_attempt == 1


@pytest.mark.parametrize("noticed_by_a_worker", [True, False])
def test_a_session_that_its_caller_left_expires_and_the_next_call_starts_afresh(
    harness, noticed_by_a_worker
):
    id = harness.review("review", "a cat", key="k", input=BRIEF).session_id
    harness.advance(3500)
    assert harness.client.get(id).status == "paused"
    if noticed_by_a_worker:
        harness.advance(101)
        assert (*state(harness.client.get(id)), harness.client.get(id).output) == (
            "expired",
            "stale",
            "a cat",
        )
    else:
        harness._clock.offset += 101
    assert [attempt.number for attempt in harness.review("review", "a dog", key="k").attempts] == [
        1
    ]


def test_a_job_asks_in_loops_and_nothing_runs_or_is_asked_twice(harness, app):
    step = failing(0)

    @app.job
    async def interview(input, ctx):
        said = []
        while not said or await ctx.ask("More?", Literal["yes", "no"]) == "yes":
            await ctx.step("work", step)
            said.append(await ctx.ask(await ctx.chat("Think of a question.")))
        return said

    result = harness.run(interview, None, replies=["One?", "Two?"], answers=["a", "yes", "b", "no"])
    assert (result.output, step.calls, len(result.attempts), result.usage.calls) == (
        ["a", "b"],
        2,
        1,
        2,
    )
    assert [(i.question, i.answer) for i in result.interactions] == [
        ("One?", "a"),
        ("More?", "yes"),
        ("Two?", "b"),
        ("More?", "no"),
    ]


@pytest.mark.parametrize("caught", [Exception, BaseException])
def test_a_broad_except_does_not_swallow_the_pause(harness, app, caught):
    @app.job
    async def careless(input, ctx):
        try:
            return await ctx.ask("Well?")
        except caught:
            return "swallowed"

    assert harness.run(careless, None, answers=["heard"]).output == "heard"


def test_once_keeps_each_callers_questions_and_replies_apart(harness, app):
    @app.job
    async def both(input, ctx):
        return [await ctx.chat("Outline.", once=True), await ctx.ask("Name?", once=True)]

    @both.scorer
    async def editor(input, draft, ctx):
        return [await ctx.chat("Rubric.", once=True), await ctx.ask("Publish?", once=True)] == [
            "rubric",
            "yes",
        ]

    assert harness.run(both, None, replies=["outline", "rubric"], answers=["Bob", "yes"]).passed


def test_an_error_never_replaces_the_question_that_a_person_answered(forgiving, app):
    flaky = failing(1)

    @app.job
    async def careful(input, ctx):
        answer = await ctx.ask(question := await ctx.chat("What to delete?"))
        await flaky()
        return f"{question} {answer}"

    assert forgiving.run(careful, None, replies=["A?", "B?"], answers=["yes"]).output == "A? yes"


def test_a_deadline_counts_from_the_question_and_not_from_the_start_of_the_pass(harness, app):
    @app.job
    async def slow(input, ctx):
        await asyncio.sleep(0.3)
        return await ctx.ask("Well?", timeout=60)

    result = harness.run(slow, None)
    assert (result.question.deadline - result.created_at).total_seconds() >= 60.29


def test_a_call_in_flight_beside_a_question_is_kept(harness, app):
    calls = []

    async def slow():
        calls.append(1)
        await asyncio.sleep(0.1)

    @app.job
    async def both(input, ctx):
        return (await asyncio.gather(ctx.step("slow", slow), ctx.ask("Well?")))[1]

    assert (harness.run(both, None, answers=["yes"]).output, calls) == ("yes", [1])


def test_answers_are_validated_recorded_and_safe_to_repeat(harness):
    result = harness.run(asking(), None)
    id, question = result.session_id, result.question
    assert (*state(result), question.json_schema) == ("paused", "question", {"type": "integer"})
    with pytest.raises(InvalidInput, match="not of type 'integer'"):
        harness.client.answer(id, question.id, "many")
    with pytest.raises(Conflict, match=f"waits for question {question.id}"):
        harness.client.answer(id, "other", 1)
    harness.client.answer(id, question.id, 3, by="ana")
    harness.drain()
    result = harness.client.answer(id, question.id, 3)
    assert (result.output, [(i.by, i.answer) for i in result.interactions]) == (3, [("ana", 3)])
    with pytest.raises(Conflict, match="different answer"):
        harness.client.answer(id, question.id, 4)


def test_an_answer_that_only_the_types_validator_refuses_is_asked_for_again(harness, app):
    @app.job
    async def even(input, ctx):
        return (await ctx.ask("Pick.", Even)).number

    result = harness.run(even, None, answers=[{"number": 3}, {"number": 4}])
    assert result.output == 4
    assert "must be even" in result.interactions[1].question


def test_a_question_past_its_deadline_takes_its_default_or_expires(harness):
    for options, ends in (
        ({"default": 7}, ("passed", "threshold", 7)),
        ({}, ("expired", "unanswered", None)),
    ):
        asked = harness.run(asking(timeout=3600, **options), None)
        harness._clock.offset += 3601
        for _ in range(2):  # before a worker has noticed, and after
            with pytest.raises(Conflict):
                harness.client.answer(asked.session_id, asked.question.id, 1)
            harness.advance(0)
        result = harness.client.get(asked.session_id)
        assert (*state(result), result.output) == ends


def test_an_answer_to_an_earlier_generation_is_refused(harness):
    old = harness.run(asking(), 1, key="k")
    harness.run(asking(), 2, key="k", on_change="restart")
    with pytest.raises(Conflict):
        harness.client.answer(old.session_id, old.question.id, 1)


def for_review(harness, score=0.3, name="scored"):
    return harness.run(
        scoring(score, 0.9, name=name, max_attempts=1, review_below=0.7), None
    ).session_id


def test_the_inbox_is_worst_first_paged_and_filtered(harness):
    ids = {
        score: for_review(harness, score, name)
        for score, name in ((0.5, "a"), (0.05, "b"), (0.3, "a"))
    }
    batch = harness.client.submit_batch("a", [1])
    harness.drain()
    first = harness.client.inbox(limit=3)
    rest = harness.client.inbox(limit=3, cursor=first.cursor)
    assert ([result.score for result in [*first, *rest]], rest.cursor) == (
        [0.05, 0.3, 0.3, 0.5],
        None,
    )
    assert [result.session_id for result in harness.client.inbox(job="b")] == [ids[0.05]]
    assert [result.batch for result in harness.client.inbox(batch=batch.name)] == [batch.id]


def test_a_result_shows_that_a_person_passed_it(harness):
    approved = harness.client.approve(for_review(harness), by="ana")
    assert (*state(approved), approved.score, approved.output) == (
        "passed",
        "approved",
        0.3,
        "draft 1",
    )
    edited = harness.client.approve(for_review(harness), edit="Mine.", by="bo")
    assert (edited.output, edited.interactions[0].kind, edited.interactions[0].by) == (
        "Mine.",
        "edit",
        "bo",
    )
    rejected = harness.client.reject(for_review(harness), note="Off brief.")
    assert (rejected.status, rejected.output, len(harness.client.inbox())) == (
        "rejected",
        "draft 1",
        0,
    )


def test_a_retry_grants_one_attempt_with_the_note_as_its_feedback(harness):
    policy = {"max_attempts": 1, "review_below": 0.9}
    id = harness.run(
        "generate", {"prompt": "p", **BRIEF}, replies=["a cat", "a dog"], policy=policy
    ).session_id
    harness.client.retry(id, note="Think of pets.")
    harness.drain()
    assert "Think of pets." in harness.model.requests[1].messages[0].content
    assert (*state(harness.client.get(id)), len(harness.client.get(id).attempts)) == (
        "paused",
        "review",
        2,
    )


def test_of_reviewers_who_decide_at_once_one_wins_and_the_others_are_told(harness):
    id = for_review(harness)
    with ThreadPoolExecutor(9) as reviewers:
        actions = [harness.client.approve, harness.client.reject, harness.client.retry] * 3
        errors = [
            call.exception()
            for call in [reviewers.submit(act, id, by=f"r{n}") for n, act in enumerate(actions)]
        ]
    (winner,) = harness.client.get(id).interactions
    assert errors.count(None) == 1
    assert all(
        isinstance(error, Conflict) and f"by {winner.by}" in str(error) for error in errors if error
    )
