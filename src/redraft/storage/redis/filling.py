"""The commands of the one process that fills Redis, as after a loss, a restore or a migration."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from itertools import chain
from typing import TYPE_CHECKING, Any

from redis.exceptions import ResponseError

from redraft.core.errors import Unavailable
from redraft.storage.redis.address import Address
from redraft.storage.redis.link import Link
from redraft.storage.redis.scripts import Clock, Scalar, ScriptRunner, as_dict

if TYPE_CHECKING:
    from redraft.core.settings import Settings

_TURN_SECONDS, _WORDS_AT_ONCE = 5, 1000


class Filler:
    """Writes to Redis while it is being filled.

    Each write carries a fencing token, so one that has lost its turn changes nothing. Keys
    are named without the namespace.
    """

    def __init__(
        self, address: Address, settings: Settings, clock: Clock | None, token: str
    ) -> None:
        self.address, self.settings = address, settings
        self.known: dict[str, str] = {}
        """The fields of the key `database`."""
        clock = clock or Clock()
        self.prefix = f"{settings.namespace}:"
        self.link = Link(address, patient=False)
        self.scripts = ScriptRunner(self.link, settings, clock, token)
        self._token = token
        self._unguarded = ScriptRunner(self.link, settings, clock, "any")

    async def take_turn(self, *, migrates: bool, again: bool) -> str:
        """Gives "ours", or why not, as lua/database/claim.lua does."""
        reply = await self._unguarded.run(
            "database/claim",
            token=self._token,
            lease=_TURN_SECONDS * 1000,
            migrates=migrates,
            again=again,
        )
        if isinstance(reply, str):
            return reply
        self.known = as_dict(reply)
        return "ours"

    @asynccontextmanager
    async def keeping_turn(self) -> AsyncIterator[None]:
        """Extends the turn for the length of a block, and ends it afterwards."""

        async def extend() -> None:
            with suppress(ResponseError, Unavailable):  # the block's next command fails too
                while True:
                    await asyncio.sleep(1)
                    now, _ = await self.scripts.read_database()
                    await self.note(filler_until=str(now + _TURN_SECONDS * 1000))

        extending = asyncio.create_task(extend())
        try:
            yield
        except ResponseError as error:
            raise Unavailable(f"Redis could not be filled from the database: {error}.") from None
        finally:
            extending.cancel()
            with suppress(ResponseError, Unavailable):
                await self.command("HDEL", "database", "filler", "filler_until")

    async def command(self, command: str, name: str, *arguments: Scalar) -> Any:
        """Run one command on one key."""
        words = [command, self.prefix + name, *arguments]
        return await self.scripts.run("database/command", words=words)

    async def put(self, name: str, value: Mapping[str, str] | Sequence[str]) -> None:
        """Add fields to a hash, or items to a list."""
        if isinstance(value, Mapping):
            command, words = "HSET", [*chain(*value.items())]
        else:
            command, words = "RPUSH", [*value]
        for start in range(0, len(words), _WORDS_AT_ONCE):
            await self.command(command, name, *words[start : start + _WORDS_AT_ONCE])

    async def has_live_workers(self) -> bool:
        """Whether a worker still sends heartbeats. One that was killed is listed until its last expires."""
        seen = None
        while True:
            now, _ = await self.scripts.read_database()
            listed = await self.command("ZRANGEBYSCORE", "alive", now, "+inf", "WITHSCORES")
            if not listed or (seen and not {*listed} <= seen):
                return bool(listed)
            seen = {*listed}
            await asyncio.sleep(0.1)

    async def note(self, **fields: str) -> None:
        """Set fields of the key `database`."""
        await self.put("database", fields)
        self.known |= fields

    async def names(self, pattern: str) -> AsyncIterator[list[str]]:
        """The keys that match a pattern, in parts. One may come twice."""
        cursor = None
        while cursor != "0":
            scan = ("SCAN", cursor or "0", "MATCH", self.prefix + pattern, "COUNT", _WORDS_AT_ONCE)
            onward, found = await self.link.send(scan)
            cursor = str(onward)
            if found:
                yield [name.removeprefix(self.prefix) for name in found]

    async def empty_redis(self) -> None:
        """Delete every key of the namespace, but for the one that says who is filling it."""
        async for names in self.names("*"):
            others = (name for name in names if name != "database")
            await asyncio.gather(*(self.command("UNLINK", name) for name in others))
        await self.command("HDEL", "database", "step", "problem")

    async def finish(self) -> None:
        """Let every other process in."""
        await self.note(ready="1")

    async def close(self) -> None:
        """Close the connection."""
        await self.link.close()
