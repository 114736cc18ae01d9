"""Nobody decides on a draft that they cannot have seen, or overrules a check by accident."""

import pytest

from redraft import BrokenChecks, Conflict, InvalidInput, Job
from tests.support.listings import products

REVIEWED = {"max_attempts": 1, "review_below": 1}


def jug(harness, prompt="A jug", **options):
    input = {"prompt": prompt, "contains": "jug", "excludes": "cheap"}
    return harness.run("generate", input, key="A-1", policy=REVIEWED, **options)


@pytest.mark.parametrize("decision", ["approve", "retry", "reject"])
@pytest.mark.parametrize("change", [{"prompt": "A pot", "on_change": "restart"}, {"rerun": True}])
def test_a_decision_without_seen_is_refused_after_a_resubmit(harness, decision, change):
    harness.model.default = "A mug."
    id = jug(harness).session_id
    if "rerun" in change:
        harness.client.reject(id)
    now = jug(harness, **change)
    with pytest.raises(Conflict, match="since it first waited"):
        getattr(harness.client, decision)(id)
    decided = getattr(harness.client, decision)(id, seen=now.revision)
    assert decided.interactions[-1].seen == now.revision
    harness.drain()


def test_a_decision_without_seen_works_on_a_first_wait_and_after_a_retry(harness):
    harness.model.default = "A jug."
    assert jug(harness, "A pot").passed
    harness.model.default = "A mug."
    shown = jug(harness, on_change="restart")
    harness.client.retry(shown.session_id)
    harness.drain()
    done = harness.client.approve(shown.session_id).interactions
    assert [each.seen for each in done] == [None, None]
    assert done[0].revision == shown.revision


@pytest.mark.parametrize(
    ("change", "is_replaced"),
    [
        ({"rows": [{"id": "a", "name": "another"}]}, True),
        ({"policy": {"max_attempts": 3}}, True),
        ({"policy": {"threshold": 0.9}}, False),
        ({}, False),
    ],
)
def test_a_rerun_bars_a_decision_without_seen_only_if_it_replaced_something(
    shop, run, change, is_replaced
):
    rows = products("a", grades=(0.3, 0.5, 0.6))
    id = run("blurb", rows)["a"].session_id
    assert run("blurb", **{"rows": rows} | change)["a"].reason == "review"
    if is_replaced:
        with pytest.raises(Conflict, match="since it first waited"):
            shop.client.approve(id)
        return
    shop.client.retry(id)
    shop.drain()
    assert shop.client.approve(id).output == "a, take 3."


def test_the_slower_of_two_reviewers_does_not_approve_a_row_that_has_come_back(shop, run):
    id = run("blurb", products("a"))["a"].session_id
    shop.client.approve(id)
    run("blurb", [{"id": "a", "name": "another"}])
    with pytest.raises(Conflict):
        shop.client.approve(id)


def test_an_edit_may_break_only_what_the_draft_broke_unless_it_is_overruled(harness):
    harness.model.default = "A mug."
    id = jug(harness).session_id
    with pytest.raises(BrokenChecks) as refused:
        harness.client.approve(id, edit="A cheap mug.")
    assert [*refused.value.faults] == ["excludes:cheap"]
    assert harness.client.approve(id, edit="A fine mug.").interactions[-1].overruled == (
        "contains:jug",
    )
    harness.client.undo(id)
    assert harness.client.approve(id, edit="A cheap mug.", overrule=True).passed


@pytest.mark.parametrize("blank", ["", "   ", "\n"])
def test_white_space_answers_no_question(harness, blank):
    async def asks(input, ctx) -> str:
        return await ctx.ask("Which name?")

    paused = harness.run(Job(asks), None)
    with pytest.raises(InvalidInput, match="The answer is empty"):
        harness.client.answer(paused.session_id, paused.question.id, blank)
