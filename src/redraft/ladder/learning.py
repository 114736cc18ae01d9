"""Chooses an attempt's model, feedback and examples, where the policy leaves them open."""

from __future__ import annotations

import math
import random
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from redraft.core.attempt import Attempt, Choice, Chosen, model_of
from redraft.core.change import LadderOutcome
from redraft.core.decide import attempts_left
from redraft.core.errors import Unavailable
from redraft.core.ids import ATTEMPT_SCOPE, digest, draft_key
from redraft.core.interruptions import NamedFailure, Outage, OverBudget
from redraft.core.policy import Policy
from redraft.core.progress import GaveUp, Progress
from redraft.core.record import Record
from redraft.core.status import Reason
from redraft.engine.checkpoints import Checkpoint
from redraft.engine.services import Services
from redraft.engine.state import SessionState
from redraft.examples.rules import Example, name_of, pool_size, sets_of
from redraft.examples.store import ExampleStore
from redraft.ladder.pass_rates import PassRates, Situation, Tally
from redraft.ladder.rules import (
    IN_TOKENS,
    ModelCost,
    Prospects,
    SharedBudget,
    Stop,
    choose,
    choose_examples,
)
from redraft.ladder.store import BatchBudget, OutcomeStore
from redraft.llm.prices import WEIGHING, no_price

FEEDBACK_TO_LEARN = ("hint", "none")
_EXAMPLES_KEY = f"{ATTEMPT_SCOPE}@examples"


@dataclass(frozen=True)
class Position:
    """A session before an attempt, with all that its choice depends on."""

    record: Record
    policy: Policy
    progress: Progress
    models: Sequence[str]
    """The pool, or the fixed ladder."""
    prices: Mapping[str, tuple[float, float] | None]
    pass_rates: PassRates
    batch: BatchBudget
    steps_left: int = 1

    def choice(self) -> Chosen:
        """The attempt to make. Raises `OverBudget` if the session should make no more."""
        progress = self.progress
        rng = random.Random(f"{self.record.id} {progress.total} {self.batch.funds}")
        must = not (progress.attempts and self.batch.complete) or self._asked_by_a_reviewer
        rung = choose(self._prospects(), rng, must=must or not self.policy.may_give_up)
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
            prices = {model: ModelCost(*price or (0, 0)) for model, price in self.prices.items()}
            left = batch.cost
            own = (policy.max_cost or math.inf) - cost
            used = sum(each.usage.cost for each in failed)
        else:
            prices = dict.fromkeys(self.prices, IN_TOKENS)
            left = batch.tokens
            own = (policy.max_tokens or math.inf) - tokens
            used = sum(each.usage.tokens for each in failed)
        is_learned = policy.ladder == "learned"
        styles = FEEDBACK_TO_LEARN if policy.feedback == "learned" else (policy.feedback,)
        budget = SharedBudget()
        if is_learned:
            most = min(left, own / self.steps_left)
            budget = SharedBudget(left / self.steps_left, batch.rows, batch.fresh, most)
        return Prospects(
            self.pass_rates,
            prices,
            attempts_left(policy, progress),
            styles[:1] if self._asked_by_a_reviewer else styles,
            Counter(model_of(each) or self.models[0] for each in failed),
            used,
            fixed=() if is_learned else self.models[progress.attempts :] or self.models[-1:],
            worth=policy.max_cost_per_pass if self._in_dollars else None,
            budget=budget,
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


async def choose_attempt(services: Services, session: SessionState) -> None:
    """Make and checkpoint the choices, or find those that an earlier run made.

    Raises `OverBudget` if no attempt is worth making.
    """
    pass_rates = await _choose_rung(services, session) if session.policy.learns else None
    if session.policy.shows_examples and not session.plan:  # a plan's steps are not alike
        try:
            await _choose_examples(services, session, pass_rates or PassRates({}))
        except Unavailable as error:
            raise Outage(str(error)) from None


async def _choose_rung(services: Services, session: SessionState) -> PassRates | None:
    policy, plan, checkpoints = session.policy, session.plan, session.checkpoints
    models = policy.models or (services.settings.model or "",)
    # By the models, so that a rerun which changes them does not find a choice from among the old.
    key = f"{ATTEMPT_SCOPE}@choice~{digest(repr(sorted(models)), 8)}"
    if draft_key() in checkpoints and key not in checkpoints:
        return None
    prices = {model: await services.prices.of_a_token(model, policy.delivery) for model in models}
    is_choice_by_price = policy.ladder == "learned" and len(prices) > 1
    for model, price in prices.items():
        if price is None and (is_choice_by_price or policy.max_cost_per_pass):
            raise NamedFailure(Reason.NO_PRICE, no_price(model, WEIGHING))
    pass_rates, budget = await services.store.of(OutcomeStore).read(
        _scope(session), session.record.batch
    )
    steps_left = max(1, sum(step.state == "todo" for step in plan.steps)) if plan else 1
    position = Position(
        session.record, policy, session.progress, models, prices, pass_rates, budget, steps_left
    )

    async def choice() -> Checkpoint:
        chosen = position.choice()
        session.new_choices.append(key)
        return Checkpoint(chosen)

    session.meter.at_the_cap = position.at_the_cap
    session.chosen = Chosen.model_validate(await checkpoints.once(key, "The choice", choice))
    return pass_rates


async def _choose_examples(
    services: Services, session: SessionState, pass_rates: PassRates
) -> None:
    record, policy, store = session.record, session.policy, services.store.of(ExampleStore)

    async def choice() -> Checkpoint:
        session.new_choices.append(_EXAMPLES_KEY)
        pool = await store.best(record, session.job.version, pool_size(policy))
        # It would most likely copy those again.
        copied = {id for e in record.attempts() if e.flaw == "copied" for id in e.examples}
        sets = sets_of([each for each in pool if each.id not in copied], policy.examples)
        name = next(iter(sets))
        if session.chosen:
            rng = random.Random(f"{record.id} {session.progress.total} examples")
            name = choose_examples(pass_rates, _situation(session.chosen), sets, rng)
        return Checkpoint([each.model_dump(mode="json") for each in sets[name]])

    stored = await session.checkpoints.once(_EXAMPLES_KEY, "The examples", choice)
    session.examples = session.examples_to_send = [*map(Example.model_validate, stored)]
    if _EXAMPLES_KEY not in session.new_choices:
        session.examples_to_send = await store.not_withdrawn(session.examples)


def outcome_of(session: SessionState, attempt: Attempt, *, passed: bool) -> LadderOutcome | None:
    """What to count of an attempt. Nothing, if another model than the chosen one answered."""
    chosen = session.chosen
    if chosen is None or attempt.model not in (None, chosen.choice.model):
        return None
    situation = _situation(chosen)._replace(examples=name_of(session.examples))
    return LadderOutcome(_scope(session), situation, Tally.of(attempt.usage, passed=passed))


def _situation(chosen: Chosen) -> Situation:
    fields: tuple[Any, ...] = chosen.situation
    return Situation(*fields)


def _scope(session: SessionState) -> str:
    record = session.record
    if record.stage:
        return f"{record.batch}/{record.stage}"
    if record.tenant and session.policy.shows_examples and not record.batch:
        return f"{session.job.name}:{session.job.version}:{record.tenant}"
    return record.batch or f"{session.job.name}:{session.job.version}"
