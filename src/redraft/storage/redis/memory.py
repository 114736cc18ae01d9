"""An in-process Redis for `redraft.testing`. It runs the real Lua."""

from __future__ import annotations

import tempfile
from pathlib import Path

from fakeredis import FakeAsyncRedis, FakeServer
from redis.asyncio.connection import AbstractConnection

from redraft.storage.redis.address import Address


class MemoryAddress(Address):
    """The address of a new, empty fakeredis."""

    def __init__(self) -> None:
        super().__init__("redis://memory")
        self._server = FakeServer()
        self._folder = tempfile.TemporaryDirectory(prefix="redraft-", ignore_cleanup_errors=True)

    def database_file(self, data_dir: Path, namespace: str) -> Path:
        """A file that goes when this address does."""
        return Path(self._folder.name) / f"{namespace}.sqlite"

    def connection(self) -> AbstractConnection:
        """A new connection to it."""
        client = FakeAsyncRedis(
            server=self._server, protocol=2, decode_responses=True, socket_timeout=None
        )
        return client.connection_pool.make_connection()  # type: ignore[no-any-return,no-untyped-call]
