"""`ctx.reserve` and `ctx.charge`: metering for model calls that a job makes with its own SDK."""

from __future__ import annotations

import asyncio
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from redraft.errors import InvalidInput
from redraft.session.attempt import Usage

if TYPE_CHECKING:
    from redraft.context.meter import Hold
    from redraft.context.scope import Scope
    from redraft.context.state import SessionState
    from redraft.llm.prices import Prices


class OwnCalls:
    """One caller's open holds. A charge settles the latest one of its own task."""

    def __init__(self, session: SessionState, prices: Prices) -> None:
        self._session, self._prices = session, prices
        self._holds: list[tuple[object, Hold]] = []

    async def reserve(
        self, scope: Scope, model: str, input_tokens: int, output_tokens: int, cost: float | None
    ) -> None:
        """Take a hold for a call that the job is about to make."""
        hold = await self._session.meter.reserve(
            model,
            check_tokens(input_tokens, "input_tokens"),
            check_tokens(output_tokens, "output_tokens"),
            cost=_check_cost(cost),
            # Giving way now would replay the function, and pay for its earlier call again.
            stay=scope.has_reserved and not self._holds,
        )
        scope.has_reserved = True
        self._holds.append((asyncio.current_task(), hold))

    async def charge(
        self, used: Usage, model: str | None, usual_model: str, *, priced: bool
    ) -> None:
        """Settle a hold with what the call used. Unless it is `priced`, the model's price decides."""
        session, task = self._session, asyncio.current_task()
        if mine := [entry for entry in self._holds if entry[0] is task] or self._holds:
            self._holds.remove(mine[-1])
            hold = mine[-1][1]
        else:
            hold = await session.meter.reserve(model or usual_model, 0, 0, cost=0, force=True)
        if not priced:
            cost = await self._prices.cost(
                model or hold.model, used.input_tokens, used.output_tokens
            )
            used = used.model_copy(update={"cost": cost or 0})
        await session.journal.save(bill=session.meter.bill(hold, used))


def usage_from(reported: Any, input_tokens: int, output_tokens: int, cost: float | None) -> Usage:
    """The usage in an SDK's usage object or dict. The numbers stand in for what it lacks."""

    def first(*names: str) -> Any:
        is_dict = isinstance(reported, Mapping)
        values = (
            reported.get(name) if is_dict else getattr(reported, name, None) for name in names
        )
        return next(filter(None, values), None)

    sent = check_tokens(first("input_tokens", "prompt_tokens") or input_tokens, "input_tokens")
    got = check_tokens(
        first("output_tokens", "completion_tokens") or output_tokens, "output_tokens"
    )
    calls = first("requests") or int(bool(sent or got or cost))
    return Usage(input_tokens=sent, output_tokens=got, cost=_check_cost(cost) or 0, calls=calls)


def check_tokens(tokens: Any, name: str) -> int:
    """The count, if it is a whole number of tokens."""
    if not isinstance(tokens, int) or not 0 <= tokens <= 10**12:
        raise InvalidInput(f"{name} must be a whole number from 0 up, not {tokens!r}.")
    return tokens


def _check_cost(cost: float | None) -> float | None:
    if cost is not None and not 0 <= cost <= 10**6:
        raise InvalidInput(f"cost must be a number of dollars from 0 up, not {cost!r}.")
    return cost
