"""A second run pays only for what a change touches."""

from dataclasses import dataclass
from types import ModuleType

import pytest
from pydantic import AliasChoices, BaseModel, ConfigDict, Field, model_validator

from redraft import Checks, Job, judge
from tests.support.scripted import state
from tests.support.shop import GENERATE, Product, listing, own_job, product, without


def test_a_new_banned_word_redoes_the_rows_that_have_it_and_tells_them_why(shop):
    shop.checks = {"rubric": "Anything."}
    assert shop.run() == (20, 20)
    before = shop.shown
    shop.checks["excludes"] = ["cheap"]
    assert shop.run() == (2, 2)
    assert all(
        prompt.endswith('Do not use "cheap".\nGive only the answer.')
        for prompt in shop.prompts
        if prompt[0] != "{"
    )
    assert without(shop.shown, 0, 10) == without(before, 0, 10)
    assert [(r.status, r.output, r.outdated) for r in shop.results][10] == (
        "passed",
        "A better shiny thing10 for a home.",
        False,
    )
    assert shop.run() == (0, 0)
    assert shop.harness.client.overview().total("finished", "passed") == 22


def test_a_change_to_the_decision_alone_goes_by_the_recorded_scores(shop):
    shop.checks, shop.policy = {"rubric": "Bold."}, {"max_attempts": 1}
    shop.run()
    before, weak = shop.shown, (3, 7, 11, 15, 19)

    def statuses(**policy):
        shop.policy = {"max_attempts": 1} | policy
        assert shop.run() == (0, 0)
        assert without(shop.shown, *weak) == without(before, *weak)
        return {state(shop.results[n]) for n in weak}

    assert statuses(threshold=0.6) == {("passed", "threshold")}
    assert statuses(review_below=0.8) == {("paused", "review")}
    assert len(shop.client.inbox()) == 5
    assert statuses(review_below=0.8, backoff={"initial": 9}, plateau={}) == {("paused", "review")}
    assert statuses() == {("exhausted", "max_attempts")}
    assert len(shop.client.inbox()) == 0
    shop.policy = {"max_attempts": 3}
    assert shop.run() == (5, 5)
    assert all("Be bolder." in prompt for prompt in shop.prompts if prompt[0] != "{")
    assert [len(shop.results[n].attempts) for n in weak] == [2] * 5


def test_a_new_rubric_or_judge_scores_the_stored_drafts_and_going_back_is_free(shop):
    shop.run()
    first = shop.shown
    shop.checks = {"rubric": "Bold.", "excludes": ["cheap"]}
    assert shop.run() == (7, 18 + 7)  # the judge does not see a draft that a free check fails
    assert (
        sum(a.usage.calls for r in shop.results for a in r.attempts)
        == shop.batch.status().usage.calls
    )
    second = [each[:3] for each in shop.shown]
    shop.harness.settings = shop.harness.settings.model_copy(update={"judge_model": "stricter"})
    assert shop.run() == (0, 20)
    assert {request.model for request in shop.harness.model.requests} == {"stricter"}
    assert [each[:3] for each in shop.shown] == second
    shop.harness.settings = shop.harness.settings.model_copy(update={"judge_model": None})
    assert shop.run() == (0, 0)
    shop.checks = {}
    assert shop.run() == (0, 0)
    assert shop.shown == first


@pytest.mark.parametrize("keyed", [True, False])
def test_only_a_cell_that_the_job_reads_costs_anything(shop, keyed):
    shop.rows = [row if keyed else {"name": row["name"], "notes": "none"} for row in shop.rows]
    shop.run()
    before = shop.shown
    shop.rows = [row | {"notes": "changed", "colour": "red"} for row in shop.rows]
    assert shop.run() == (0, 0)
    assert (shop.shown, shop.results[0].input["notes"]) == (before, "changed")
    shop.checks = {"excludes": ["cheap"]}
    shop.rows[4]["name"] = "other4"
    assert shop.run() == (3, 0)
    assert without(shop.shown, 0, 4, 10) == without(before, 0, 4, 10)
    shop.prompt = "Write a poem on {name}."
    shop.submit()
    assert [(each.output, each.outdated) for each in shop.results][1] == (
        "A thing1 for a home.",
        True,
    )


def test_rows_without_keys_that_share_a_prompt_do_not_take_each_others_results(harness):
    harness.model.default = lambda request: "It is " + request.messages[-1].content.split('"')[1]
    rows = [{"prompt": "Write a line.", "contains": [word]} for word in ("red", "blue", "green")]
    harness.include(GENERATE)
    for each in (rows, [{"prompt": "Write a line.", "contains": ["pink"]}, *rows]):
        batch = harness.client.submit_batch(GENERATE, each, name="b")
        harness.drain()
    assert [each.output for each in batch.results()] == [
        "It is pink",
        "It is red",
        "It is blue",
        "It is green",
    ]
    assert len(harness.model.requests) == 4


def test_a_longer_ladder_leaves_alone_the_rows_that_never_reached_its_new_rung(shop):
    shop.checks, shop.policy = {"excludes": ["cheap"]}, {"models": ["small"]}
    shop.run()
    shop.policy = {"models": ["small", "large"]}
    assert shop.run() == (4, 0)


