"""The store's front door: one namespace in one Redis with its database, for one event loop."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

from redraft.storage.hand_over import SqlStore
from redraft.storage.recovery import claim
from redraft.storage.redis.address import Address
from redraft.storage.redis.fleet import Fleet
from redraft.storage.redis.leases import Leases
from redraft.storage.redis.link import Link
from redraft.storage.redis.queues import Queues
from redraft.storage.redis.scripts import Clock, ScriptRunner
from redraft.storage.redis.watch import Watcher
from redraft.storage.sessions import Sessions

if TYPE_CHECKING:
    from redraft.core.settings import Settings

T = TypeVar("T")


def locate(settings: Settings) -> Address:
    """The configured Redis or, without one, this folder's embedded Redis, started if need be."""
    if settings.redis_url:
        return Address(settings.redis_url)
    from redraft.storage.redis import embedded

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
        self._clock = clock or Clock()
        self.link = Link(address, patient=patient, claim=self._claim)
        self.watcher = Watcher(address, settings.namespace)
        self.scripts = scripts = ScriptRunner(self.link, settings, self._clock)
        self.sql = SqlStore(scripts)
        self.sessions = Sessions(scripts, self.sql)
        self.leases = Leases(scripts)
        self.fleet = Fleet(scripts)
        self.queues = Queues(scripts)
        self._features: dict[object, Any] = {}

    def of(self, feature: Callable[[Store], T]) -> T:
        """A feature's own store, such as `BatchStore`, on this store's connections."""
        if feature not in self._features:
            self._features[feature] = feature(self)
        found: T = self._features[feature]
        return found

    async def close(self) -> None:
        """Close every connection."""
        await self.watcher.close()
        await self.queues.close()
        await self.link.close()
        self.sql.close()

    async def _claim(self) -> None:
        await claim(self.link.address, self.settings, self._clock, self.sql.opened)
