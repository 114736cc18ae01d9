"""Takes Celery's messages off their lanes: many at a time under load, by a blocking pop when idle."""

from __future__ import annotations

import json
from collections.abc import Sequence

from redraft.storage.redis.link import Link
from redraft.storage.redis.scripts import ScriptRunner

MOST_PER_TAKE = 32
"""Runs that start together wait for Redis together, so with many more the worker would often be idle."""
_BULK = "\x06\x169"  # as in lua/lib/keys.lua
_BLOCK_SECONDS = 0.3
"""A worker that stops has to wait this out."""


def run_of(message: str) -> tuple[str, str, int]:
    """The job, the session's id and the `seq` of the run that a message asks for."""
    job, session_id, seq = json.loads(json.loads(message)["body"])[0]
    return job, session_id, seq


class Queues:
    """Takes Celery's messages from Redis.

    A message that is lost after it was taken is sent again by the due index.
    """

    def __init__(self, scripts: ScriptRunner) -> None:
        self._scripts = scripts
        self._prefix = f"{scripts.settings.namespace}:celery:"
        self._blocking: Link | None = None

    async def take(self, queues: Sequence[str], limit: int) -> list[str]:
        """What is there now, single sessions before batch rows. No `queues` means all."""
        return list(await self._scripts.run("fleet/pop", queues=queues, limit=limit))

    async def wait(self, queues: Sequence[str]) -> list[str]:
        """The next message, if one comes soon."""
        if self._blocking is None:
            self._blocking = Link(self._scripts.link.address, patient=True, quiet=True)
        lanes = [f"{self._prefix}{queue}{lane}" for lane in ("", _BULK) for queue in queues]
        popped = await self._blocking.send(("BRPOP", *lanes, _BLOCK_SECONDS))
        return [popped[1]] if popped else []

    async def close(self) -> None:
        """Close the connection that blocking pops use."""
        if self._blocking:
            await self._blocking.close()
