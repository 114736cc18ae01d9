"""The store's front door: one namespace in one Redis, for one event loop."""

from __future__ import annotations

from typing import TYPE_CHECKING

from redraft.store.batches import Batches
from redraft.store.connection.address import Address
from redraft.store.connection.link import Link
from redraft.store.connection.watch import Watcher
from redraft.store.feeder import Feeder
from redraft.store.fleet import Fleet
from redraft.store.intake import Intake
from redraft.store.leases import Leases, Pumped
from redraft.store.outboxes import Outboxes
from redraft.store.outcomes import Outcomes
from redraft.store.paces import Paces
from redraft.store.runner import Clock, ScriptRunner
from redraft.store.schedules import Schedules
from redraft.store.sessions import Sessions
from redraft.store.tenants import Tenants

if TYPE_CHECKING:
    from redraft.settings import Settings


def locate(settings: Settings) -> Address:
    """The configured Redis or, without one, this folder's embedded Redis, started if need be."""
    if settings.redis_url:
        return Address(settings.redis_url)
    from redraft.store.connection import embedded

    return embedded.join(settings.data_dir)


class Store:
    """The connections of one event loop, and the scripts by subject."""

    def __init__(
        self,
        address: Address,
        settings: Settings,
        *,
        patient: bool = False,
        clock: Clock | None = None,
    ) -> None:
        self.settings = settings
        self.link = Link(address, patient=patient)
        self.watcher = Watcher(address, settings.namespace)
        self.scripts = scripts = ScriptRunner(self.link, settings, clock or Clock())
        self.sessions = Sessions(scripts)
        self.leases = Leases(scripts)
        self.batches = Batches(scripts)
        self.tenants = Tenants(scripts)
        self.schedules = Schedules(scripts)
        self.fleet = Fleet(scripts)
        self.intake = Intake(scripts)
        self.paces = Paces(scripts)
        self.outboxes = Outboxes(scripts)
        self.outcomes = Outcomes(scripts)
        self._feeder = Feeder(scripts, self.batches, self.sessions)

    async def pump(self, worker: str) -> Pumped:
        """Do whatever has come due, and feed the batches that have room."""
        pumped = await self.leases.pump(worker)
        for id, fields in pumped.batches.items():
            if error := await self._feeder.feed(id, fields, pumped.now):
                pumped.errors[f"batch {id}"] = error
        return pumped

    async def close(self) -> None:
        """Close every connection."""
        await self.watcher.close()
        await self.intake.close()
        await self.link.close()
