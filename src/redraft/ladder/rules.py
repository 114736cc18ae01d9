"""The learned ladder: which model a row tries next, with what feedback and examples, and when it should stop.

For the attempts that a row has left, it draws up several ladders, from cheap to dear. It takes
the one that passes most often within the row's share of the budget, and makes that ladder's most
economical attempt. The next attempt is planned afresh. All of it is a function of counts.
"""

from __future__ import annotations

import math
import random
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, reduce
from itertools import pairwise
from typing import NamedTuple

from redraft.ladder.pass_rates import PassRates, Situation, Tally

USUAL_WORTH = 20
"""Without `max_cost_per_pass`, a pass is worth this many attempts on the dearest model."""
_HORIZON, _RELATED_ATTEMPTS = 12, 4
_EXPLORATION, _CONFIDENCE_BOUND = 0.6, 1.0
_USUAL_TOKENS = Tally(1, input_tokens=300, output_tokens=150)
_LEAST_COST = 1e-12

Optimism = Callable[[tuple[str, str]], float]
"""By model and feedback, how many standard errors to add to a chance."""


class ModelCost(NamedTuple):
    """What one token costs, in dollars or, where no model has a price, in tokens."""

    input: float
    output: float


IN_TOKENS = ModelCost(1, 1)


class Rung(NamedTuple):
    """One attempt of a ladder, with its chance of a pass and its expected cost."""

    situation: Situation
    chance: float
    cost: float


class Ladder(NamedTuple):
    """Attempts to make until one passes, with the expected cost and the chance that any does."""

    cost: float = 0
    chance: float = 0
    rungs: tuple[Rung, ...] = ()

    def then(self, rung: Rung) -> Ladder:
        """This ladder with one more attempt at its end."""
        reached = 1 - self.chance
        return Ladder(
            self.cost + reached * rung.cost,
            self.chance + reached * rung.chance,
            (*self.rungs, rung),
        )


class Stop(NamedTuple):
    """Make no more attempts. One more pass would cost about `price`."""

    for_budget: bool
    price: float
    worth: float


class SharedBudget(NamedTuple):
    """What is left of a budget, and the open rows that share it."""

    left: float = math.inf
    rows: int = 1
    fresh: int = 0
    """Those of them that have yet to make an attempt."""
    most: float = math.inf
    """What this row can spend at the most."""


@dataclass(frozen=True)
class Prospects:
    """One row's position: what it may try, what it has failed, and what it may spend."""

    pass_rates: PassRates
    prices: Mapping[str, ModelCost]
    attempts_left: int
    feedback: Sequence[str]
    """The ways of sending feedback to choose from."""
    failures: Mapping[str, int] = field(default_factory=dict)
    used: float = 0
    """What those failures cost. It tells a long row from a short one."""
    fixed: Sequence[str] = ()
    """The rungs that are left, if the ladder is a fixed one. The last repeats."""
    worth: float | None = None
    budget: SharedBudget = field(default_factory=SharedBudget)

    @cached_property
    def model_costs(self) -> dict[str, float]:
        """What an attempt costs on each model. One that was never tried is taken to be brief."""
        seen = [each for (_, style), each in self.pass_rates.used.items() if style is None]
        brief = min(seen or [_USUAL_TOKENS], key=lambda each: each.output_tokens / each.attempts)
        return {
            model: _cost(self.pass_rates.used.get((model, None)), brief, price)
            for model, price in sorted(self.prices.items())
        }

    @cached_property
    def costs(self) -> dict[tuple[str, str], float]:
        """What an attempt at this row costs, by model and feedback."""
        usual = sum(self.model_costs.get(model, 0) * n for model, n in self.failures.items())
        size = math.sqrt(self.used / usual) if self.used and usual else 1
        costs = {}
        for model, cost in self.model_costs.items():
            for style in ("", *self.feedback):
                seen = self.pass_rates.used.get((model, style), Tally())
                total = 0.0
                if seen.attempts:
                    total = _cost(seen, seen, self.prices[model]) * seen.attempts
                costs[model, style] = size * (cost + total) / (1 + seen.attempts)
        return costs

    @property
    def pass_worth(self) -> float:
        """The most that one more pass may cost."""
        return self.worth or USUAL_WORTH * max(self.costs.values())


