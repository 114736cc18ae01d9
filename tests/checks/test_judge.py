"""The judge's verdict is read if it can be, asked for again if not, and never guessed."""

import pytest

DRAFT, FINE = "A steel kettle that boils fast.", {"issues": [], "grade": "good", "score": 0.85}
FIVE_POINTS = "Rate it from 1 (worst) to 5 (best)."


def judged(harness, *verdicts, **checks):
    input = {"prompt": "Describe a steel kettle.", "rubric": "Plain."} | checks
    return harness.run("generate", input, replies=[DRAFT, *verdicts], policy={"max_attempts": 1})


@pytest.mark.parametrize(
    ("verdict", "score"),
    [
        ('Here is my verdict:\n{"issues": [], "score": 0.9}', 0.9),
        ('{"issues": [], "score": 0.9,}', 0.9),
        ('{"Issues": "None", "Score": "0.9"}', 0.9),
        ('{"verdict": {"issues": [{"issue": "Dull."}], "score": "3/5"}}', 0.6),
        ('{"issues": [], "score": 1}', 1),
        ('{"issues": [], "grade": "Excellent"}', 1),
        ('{"issues": ["Not a kettle."], "grade": "unusable", "score": 1}', 0),
        ('{"issues": [], "grade": "good", "score": 4}', 0.8),
        (
            '```json\n{"issues": [], "score": 0.95}\n```\nNo.</think>\n'
            '```json\n{"issues": ["Size."], "score": 0.2}\n```',
            0.2,
        ),
        ('{"issues": [], "score": 0.95}\nOn second thought:\n{"score": 0.2}', 0.2),
    ],
)
def test_an_untidy_verdict_is_read(harness, verdict, score):
    result = judged(harness, verdict)
    assert (result.score, result.usage.calls) == (score, 2)


@pytest.mark.parametrize(
    ("verdict", "rubric", "told"),
    [
        ({"issues": [], "score": 9}, "Plain.", "9 is not from 0 to 1"),
        ({"issues": ["Unusable."], "score": 1}, FIVE_POINTS, "nothing is left to change"),
        ({"issues": [], "score": 1}, FIVE_POINTS, "nothing is left to change"),
        ({"issues": ["Unbrauchbar."], "score": 1}, "Vergib Sterne.", "nothing is left to change"),
        ({"issues": [], "score": True}, "Plain.", "no grade and no score"),
        ("1 out of 5, unusable", "Plain.", "not valid JSON"),
        ('{"issues": [], "score": 0.9} or rather {"issues": ["Si', "Plain.", "not valid JSON"),
        ("", "Plain.", "empty"),
        ({"issues": [], "score": 1}, "1 = terrible, 5 = great", "nothing is left to change"),
        ({"issues": [], "score": 1}, "Score from one to five.", "nothing is left to change"),
        ({"issues": [], "grade": "very poor", "score": 1}, "Plain.", "not one of the grades"),
        ({"issues": [], "grade": "good", "score": "1/5"}, "Plain.", "too low for the grade"),
        ('{"issues": [], "score": 0.9}\nWait, I withdraw that.', "Plain.", "take it back"),
    ],
)
def test_an_unclear_verdict_is_asked_for_again_with_what_was_wrong(harness, verdict, rubric, told):
    result = judged(harness, verdict, FINE, rubric=rubric)
    assert (result.score, result.usage.calls) == (0.85, 3)
    assert told in harness.model.requests[2].messages[-1].content


def test_a_judge_that_stays_unclear_fails_the_session_and_the_draft_is_kept(harness):
    result = judged(harness, *[{"issues": ["Unusable."], "score": 1}] * 3, rubric=FIVE_POINTS)
    assert (result.status, result.unscored_draft, result.usage.calls) == ("failed", DRAFT, 4)
    assert "no usable verdict in 3 tries" in result.error


@pytest.mark.parametrize(
    "answers",
    [
        [{"number": 2, "met": False}, {"number": 1, "met": True}],
        [True, False],
        {"1": "yes", "2": "no"},
    ],
)
def test_each_requirement_is_scored_and_one_that_is_missed_is_named(harness, answers):
    wanted = "- Names the material\n- Gives the size"
    result = judged(harness, FINE | {"requirements": answers}, requirements=wanted)
    assert (result.status, result.score) == ("exhausted", 0.25)
    assert result.feedback == "This requirement is not met: Gives the size"
    assert result.attempts[0].details["requirements"] == {
        "Names the material": True,
        "Gives the size": False,
    }


def test_a_verdict_with_issues_must_say_which_requirements_they_break(harness):
    vague = FINE | {"issues": ["No price."]}
    result = judged(harness, vague, vague | {"requirements": [False]}, requirements="Has a price")
    assert (result.status, result.score) == ("exhausted", 0)


def test_a_verdict_that_skips_a_requirement_is_asked_for_again(harness):
    partial, whole = (FINE | {"requirements": [True] * count} for count in (1, 2))
    assert judged(harness, partial, whole, requirements=["One", "Two"]).passed
    assert "whether requirement 2 is met" in harness.model.requests[2].messages[-1].content
