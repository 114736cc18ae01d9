"""A second run pays only for what a change touches, and loses no text."""

import asyncio
import csv
import json
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from pydantic import AliasChoices, BaseModel, ConfigDict, Field, model_validator

from redraft import App, Checks, Conflict, Fail, Job, Policy, judge, read_rows
from redraft.graph import nodes
from tests.support.scripted import state
from tests.support.shop import kinds_of, listing, product

GENERATE = App().jobs["generate"]


class Shop:
    """Runs a file of products, again and again. The job is at hand, or only a worker has it."""

    def __init__(self, harness, at_hand, count=20):
        self.harness, self.client, self.at_hand = harness, harness.client, at_hand
        self.rows, self.prompt, self.checks, self.policy = (
            [*map(product, range(count))],
            "Describe {name}.",
            {},
            {},
        )
        self.job = GENERATE
        harness.model.default = lambda request: listing(request.messages[-1].content)

    def submit(self, **options):
        Path("in.jsonl").write_text("".join(json.dumps(row) + "\n" for row in self.rows))
        self.harness.include(self.job)
        rows = read_rows("in.jsonl", prompt=self.prompt, defaults=self.checks)
        self.batch = self.client.submit_batch(
            self.job if self.at_hand else self.job.name, rows, policy=self.policy, **options
        )
        return self.batch.submitted

    def run(self, **options):
        """Gives the number of calls for drafts, and for verdicts."""
        self.harness.model.requests.clear()
        self.submit(**options)
        self.harness.drain()
        return kinds_of(self.prompts)

    @property
    def prompts(self):
        return [request.messages[-1].content for request in self.harness.model.requests]

    @property
    def results(self):
        return list(self.batch.results())

    @property
    def shown(self):
        return [(each.status, each.output, each.outdated, each.updated_at) for each in self.results]

    def edit(self, text):
        """Rows 3, 7, 11... go to review, and a person rewrites the first."""
        self.checks, self.policy = (
            self.checks | {"rubric": "Bold."},
            {"max_attempts": 1, "review_below": 0.8},
        )
        self.run()
        self.client.approve(self.results[3].session_id, edit=text)


@pytest.fixture(params=["at hand", "by name"])
def shop(request, harness):
    return Shop(harness, request.param == "at hand")


def without(shown, *positions):
    return [each for position, each in enumerate(shown) if position not in positions]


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


def test_the_submit_says_what_it_will_do_and_a_dry_run_does_none_of_it(new_harness):
    shop = Shop(new_harness(prices={"scripted": {"input": 100, "output": 100}}), at_hand=True)
    first = shop.submit(dry_run=True)
    assert (first.started, shop.client.batches()) == (20, [])
    assert first.cost > 0
    shop.edit("Mine.")
    shop.rows[1]["name"], shop.checks["excludes"] = "other1", ["cheap"]
    shop.rows += [product(21), product(21)]
    before, spent = shop.shown, shop.batch.status().usage.cost
    said = shop.submit(dry_run=True)
    assert (said.started, said.changed, said.kept, said.edits, said.bad) == (4, 3, 17, 1, 1)
    assert shop.shown == before
    assert shop.submit() == said
    shop.harness.drain()
    assert said.cost == pytest.approx(shop.batch.status().usage.cost - spent, rel=0.2)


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


@pytest.mark.parametrize("change", ["prompt", "word", "model"])
def test_when_the_budget_runs_out_the_old_text_stays_and_an_undo_brings_it_back(shop, change):
    shop.run()
    before, spent = shop.shown, shop.batch.status().spent_tokens
    if change == "prompt":
        shop.prompt = "Write a poem on {name}."
    elif change == "word":
        shop.checks = {"excludes": ["shiny"]}
    else:
        shop.policy = {"models": ["other"]}
    assert (
        0
        < shop.run(budget_tokens=spent + (260 if change == "word" else 200))[0]
        < (4 if change == "word" else 20)
    )
    assert shop.batch.status().reason == "budget"
    for now, (_, text, _, _) in zip(shop.results, before, strict=True):
        assert now.passed != now.outdated
        assert now.passed or now.output == text
    shop.batch.export("out.csv")
    rows = list(csv.DictReader(Path("out.csv").read_text("utf-8-sig").splitlines()))
    assert all(
        row["output"] and (row["outdated"] == "true") == (row["status"] != "passed") for row in rows
    )
    shop.prompt, shop.checks, shop.policy = "Describe {name}.", {}, {}
    assert shop.run() == (0, 0)
    assert (shop.shown, shop.batch.status().state) == (before, "done")


