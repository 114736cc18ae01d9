"""A tenant's budget and status. The sessions' scripts apply its turns and its budget."""

from __future__ import annotations

from collections.abc import Mapping
from datetime import datetime
from typing import Annotated, Any, Literal, Self

from pydantic import ConfigDict, Field, ValidationError, model_validator

from redraft.core.attempt import NANO, Usage, cap_in_nanos
from redraft.core.errors import Conflict, InvalidInput, explain
from redraft.core.policy import Money, Tokens
from redraft.core.record import moment, usage_of
from redraft.core.status import OPEN, Status
from redraft.core.validation import MAX_SECONDS, Frozen
from redraft.storage.redis.scripts import as_dict, milliseconds
from redraft.storage.store import Store

Period = Literal["day", "month"] | Annotated[float, Field(ge=1, le=MAX_SECONDS)]
"""A day or a month of the calendar in UTC, or so many seconds."""


class TenantBudget(Frozen):
    """The most that a tenant's model calls may use in each period."""

    model_config = ConfigDict(extra="forbid")

    tokens: Tokens | None = None
    cost: Money | None = None
    period: Period | None = None

    @model_validator(mode="after")
    def _has_a_cap(self) -> Self:
        if self.period and not (self.tokens or self.cost):
            raise ValueError("a period needs `tokens` or `cost` too, since the caps are replaced")
        return self

    @classmethod
    def of(cls, **given: Any) -> TenantBudget:
        """From a caller's arguments. A bad value raises `InvalidInput`."""
        try:
            return cls(**given)
        except ValidationError as error:
            raise InvalidInput(f"The tenant's budget is not valid: {explain(error)}.") from None


class TenantStatus(Frozen):
    """A tenant's sessions and spend. It is read from counters, in constant time."""

    name: str
    sessions: int
    """Those that are stored, whether open or finished."""
    open: dict[Status, int]
    usage: Usage
    """Of all its calls, also those of sessions that have expired or been purged."""
    budget: TenantBudget | None = None
    spent_tokens: int = 0
    """What counts against the budget in this period."""
    spent_cost: float = 0
    renews_at: datetime | None = None


def tenant_status(name: str, fields: Mapping[str, str]) -> TenantStatus:
    """From a tenant's stored fields. storage/README.md explains them."""
    status = TenantStatus(
        name=name,
        sessions=sum(int(fields.get(each, 0)) for each in Status),
        open={each: int(fields.get(each, 0)) for each in Status if each in OPEN},
        usage=usage_of(fields),
    )
    if not (period := fields.get("period")):
        return status
    budget = TenantBudget.of(
        tokens=fields.get("max_tokens"),
        cost=int(fields.get("max_cost", 0)) / NANO or None,
        period=int(period) / 1000 if period.isdecimal() else period,
    )
    return status.model_copy(
        update={
            "budget": budget,
            "spent_tokens": int(fields["spent_tokens"]),
            "spent_cost": int(fields["spent_cost"]) / NANO,
            "renews_at": moment(int(fields["renews"]) / 1000),
        }
    )


class TenantStore:
    """The scripts on tenants."""

    def __init__(self, store: Store) -> None:
        self._run, self._store = store.scripts.run, store

    async def status(self, name: str) -> TenantStatus:
        """A tenant's counters. They are zero for one that has never been used."""
        return tenant_status(name, as_dict(await self._run("limits/read_tenant", name=name)))

    async def set_budget(self, name: str, budget: TenantBudget) -> None:
        """Replace its budget, and wake the sessions that the old one could not pay for."""
        period = budget.period
        await self._run(
            "limits/set_tenant_budget",
            name=name,
            max_tokens=budget.tokens,
            max_cost=cap_in_nanos(budget.cost),
            period=period if isinstance(period, str) else milliseconds(period),
        )
        await self._store.sql.try_hand_over()

    async def check_at_rest(self, name: str) -> None:
        """Raises `Conflict` if a purge would cut any of its work short."""
        fields = as_dict(await self._run("limits/read_tenant", name=name))
        if any(int(fields.get(each, 0)) > 0 for each in (*OPEN, "wrapping")):
            raise Conflict(
                f"The tenant {name!r} has open sessions. Cancel them first, or force the purge."
            )
