import itertools
import json
import re
from collections import Counter

import pytest

from redraft import Job
from redraft.core.interruptions import Outage
from redraft.llm.request import Reply
from redraft.reports.page import report_page
from tests.support.model_server import Failure

PRICES = {
    "small": {"input": 0, "output": 100},
    "middle": {"input": 0, "output": 500},
    "large": {"input": 0, "output": 3000},
}
POOL = {"models": ["large", "small", "middle"], "ladder": "learned", "max_attempts": 12}
SKILL = {"small": 5, "middle": 8, "large": 9}
WITHOUT_LARGE = 48
"""The most of 60 rows that the other two can pass."""


def number(request):
    return int(re.search(r"row (\d+)", request.messages[0].content)[1])


@pytest.fixture
def pool(new_harness):
    """Of every ten rows, each model passes as many as its skill. An attempt is ten tokens."""
    harness, serial = (
        new_harness(prices=PRICES, max_output_tokens=10, model="small"),
        itertools.count(),
    )
    harness.model.default = lambda request: Reply(
        f"{'cat' if number(request) % 10 < SKILL[request.model] else 'dog'} {next(serial)}", 5, 10
    )
    return harness


def rows(count, term="cat"):
    return [{"id": n, "prompt": f"row {n}", "contains": term} for n in range(count)]


def run(pool, count=60, policy=POOL, term="cat", **options):
    before = len(pool.model.requests)
    batch = pool.client.submit_batch(
        "generate", rows(count, term), name="rows", policy=policy, **options
    )
    pool.drain()
    batch.calls = pool.model.requests[before:]
    return batch


def test_rows_start_on_the_cheap_model_and_move_up_and_the_report_says_so(pool):
    batch = run(pool, budget_cost=5)
    results = list(batch.results())
    assert sum(result.passed for result in results) > WITHOUT_LARGE
    assert Counter(result.attempts[0].model for result in results)["small"] > 50
    assert all(a.choice.model == a.model for result in results for a in result.attempts)
    report = batch.report()
    small, middle, large = report.ladder.by_model
    assert small.passed + middle.passed + large.passed == batch.status().counts["passed"]
    assert small.usage.cost + middle.usage.cost + large.usage.cost == pytest.approx(
        batch.status().usage.cost
    )
    assert large.passed >= large.rescued > 0
    assert report.ladder.recommended.models[0] == "small"
    assert report.ladder.one_more_pass > 0.01
    assert "--models small," in report_page(report)


@pytest.mark.long
@pytest.mark.parametrize("how", ["resume", "submit", "renew"])
def test_a_row_that_the_budget_does_not_reach_keeps_its_draft_and_goes_on_with_more(pool, how):
    batch = run(pool, budget_cost=0.15)
    status, stopped = batch.status(), [r for r in batch.results() if r.reason == "budget"]
    assert (status.state, status.counts["exhausted"]) == ("done", 60 - status.counts["passed"])
    assert 0.13 < status.spent_cost <= 0.15
    assert len(stopped) > 10
    assert all(r.output.startswith("dog") and "budget" in r.error for r in stopped)

    assert run(pool, budget_cost=0.15).calls == []
    assert batch.resume().active == 0
    if how == "submit":
        assert run(pool, budget_cost=5, dry_run=True).submitted.started == len(stopped)
        assert run(pool, budget_cost=5).submitted.changed == 0
    else:
        batch.resume(**{"renew_budget": True} if how == "renew" else {"budget_cost": 5})
        pool.drain()
    assert batch.status().counts["passed"] > status.counts["passed"]
    assert how == "renew" or batch.status().counts["passed"] > WITHOUT_LARGE
    after = pool.client.get(stopped[0].session_id)
    assert after.attempts[: len(stopped[0].attempts)] == [
        each.model_copy(update={"draft": after.attempts[0].draft}) for each in stopped[0].attempts
    ]


def test_a_row_that_gave_up_into_the_inbox_goes_on_too_and_a_reviewer_is_always_obeyed(pool):
    batch = run(pool, policy=POOL | {"review_below": 0.5, "feedback": "learned"}, budget_cost=0.15)
    waiting = [r for r in batch.results() if r.reason == "review" and len(r.attempts) < 12]
    assert len(waiting) > 10
    batch.resume(budget_cost=5)
    pool.drain()
    assert batch.status().counts["passed"] > WITHOUT_LARGE
    left = next(result for result in batch.results() if not result.passed)
    pool.client.retry(left.session_id, note="Say cat.")
    pool.drain()
    assert "Say cat." in pool.model.requests[-1].messages[-1].content


def test_a_pass_that_costs_more_than_it_is_worth_is_not_bought_until_it_is_worth_more(pool):
    batch = run(pool, policy=POOL | {"max_cost_per_pass": 0.02})
    assert "large" not in {request.model for request in batch.calls}
    stopped = [result for result in batch.results() if result.reason == "not_worth_it"]
    assert len(stopped) > 5
    assert "one is worth $0.02" in stopped[0].error
    assert run(pool, policy=POOL | {"max_cost_per_pass": 0.02}, budget_cost=9).calls == []
    again = run(pool, policy=POOL | {"max_cost_per_pass": 1})
    assert {number(request) % 10 for request in again.calls} <= {5, 6, 7, 8, 9}
    assert "large" in {request.model for request in again.calls}