def _cost(seen: Tally | None, brief: Tally, price: ModelCost) -> float:
    if seen and seen.cost and price is not IN_TOKENS:
        return seen.cost / seen.attempts
    like = seen or brief
    listed = like.input_tokens * price.input + like.output_tokens * price.output
    return max(_LEAST_COST, listed / like.attempts)


def choose(row: Prospects, rng: random.Random, *, must: bool) -> Rung | Stop:
    """The row's next attempt. Unless it `must` make one, it may stop instead.

    It explores models by Thompson sampling. A row stops only if even optimistic pass rates do not
    justify another attempt.
    """
    sampled = {arm: rng.gauss(0, _EXPLORATION) for arm in row.costs}
    now = _rungs(row, row.failures, 0, sampled.__getitem__)
    # With no cost known, nothing says that a dear model fits the budget.
    if not row.pass_rates.used:
        return _as_likely(row, max(now, key=_yield))
    ladders = frontier(row, sampled.__getitem__)
    if len(ladders) == 1:
        ladders = frontier(row, lambda arm: _CONFIDENCE_BOUND)
    ladder = _within(ladders, share_of(row, ladders), rng.random())
    if not ladder.rungs and not must:
        rung = next_pass(row)
        for_budget = len(ladders) > 1 or rung.cost > row.budget.most
        return Stop(for_budget, rung.cost / rung.chance, row.pass_worth)
    planned = {(rung.situation.model, rung.situation.feedback) for rung in ladder.rungs}
    if not row.failures:
        planned = {(model, "") for model, _ in planned}
    within = [rung for rung in now if (rung.situation.model, rung.situation.feedback) in planned]
    return _as_likely(row, max(within or now, key=_yield))


def choose_examples(
    pass_rates: PassRates, attempt: Situation, sets: Iterable[str], rng: random.Random
) -> str:
    """The set of examples with the most passes for its cost, by Thompson sampling. "" is none.

    What the other sets have done, and what a set has done at first attempts, counts as a few attempts.
    """
    model, is_retry = attempt.model, bool(attempt.feedback)
    own = {key: each for key, each in pass_rates.by_examples.items() if key[0] == model}
    overall = reduce(Tally.plus, own.values(), Tally())
    if not overall.attempts:
        return rng.choice([*sets])
    yields = {}
    for name in sets:
        seen = own.get((model, is_retry, name), Tally())
        others = [each for (_, _, other), each in own.items() if name and other not in ("", name)]
        related = own.get((model, not is_retry, name)) or reduce(Tally.plus, others, Tally())
        seen = seen.plus(related.at_most(_RELATED_ATTEMPTS))
        chance = rng.betavariate(1 + seen.passes, 1 + max(0, seen.attempts - seen.passes))
        like = seen if seen.attempts else overall
        spent = like.cost if overall.cost else like.input_tokens + like.output_tokens
        yields[name] = chance / max(_LEAST_COST, spent / like.attempts)
    return max(yields, key=yields.__getitem__)


def _as_likely(row: Prospects, rung: Rung) -> Rung:
    return rung._replace(chance=row.pass_rates.chance(rung.situation))


def next_pass(row: Prospects) -> Rung:
    """The attempt that would give this row a pass at the least cost, by the likeliest chances."""
    return max(_rungs(row, row.failures, 0, lambda arm: 0), key=_yield)


def recommended(row: Prospects, share: float) -> Ladder | None:
    """The fixed ladder that passes most often for `share`, or else the cheapest.

    It is picked by pessimistic pass rates, so that one does not win only because it was seldom tried.
    """
    ladders = [
        reduce(Ladder.then, (_as_likely(row, rung) for rung in each.rungs), Ladder())
        for each in frontier(row, lambda arm: -_CONFIDENCE_BOUND)[1:]
    ]
    for ladder in reversed(ladders):
        if ladder.cost <= share:
            return ladder
    return ladders[0] if ladders else None


