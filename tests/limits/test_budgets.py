import asyncio
import itertools
import time
from collections import Counter, defaultdict

import pytest

from redraft import Job
from redraft.core.ids import draft_key
from tests.support.model_server import DROP, Failure, last_prompt, words
from tests.support.scripted import state

PRICES = {"m": {"input": 1000, "output": 2000}}


@pytest.fixture
def served(new_harness, model):
    numbers = itertools.count()
    model.reply = lambda body: (
        f"dog {next(numbers)} "
        + "x " * 47
        + ("cat" if "Give only the answer" in last_prompt(body) else "eel")
    )
    return new_harness(
        model="m", base_url=model.url, max_output_tokens=100, prices=PRICES, raise_errors=False
    )


def rows(count):
    return [
        {"id": n, "prompt": f"row {n}", "contains": "cat", "guards": False} for n in range(count)
    ]


def test_a_batch_pauses_at_its_cap_and_goes_on_when_it_is_raised(served, model):
    batch = served.client.submit_batch("generate", rows(30), budget_tokens=2200)
    served.drain()
    status = batch.wait(0)
    assert (status.state, status.reason) == ("paused", "budget")
    assert 2200 - 250 < model.tokens == status.spent_tokens == status.usage.tokens <= 2200
    assert all(result.output for result in batch.results()), (
        "every row gets its first attempt before any retry"
    )
    batch.resume()
    served.drain()
    assert (batch.status().state, model.tokens) == ("paused", status.spent_tokens)
    batch.resume(budget_tokens=10_000)
    served.drain()
    assert (batch.status().counts["passed"], len(model.requests)) == (30, 60)


def test_calls_that_only_wait_for_others_to_settle_do_not_pause_the_batch(served, model):
    model.script("cat")
    batch = served.client.submit_batch("generate", rows(40), budget_tokens=500)  # two holds at most
    served.drain()
    assert (batch.status().state, batch.status().counts["passed"]) == ("done", 40)
    assert model.most_in_flight <= 2


def test_a_budget_in_money_holds_and_judges_count(served, model):
    model.reply = lambda body: (
        {"issues": [], "score": 1} if "response_format" in body else "a " * 20
    )
    batch = served.client.submit_batch(
        "generate", [row | {"contains": "a", "rubric": "r"} for row in rows(50)], budget_cost=3
    )
    served.drain()
    status = batch.status()
    assert (status.reason, status.usage.tokens) == ("budget", model.tokens)
    assert status.counts["passed"] > 0
    assert (
        1
        < status.spent_cost
        == pytest.approx((status.usage.input_tokens + 2 * status.usage.output_tokens) / 1000)
    )
    assert status.spent_cost <= 3


def test_a_money_budget_on_a_model_with_no_price_is_refused(served, model):
    result = served.run(
        "generate", {"prompt": "p"}, policy={"max_cost": 1, "models": ["unheard-of"]}
    )
    assert state(result) == ("failed", "no_price")
    assert "REDRAFT_PRICES" in result.error
    batch = served.client.submit_batch(
        "generate", rows(200), policy={"models": ["unheard-of"]}, budget_cost=1
    )
    served.drain()
    assert (batch.status().reason, model.requests) == ("no_price", [])


def test_a_sessions_own_budget_ends_it_with_its_best_draft(served, model):
    result = served.run(
        "generate",
        {"prompt": "p", "contains": "owl"},
        policy={"max_tokens": 300, "max_attempts": 9},
    )
    assert (*state(result), result.output[:5]) == ("exhausted", "budget", "dog 0")
    assert model.tokens == result.usage.tokens <= 300


def test_a_reply_that_the_budget_cut_short_is_no_attempt(served, model):
    model.script("word " * 90)
    result = served.run("generate", {"prompt": "p", "guards": False}, policy={"max_tokens": 150})
    assert (*state(result), result.attempts, len(model.requests)) == ("exhausted", "budget", [], 1)
    assert model.tokens <= 150