def test_a_fixed_ladder_keeps_its_order_and_stops_where_it_does_not_pay(pool):
    policy = {"models": ["middle", "small", "large"], "max_cost_per_pass": 0.005}
    results = list(run(pool, policy=policy).results())
    assert {tuple(a.model for a in r.attempts) for r in results} <= {
        ("middle",),
        ("middle", "small"),
    }
    assert {r.reason for r in results} == {"threshold", "not_worth_it"}


def test_only_a_model_that_leaves_the_pool_has_its_rows_redone(pool):
    batch = run(pool, budget_cost=5)
    assert run(pool, policy=POOL | {"models": ["middle", "small", "large"]}).calls == []
    recommended = {"models": batch.report().ladder.recommended.models, "max_attempts": 12}
    assert {number(each) % 10 for each in run(pool, policy=recommended).calls} <= {9}
    assert {number(each) % 10 for each in run(pool).calls} <= {9}
    by_large = {
        int(r.key) for r in batch.results() if r.attempts[r.best_attempt - 1].model == "large"
    }
    redone = {*map(number, run(pool, policy=POOL | {"models": ["small", "middle"]}).calls)}
    assert by_large <= redone <= by_large | {*range(9, 60, 10)}


def test_what_was_learned_under_a_check_that_nothing_passed_is_forgotten_with_it(pool):
    policy = POOL | {"max_cost_per_pass": 0.1, "max_attempts": 6}
    assert run(pool, policy=policy, term="unicorn").status().counts["passed"] == 0
    assert run(pool, policy=policy).status().counts["passed"] >= 45


def test_a_sample_spends_only_its_part_of_the_budget(pool):
    batch = run(pool, 400, budget_cost=0.6, sample=20)
    assert 0.02 <= batch.status().spent_cost < 0.12


@pytest.mark.parametrize("helps", ["hint", "none"])
def test_feedback_is_sent_only_to_a_model_that_it_helps(new_harness, helps):
    harness, serial, tried = new_harness(), itertools.count(), Counter()

    def reply(request):
        style = "hint" if "Give only the answer" in request.messages[-1].content else "none"
        tried[number(request)] += 1
        good = tried[number(request)] > 1 and style == helps
        return f"{'cat' if good else 'dog'} {next(serial)}"

    harness.model.default = reply
    batch = run(harness, 120, {"feedback": "learned", "max_attempts": 4}, first_wave=4)
    retries = {row.feedback: row for row in batch.report().ladder.by_feedback}
    other = retries.pop("none" if helps == "hint" else "hint", None)
    assert retries[helps].passed == retries[helps].attempts > 115
    assert not other or other.attempts < 50


def test_single_submits_learn_for_their_job_within_their_own_budget(pool):
    pool.model.default = lambda request: Reply(
        f"{'dog' if request.model == 'small' else 'cat'} {len(pool.model.requests)}", 5, 10
    )
    policy = POOL | {"max_cost": 0.02}
    results = [pool.run("generate", row, policy=policy) for row in rows(40)]
    assert "large" not in {request.model for request in pool.model.requests}
    assert all(result.passed for result in results[-10:])
    assert sum(len(result.attempts) for result in results[-10:]) < 16
    assert 0 < pool.db.ttl(f"{pool.prefix}outcomes:generate:1") <= 7 * 86400


def test_a_choice_outlasts_an_outage_and_reaches_a_job_with_its_own_sdk(pool):
    seen = []

    async def write(input: int, ctx) -> str:
        seen.append(ctx.model)
        await ctx.reserve(10, 10)
        await ctx.charge(input_tokens=10, output_tokens=10)
        if len(seen) < 20:
            raise Outage("down")
        return "text"

    harness_policy = POOL | {"models": ["a", "b", "c"]}
    pool.settings.prices.update(dict.fromkeys("abc", pool.settings.prices["small"]))
    result = pool.run(Job(write), 1, policy=harness_policy)
    assert set(seen) == {result.attempts[0].choice.model}
    counts = pool.db.hgetall(f"{pool.prefix}outcomes:write:1")
    assert counts[json.dumps([seen[0], 0, "", 0, "", ""])].startswith("1 1 ")


def test_a_pool_with_a_model_that_has_no_price_pays_for_nothing(pool):
    batch = run(pool, policy=POOL | {"models": ["small", "mystery"]})
    assert (batch.status().reason, batch.calls) == ("no_price", [])
    assert "'mystery' has none" in batch.status().message


def test_a_row_that_one_model_of_the_pool_rejects_goes_to_another(new_harness, model):
    too_long = Failure(400, "context_length_exceeded")
    model.reply = lambda body: (
        too_long if body["model"] == "small" or "row 0" in str(body) else "cat"
    )
    harness = new_harness(prices=PRICES, max_output_tokens=10, model="small", base_url=model.url)
    batch = harness.client.submit_batch("generate", rows(6), policy=POOL)
    harness.drain()
    first, *others = batch.results()
    assert first.reason == "bad_request" and all(each.passed for each in others)
    assert "small" not in {each.attempts[0].model for each in others}
