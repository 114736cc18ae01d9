"""Keeps a write from being acknowledged by a master that Sentinel is replacing.

In a planned failover the old master takes writes for some seconds more, and then drops them. The
replica that is promoted stops confirming writes at once, which is the sign that is used here.
"""

from __future__ import annotations

import re

from redis import exceptions
from redis.asyncio.connection import AbstractConnection

from redraft.storage.redis.address import Address

_WAIT_MILLISECONDS = 1500
"""A replica that has just joined can take a second to confirm its first write."""
_LIVE_REPLICA = re.compile(r"state=online,offset=\d+,lag=[0-2]\b")


class FailoverGuard:
    """Watches one connection to a master that was found through Sentinel."""

    def __init__(self, address: Address, connection: AbstractConnection) -> None:
        self._address, self._connection = address, connection
        self._replicas: int | None = None

    async def confirm(self) -> None:
        """Wait until the replicas have what was sent. Raises `ConnectionError` if it may be lost."""
        await self._connection.send_command("INFO", "replication", check_health=False)
        replicas = len(_LIVE_REPLICA.findall(await self._connection.read_response()))
        wanted = max(replicas, self._replicas or 0)
        await self._connection.send_command("WAIT", wanted, _WAIT_MILLISECONDS, check_health=False)
        confirmed = await self._connection.read_response()
        is_in_doubt = self._replicas is None or confirmed < wanted
        if is_in_doubt and not await self._address.is_master(self._connection):
            raise exceptions.ConnectionError("Sentinel is moving to another master")
        self._replicas = replicas
