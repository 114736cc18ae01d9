"""The chance that an attempt passes, and what it costs, from the counts of earlier attempts.

A model's chance on a row depends on what that row has failed already, and most such situations
are rare. So a chance is a product of factors that many situations share: the model, the number of
the retry, the dearest other model that failed, and so on. Each factor starts at a usual value, and
the counts move it.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from redraft.core.attempt import Usage

_RETRY_GROUPS = (0, 1, 2, 3, 3, 5)
_OTHER_GROUPS = (0, 1, 2, 2, 4)
_USUAL_AT_RETRY = {1: 0.4, 2: 0.3, 3: 0.2, 5: 0.12}
_USUAL_AFTER_OTHERS = {1: 1.0, 2: 0.75, 4: 0.55}
_ROUNDS_OF_FITTING = 8
_SUREST = 0.98


class Situation(NamedTuple):
    """A kind of attempt: its model, what its row has failed before, its feedback and its examples."""

    model: str
    retries: int = 0
    """The row's failures on this model, in groups."""
    after: str = ""
    """The dearest other model that it has failed on."""
    others: int = 0
    """Its failures on other models, in groups."""
    feedback: str = ""
    """Empty at a first attempt."""
    examples: str = ""
    """The name of the set of examples that it was shown."""

    @classmethod
    def of(
        cls, model: str, feedback: str, failures: Mapping[str, int], costs: Mapping[str, float]
    ) -> Situation:
        """For a row with these `failures` by model."""
        own, after, dearest, others = 0, "", -1.0, 0
        for each, count in failures.items():
            if each == model:
                own = count
                continue
            others += count
            if (cost := costs.get(each, 0)) > dearest:
                after, dearest = each, cost
        return cls(
            model,
            _RETRY_GROUPS[min(own, len(_RETRY_GROUPS) - 1)],
            after,
            _OTHER_GROUPS[min(others, len(_OTHER_GROUPS) - 1)],
            feedback if failures else "",
        )


class Tally(NamedTuple):
    """Attempts, how many of them passed, and what they used. Old counts fade, so none is whole."""

    attempts: float = 0
    passes: float = 0
    cost: float = 0
    input_tokens: float = 0
    output_tokens: float = 0

    @classmethod
    def of(cls, used: Usage, *, passed: bool) -> Tally:
        """Of one attempt."""
        return cls(1, int(passed), used.cost, used.input_tokens, used.output_tokens)

    def at_most(self, attempts: float) -> Tally:
        """The same proportions, with the weight of no more than this many attempts."""
        share = min(1, attempts / self.attempts) if self.attempts else 0
        return Tally(*(each * share for each in self))

    def plus(self, other: Tally) -> Tally:
        """Both together."""
        return Tally(*map(sum, zip(self, other, strict=True)))


class _Factor(NamedTuple):
    name: tuple[object, ...]
    usual: float
    weight: float
    """How many passes it takes to count as much as the usual value does."""


def _factors(s: Situation) -> list[_Factor]:
    factors = [_Factor(("model", s.model), 0.65, 4), _Factor(s, 1, 6)]
    if s.retries:
        factors.append(_Factor(("retry", s.retries), _USUAL_AT_RETRY[s.retries], 4))
        factors.append(_Factor(("any retry",), 1, 1.5))
        factors.append(_Factor(("retry of", s.model), 1, 3))
    if s.others:
        factors.append(_Factor(("after", s.after), 0.55, 4))
        factors.append(_Factor(("others", s.others), _USUAL_AFTER_OTHERS[s.others], 4))
    if s.feedback:
        factors.append(_Factor(("feedback", s.model, s.feedback), 1, 4))
    return factors


class PassRates:
    """What a set of counts says of any situation, also of one that has never occurred."""

    def __init__(self, counts: Mapping[Situation, Tally]) -> None:
        self.used: defaultdict[tuple[str, str | None], Tally] = defaultdict(Tally)
        """By model and feedback. With None for the feedback, all of a model's attempts."""
        self._values: dict[tuple[object, ...], float] = {}
        self._passes: dict[tuple[object, ...], float] = {}
        self._estimates: dict[Situation, tuple[float, float]] = {}
        self.by_examples: defaultdict[tuple[str, bool, str], Tally] = defaultdict(Tally)
        """By model, whether it was a retry, and the set of examples."""
        merged: defaultdict[Situation, Tally] = defaultdict(Tally)
        for situation, tally in counts.items():
            for key in ((situation.model, None), (situation.model, situation.feedback)):
                self.used[key] = self.used[key].plus(tally)
            shown = situation.model, bool(situation.feedback), situation.examples
            self.by_examples[shown] = self.by_examples[shown].plus(tally)
            plain = situation._replace(examples="")
            merged[plain] = merged[plain].plus(tally)
        self._fit(merged)

    def chance(self, situation: Situation, optimism: float = 0) -> float:
        """The chance of a pass. `optimism` moves it up or down by that many standard errors."""
        if (estimate := self._estimates.get(situation)) is None:
            factors = _factors(situation)
            likely = min(_SUREST, math.prod(self._values.get(f.name, f.usual) for f in factors))
            variance = sum(1 / (f.weight + self._passes.get(f.name, 0)) for f in factors)
            estimate = self._estimates[situation] = likely, math.sqrt(variance * (1 - likely))
        return min(_SUREST, estimate[0] * math.exp(optimism * estimate[1]))

    def _fit(self, counts: Mapping[Situation, Tally]) -> None:
        """Scales each factor in turn, until the passes that it expects are those that were seen."""
        members: defaultdict[_Factor, list[Situation]] = defaultdict(list)
        expected: dict[Situation, float] = {}
        for situation in sorted(counts):
            factors = _factors(situation)
            expected[situation] = counts[situation].attempts * math.prod(f.usual for f in factors)
            for factor in factors:
                members[factor].append(situation)
        # The widest go first, so that what situations have in common is not put down to each alone.
        order = sorted(members, key=lambda f: (isinstance(f.name, Situation), -len(members[f])))
        for factor in order:
            self._values[factor.name] = factor.usual
            self._passes[factor.name] = sum(counts[each].passes for each in members[factor])
        for factor in order * _ROUNDS_OF_FITTING:
            name, usual, weight = factor
            old = self._values[name]
            exposure = sum(expected[each] for each in members[factor]) / old
            new = self._values[name] = (weight + self._passes[name]) / (weight / usual + exposure)
            for each in members[factor]:
                expected[each] *= new / old
