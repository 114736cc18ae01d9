"""What callers do to a tenant. Its turns and its budget are applied by the sessions' scripts."""

from __future__ import annotations

from redraft.errors import Conflict
from redraft.session.attempt import cap_in_nanos
from redraft.session.tenant import TenantBudget, TenantStatus, tenant_status
from redraft.store.runner import ScriptRunner
from redraft.store.scripts import as_dict, milliseconds


class Tenants:
    """The scripts on tenants."""

    def __init__(self, scripts: ScriptRunner) -> None:
        self._run = scripts.run

    async def status(self, name: str) -> TenantStatus:
        """A tenant's counters. They are zero for one that has never been used."""
        fields, sessions = await self._run("tenant/read", name=name)
        return tenant_status(name, as_dict(fields), sessions)

    async def set_budget(self, name: str, budget: TenantBudget) -> None:
        """Replace its budget, and wake the sessions that the old one could not pay for."""
        period = budget.period
        await self._run(
            "tenant/set_budget",
            name=name,
            max_tokens=budget.tokens,
            max_cost=cap_in_nanos(budget.cost),
            period=period if isinstance(period, str) else milliseconds(period),
        )

    async def purge(self, name: str, *, force: bool) -> int:
        """Delete its sessions and then the tenant. Gives how many sessions."""
        outcome, deleted = "more", 0
        while outcome == "more":
            reply = await self._run("tenant/purge", name=name, force=force)
            if reply == "open":
                raise Conflict(
                    f"The tenant {name!r} has open sessions. Cancel them first, or force the purge."
                )
            outcome, deleted = reply[0], deleted + reply[1]
        return deleted
