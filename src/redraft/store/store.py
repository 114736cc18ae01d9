"""The store's front door: one namespace in one Redis, for one event loop."""

from __future__ import annotations

import asyncio
from typing import TYPE_CHECKING, Any

from redraft.session.record import FORMAT
from redraft.store.batches import Batches
from redraft.store.connection.address import Address
from redraft.store.connection.link import Link
from redraft.store.connection.watch import Watcher
from redraft.store.fleet import Fleet
from redraft.store.intake import Intake
from redraft.store.leases import Leases
from redraft.store.schedules import Schedules
from redraft.store.scripts import Argument, milliseconds, script, spell
from redraft.store.sessions import Sessions

if TYPE_CHECKING:
    from redraft.settings import Settings


def locate(settings: Settings) -> Address:
    """The configured Redis or, without one, this folder's embedded Redis, started if need be."""
    if settings.redis_url:
        return Address(settings.redis_url)
    from redraft.store.connection import embedded

    return Address(embedded.join(settings.data_dir))


class Clock:
    """How far tests have moved time ahead of Redis's own clock."""

    offset: float = 0


class Store:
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
        self.sessions = Sessions(self)
        self.leases = Leases(self)
        self.batches = Batches(self)
        self.schedules = Schedules(self)
        self.fleet = Fleet(self)
        self.intake = Intake(self)
        self._clock = clock or Clock()
        self._ttl = milliseconds(settings.result_ttl) or 0

    def run(self, name: str, /, **arguments: Argument) -> asyncio.Future[Any]:
        """Send one script. It is on its way whether or not the caller waits for the reply."""
        source, sha = script(name)
        common = (self.settings.namespace, int(self._clock.offset * 1000), self._ttl, FORMAT)
        return self.link.send(("EVALSHA", sha, 0, *common, *spell(arguments)), source)

    async def close(self) -> None:
        await self.watcher.close()
        await self.intake.close()
        await self.link.close()
