"""A second run that fails, stops or overlaps other work loses no text."""

import asyncio
import csv
from pathlib import Path

import pytest

from redraft import Fail
from redraft.worker import graph
from tests.support.shop import Shop, kinds_of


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
        < shop.run(budget_tokens=spent + (310 if change == "word" else 250))[0]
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
    original = graph.Rescore.run

    async def crashing(self, ctx):
        monkeypatch.setattr(graph.Rescore, "run", original)
        await original(self, ctx)
        raise Crash

    monkeypatch.setattr(graph.Rescore, "run", crashing)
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


def test_a_row_that_has_turned_bad_shows_its_earlier_text(shop):
    shop.run()
    shop.rows[1]["name"] = ""
    assert (shop.submit().bad, shop.batch.submitted.retired) == (1, 0)
    bad = shop.results[1]
    assert (bad.reason, bad.output, bad.outdated) == ("invalid_input", "A thing1 for a home.", True)
