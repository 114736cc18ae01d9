"""Runs the Lua scripts for one namespace. Every part of the store goes through it."""

from __future__ import annotations

import asyncio
from typing import TYPE_CHECKING, Any

from redraft.store.connection.link import Link
from redraft.store.scripts import Argument, milliseconds, script, spell

if TYPE_CHECKING:
    from redraft.settings import Settings


class Clock:
    """How far tests have moved time ahead of Redis's own clock."""

    offset: float = 0


class ScriptRunner:
    """Sends scripts over a link, each with the arguments that lua/lib/prelude.lua expects."""

    def __init__(self, link: Link, settings: Settings, clock: Clock) -> None:
        self.link, self.settings, self._clock = link, settings, clock
        self._ttl = milliseconds(settings.result_ttl) or 0

    def run(self, name: str, /, **arguments: Argument) -> asyncio.Future[Any]:
        """Send one script. It is on its way whether or not the caller waits for the reply."""
        source, sha = script(name)
        common = (self.settings.namespace, int(self._clock.offset * 1000), self._ttl)
        return self.link.send(("EVALSHA", sha, 0, *common), source, spell(arguments))
