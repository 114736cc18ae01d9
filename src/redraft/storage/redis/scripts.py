"""Loads the Lua scripts, spells their arguments, and runs them for one namespace."""

from __future__ import annotations

import asyncio
import re
from collections.abc import Mapping, Sequence
from functools import cache
from hashlib import sha1
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from redraft.storage.redis.link import Link

if TYPE_CHECKING:
    from redraft.core.settings import Settings

PACKAGE = Path(__file__).parents[2]
LUA = Path(__file__).parent / "lua"
_OPENING = ("prelude", "commands", "hashes", "keys")
_REQUIRE = re.compile(r"^local (\w+) = require 'lib/\1'$", re.MULTILINE)

Scalar = str | int | float
_SCALARS = (str, int, float)
Argument = Scalar | Sequence[Scalar] | Mapping[str, str] | None


class Script(NamedTuple):
    """A script with all that it requires, and the hash by which Redis knows it."""

    source: str
    sha: str


@cache
def script(name: str) -> Script:
    """A script such as "session/claim" or "batches/accept", as a function that the prelude runs for each request.

    Redis has no `require`, so each module is written out once, before the first that needs it. It
    stays a function of its own, and shares only what it returns.
    """
    written: set[str] = set()

    def required_by(code: str) -> str:
        return "".join(map(write_out, _REQUIRE.findall(code)))

    def write_out(module: str) -> str:
        if module in written:
            return ""
        written.add(module)
        body = _read(f"lib/{module}")
        return f"{required_by(body)}local {module} = (function()\n{_REQUIRE.sub('', body)}end)()\n"

    opening = (_read(f"lib/{part}") for part in _OPENING)
    body = _read(name)
    source = (
        f"{''.join(opening)}{required_by(body)}"
        f"return hashes.close(serve(function()\n{_REQUIRE.sub('', body)}end))\n"
    )
    return Script(source, sha1(source.encode(), usedforsecurity=False).hexdigest())


def _read(name: str) -> str:
    """From a folder under `LUA`, or else from the lua/ of the feature that the name starts with."""
    folder, file = name.split("/")
    home = LUA / folder if (LUA / folder).is_dir() else PACKAGE / folder / "lua"
    return (home / f"{file}.lua").read_text("utf-8")


def spell(arguments: Mapping[str, Argument]) -> list[Scalar]:
    """Named arguments as one request to lua/lib/prelude.lua. None and False are left out."""
    words: list[Scalar] = []
    for name, value in arguments.items():
        if value is None or value is False:
            continue
        if value is True:
            words += (name, 1)
        elif isinstance(value, _SCALARS):
            words += (name, value)
        elif value:
            flat = [*chain.from_iterable(value.items())] if isinstance(value, Mapping) else value
            words += (f"#{name}", len(flat), *flat)
    words.append(".")
    return words


def milliseconds(seconds: float | None) -> int | None:
    """Seconds in the unit that the scripts use."""
    return None if seconds is None else round(seconds * 1000)


def as_dict(flat: Sequence[str]) -> dict[str, str]:
    """A flat list of names and values, as Redis gives a hash."""
    words = iter(flat)
    return dict(zip(words, words, strict=True))


class Clock:
    """How far tests have moved time ahead of Redis's own clock."""

    offset: float = 0


class ScriptRunner:
    """Sends scripts over a link, each with the arguments that lua/lib/prelude.lua expects."""

    def __init__(self, link: Link, settings: Settings, clock: Clock, filler: str = "") -> None:
        self.link, self.settings, self._clock = link, settings, clock
        self._rest = (milliseconds(settings.result_ttl) or 0, settings.memory_high_water, filler)

    def run(self, name: str, /, **arguments: Argument) -> asyncio.Future[Any]:
        """Send one script. It is on its way whether or not the caller waits for the reply."""
        source, sha = script(name)
        common = (self.settings.namespace, int(self._clock.offset * 1000), *self._rest)
        return self.link.send(("EVALSHA", sha, 0, *common), source, spell(arguments))

    async def read_database(self) -> tuple[int, dict[str, str]]:
        """Redis's clock in milliseconds, and the fields of the key `database`."""
        now, fields = await self.run("database/read")
        return now, as_dict(fields)
