"""Reserves the most that a model call can cost before it is made, and settles afterwards."""

from __future__ import annotations

import asyncio
import itertools
import logging
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from redraft.core.attempt import NANO, Usage, cap_in_nanos, no_usage
from redraft.core.interruptions import Fenced, GiveWay, ModelDown, NamedFailure, OverBudget
from redraft.core.policy import Policy
from redraft.core.progress import GaveUp
from redraft.core.record import Record, moment
from redraft.core.settings import RateLimit
from redraft.core.status import Reason
from redraft.llm.delivery import BATCH
from redraft.llm.prices import Prices, no_price
from redraft.llm.request import Request
from redraft.storage.redis.leases import Charge, Deferral, Lease, ReserveRequest
from redraft.storage.store import Store

log = logging.getLogger("redraft.pass")
_RETRY_SECONDS = 0.2
_NO_LIMIT = RateLimit.model_construct()
_WAITS = {
    "budget": (
        Reason.BUDGET,
        "Calls in flight hold as much of the budget as they may. This one goes when one has ended.",
    ),
    "width": (
        Reason.RATE_LIMIT,
        "'{model}' has as many calls in flight as it can take. This one is in line.",
    ),
    "rate": (
        Reason.RATE_LIMIT,
        "Calls to '{model}' are paced to its rate limit. This one is in line.",
    ),
    "closed": (
        Reason.OUTAGE,
        "'{model}' is limiting our rate. This call goes when the wait is over.",
    ),
}


class Reservation(NamedTuple):
    """What the budgets have set aside for one call, until its charge settles it."""

    id: str
    model: str
    output_tokens: int
    tokens: int
    cost: float
    token_pace: float | None
    began: float
    """On Redis's clock."""
    crowd: int
    """The fleet's calls in flight to the model when it began, this one included."""
    number: int
    """Its place among the fleet's calls to the model."""
    delay: float
    """The seconds until its turn."""
    review: bool
    """The model's pace should be reviewed when this call is answered."""
    is_capped: bool
    """Its batch or its tenant has a budget."""