@pytest.mark.parametrize(
    ("fault", "lost"),
    [(DROP, True), (Failure(504), True), (Failure(503), False), (Failure(429), False)],
)
def test_a_call_whose_reply_was_lost_counts_in_full_and_a_refused_one_not_at_all(
    served, model, fault, lost
):
    model.script(fault, "cat")
    batch = served.client.submit_batch("generate", rows(1))
    served.drain()
    assert batch.status().spent_tokens - batch.status().usage.tokens == lost * (
        64 + 8 + len('row 0\n\nUse the word "cat".') + 100
    )


def test_an_outage_does_not_touch_every_row(served, model):
    model.script(Failure(503))
    batch = served.client.submit_batch("generate", rows(1000))
    for _ in range(3):
        served.advance(0.1)
    assert batch.status().counts["waiting"] <= 50
    assert "unavailable" in batch.status().waiting_for


def test_a_job_with_its_own_sdk_is_held_to_the_budget(harness):
    spent = []

    async def own(input, ctx):
        await ctx.reserve(input_tokens=10, output_tokens=90)
        await asyncio.sleep(0.001)
        spent.append(40)
        if input % 5:  # every fifth forgets to settle, and its whole hold counts
            await ctx.charge(input_tokens=10, output_tokens=30)

    harness.include(Job(own))
    batch = harness.client.submit_batch("own", range(100), budget_tokens=1000)
    harness.drain()
    status = batch.status()
    assert status.reason == "budget"
    assert sum(spent) < status.spent_tokens and 900 < status.spent_tokens <= 1000


@pytest.mark.parametrize(
    ("limit", "seconds"), [({"requests_per_minute": 6}, 190), ({"tokens_per_minute": 600}, 38)]
)
def test_rate_limits_pace_model_calls_and_cost_no_attempt(new_harness, limit, seconds):
    harness, times = new_harness(rate_limits={"scripted": limit}), []
    harness.model.default = lambda request: times.append(harness._clock.offset) or "word " * 19

    async def twice(input, ctx):
        return [await ctx.chat("Go.", history=False) for _ in range(2)]

    harness.include(Job(twice))
    sessions = [harness.client.submit("twice", n, policy={"max_errors": 1}) for n in range(10)]
    harness.drain()
    assert all(session.get().passed for session in sessions)
    assert len(times) == 20
    assert seconds - 15 < times[-1] < seconds * 1.5


def test_an_error_beside_a_rate_limited_candidate_does_not_pay_in_a_loop(new_harness):
    harness = new_harness(rate_limits={"*": {"requests_per_minute": 1}}, raise_errors=False)
    harness.model.default = "not a number"

    async def parse(input, ctx):
        return int(await ctx.chat("Go."))

    result = harness.run(Job(parse), None, policy={"candidates": 2, "max_errors": 2})
    assert (*state(result), len(harness.model.requests)) == ("failed", "max_errors", 4)


def test_a_second_reserve_in_one_function_waits_its_turn_and_repeats_no_call(new_harness):
    calls = []

    async def twice(input, ctx):
        for _ in range(2):
            await ctx.reserve(1, 1)
            calls.append(1)
            await ctx.charge(input_tokens=1)

    assert new_harness(rate_limits={"*": {"requests_per_minute": 100}}).run(Job(twice), None).passed
    assert len(calls) == 2


@pytest.mark.parametrize("fault", ["rejected", "hung"])
def test_a_candidate_whose_call_is_rejected_or_hangs_does_not_lose_the_others(
    served, model, time_out, fault
):
    async def pair(input, ctx):
        return await ctx.chat("Go.") if ctx.candidate == 0 else "the other"

    def hang(body):
        time_out(after=draft_key(1))
        return model.hang(body)

    model.reply = hang if fault == "hung" else lambda body: Failure(400)
    assert served.run(Job(pair), None, policy={"candidates": 2}).output == "the other"


def test_round_amounts_are_stored_as_integers(new_harness):
    """Redis 7.2.0 to 7.2.4 spell them as 1e+8."""

    async def write(input, ctx):
        await ctx.reserve(cost=0.10)
        await ctx.charge(cost=0.10)
        return "text"

    harness = new_harness(result_ttl=10**5)
    result = harness.run(Job(write), {}, policy={"max_cost": 1})
    assert (result.status, result.usage.cost) == ("passed", 0.1)
    assert harness.client.spend()[0].cost == 0.1


