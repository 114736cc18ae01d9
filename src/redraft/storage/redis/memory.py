"""An in-process Redis for `redraft.testing`. It runs the real Lua."""

from __future__ import annotations

from fakeredis import FakeAsyncRedis, FakeServer
from redis.asyncio.connection import AbstractConnection

from redraft.storage.redis.address import Address


class MemoryAddress(Address):
    """The address of a new, empty fakeredis."""

    def __init__(self) -> None:
        super().__init__("redis://memory")
        self._server = FakeServer()

    def connection(self) -> AbstractConnection:
        """A new connection to it."""
        client = FakeAsyncRedis(
            server=self._server, protocol=2, decode_responses=True, socket_timeout=None
        )
        return client.connection_pool.make_connection()  # type: ignore[no-any-return,no-untyped-call]