class Meter:
    """Counts the model calls of one run against the budgets and the rate limits."""

    def __init__(
        self, store: Store, prices: Prices, lease: Lease, policy: Policy, record: Record
    ) -> None:
        self.used = no_usage()
        """By this run."""
        self.has_admitted = False
        """A call of this run has been let through."""
        self.at_the_cap: GaveUp | None = None
        """How the session ends if its batch cannot pay for a call. With None, the batch pauses."""
        self._leases, self._lease, self._record = store.leases, lease, record
        self._policy, self._settings, self._prices = policy, store.settings, prices
        self._numbers = itertools.count(1)

    @property
    def over_budget(self) -> bool:
        """Whether the session has passed its own budget, as only a call beyond its reservation can make it."""
        policy, used = self._policy, self.used
        if not (policy.max_tokens or policy.max_cost):
            return False
        tokens, cost = self._record.spent
        tokens = tokens + used.tokens + used.lost_tokens
        cost = round(cost + used.cost + used.lost_cost, 9)
        return tokens > (policy.max_tokens or math.inf) or cost > (policy.max_cost or math.inf)

    async def reserve(
        self,
        model: str,
        input_tokens: int,
        output_tokens: int,
        *,
        least_output: int | None = None,
        cost: float | None = None,
        settings: Mapping[str, Any] | None = None,
        force: bool = False,
        stay: bool = False,
        has_fallback: bool = False,
        out_of_turn: bool = False,
        kind: str | None = None,
        reasoning: int = 0,
    ) -> Reservation:
        """Take a reservation for one call.

        It may allow as few as `least_output` tokens near a cap, or if replies of its `kind` are short.
        `reasoning` is billed on top of the output limit.
        `force` checks nothing, and `out_of_turn` only the budgets. With `stay`, a wait for its turn
        happens here, within the run.
        """
        rates: tuple[float, float] | None
        if cost is None:
            rates = await self._prices.bound(model, input_tokens, settings)
        else:
            rates = (cost, 0.0)
        input_tokens += reasoning
        if reasoning and rates:
            fixed_cost, output_price = rates
            rates = (fixed_cost + reasoning * output_price, output_price)
        request = self._request(
            str(next(self._numbers)), model, input_tokens, output_tokens, least_output, rates
        )._replace(
            force=force, has_fallback=has_fallback, out_of_turn=out_of_turn, stay=stay, kind=kind
        )
        while True:
            match await self._leases.reserve(self._lease, request):
                case ["ok", granted, now, crowd, number, delay, review, capped]:
                    self.has_admitted = True
                    nanos = request.fixed_cost + math.ceil(granted * request.output_price)
                    return Reservation(
                        request.reservation,
                        model,
                        granted,
                        tokens=input_tokens + granted,
                        cost=nanos / NANO,
                        token_pace=request.token_pace,
                        began=now / 1000,
                        crowd=crowd,
                        number=number,
                        delay=delay / 1000,
                        review=bool(review),
                        is_capped=bool(capped),
                    )
                case ["wait", line, "down", why]:
                    raise ModelDown(Reason.OUTAGE, line, why)
                case ["wait", _, cause, _] if stay and cause != "spent":
                    await asyncio.sleep(_RETRY_SECONDS)
                case refusal:
                    raise self._refused(request, refusal)

    async def defer(
        self,
        id: str,
        call: Request,
        input: int,
        output: int,
        least: int,
        kind: str,
        deferral: Deferral,
    ) -> bool:
        """Take a reservation at the batch price, and store the call with it. False if it must be made now."""
        rates = await self._prices.bound(call.model, input, call.settings, tier=BATCH)
        request = self._request(id, call.model, input, output, least, rates)._replace(kind=kind)
        match await self._leases.defer(self._lease, request, deferral):
            case ["deferred"]:
                self.has_admitted = True
                return True
            case ["live"]:
                return False
            case refusal:
                raise self._refused(request, refusal)

    def _request(
        self,
        id: str,
        model: str,
        input_tokens: int,
        output_tokens: int,
        least_output: int | None,
        rates: tuple[float, float] | None,
    ) -> ReserveRequest:
        fixed_cost, output_price = rates or (0.0, 0.0)
        limits = self._settings.rate_limits
        limit = limits.get(model) or limits.get("*") or _NO_LIMIT
        return ReserveRequest(
            reservation=id,
            model=model,
            input=input_tokens,
            output=output_tokens,
            least_output=output_tokens if least_output is None else least_output,
            fixed_cost=math.ceil(round(fixed_cost * NANO, 3)),
            output_price=round(output_price * NANO, 6),
            priced=rates is not None,
            max_tokens=self._policy.max_tokens,
            max_cost=cap_in_nanos(self._policy.max_cost),
            request_pace=_pace(limit.requests_per_minute),
            token_pace=_pace(limit.tokens_per_minute),
            in_flight=limit.in_flight,
            optional=bool(self.at_the_cap),
        )

    def _refused(self, request: ReserveRequest, reply: list[Any]) -> BaseException:
        match reply:
            case ["wait", line, "spent", renews]:
                when = ""
                if renews:
                    when = f", or renews at {moment(renews / 1000):%Y-%m-%d %H:%M:%S} UTC"
                return GiveWay(
                    Reason.BUDGET,
                    line,
                    f"What is left of the budget of the tenant '{self._record.tenant}' cannot pay for a "
                    f"call of up to {request.input + request.output:,} tokens. It goes when the "
                    f"budget is raised{when}.",
                )
            case ["wait", line, cause, why]:
                reason, message = _WAITS[cause]
                said = why if why and cause == "closed" else message.format(model=request.model)
                return GiveWay(reason, line, said)
            case ["paused"]:
                return GiveWay()
            case ["over", whose]:
                return OverBudget(
                    f"What is left of the budget cannot pay for a call of up to "
                    f"{request.input + request.least_output:,} tokens.",
                    self.at_the_cap if whose == "batch" else None,
                )
            case ["unpriced"]:
                return NamedFailure(Reason.NO_PRICE, no_price(request.model))
        return Fenced()

    def charge(
        self,
        reservation: Reservation,
        usage: Usage,
        *,
        unknown: bool = False,
        withdrawn: bool = False,
    ) -> Charge:
        """The charge that settles a reservation. With `unknown`, the whole reservation counts as spent."""
        more_tokens = usage.tokens > reservation.tokens
        more_cost = round(usage.cost, 9) > reservation.cost
        overran = bool((more_tokens and reservation.tokens) or (more_cost and reservation.cost))
        if overran:
            log.warning(
                "A call to '%s' used %d tokens and $%g, but %d and $%g were reserved for it.",
                reservation.model,
                usage.tokens,
                usage.cost,
                reservation.tokens,
                reservation.cost,
            )
            usage = usage.model_copy(update={"overruns": 1})
        self.used += usage
        if unknown:
            self.used += Usage(
                lost_calls=1, lost_tokens=reservation.tokens, lost_cost=reservation.cost
            )
        return Charge(
            reservation.id,
            reservation.model,
            calls=usage.calls,
            input_tokens=usage.input_tokens,
            output_tokens=usage.output_tokens,
            cost=round(usage.cost * NANO),
            unknown=unknown,
            token_pace=reservation.token_pace,
            began=round(reservation.began * 1000),
            withdrawn=withdrawn,
            beyond_reservation=more_tokens or more_cost,
            overruns=1 if overran else None,
            unpriced_calls=usage.unpriced_calls or None,
        )


def _pace(per_minute: float | None) -> float | None:
    return 60_000 / per_minute if per_minute else None