class Shop:
    """Replies of 40 words, and of 600 for one row in fifty. It keeps its own bill."""

    def __init__(self, model):
        self.limits, self.finished = defaultdict(list), Counter()
        model.reply = self.reply

    def reply(self, body):
        row = int(body["messages"][0]["content"].split()[1])
        length = 600 if row % 50 == 49 else 40
        self.limits[row].append(body["max_tokens"])
        self.finished[row] += body["max_tokens"] >= length
        return words(length)


def run_shop(new_harness, model, settings=None, **budget):
    shop, prices = Shop(model), {"m": {"input": 0.15, "output": 0.6}}
    harness = new_harness(model="m", base_url=model.url, prices=prices, **settings or {})
    asked = [{"id": n, "prompt": f"row {n} ."} for n in range(150)]
    batch = harness.client.submit_batch("generate", asked, first_wave=10, **budget)
    harness.drain()
    assert all(each.passed and len(each.attempts) == 1 for each in batch.results())
    assert set(shop.finished.values()) == {1} and batch.status().usage.tokens == model.tokens
    return shop


@pytest.mark.usefixtures("either_client")
@pytest.mark.parametrize("budget", [{"budget_cost": 0.06}, {"budget_tokens": 100_000}], ids=str)
def test_under_a_budget_the_limit_fits_the_replies_and_a_long_one_costs_no_attempt(
    new_harness, model, budget
):
    limits = run_shop(new_harness, model, **budget).limits
    assert limits[0] == [2048] and limits[45][0] < 150
    assert limits[49][0] < 150 and limits[49][1:] == [2048]


@pytest.mark.parametrize(
    ("settings", "budget"),
    [({}, {}), ({}, {"budget_cost": 100}), ({"max_output_tokens": 2048}, {"budget_cost": 0.06})],
    ids=["no budget", "a large budget", "the user's limit"],
)
def test_otherwise_the_limit_stays_as_it_is(new_harness, model, settings, budget):
    limits = run_shop(new_harness, model, settings, **budget).limits
    assert {tuple(each) for each in limits.values()} == {(2048,)}


@pytest.mark.parametrize("owner", ["batch", "tenant"])
def test_calls_in_flight_hold_only_a_share_of_what_is_left(served, model, owner):
    model.reply = lambda body: time.sleep(0.05) or "cat"
    if owner == "batch":
        served.client.submit_batch("generate", rows(40), budget_tokens=5000)
    else:
        served.client.tenant("acme").set_budget(tokens=5000)
        for row in rows(40):
            served.client.submit("generate", {"prompt": row["prompt"]}, tenant="acme")
    served.drain()
    assert len(model.requests) == 40 and 3 <= model.most_in_flight <= 6


def test_those_in_line_for_a_budget_go_by_fewest_attempts(served, model):
    replies = itertools.count()
    model.reply = lambda body: f"dog {next(replies)}"
    policy = {"max_attempts": 12, "backoff": {"initial": 0}}
    batch = served.client.submit_batch("generate", rows(30), policy=policy, budget_tokens=4000)
    served.drain()
    assert batch.status().reason == "budget"
    made = [len(each.attempts) for each in batch.results()]
    assert min(made) >= 2 and max(made) - min(made) <= 2


@pytest.mark.parametrize("owner", ["batch", "tenant"])
def test_a_line_for_a_budget_goes_on_when_those_at_its_head_make_no_call(harness, owner):
    asked, ended = set(), []

    async def gives_up(input, ctx):
        if input not in asked:
            asked.add(input)
            await ctx.reserve(input_tokens=10, output_tokens=990)
            await asyncio.sleep(0.2)
            await ctx.charge(input_tokens=1, output_tokens=1)
        ended.append(input)

    harness.include(Job(gives_up))
    if owner == "batch":
        harness.client.submit_batch("gives_up", range(40), budget_tokens=1500, first_wave=40)
    else:
        harness.client.tenant("acme").set_budget(tokens=1500)
        for n in range(40):
            harness.client.submit("gives_up", n, tenant="acme")
    for _ in range(6):
        harness.advance(1)
    assert len(ended) == 40
