"""What a batch's attempts say of its models: each one's part, and the ladder to use next time."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby

from pydantic import BaseModel, Field

from redraft.batches.models import BatchStatus
from redraft.core.attempt import Attempt, Usage, model_of
from redraft.core.policy import Policy
from redraft.core.status import Status
from redraft.ladder.pass_rates import PassRates, Situation, Tally
from redraft.ladder.rules import IN_TOKENS, ModelCost, Prospects, next_pass, recommended

Failures = tuple[tuple[str, int], ...]


class ModelRow(BaseModel):
    """One model's attempts, over all rows. Their usage includes the scorers'."""

    model: str
    attempts: int = 0
    passed: int = 0
    rescued: int = 0
    """Those of the passed rows on which another model had failed."""
    usage: Usage = Field(default_factory=Usage)


class FeedbackRow(BaseModel):
    """One model's retries with one way of sending feedback, where that was learned."""

    model: str
    feedback: str
    attempts: int = 0
    passed: int = 0


class Recommendation(BaseModel):
    """The fixed ladder that would pass the most rows within the batch's budget."""

    models: list[str]
    """One for each attempt."""
    pass_rate: float
    cost: float
    """For all rows. Both figures are estimates."""


class LadderReport(BaseModel):
    """What each model cost and rescued, and what follows from that."""

    by_model: list[ModelRow]
    by_feedback: list[FeedbackRow]
    one_more_pass: float | None = None
    """US dollars, if each row that has not passed had its most economical attempt."""
    recommended: Recommendation | None = None


class LadderReportBuilder:
    """Adds up the attempts of a batch's rows. Its size depends on the ladders, not on the rows."""

    def __init__(self) -> None:
        self._models: dict[str, ModelRow] = {}
        self._feedback: dict[tuple[str, str], FeedbackRow] = {}
        self._seen: defaultdict[tuple[str, Failures], Tally] = defaultdict(Tally)
        self._unpassed: Counter[Failures] = Counter()
        self._policies: Counter[Policy] = Counter()

    def add(self, policy: Policy, status: Status, attempts: Sequence[Attempt]) -> None:
        """Count one row. Each step of a plan counts as a row of its own."""
        self._policies[policy] += 1
        for _, of_a_step in groupby(attempts, key=lambda each: each.step):
            failures: Counter[str] = Counter()
            for attempt in of_a_step:
                if model := model_of(attempt):
                    self._count(policy, model, attempt, failures)
            if failures and status is not Status.PASSED:
                self._unpassed[_frozen(failures)] += 1

    def finish(self, batch: BatchStatus) -> LadderReport | None:
        """The report, or None if the batch had no choice between models or kinds of feedback."""
        if len(self._models) < 2 and not (self._models and any(map(_has_a_choice, self._policies))):
            return None
        by_model = sorted(self._models.values(), key=lambda row: row.usage.cost / row.attempts)
        report = LadderReport(
            by_model=by_model, by_feedback=[row for _, row in sorted(self._feedback.items())]
        )
        priced = any(row.usage.cost for row in by_model)
        start = self._prospects(priced=priced)
        more = [
            (next_pass(replace(start, failures=dict(failures))), rows)
            for failures, rows in self._unpassed.items()
        ]
        if more and priced:
            passes = sum(rung.chance * rows for rung, rows in more)
            report.one_more_pass = sum(rung.cost * rows for rung, rows in more) / passes
        budget = (batch.budget.cost if priced else batch.budget.tokens) or math.inf
        if best := recommended(start, budget / max(1, batch.rows)):
            report.recommended = Recommendation(
                models=[rung.situation.model for rung in best.rungs],
                pass_rate=best.chance,
                cost=best.cost * batch.rows if priced else 0,
            )
        return report

    def _count(self, policy: Policy, model: str, attempt: Attempt, failures: Counter[str]) -> None:
        used, passed = attempt.usage, attempt.passed
        row = self._models.setdefault(model, ModelRow(model=model))
        row.attempts += 1
        if passed:
            row.passed += 1
            if failures.keys() - {model}:
                row.rescued += 1
        row.usage += used
        if policy.feedback == "learned" and attempt.choice and (style := attempt.choice.feedback):
            retries = self._feedback.setdefault(
                (model, style), FeedbackRow(model=model, feedback=style)
            )
            retries.attempts += 1
            retries.passed += passed
        key = model, _frozen(failures)
        self._seen[key] = self._seen[key].plus(Tally.of(used, passed=passed))
        if passed:
            failures.clear()
        else:
            failures[model] += 1

    def _prospects(self, *, priced: bool) -> Prospects:
        costs = {
            name: (row.usage.cost if priced else row.usage.tokens) / row.attempts
            for name, row in self._models.items()
        }
        counts: defaultdict[Situation, Tally] = defaultdict(Tally)
        for (model, failures), tally in self._seen.items():
            situation = Situation.of(model, "", dict(failures), costs)
            counts[situation] = counts[situation].plus(tally)
        policy = self._policies.most_common(1)[0][0]
        # Every model here has been tried, so its cost is known without a price.
        prices = dict.fromkeys(costs, ModelCost(0, 0) if priced else IN_TOKENS)
        worth = policy.max_cost_per_pass if priced else None
        return Prospects(PassRates(counts), prices, policy.max_attempts, ("",), worth=worth)


def _frozen(failures: Counter[str]) -> Failures:
    return tuple(sorted(failures.items()))


def _has_a_choice(policy: Policy) -> bool:
    return policy.may_give_up or policy.feedback == "learned"