def test_a_row_that_cannot_be_redone_keeps_its_earlier_text(shop):
    shop.run()
    shop.prompt, shop.policy = "Write a poem on {name}.", {"max_attempts": 1}
    shop.checks = {"max_words": 3}
    shop.harness.model.replies.extend([Fail("No."), "", "Far too many words here."])
    shop.run()
    failed, empty, long = shop.results[:3]
    assert (failed.status, failed.output, failed.outdated) == (
        "failed",
        "A cheap shiny thing0 for a home.",
        True,
    )
    assert (empty.status, empty.output, empty.outdated, empty.score) == (
        "exhausted",
        "A thing1 for a home.",
        True,
        None,
    )
    assert (long.output, long.outdated, long.outdated_output) == (
        "Far too many words here.",
        False,
        "A thing2 for a home.",
    )


def test_a_longer_ladder_leaves_alone_the_rows_that_never_reached_its_new_rung(shop):
    shop.checks, shop.policy = {"excludes": ["cheap"]}, {"models": ["small"]}
    shop.run()
    shop.policy = {"models": ["small", "large"]}
    assert shop.run() == (4, 0)


def test_an_edit_outlasts_every_rerun_that_does_not_concern_it(shop):
    shop.checks = {"max_words": 8}
    shop.edit("Mine, which is longer than the old limit would ever allow.")
    before = shop.shown[3]
    shop.rows[3]["notes"], shop.checks["excludes"] = "changed", ["cheap"]
    shop.policy |= {"threshold": 0.85, "models": ["other"]}
    shop.run()
    assert (shop.shown[3], shop.batch.submitted.edits) == (before, int(shop.at_hand))


@pytest.mark.parametrize("change", ["input", "rule"])
@pytest.mark.parametrize("then", ["undo", "approve", "retry"])
def test_an_edit_that_a_change_concerns_goes_to_the_inbox_with_the_reason(shop, change, then):
    shop.edit("My very own words.")
    before, id = shop.shown[3], shop.results[3].session_id
    if change == "input":
        shop.rows[3]["name"] = "other3"
    else:
        shop.checks["excludes"] = ["very"]
    for _ in range(2):
        assert shop.run() == (0, 0)
        held = next(each for each in shop.client.inbox() if each.session_id == id)
        assert held.output == "My very own words."
        assert ("input has changed" if change == "input" else 'Do not use "very"') in held.error
    if then == "undo":
        shop.rows[3]["name"] = "thing3"
        shop.checks.pop("excludes", None)
    else:
        getattr(shop.client, then)(id)
    assert shop.run() == ((1, 1) if then == "retry" else (0, 0))
    if then == "undo":
        assert shop.shown[3] == before
    else:
        assert (shop.results[3].output == "My very own words.") == (then == "approve")
        assert shop.results[3].passed or shop.results[3].outdated_output == "My very own words."


class Product(BaseModel):
    name: str


def own_job(*checks, version=1):
    async def describe(product: Product, ctx) -> str:
        return await ctx.chat(f"Describe {product.name}.")

    job = Job(describe, version=version)
    for each in checks:
        job.check(each)
    return job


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


def test_a_row_that_was_stopped_goes_on_with_the_draft_that_was_paid_for(shop):
    shop.rows, shop.checks = shop.rows[:1], {"rubric": "Bold."}
    shop.harness.model.replies.extend(["A paid thing0.", Fail("The judge is gone.")])
    shop.run()
    assert shop.results[0].status == "failed"
    assert shop.run() == (0, 1)
    assert (shop.results[0].status, shop.results[0].output) == ("passed", "A paid thing0.")


