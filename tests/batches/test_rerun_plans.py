"""A second run of a plan redoes only the steps that a change touches."""

import pytest

from redraft import Checks, Job, Policy
from tests.support.shop import Product, product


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
    shop.client.approve(shop.results[0].session_id, edit="My own.", seen=shop.results[0].revision)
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
    shop.client.approve(shop.results[0].session_id, seen=shop.results[0].revision)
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