def frontier(row: Prospects, optimism: Optimism) -> list[Ladder]:
    """The ladders that are worth their cost, from the empty one to the dearest.

    Each buys its further passes at a higher price than the one before.
    """
    costs = sorted(row.model_costs.values())
    # An attempt is scarce too. The higher its penalty, the sooner a ladder moves to a strong model.
    penalties = () if row.fixed else {*(cost / 3 for cost in costs[1:]), 3 * costs[-1]}
    found = _climb(row, optimism, 0)
    stocks = {_models(_climb(row, optimism, penalty)) for penalty in penalties} - {_models(found)}
    for stock in sorted(stocks):  # those attempts cost least if the most economical go first
        found += _climb(row, optimism, 0, Counter(stock))
    kept = [Ladder()]
    for ladder in sorted(found):
        if ladder.chance <= kept[-1].chance:
            continue
        while len(kept) > 1 and _price(kept[-2], kept[-1]) >= _price(kept[-1], ladder):
            kept.pop()
        kept.append(ladder)
    while len(kept) > 1 and _price(kept[-2], kept[-1]) > row.pass_worth:
        kept.pop()
    return kept


def share_of(row: Prospects, ladders: Sequence[Ladder]) -> float:
    """What a row with these `ladders` may expect to spend.

    Rows that are yet to start need another amount than this one. So both kinds move up their
    ladders, the cheaper pass first, until the budget is used.
    """
    left, rows, fresh, _ = row.budget
    if not (fresh and row.failures) or left == math.inf:
        return left / max(1, rows)
    attempts, alike = row.attempts_left + sum(row.failures.values()), max(1, rows - fresh)
    start = frontier(replace(row, failures={}, used=0, attempts_left=attempts), lambda arm: 0)
    steps = [(_price(a, b), True, b.cost - a.cost) for a, b in pairwise(ladders)]
    steps += [(_price(a, b), False, b.cost - a.cost) for a, b in pairwise(start)]
    paid = min(row.model_costs.values())  # each fresh row makes one attempt, whatever it costs
    left -= fresh * paid
    share = 0.0
    for _, is_own, cost in sorted(steps):
        if is_own:
            share += max(0.0, min(cost, left / alike))
            left -= cost * alike
        else:
            left -= fresh * max(0.0, cost - paid)
            paid = max(0.0, paid - cost)
    return share if left < 0 else math.inf


def _within(ladders: Sequence[Ladder], share: float, draw: float) -> Ladder:
    """One of the two ladders on either side of `share`, so that on average it is just spent."""
    for cheaper, dearer in pairwise(ladders):
        if dearer.cost > share:
            return dearer if cheaper.cost + draw * (dearer.cost - cheaper.cost) < share else cheaper
    return ladders[-1]


def _climb(
    row: Prospects, optimism: Optimism, penalty: float, stock: Counter[str] | None = None
) -> list[Ladder]:
    """A ladder that always takes the most passes for its cost and `penalty`, and each of its beginnings.

    With a `stock`, it has only so many attempts on each model.
    """
    failures, ladders, left = Counter(row.failures), [Ladder()], row.budget.most
    for step in range(min(row.attempts_left, _HORIZON)):
        models = None if stock is None else [*stock - (failures - Counter(row.failures))]
        rungs = [
            rung for rung in _rungs(row, failures, step, optimism, models) if rung.cost <= left
        ]
        if not rungs:
            break
        rung = max(rungs, key=lambda each: each.chance / (each.cost + penalty))
        ladders.append(ladders[-1].then(rung))
        failures[rung.situation.model] += 1
        left -= rung.cost
    return ladders[1:]


def _models(beginnings: Sequence[Ladder]) -> tuple[str, ...]:
    return tuple(sorted(each.rungs[-1].situation.model for each in beginnings))


def _rungs(
    row: Prospects,
    failures: Mapping[str, int],
    step: int,
    optimism: Optimism,
    models: Iterable[str] | None = None,
) -> list[Rung]:
    if models is None:
        models = [row.fixed[min(step, len(row.fixed) - 1)]] if row.fixed else row.model_costs
    rungs = []
    for model in models:
        for style in row.feedback if failures else ("",):
            situation = Situation.of(model, style, failures, row.model_costs)
            chance = row.pass_rates.chance(situation, optimism((model, style)))
            rungs.append(Rung(situation, chance, row.costs[model, style]))
    return rungs


def _yield(rung: Rung) -> float:
    return rung.chance / rung.cost


def _price(cheaper: Ladder, dearer: Ladder) -> float:
    return (dearer.cost - cheaper.cost) / (dearer.chance - cheaper.chance)