@pytest.mark.parametrize(
    "change", [{"checks": {"excludes": ["cheap"]}}, {"policy": {"threshold": 0}}]
)
def test_a_rerun_during_a_call_lets_it_end_and_holds_it_to_the_new_rules(shop, change):
    shop.rows, shop.checks, complete = (
        shop.rows[:1],
        {"excludes": ["cheap"]} if "policy" in change else {},
        shop.harness.model.complete,
    )

    async def slow(request):
        shop.harness.model.complete = complete
        vars(shop).update(change)
        await asyncio.to_thread(shop.submit)
        return await complete(request)

    shop.harness.model.complete = slow
    assert shop.run() == (2, 0)
    result = shop.results[0]
    assert (result.status, len(result.attempts), result.output) == (
        "passed",
        2,
        "A better shiny thing0 for a home.",
    )


def test_a_crash_while_scoring_again_repeats_no_call(shop, monkeypatch):
    class Crash(BaseException):
        pass

    shop.rows = shop.rows[:1]
    shop.run()
    original = nodes.Rescore.run

    async def crashing(self, ctx):
        monkeypatch.setattr(nodes.Rescore, "run", original)
        await original(self, ctx)
        raise Crash

    monkeypatch.setattr(nodes.Rescore, "run", crashing)
    shop.checks = {"rubric": "Bold."}
    with pytest.raises(Crash):
        shop.run()
    assert shop.results[0].outdated
    shop.harness.drain()
    assert (kinds_of(shop.prompts), shop.results[0].status, shop.results[0].score) == (
        (0, 1),
        "passed",
        0.9,
    )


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


def test_a_plan_goes_back_only_for_the_step_that_breaks_a_new_rule(shop):
    def planned(banned, **policy):
        async def chapter(_, ctx) -> str:
            return await ctx.chat(ctx.plan.current_step_text)

        job = Job(chapter, policy=Policy(**policy))
        job.planner(lambda _: ["thing1", "thing10", "thing2"])
        job.check(Checks(excludes=banned))
        job.scorer(
            lambda _, draft, ctx: 0.85 if ctx.plan.position == 2 and "better" not in draft else 1
        )
        return job

    shop.rows, shop.prompt, shop.job = shop.rows[:1], None, planned([])
    assert shop.run() == (3, 0)
    first = shop.shown
    shop.job = planned(["rusty"], threshold=0.5)
    assert (shop.run(), shop.shown) == ((0, 0), first)
    shop.job = planned(["cheap"])
    assert shop.run() == (1, 0)
    assert shop.results[0].output == [
        "A thing1 for a home.",
        "A better shiny thing10 for a home.",
        "A thing2 for a home.",
    ]
    shop.job = planned(["cheap"], threshold=0.9)
    shop.harness.model.replies.append("A better end.")
    assert (shop.run(), shop.results[0].status, shop.results[0].output[2]) == (
        (1, 0),
        "passed",
        "A better end.",
    )


@pytest.mark.parametrize("order", [1, -1])
def test_a_reader_sees_each_row_once_whatever_is_submitted_meanwhile(harness, order):
    shop = Shop(harness, at_hand=True)
    shop.run()
    keys, page = [], None
    while page is None or page.cursor:
        page = shop.batch.page(limit=6, cursor=page and page.cursor)
        keys += [each.key for each in page]
        shop.rows = shop.rows[::order]
        shop.submit()
    assert keys == [str(n) for n in range(20)]


def test_a_sample_runs_only_its_rows_and_they_count_towards_the_full_run(new_harness):
    shop = Shop(
        new_harness(prices={"scripted": {"input": 100, "output": 100}}), at_hand=True, count=200
    )
    shop.checks, shop.policy = {"excludes": ["shiny"]}, {"max_attempts": 1}
    shop.submit()
    shop.batch.pause()  # as after Ctrl-C: the other rows are open, and must wait
    with pytest.raises(Conflict, match="no sample"):
        shop.batch.projection()
    assert shop.run(sample=50) == (50, 0)
    projection = shop.batch.projection()
    assert (len(projection.results), projection.to_run, shop.batch.wait(0).rows) == (50, 200, 200)
    assert [each.key for each in projection.results] != [str(n) for n in range(50)]
    assert shop.run() == (150, 0)
    rate, cost = projection.pass_rate, projection.cost
    assert (
        rate.low < rate.estimate == sum(each.passed for each in projection.results) / 50 < rate.high
    )
    assert cost.low < shop.batch.status().usage.cost < cost.high
    before, shop.prompt = shop.shown, "Write a poem on {name}."
    assert shop.run(sample=5) == (5, 0)
    assert sum(old != new for old, new in zip(before, shop.shown, strict=True)) == 5
    assert (shop.batch.status().state, shop.batch.status().message[:13]) == (
        "paused",
        "Only a sample",
    )


