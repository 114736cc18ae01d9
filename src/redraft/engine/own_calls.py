"""`ctx.reserve` and `ctx.charge`: metering for model calls that a job makes with its own SDK."""

from __future__ import annotations

import asyncio
import itertools
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from redraft.core.attempt import Usage
from redraft.core.errors import InvalidInput
from redraft.core.interruptions import GiveWay, OverBudget
from redraft.llm.billing import Billed, billed_in
from redraft.llm.errors import classify_error
from redraft.llm.prices import usage_of

if TYPE_CHECKING:
    from redraft.engine.checkpoints import Scope
    from redraft.engine.services import Services
    from redraft.engine.state import SessionState
    from redraft.limits.meter import Reservation


class OwnCalls:
    """One caller's open reservations. A charge settles the latest one of its own task."""

    def __init__(self, session: SessionState, services: Services, caller: str) -> None:
        self._session, self._services, self._caller = session, services, caller
        self._reservations: list[tuple[object, Reservation]] = []
        self._asked: dict[Reservation, tuple[int, float]] = {}
        self._numbers = itertools.count(1)

    async def reserve(
        self, scope: Scope, model: str, input_tokens: int, output_tokens: int, cost: float | None
    ) -> None:
        """Take a reservation for a call that the job is about to make, with what such calls have used on top."""
        session = self._session
        more_tokens, more_cost = 0, 0.0
        # One session's excess must not make another's own budget too small for any call.
        if not (session.policy.max_tokens or session.policy.max_cost):
            more_tokens, more_cost = self._services.experience.excess.get(
                (session.job.name, model), (0, 0)
            )
        reservation = await session.meter.reserve(
            model,
            check_tokens(input_tokens, "input_tokens"),
            check_tokens(output_tokens, "output_tokens") + more_tokens,
            cost=None if cost is None else _check_cost(cost) + more_cost,
            # Giving way now would replay the function, and pay for its earlier call again.
            stay=scope.has_reserved and not self._reservations,
        )
        scope.has_reserved = True
        self._asked[reservation] = input_tokens + output_tokens, cost or 0
        self._reservations.append((asyncio.current_task(), reservation))
        session.calls.sent(reservation, f"{self._caller}#{next(self._numbers)}")
        if reservation.delay:
            await asyncio.sleep(reservation.delay)

    async def charge(
        self, billed: Billed, reported: Any, model: str | None, usual_model: str, *, priced: bool
    ) -> None:
        """Settle a reservation with what the call used. Raises `OverBudget` if the cap is passed."""
        session, task = self._session, asyncio.current_task()
        mine = [entry for entry in self._reservations if entry[0] is task]
        was_reserved = bool(self._reservations)
        if was_reserved:
            latest = mine[-1] if mine else self._reservations[-1]
            self._reservations.remove(latest)
            reservation = latest[1]
        else:
            reservation = await session.meter.reserve(
                model or usual_model, 0, 0, cost=0, force=True
            )
        model = model or reservation.model
        cost = billed.cost
        if not priced:
            # pydantic-ai's cost is mostly its own estimate, which must not overrule the `prices` setting.
            is_estimate = (
                type(reported).__module__.startswith("pydantic_ai")
                and model in self._services.settings.prices
            )
            cost = await self._services.prices.cost(
                model, billed._replace(cost=None) if is_estimate else billed
            )
        calls = _requests_in(reported)
        if not calls:
            calls = 1 if billed.input or billed.output or cost else 0
        used = usage_of(billed, cost, calls)
        was_over = session.meter.over_budget
        await session.checkpoints.save(charge=session.meter.charge(reservation, used))
        await session.calls.answered(reservation)
        self._learn_excess(reservation, used)
        if was_over and not was_reserved:
            raise OverBudget(
                "The job's own calls have passed the budget. Use ctx.reserve before each."
            )

    async def failed(self, error: BaseException) -> BaseException:
        """Report a provider's error that ended the function before its charge. Gives the interruption."""
        if not (self._reservations and (known := classify_error(error))):
            return error
        if type(error).__module__.startswith("pydantic_ai"):
            # An agent makes many requests under one reserve, and may have paid for the earlier ones.
            known = replace(known, maybe_billed=True)
        _, reservation = self._reservations.pop()
        return await self._session.calls.failed(reservation, known) or GiveWay()

    async def returned(self) -> None:
        """The function has returned, so its uncharged calls were answered. They still count as spent."""
        for _, reservation in self._reservations:
            await self._session.calls.answered(reservation)

    def forget(self) -> None:
        """The function has raised, so its uncharged calls are not under way. They still count as spent."""
        for _, reservation in self._reservations:
            self._session.calls.ended(reservation)

    def _learn_excess(self, reservation: Reservation, used: Usage) -> None:
        excess, key = self._services.experience.excess, (self._session.job.name, reservation.model)
        tokens, cost = excess.get(key, (0, 0))
        asked_tokens, asked_cost = self._asked.pop(reservation, (0, 0))
        more_tokens = max(0, used.tokens - asked_tokens) if asked_tokens else 0
        more_cost = max(0, used.cost - asked_cost) if asked_cost else 0
        if more_tokens or more_cost:
            excess[key] = max(tokens, more_tokens), max(cost, more_cost)


def _requests_in(reported: Any) -> Any:
    if isinstance(reported, Mapping):
        return reported.get("requests")
    return getattr(reported, "requests", None)


def billed_from(reported: Any, input_tokens: int, output_tokens: int, cost: float | None) -> Billed:
    """What an SDK's usage object or dict says. The numbers stand in for what it lacks."""
    try:
        billed = billed_in(reported)
    except TypeError:
        raise InvalidInput(f"usage must count tokens in whole numbers, not {reported!r}.") from None
    return billed._replace(
        input=check_tokens(billed.input or input_tokens, "input_tokens"),
        output=check_tokens(billed.output or output_tokens, "output_tokens"),
        cost=billed.cost if cost is None else _check_cost(cost),
    )


def check_tokens(tokens: Any, name: str) -> int:
    """The count, if it is a whole number of tokens."""
    if not isinstance(tokens, int) or not 0 <= tokens <= 10**12:
        raise InvalidInput(f"{name} must be a whole number from 0 up, not {tokens!r}.")
    return tokens


def _check_cost(cost: float) -> float:
    if not 0 <= cost <= 10**6:
        raise InvalidInput(f"cost must be a number of dollars from 0 up, not {cost!r}.")
    return cost
