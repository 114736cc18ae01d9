import itertools
import math
import random
from collections import Counter, deque

import pytest

from redraft.ladder.pass_rates import PassRates, Situation, Tally
from redraft.ladder.rules import (
    ModelCost,
    Prospects,
    SharedBudget,
    Stop,
    choose,
    frontier,
    share_of,
)

COSTS = {"small": 1, "useless": 2, "middle": 5, "large": 30}
SKILL = {"small": 0.5, "useless": -6, "middle": 1.5, "large": 3}
PRICES = {model: ModelCost(0, cost) for model, cost in COSTS.items()}


def world(seed, rows=300):
    """For each row and model, whether each of twelve samples passes."""
    luck, made = random.Random(seed), []
    for hardness in (luck.gauss(0, 2) for _ in range(rows)):
        knack = {model: skill - hardness + luck.gauss(0, 1) for model, skill in SKILL.items()}
        made.append(
            {
                model: [luck.random() < 1 / (1 + math.exp(-2 * each)) for _ in range(12)]
                for model, each in knack.items()
            }
        )
    return made


def learned(rows, budget, *, attempts=6, at_once=20, worth=None):
    """Runs the rows in rounds. Gives the passes, the spend and the attempts by model."""
    luck, counts, left, passed, made = random.Random(1), {}, budget, 0, Counter()
    line = deque((row, Counter()) for row in rows)
    while line:
        odds, open_rows, wave = PassRates(counts), len(line), []
        for row, failures in (line.popleft() for _ in range(min(at_once, len(line)))):
            prospects = Prospects(
                odds,
                PRICES,
                attempts - failures.total(),
                ["hint"],
                failures,
                worth=worth,
                budget=SharedBudget(left, open_rows, most=left),
            )
            rung = choose(prospects, luck, must=not failures)
            open_rows -= isinstance(rung, Stop)
            wave += [] if isinstance(rung, Stop) else [(row, failures, rung.situation)]
        for row, failures, situation in wave:
            if (cost := COSTS[model := situation.model]) <= left:
                good = row[model][failures[model]]
                tally = Tally(1, good, cost, 0, 1)
                counts[situation] = counts.get(situation, Tally()).plus(tally)
                left, passed = left - cost, passed + good
                made[model] += 1
                failures[model] += 1
                if not good and failures.total() < attempts:
                    line.append((row, failures))
    return passed, sum(COSTS[model] * n for model, n in made.items()), made


def fixed(rows, budget, ladder):
    passed = 0
    for step, model in enumerate(ladder):
        failing = []
        for row in rows:
            if (budget := budget - COSTS[model]) < 0:
                return passed
            good = row[model][ladder[:step].count(model)]
            passed += good
            failing += [] if good else [row]
        rows = failing
    return passed


@pytest.mark.parametrize(("budget", "at_once"), [(700, 20), (1500, 20), (3000, 20), (1500, 300)])
def test_it_comes_close_to_the_best_fixed_ladder_in_hindsight(budget, at_once):
    rows = world(budget)
    ladders = itertools.product(["small", "middle", "large"], repeat=4)
    best = max(fixed(rows, budget, ladder) for ladder in ladders)
    passed, _, made = learned(rows, budget, at_once=at_once)
    assert passed >= 0.96 * best
    assert made["useless"] < made["small"] / 4


def test_money_that_is_left_is_not_saved_by_spending_the_last_attempts_on_the_cheapest_model():
    rows = world(7)
    passed, _, made = learned(rows, 10_000, attempts=3)
    assert passed > 1.25 * fixed(rows, math.inf, ("small",) * 3)
    assert made["large"] > 30


def test_a_lower_worth_of_a_pass_stops_rows_sooner():
    rows = world(3)
    thrifty, lavish = (learned(rows, math.inf, worth=worth) for worth in (8, 200))
    assert thrifty[0] < lavish[0]
    assert thrifty[1] < lavish[1] / 2
    assert thrifty[2]["large"] == 0


def odds_of(**cells):
    return PassRates({Situation(model): Tally(*tally) for model, tally in cells.items()})


def test_the_choice_depends_on_the_counts_and_not_on_the_order_of_the_pool():
    odds = odds_of(small=(50, 20, 50, 0, 50), middle=(9, 7, 45, 0, 9))
    rows = [
        Prospects(odds, dict(order), 4, ["hint"], {"small": 1}, budget=SharedBudget(500, 40))
        for order in itertools.permutations(PRICES.items())
    ]
    assert len({choose(row, random.Random(5), must=False) for row in rows}) == 1


def test_retries_that_never_help_are_not_expected_to_on_a_model_that_has_had_none():
    first = {Situation("small"): Tally(200, 120), Situation("large"): Tally(20, 15)}
    retry = Situation("large", retries=1, feedback="hint")
    without = PassRates(first | {Situation("small", retries=1, feedback="hint"): Tally(80, 0)})
    assert without.chance(retry) < PassRates(first).chance(retry) / 3
    assert without.chance(retry, -1) < without.chance(retry) < without.chance(retry, 1)


def test_a_row_that_has_failed_gets_more_than_an_even_share_while_others_are_yet_to_start():
    odds = odds_of(small=(100, 90, 100, 0, 100))
    budget = SharedBudget(left=1500, rows=1000, fresh=990)
    row = Prospects(odds, PRICES, 5, ["hint"], {"small": 1}, budget=budget)
    assert 3 < share_of(row, frontier(row, lambda arm: 0)) < 51
    poor = Prospects(odds, PRICES, 5, ["hint"], {"small": 1}, budget=budget._replace(left=900))
    assert share_of(poor, frontier(poor, lambda arm: 0)) == 0
