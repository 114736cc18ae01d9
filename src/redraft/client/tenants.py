"""`AsyncTenant`: one customer's usage, budget and sessions."""

from __future__ import annotations

from redraft.client import searching
from redraft.client.connection import Connection
from redraft.client.requests import AnyJob
from redraft.session.attempt import Usage
from redraft.session.limits import check_name
from redraft.session.result import Page, Result
from redraft.session.status import Status
from redraft.session.tenant import Period, TenantBudget, TenantStatus


class AsyncTenant:
    """A handle on one tenant. A tenant needs no setting up: a submit or a budget makes it."""

    def __init__(self, connection: Connection, name: str) -> None:
        self.name = check_name(name, "tenant name")
        self._connection = connection

    def __repr__(self) -> str:
        return f"<AsyncTenant {self.name}>"

    async def status(self) -> TenantStatus:
        """Its open sessions, its usage, and how much of its budget is spent."""
        return await self._connection.store.tenants.status(self.name)

    async def usage(self) -> Usage:
        """What all of its model calls have used."""
        return (await self.status()).usage

    async def set_budget(
        self, *, tokens: int | None = None, cost: float | None = None, period: Period | None = None
    ) -> TenantStatus:
        """Cap its `tokens`, its `cost` in dollars or both, for each period. With neither, lift the cap.

        `period` is "day", "month" or seconds. It stays as it was if left out, and is a month at first.
        The count starts with the first budget, and again when the period changes.
        """
        budget = TenantBudget.of(tokens=tokens, cost=cost, period=period)
        await self._connection.store.tenants.set_budget(self.name, budget)
        return await self.status()

    async def list(
        self,
        *,
        status: Status | str | None = None,
        job: AnyJob | None = None,
        limit: int = 50,
        cursor: str | None = None,
    ) -> Page[Result]:
        """A page of its sessions, newest first."""
        return await searching.page(self._connection, status, job, self.name, limit, cursor)

    async def purge(self, *, force: bool = False) -> int:
        """Delete its sessions, usage and budget. Open sessions need `force`. Gives how many sessions."""
        return await self._connection.store.tenants.purge(self.name, force=force)