@pytest.mark.parametrize("made", ["fixed", "by a function"])
def test_a_term_added_to_a_jobs_own_checks_needs_no_new_version(shop, made):
    def checks(banned, most=20):
        return (
            Checks(excludes=banned, max_words=most)
            if made == "fixed"
            else lambda _: Checks(excludes=banned, max_words=most)
        )

    shop.prompt, shop.job = None, own_job(checks(["rusty"]))
    shop.run()
    before = shop.shown
    shop.rows[1]["notes"], shop.job = "changed", own_job(checks(["rusty", "cheap"]))
    assert shop.run() == (2, 0)
    assert without(shop.shown, 0, 10) == without(before, 0, 10)
    shop.job, shop.policy = own_job(checks(["rusty", "cheap"], most=5)), {"max_attempts": 1}
    assert shop.run() == (4, 0)
    assert shop.run() == (0, 0)
    shop.job = own_job(checks(["rusty"]), version=2)
    assert shop.run() == (20, 0)
    assert {each.version for each in shop.results} == {"2"}


def test_recheck_runs_a_scorers_changed_code_with_the_steps_that_it_reads(shop):
    shop.prompt, shop.job, banned, posted = None, own_job(), [], []
    shop.job.step(lambda _: banned, name="banned", phase="pre")
    shop.job.step(lambda _, ctx: posted.append(ctx.result.key), name="post", phase="post")
    shop.job.scorer(
        lambda _, draft, ctx: not any(word in draft for word in ctx.outputs["banned"]), gate=True
    )
    shop.policy = {"max_attempts": 1}
    shop.run()
    before = shop.shown
    banned.append("thing7")
    assert shop.run() == (0, 0)
    assert shop.run(recheck=True) == (1, 0)
    assert (without(shop.shown, 7), shop.results[7].status, posted[20:]) == (
        without(before, 7),
        "exhausted",
        ["7"],
    )
    assert shop.run(recheck=True) == (0, 0)


def test_a_judge_of_the_jobs_own_is_asked_again_only_when_its_rubric_changes(shop):
    shop.prompt = None
    for rubric, weight, calls in (
        ("Anything.", 1, (20, 20)),
        ("Anything.", 2, (0, 0)),
        ("Bold.", 2, (0, 20)),
    ):
        shop.job, shop.policy = own_job(), {"threshold": 0.5}
        shop.job.scorer(judge(rubric), weight=weight)
        shop.harness.model.default = lambda r: listing(
            r.messages[-1].content.replace('"task": {', '"task": "1", "x": {')
        )
        assert shop.run() == calls


def test_turning_the_guards_on_trims_chatter_for_nothing_and_redoes_a_refusal(shop):
    shop.rows, shop.checks = shop.rows[1:3], {"guards": False}
    shop.harness.model.replies.extend(
        ["Sure! Here is your description:\n\nA thing.", "I cannot help with that."]
    )
    shop.run()
    shop.checks = {}
    assert shop.run() == (1, 0)
    assert [each.output for each in shop.results] == ["A thing.", "A better thing2 for a home."]


def test_a_new_rule_on_one_field_keeps_the_other_fields(shop):
    shop.rows, shop.checks = shop.rows[:1], {"fields": {"title": {}, "body": {}}}
    shop.harness.model.replies.extend(
        [{"title": "Far too long", "body": "Old."}, {"title": "Short", "body": "New."}]
    )
    shop.run()
    shop.checks = {"fields": {"title": {"max_words": 2}, "body": {}}}
    shop.run()
    assert shop.results[0].output == {"title": "Short", "body": "Old."}


class Open(BaseModel):
    model_config = ConfigDict(extra="allow")


class Derived(Product):
    @model_validator(mode="before")
    @classmethod
    def from_notes(cls, row):
        return row | {"name": row["notes"]}


class Aliased(BaseModel):
    text: str = Field(validation_alias=AliasChoices("remark", "notes"))


@dataclass
class Plain:
    name: str


@pytest.mark.parametrize(
    ("kind", "calls"), [(dict, 2), (Open, 2), (Derived, 2), (Aliased, 2), (Product, 1), (Plain, 1)]
)
def test_a_cell_counts_as_read_whenever_the_input_type_could_see_it(harness, kind, calls):
    seen = []

    def write(row):
        seen.append(row)
        return "text"

    write.__annotations__["row"] = kind
    harness.include(Job(write))
    for notes in ("old", "new"):
        harness.client.submit_batch("write", [product(1, notes=notes)], name="b")
        harness.drain()
    assert len(seen) == calls


def test_a_result_from_before_a_recheck_is_scored_again_when_it_comes_back(shop):
    shop.rows, shop.prompt, shop.job, banned = shop.rows[1:2], None, own_job(), []
    shop.job.scorer(lambda _, draft: not any(word in draft for word in banned), gate=True)
    for name, recheck in (
        ("thing1", False),
        ("other1", False),
        ("other1", True),
        ("thing1", False),
    ):
        banned += ["thing"] * recheck
        shop.rows[0]["name"] = name
        shop.run(recheck=recheck)
    assert shop.results[0].status == "exhausted"


def test_a_rule_that_was_failed_before_or_overruled_costs_nothing_when_it_changes(shop):
    shop.checks = {"max_words": 3}
    shop.edit("Mine, which is far too long for it.")
    shop.client.reject(shop.results[4].session_id)
    shop.checks["max_words"] = 4
    shop.harness.settings = shop.harness.settings.model_copy(update={"judge_model": "other"})
    assert (shop.run(), shop.run(recheck=True)) == ((0, 0), (0, 0))
    assert [each.status for each in shop.results[2:5]] == ["paused", "passed", "rejected"]


def test_a_word_list_in_another_module_counts_as_part_of_the_checks(shop):
    shop.prompt, words = None, ModuleType("words")
    for words.BANNED, calls in ((["rusty"], 20), (["rusty", "cheap"], 2)):
        shop.job = own_job(lambda _: Checks(excludes=words.BANNED))
        assert shop.run() == (calls, 0)
