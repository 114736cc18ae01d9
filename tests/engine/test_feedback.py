from datetime import date

import pytest
from pydantic import BaseModel

from redraft import Checks, Job, judge
from redraft.llm.request import Reply
from tests.support.scripted import turns


class Product(BaseModel):
    name: str
    since: date | None = None


@pytest.mark.parametrize(
    ("style", "second_call"),
    [
        (
            "hint",
            [
                (
                    "user",
                    'Write.\n\nUse the word "cat".\nGive only the answer.',
                )
            ],
        ),
        (
            "chat",
            [
                ("user", "Write."),
                ("assistant", "dog"),
                ("user", 'Use the word "cat".\nGive only the answer.'),
            ],
        ),
        ("none", [("user", "Write.")]),
    ],
)
def test_feedback_reaches_the_next_attempt_in_the_chosen_style(harness, style, second_call):
    async def writes(input, ctx) -> str:
        return await ctx.chat("Write.")

    (job := Job(writes)).check(Checks(contains=["cat"]))
    harness.run(job, None, replies=["dog", "cat"], policy={"feedback": style})
    assert turns(harness.model.requests[1]) == second_call


@pytest.mark.parametrize("style", ["hint", "chat"])
def test_the_context_stays_bounded_over_many_attempts(harness, style):
    replies = [f"dog {number:02}" for number in range(30)]
    harness.run(
        "generate",
        {"prompt": "p", "contains": "cat"},
        replies=replies,
        policy={"feedback": style, "max_attempts": 30},
    )
    sizes = [
        sum(len(message.content) for message in request.messages)
        for request in harness.model.requests
    ]
    assert len(sizes) == 30
    assert set(sizes[4:]) == {sizes[4]}


def test_a_repeated_draft_is_not_judged_again_and_the_next_is_sampled_afresh(harness):
    verdict = {"issues": ["Dull."], "score": 0.3}
    replies = ["same", verdict, "same", "new", {"issues": [], "score": 0.9}]
    result = harness.run(
        "generate",
        {"prompt": "p", "rubric": "Lively."},
        replies=replies,
        policy={"feedback": "chat"},
    )
    assert [(a.score, a.repeated) for a in result.attempts] == [
        (0.3, False),
        (0.3, True),
        (0.9, False),
    ]
    after_the_repeat = harness.model.requests[3]
    assert after_the_repeat.settings == {"temperature": 1.0}
    assert "assistant" not in [message.role for message in after_the_repeat.messages]


def test_the_judge_sees_the_original_task_and_no_feedback_or_history(new_harness, app):
    harness = new_harness(judge_model="strict")

    @app.job
    async def judged(product: Product, ctx) -> str:
        return await ctx.chat("Describe it.")

    judged.check(Checks(max_words=3))
    judged.scorer(judge("Vivid.", ["Names the colour."]))
    replies = [
        "one",
        {"issues": ["No colour."], "score": 0.4},
        "a red one",
        {"issues": [], "score": 1},
    ]
    result = harness.run(judged, Product(name="Kettle"), replies=replies)
    assert result.attempts[0].details == {"issues": ["No colour."]}
    asked = harness.model.requests[3]
    assert asked.model == "strict"
    assert all(
        part in asked.messages[-1].content
        for part in ("Kettle", "Vivid.", "Names the colour.", "a red one")
    )
    assert "No colour." not in str(asked.messages)
    assert [attempt.usage.calls for attempt in result.attempts] == [2, 2]


def test_a_judge_that_gives_no_valid_score_is_asked_again(forgiving):
    replies = ["draft", "I like it", {"issues": [], "score": 7}, {"issues": [], "score": 0.9}]
    result = forgiving.run("generate", {"prompt": "p", "rubric": "r"}, replies=replies)
    assert (result.status, len(result.attempts), result.usage.calls) == ("passed", 1, 4)


def test_a_truncated_reply_never_passes_and_its_fault_is_the_feedback(harness):
    cut = Reply("cat and", 1, 2, truncated=True)
    result = harness.run(
        "generate", {"prompt": "p", "contains": "cat"}, replies=[cut] * 3, policy={"threshold": 0}
    )
    assert (result.status, result.output, result.score) == ("exhausted", "cat and", 0)
    assert "cut off" in harness.model.requests[1].messages[0].content


@pytest.mark.parametrize("typed_call", [True, False])
def test_a_reply_of_the_wrong_type_spends_an_attempt_and_names_the_field(harness, app, typed_call):
    @app.job
    async def typed(input, ctx) -> Product:
        return await ctx.chat("Go.", output=Product if typed_call else str)

    result = harness.run(
        typed, None, replies=["Sure!", {"since": None}, '```json\n{"name": "x"}\n```']
    )
    assert (result.status, result.output) == ("passed", Product(name="x"))
    assert "not valid JSON" in result.attempts[0].feedback
    assert "name: Field required" in result.attempts[1].feedback
