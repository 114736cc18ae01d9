"""A decision lands on what the person saw, and can be taken back."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from redraft import Checks, Conflict, InvalidInput, Job, Policy, RetryLater, read_rows
from redraft.llm.request import Reply
from redraft.review.inbox import kept_drafts
from tests.support.listings import blurb, products
from tests.support.model_server import own_words
from tests.support.scripted import state

DECISIONS = ["approve", "retry", "reject"]
PASSING = {"name": "mug", "grades": [0.9, 0.4, 0.95]}


def drafts(result):
    return [each.draft for each in kept_drafts(result)]


@pytest.mark.parametrize("decision", DECISIONS)
def test_a_decision_on_a_row_that_was_corrected_meanwhile_is_refused(shop, run, decision):
    seen = run("blurb", products("mug"))["mug"]
    now = run("blurb", [{"id": "mug", "name": "jug"}])["mug"]
    assert len(now.attempts) == len(seen.attempts)
    with pytest.raises(Conflict, match="The row 'mug' has changed since you read it"):
        getattr(shop.client, decision)(seen.session_id, seen=seen.revision)
    assert shop.client.get(seen.session_id) == now


def test_an_answer_to_a_question_about_another_input_is_refused(shop):
    seen = shop.run("shipment", "glass", key="k")
    shop.run("shipment", "bricks", key="k", on_change="restart")
    answer = {"speed": "today", "boxes": 1, "fragile": True}
    with pytest.raises(Conflict, match="changed since"):
        shop.client.answer(seen.session_id, seen.question.id, answer, seen=seen.revision)


def test_a_rerun_that_changes_nothing_leaves_the_revision_and_an_empty_one_is_refused(shop, run):
    seen = run("blurb", products("mug"))["mug"]
    assert run("blurb", products("mug"), policy={"timeout": 77})["mug"].revision == seen.revision
    with pytest.raises(InvalidInput, match="revision"):
        shop.client.approve(seen.session_id, seen="")


def test_of_several_reviewers_one_wins_and_the_others_hear_who(shop):
    seen = shop.run(blurb, {"name": "mug"}, key="mug")

    def decide(name):
        try:
            return shop.client.approve(
                seen.session_id, edit=f"mug by {name}", by=name, seen=seen.revision
            )
        except Conflict as error:
            return str(error)

    with ThreadPoolExecutor(6) as pool:
        outcomes = [*pool.map(decide, "ABCDEF")]
    (won,) = shop.client.get(seen.session_id).interactions
    lost = [each for each in outcomes if isinstance(each, str)]
    assert len(lost) == 5 and all(
        f"'mug' was edited and approved by {won.by}" in each for each in lost
    )


@pytest.mark.parametrize("decision", DECISIONS)
def test_a_decision_that_is_sent_twice_is_carried_out_once(shop, decision):
    seen = shop.run(blurb, {"name": "mug"})
    for _ in range(2):
        getattr(shop.client, decision)(seen.session_id, note="n", edit="A mug.", seen=seen.revision)
        shop.drain()
    assert len(shop.client.get(seen.session_id).interactions) == 1
    with pytest.raises(Conflict):
        getattr(shop.client, decision)(
            seen.session_id, note="n", edit="My mug.", seen=seen.revision
        )


@pytest.mark.parametrize(
    ("decision", "given"),
    [
        ("approve", {}),
        ("approve", {"edit": "My mug."}),
        ("approve", {"attempt": 1}),
        ("retry", {}),
        ("reject", {}),
    ],
)
def test_undo_brings_back_the_session_with_all_its_drafts(shop, decision, given):
    before = shop.run(blurb, {"name": "mug"})
    decided = getattr(shop.client, decision)(before.session_id, by="Ana", **given)
    assert decided.can_undo and not shop.client.inbox().items
    after = shop.client.undo(before.session_id, seen=decided.revision)
    shop.drain()
    moved = {"revision", "updated_at", "undone"}
    assert shop.client.inbox()[0].model_dump(exclude=moved) == before.model_dump(exclude=moved)
    assert drafts(after) == ["mug, take 1.", "mug, take 2.", *filter(None, [given.get("edit")])]
    with pytest.raises(Conflict, match="no decision that can be taken back"):
        shop.client.undo(before.session_id)


def test_a_retry_cannot_be_taken_back_once_it_has_brought_a_draft_and_any_draft_can_be_picked(shop):
    id = shop.run(blurb, {"name": "mug", "grades": [0.3, 0.5, 0.4]}).session_id
    shop.client.retry(id, edit="A mug, half", by="Ana")
    shop.drain()
    with pytest.raises(Conflict, match="no decision that can be taken back"):
        shop.client.undo(id)
    assert drafts(shop.client.inbox()[0]) == [
        *(f"mug, take {n}." for n in (1, 2, 3)),
        "A mug, half",
    ]
    with pytest.raises(InvalidInput, match="attempts 1, 2, 3 are"):
        shop.client.approve(id, attempt=4)
    picked = shop.client.approve(id, attempt=3)
    assert (picked.output, picked.score, picked.decision) == ("mug, take 3.", 0.4, "approve")


def test_a_rerun_ends_the_time_for_undo(shop, run):
    id = run(
        "generate",
        rows := [{"id": 1, "prompt": "p", "contains": "cat"}],
        policy={"review_below": 1},
    )
    shop.client.approve(id := id["1"].session_id, edit="A cat.")
    assert not run("generate", [rows[0] | {"max_words": 5}], policy={"review_below": 1})[
        "1"
    ].can_undo
    assert shop.client.get(id).output == "A cat."


@pytest.fixture(autouse=True)
def a_model_that_says_dog(shop):
    shop.model.default = "A dog."


def test_a_row_that_passed_is_corrected_only_by_someone_who_has_seen_it(shop):
    published = []
    job = Job(blurb.generator.fn, name="published")
    job.step(lambda input, ctx: published.append(ctx.result.output), phase="post", name="publish")
    passed = shop.run(job, PASSING)
    with pytest.raises(Conflict, match="give its revision"):
        shop.client.approve(passed.session_id, edit="Mine.")
    shop.client.approve(passed.session_id, edit="Mine.", seen=passed.revision)
    shop.drain()
    undone = shop.client.undo(passed.session_id)
    shop.drain()
    assert published == ["mug, take 1.", "Mine.", "mug, take 1."]
    assert (*state(undone), undone.decision, undone.undone[0].edit) == (
        "passed",
        "threshold",
        None,
        "Mine.",
    )


def test_a_row_that_is_sent_back_comes_to_the_inbox_with_both_drafts_unless_it_passes(shop):
    passed = shop.run(blurb, PASSING, policy={"review_below": None})
    shop.client.retry(passed.session_id, note="Shorter.", seen=passed.revision)
    shop.drain()
    (back,) = shop.client.inbox()
    assert (back.output, drafts(back)) == ("mug, take 2.", ["mug, take 1.", "mug, take 2."])
    shop.client.retry(back.session_id)
    shop.drain()
    assert shop.client.get(back.session_id).output == "mug, take 3."


def test_the_same_draft_again_does_not_pass_after_a_person_has_sent_it_back(shop):
    passed = shop.run("generate", {"prompt": "Write."}, policy={"feedback": "none"})
    shop.client.retry(passed.session_id, note="No dogs.", seen=passed.revision)
    shop.drain()
    assert own_words(shop.model.requests[-1].messages[-1].content).startswith("Write.\n\nNo dogs.")
    assert state(shop.client.get(passed.session_id)) == ("paused", "review")


@pytest.mark.parametrize("first", [{}, {"max_words": 9}])
@pytest.mark.parametrize("then", [{}, {"max_words": 8}])
def test_no_rerun_passes_a_text_that_was_sent_back(shop, run, first, then):
    row = {"id": "a", "prompt": "p"}
    run("generate", [row])
    passed = run("generate", [row | first])["a"]
    shop.client.retry(passed.session_id, seen=passed.revision)
    shop.drain()
    assert state(run("generate", [row | then], policy={"max_attempts": 4})["a"]) == (
        "paused",
        "review",
    )


def test_a_rejected_row_can_be_reprocessed_and_its_text_does_not_come_back(shop, run):
    passed = run("generate", [{"id": "a", "prompt": "p"}])["a"]
    shop.client.reject(passed.session_id, seen=passed.revision)
    shop.model.replies.extend(["A dog.", "A cat."])
    assert shop.client.batch("b").reprocess(status="rejected") == 1
    shop.drain()
    assert shop.client.get(passed.session_id).output == "A cat."


def test_picking_the_best_attempt_replaces_an_edit(shop):
    id = shop.run(blurb, {"name": "mug"}, policy={"keep_drafts": True}).session_id
    edited = shop.client.approve(id, edit="My mug.")
    picked = shop.client.approve(id, attempt=2, seen=edited.revision)
    assert (picked.output, picked.decision) == ("mug, take 2.", "approve")


def test_what_people_typed_outlasts_a_new_input(shop, run):
    edited = shop.client.approve(run("blurb", products("a"))["a"].session_id, edit="a, mine")
    shop.client.retry(edited.session_id, edit="a, half", seen=edited.revision)
    shop.drain()
    assert drafts(run("blurb", [{"id": "a", "name": "b"}])["a"])[2:] == ["a, mine", "a, half"]


def test_a_retry_that_has_paid_for_a_draft_is_not_taken_back(shop):
    def slow(input, draft, ctx):
        if ctx.attempt > 1:
            raise RetryLater(after=60)
        return 0.1

    job = Job(lambda input, ctx: ctx.chat("Write."), name="judged")
    job.scorer(slow)
    id = shop.run(
        job, 1, policy={"max_attempts": 1, "review_below": 1}, replies=["A cat."]
    ).session_id
    shop.client.retry(id)
    shop.advance(0)
    assert (shop.client.get(id).unscored_draft, shop.client.get(id).can_undo) == ("A dog.", False)
    shop.client.cancel(id)


def test_a_supplied_draft_goes_back_to_its_caller(shop):
    passed = shop.review("review", "A cat.", key="k", input={})
    edited = shop.client.approve(passed.session_id, edit="My cat.", seen=passed.revision)
    assert state(shop.client.retry(passed.session_id, seen=edited.revision)) == ("paused", "caller")
    assert shop.review("review", "Another cat.", key="k").passed


def test_an_empty_list_can_be_a_true_answer(shop):
    def names(input) -> list[str]:
        return []

    (job := Job(names)).scorer(lambda: 0.1)
    assert shop.client.approve(shop.run(job, 1, policy={"review_below": 1}).session_id).output == []


def test_without_feedback_only_a_reviewers_note_is_sent(shop):
    policy = {"feedback": "none", "tell_checks": False, "max_attempts": 2, "review_below": 1}
    id = shop.run("generate", {"prompt": "Write.", "contains": "cat"}, policy=policy).session_id
    for note in ("Be brief.", None):
        shop.client.retry(id, note=note)
        shop.drain()
    asked = [
        own_words(each.messages[-1].content).partition("\nGive")[0] for each in shop.model.requests
    ]
    assert asked == ["Write.", "Write.", "Write.\n\nBe brief.", "Write."]


@pytest.mark.parametrize("reply", ["", Reply("It was cut o", truncated=True)])
def test_a_session_with_no_usable_draft_is_approved_only_with_an_edit(shop, reply):
    shop.model.default = reply
    policy = {"max_attempts": 1, "review_below": 0.5}
    id = shop.run("generate", {"prompt": "Write."}, policy=policy).session_id
    with pytest.raises(InvalidInput, match="no usable draft"):
        shop.client.approve(id)
    assert shop.client.approve(id, edit="Mine.").passed


def test_a_failed_gate_counts_as_the_worst_for_review_the_inbox_and_reprocess(shop, run):
    job = Job(
        lambda input: input["text"], name="gated", policy=Policy(max_attempts=1, review_below=0.5)
    )
    job.check(Checks(contains=["a", "b", "c", "d"]))
    shop.include(job)
    shop.run(blurb, {"name": "mug", "grades": [0.01]}, key="low")
    rows = [{"id": "most", "text": "a b c"}, {"id": "all", "text": "a b c d"}]
    assert run("gated", rows)["most"].score == 0.75
    assert [each.key for each in shop.client.inbox()] == ["most", "low"]
    run("gated", rows, policy={"review_below": None})
    batch = shop.client.batch("b")
    assert ([each.key for each in batch.page(below=0.5)], batch.reprocess(below=0.5)) == (
        ["most"],
        1,
    )


def test_the_inbox_counts_what_is_left_by_job_and_batch(shop, run):
    run("blurb", products("mug", "jug"))
    shop.run("shipment", "glass")
    assert dict(shop.client.inbox_counts()) == {
        "total": 3,
        "jobs": {"blurb": 2, "shipment": 1},
        "batches": {"b": 2},
    }


def test_a_plan_takes_an_undo_at_a_step_and_a_correction_after_its_end(shop):
    written = []
    job = Job(lambda input, ctx: ctx.plan.current_step_text.upper(), name="plan")
    job.planner(lambda: ["one", "two"])
    job.scorer(lambda input, draft: draft == "TWO")
    job.effect(lambda input, draft: written.append(draft))
    id = shop.run(job, 1, policy={"max_attempts": 1, "review_below": 1}).session_id
    shop.client.approve(id, edit="Uno")
    assert drafts(shop.client.undo(id)) == ["ONE", "Uno"]
    shop.client.approve(id)
    shop.drain()
    seen = shop.client.get(id).revision
    with pytest.raises(InvalidInput, match="list of 2"):
        shop.client.approve(id, edit=["Uno"], seen=seen)
    shop.client.approve(id, edit=["Uno", "TWO"], seen=seen)
    shop.drain()
    shop.client.retry(id, seen=shop.client.get(id).revision)
    shop.drain()
    assert state(shop.client.get(id)) == ("paused", "review")  # it wrote its last step the same
    assert (shop.client.get(id).output, written) == (["Uno", "TWO"], ["ONE", "TWO", "Uno"])


def test_an_export_tells_an_edit_from_an_approval_and_names_the_reviewer(shop, run):
    rows = run("blurb", products("a", "b", "c"))
    shop.client.approve(rows["a"].session_id, by="Ana", note="Fine.")
    shop.client.approve(rows["b"].session_id, by="Bo", edit="b, mine")
    shop.client.batch("b").export("out.csv")
    assert [
        [row.input[name] for name in ("decision", "reviewer", "note", "feedback")]
        for row in read_rows("out.csv")
    ] == [
        ["approve", "Ana", "Fine.", ""],
        ["edit", "Bo", "", ""],
        ["", "", "", "Say what it is for."],
    ]
