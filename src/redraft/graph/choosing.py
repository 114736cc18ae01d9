"""Chooses an attempt's model and feedback where the policy leaves them to be learned."""

from __future__ import annotations

from redraft.context.journal import Checkpoint
from redraft.context.services import Services
from redraft.context.state import SessionState
from redraft.llm.prices import WEIGHING, no_price
from redraft.session.attempt import Attempt
from redraft.session.change import Outcome
from redraft.session.checkpoint_keys import ATTEMPT_SCOPE, draft_key
from redraft.session.identity import digest
from redraft.session.learning import Chosen, Position
from redraft.session.odds import Tally
from redraft.session.setbacks import NamedFailure
from redraft.session.status import Reason


async def choose_attempt(services: Services, session: SessionState) -> None:
    """Make and checkpoint the choice, or find the one that an earlier pass made.

    Raises `OverBudget` if no attempt is worth making.
    """
    policy, plan, journal = session.policy, session.plan, session.journal
    models = policy.models or (services.settings.model or "",)
    # By the models, so that a rerun which changes them does not find a choice from among the old.
    key = f"{ATTEMPT_SCOPE}@choice~{digest(repr(sorted(models)), 8)}"
    if draft_key() in journal and key not in journal:
        return
    prices = {model: await services.prices.of_a_token(model, policy.delivery) for model in models}
    is_choice_by_price = policy.ladder == "learned" and len(prices) > 1
    for model, price in prices.items():
        if price is None and (is_choice_by_price or policy.max_cost_per_pass):
            raise NamedFailure(Reason.NO_PRICE, no_price(model, WEIGHING))
    odds, means = await services.store.outcomes.read(_scope(session), session.record.batch)
    steps_left = max(1, sum(step.state == "todo" for step in plan.steps)) if plan else 1
    position = Position(
        session.record, policy, session.progress, models, prices, odds, means, steps_left
    )

    async def choice() -> Checkpoint:
        return Checkpoint(position.choice())

    session.meter.at_the_cap = position.at_the_cap
    is_new = key not in journal
    chosen = Chosen.model_validate(await journal.once(key, "The choice", choice))
    session.note_choice(chosen, key if is_new else None)


def outcome_of(session: SessionState, attempt: Attempt, *, passed: bool) -> Outcome | None:
    """What to count of an attempt. Nothing, if another model than the chosen one answered."""
    chosen = session.chosen
    if chosen is None or attempt.model not in (None, chosen.choice.model):
        return None
    return Outcome(_scope(session), chosen.situation, Tally.of(attempt.usage, passed=passed))


def _scope(session: SessionState) -> str:
    return session.record.batch or f"{session.job.name}:{session.job.version}"
