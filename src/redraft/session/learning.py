"""Puts a session before the learned ladder: its position, its choice, and the outcome to count."""

from __future__ import annotations

import math
import random
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from redraft.session.attempt import Attempt, Choice
from redraft.session.decide import attempts_left
from redraft.session.frozen import Frozen
from redraft.session.ladder import IN_TOKENS, Price, Prospects, Purse, Stop, choose
from redraft.session.odds import Odds, Situation
from redraft.session.policy import Policy
from redraft.session.progress import Funds, GaveUp, Progress
from redraft.session.record import Record
from redraft.session.setbacks import OverBudget
from redraft.session.status import Reason

FEEDBACK_TO_LEARN = ("hint", "none")


class Chosen(Frozen):
    """The checkpoint of an attempt's choice."""

    choice: Choice
    situation: Situation


class BatchMeans(NamedTuple):
    """What is left of a batch's budget, and the rows that it must serve."""

    funds: Funds = Funds()
    tokens: float = math.inf
    cost: float = math.inf
    rows: int = 1
    fresh: int = 0
    """Those of the rows that have yet to make an attempt."""
    complete: bool = True
    """All rows are in."""


@dataclass(frozen=True)
class Position:
    """A session before an attempt, with all that its choice depends on."""

    record: Record
    policy: Policy
    progress: Progress
    models: Sequence[str]
    """The pool, or the fixed ladder."""
    prices: Mapping[str, tuple[float, float] | None]
    odds: Odds
    batch: BatchMeans
    steps_left: int = 1

    def choice(self) -> Chosen:
        """The attempt to make. Raises `OverBudget` if the session should make no more."""
        progress = self.progress
        luck = random.Random(f"{self.record.id} {progress.total} {self.batch.funds}")
        must = not (progress.attempts and self.batch.complete) or self._asked_by_a_reviewer
        rung = choose(self._prospects(), luck, must=must or not self.policy.may_give_up)
        if isinstance(rung, Stop):
            raise self._stopped(rung)
        model, style = rung.situation.model, rung.situation.feedback
        choice = Choice(model=model, feedback=style or None, chance=round(rung.chance, 3))
        return Chosen(choice=choice, situation=rung.situation)

    @property
    def at_the_cap(self) -> GaveUp | None:
        """How it ends if its batch cannot pay for a call. None if the batch should pause instead."""
        is_optional = self.policy.ladder == "learned" and self.progress.attempts
        if not is_optional or self._asked_by_a_reviewer:
            return None
        return GaveUp(reason=Reason.BUDGET, funds=self.batch.funds)

    @property
    def _asked_by_a_reviewer(self) -> bool:
        progress = self.progress
        last = progress.interactions[-1].kind if progress.interactions else None
        return last == "retry" and progress.allowed == progress.attempts + 1

    @property
    def _in_dollars(self) -> bool:
        return any(price and any(price) for price in self.prices.values())

    def _prospects(self) -> Prospects:
        policy, progress, batch = self.policy, self.progress, self.batch
        failed = self.record.attempts(progress.attempts)
        tokens, cost = self.record.spent
        if self._in_dollars:
            prices = {model: Price(*price or (0, 0)) for model, price in self.prices.items()}
            left, own = batch.cost, (policy.max_cost or math.inf) - cost
            used = sum(each.usage.cost for each in failed)
        else:
            prices = dict.fromkeys(self.prices, IN_TOKENS)
            left, own = batch.tokens, (policy.max_tokens or math.inf) - tokens
            used = sum(each.usage.tokens for each in failed)
        is_learned = policy.ladder == "learned"
        styles = FEEDBACK_TO_LEARN if policy.feedback == "learned" else (policy.feedback,)
        return Prospects(
            self.odds,
            prices,
            attempts_left(policy, progress),
            styles[:1] if self._asked_by_a_reviewer else styles,
            Counter(model_of(each) or self.models[0] for each in failed),
            used,
            fixed=() if is_learned else self.models[progress.attempts :] or self.models[-1:],
            worth=policy.max_cost_per_pass if self._in_dollars else None,
            purse=Purse(
                left / self.steps_left, batch.rows, batch.fresh, min(left, own / self.steps_left)
            )
            if is_learned
            else Purse(),
        )

    def _stopped(self, stop: Stop) -> OverBudget:
        amount = "${:.2g}".format if self._in_dollars else "{:,.0f} tokens".format
        price = f"One more pass would cost about {amount(stop.price)}"
        if stop.for_budget:
            own = " or the policy's max_cost" if self.policy.max_cost else ""
            return OverBudget(
                f"{price}, and the budget{own} does not reach that far. Raise it, and this goes on.",
                GaveUp(reason=Reason.BUDGET, funds=self.batch.funds),
            )
        return OverBudget(
            f"{price}, and one is worth {amount(stop.worth)}. Raise max_cost_per_pass to go on.",
            GaveUp(reason=Reason.NOT_WORTH_IT),
        )


def model_of(attempt: Attempt) -> str | None:
    """The model that wrote an attempt's draft, as far as its record tells."""
    return attempt.model or (attempt.choice.model if attempt.choice else None)
