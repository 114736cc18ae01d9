"""Reserves the most that a model call can cost before it is made, and settles afterwards."""

from __future__ import annotations

import asyncio
import itertools
import math
from dataclasses import dataclass

from redraft.context.services import Services
from redraft.llm.prices import no_price
from redraft.session.attempt import NANO, Usage, no_usage
from redraft.session.fleet import RateLimit
from redraft.session.policy import Policy
from redraft.session.setbacks import Fenced, GiveWay, NamedFailure, Outage, OverBudget
from redraft.session.status import Reason
from redraft.store.leases import Bill, Lease, Reservation

_RETRY_SECONDS = 0.2


@dataclass(frozen=True, slots=True)
class Hold:
    """What the budgets have set aside for one call, until its bill settles it."""

    id: str
    model: str
    output_tokens: int
    token_pace: float | None


class Meter:
    """Counts the model calls of one pass against the budgets and the rate limits."""

    def __init__(self, services: Services, lease: Lease, policy: Policy) -> None:
        self.used = no_usage()
        """By this pass."""
        self.calling = 0
        """Model calls in flight."""
        self._leases, self._lease, self._congestion = (
            services.store.leases,
            lease,
            services.congestion,
        )
        self._policy, self._settings, self._prices = policy, services.settings, services.prices
        self._numbers = itertools.count(1)

    async def reserve(
        self,
        model: str,
        input_tokens: int,
        output_tokens: int,
        *,
        least_output: int | None = None,
        cost: float | None = None,
        force: bool = False,
        stay: bool = False,
    ) -> Hold:
        """Take a hold for one call. Near a cap, it may allow as few as `least_output` tokens.

        `force` checks nothing. With `stay`, a wait for its turn happens here, within the pass.
        """
        rates = (cost, 0.0) if cost is not None else await self._prices.bound(model, input_tokens)
        fixed_cost, output_price = rates or (0.0, 0.0)
        limits = self._settings.rate_limits
        limit = limits.get(model) or limits.get("*") or RateLimit()
        widths = (limit.in_flight, self._congestion.limits.get(model))
        request = Reservation(
            hold=str(next(self._numbers)),
            model=model,
            input=input_tokens,
            output=output_tokens,
            least_output=output_tokens if least_output is None else least_output,
            fixed_cost=math.ceil(round(fixed_cost * NANO, 3)),
            output_price=round(output_price * NANO, 6),
            priced=rates is not None,
            max_tokens=self._policy.max_tokens,
            max_cost=self._policy.max_cost and round(self._policy.max_cost * NANO),  # type: ignore[arg-type]
            request_pace=_pace(limit.requests_per_minute),
            token_pace=_pace(limit.tokens_per_minute),
            in_flight=min(filter(None, widths), default=None),
            force=force,
        )
        while (reply := await self._leases.reserve(self._lease, request))[0] == "wait" and stay:
            await asyncio.sleep(_RETRY_SECONDS)
        match reply:
            case ["ok", granted]:
                return Hold(request.hold, model, granted, request.token_pace)
            case ["wait", line]:
                raise GiveWay(
                    Reason.BUDGET if line.startswith("budget:") else Reason.RATE_LIMIT, line
                )
            case ["cooling", time_left]:
                raise Outage(f"The model '{model}' is rate-limiting us.", time_left / 1000)
            case ["paused"]:
                raise GiveWay
            case ["over"]:
                raise OverBudget(
                    f"What is left of the budget cannot pay for a call of up to "
                    f"{input_tokens + request.least_output:,} tokens."
                )
            case ["unpriced"]:
                raise NamedFailure(Reason.NO_PRICE, no_price(model))
        raise Fenced

    def bill(self, hold: Hold, usage: Usage, *, unknown: bool = False) -> Bill:
        """The bill that settles a hold. With `unknown`, the whole hold counts as spent."""
        self.used += usage
        return Bill(
            hold.id,
            hold.model,
            calls=usage.calls,
            input_tokens=usage.input_tokens,
            output_tokens=usage.output_tokens,
            cost=round(usage.cost * NANO),
            unknown=unknown,
            token_pace=hold.token_pace,
        )


def _pace(per_minute: float | None) -> float | None:
    return 60_000 / per_minute if per_minute else None