CHANGES = st.one_of(
    st.tuples(
        st.just("excludes"),
        st.sets(st.sampled_from(["cheap", "shiny", "home", "very"])).map(sorted),
    ),
    st.tuples(st.just("rubric"), st.sampled_from([None, "Bold.", "Anything."])),
    st.tuples(st.just("threshold"), st.sampled_from([0.6, 0.8, 0.95])),
    st.tuples(st.just("max_attempts"), st.integers(1, 3)),
    st.tuples(st.just("review_below"), st.sampled_from([None, 0.85])),
    st.tuples(st.just("name"), st.sampled_from(["thing", "other"])),
    st.tuples(st.just("notes"), st.sampled_from("ab")),
    st.tuples(st.just("edit"), st.none()),
    st.tuples(st.just("cancel"), st.none()),
)


@settings(
    max_examples=40,
    deadline=None,
    derandomize=True,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
@given(st.lists(st.tuples(CHANGES, st.booleans(), st.booleans()), min_size=2, max_size=8))
def test_any_series_of_changes_ends_with_verdicts_that_agree_with_the_present_rules(
    new_harness, series
):
    shop, edited = Shop(new_harness(), at_hand=True), set()
    shop.rows = [product(n) for n in (0, 1, 3, 5, 15)]
    shop.run()
    for (what, value), shop.at_hand, has_budget in series:
        if what == "edit":
            for waiting in shop.client.inbox(limit=1):
                shop.client.approve(
                    waiting.session_id, edit=f"My very own {waiting.input['name']}."
                )
                edited.add(waiting.key)
        elif what == "cancel":
            shop.batch.cancel()
        elif what in ("name", "notes"):
            shop.rows = [
                row | {what: f"{value}{row['id']}"} if row["id"] % 3 == 0 else row
                for row in shop.rows
            ]
        else:
            (shop.policy if what in Policy.model_fields else shop.checks)[what] = value
        shop.run(budget_tokens=10**9 if has_budget else 1)
        assert all(each.output for each in shop.results)
    shop.run(budget_tokens=10**9)
    policy = Policy(**shop.policy)
    for row, result in zip(shop.rows, shop.results, strict=True):
        if result.key in edited:
            assert result.output.startswith("My very own")
            assert result.reason == "review" or (
                result.reason == "approved" and row["name"] in result.output
            )
            continue
        clean = not any(word in result.output for word in shop.checks.get("excludes", ()))
        brief = {"task": row["name"], "draft": result.output, "rubric": shop.checks.get("rubric")}
        score = json.loads(listing(json.dumps(brief)))["score"] if brief["rubric"] else 1
        assert row["name"] in result.output
        assert result.passed == (clean and score >= policy.threshold)
        assert result.passed or result.attempts_exhausted
        assert (result.reason == "review") == (
            not result.passed and result.score < (policy.review_below or 0)
        )
    before = shop.shown
    assert (shop.run(), shop.shown) == ((0, 0), before)


def book(outside, banned=()):
    """A plan of three steps, whose second needs a person. Its effect writes into `outside`."""

    async def chapter(product: Product, ctx) -> str:
        return await ctx.chat(f"{product.name[:-1]}{ctx.plan.current_step_text}")

    job = Job(chapter, policy=Policy(max_attempts=1, review_below=0.8))
    job.planner(lambda _: ["1", "2", "10"])
    job.progress(lambda _, steps: [step for step in steps if step in outside])
    job.effect(lambda _, draft, ctx: outside.update({ctx.plan.current_step_text: draft}))
    job.check(Checks(excludes=banned))
    job.scorer(lambda _, draft: 0.7 if "thing2" in draft else 1)
    return job


@pytest.fixture
def outside(shop):
    shop.rows, shop.prompt, shop.job = shop.rows[:1], None, book(written := {})
    shop.run()
    shop.client.approve(shop.results[0].session_id, edit="My very own.")
    shop.harness.drain()
    return written


def test_a_plan_holds_an_edit_that_breaks_a_rule_and_still_mends_its_other_steps(shop, outside):
    shop.job = book(outside, ["very", "cheap"])
    for shop.policy in ({}, {"threshold": 0.5}, {"review_below": None}):
        assert shop.run() == (0, 0)
        assert (shop.results[0].reason, 'Do not use "very"' in shop.results[0].error) == (
            "review",
            True,
        )
    shop.client.approve(shop.results[0].session_id, edit="My own.")
    shop.harness.drain()
    result = shop.results[0]
    assert (result.status, result.output[1:]) == (
        "passed",
        ["My own.", "A better shiny thing10 for a home."],
    )
    assert [*outside.values()] == result.output


def test_a_plan_under_a_new_input_keeps_its_edit_and_an_undo_puts_its_effects_back(shop, outside):
    before = dict(outside)
    shop.rows[0]["name"] = "other0"
    assert shop.run() == (1, 0)
    assert (shop.results[0].reason, "other1" in outside["1"]) == ("review", True)
    shop.rows[0]["name"] = "thing0"
    assert (shop.run(), shop.results[0].status, outside) == ((0, 0), "passed", before)
    shop.rows[0]["name"] = "other0"
    shop.run()
    shop.client.approve(shop.results[0].session_id)
    shop.harness.drain()
    assert (
        shop.results[0].output
        == [*outside.values()]
        == ["A other1 for a home.", "My very own.", "A cheap shiny other10 for a home."]
    )


def test_a_plan_that_is_generated_again_does_not_take_its_old_work_for_done(shop):
    shop.rows, shop.prompt, shop.job = [product(0, name="first0")], None, book(outside := {})
    shop.run()
    shop.rows[0]["name"] = "other0"
    assert (shop.run(), all("other" in text for text in outside.values())) == ((3, 0), True)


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


def test_reprocess_does_not_overwrite_a_held_edit_that_was_cancelled(shop):
    shop.rows = shop.rows[:4]
    shop.edit("My very own words.")
    shop.checks["excludes"] = ["very"]
    shop.run()
    shop.batch.cancel()
    assert shop.batch.reprocess(status="cancelled") == 0
    shop.run()
    assert (shop.results[3].reason, shop.results[3].output) == ("review", "My very own words.")


def test_a_word_list_in_another_module_counts_as_part_of_the_checks(shop):
    shop.prompt, words = None, ModuleType("words")
    for words.BANNED, calls in ((["rusty"], 20), (["rusty", "cheap"], 2)):
        shop.job = own_job(lambda _: Checks(excludes=words.BANNED))
        assert shop.run() == (calls, 0)


def test_a_row_without_a_key_keeps_its_edit_when_the_template_and_its_cells_change_together(shop):
    shop.rows = [{"name": row["name"], "notes": "none"} for row in shop.rows[:5]]
    shop.edit("My own.")
    shop.rows = [row | {"colour": "red", "notes": "changed"} for row in shop.rows]
    shop.prompt = "Describe {name} in {colour}."
    assert (shop.submit().to_review, shop.results[3].output) == (1, "My own.")
    shop.rows = shop.rows[:2]
    said = shop.submit(dry_run=True)
    assert (said.removed, said.removed_edits) == (3, 1)


def test_a_row_that_has_turned_bad_shows_its_earlier_text(shop):
    shop.run()
    shop.rows[1]["name"] = ""
    assert (shop.submit().bad, shop.batch.submitted.removed) == (1, 0)
    bad = shop.results[1]
    assert (bad.reason, bad.output, bad.outdated) == ("invalid_input", "A thing1 for a home.", True)
