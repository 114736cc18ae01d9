"""Loads the Lua scripts, and spells their arguments."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from functools import cache
from hashlib import sha1
from itertools import chain
from pathlib import Path
from typing import NamedTuple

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
    """The script in lua/`name`.lua, as a function that the prelude runs for each request.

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

    opening, body = (_read(f"lib/{part}") for part in _OPENING), _read(name)
    source = (
        f"{''.join(opening)}{required_by(body)}"
        f"return hashes.close(serve(function()\n{_REQUIRE.sub('', body)}end))\n"
    )
    return Script(source, sha1(source.encode(), usedforsecurity=False).hexdigest())


def _read(name: str) -> str:
    return (LUA / f"{name}.lua").read_text("utf-8")


def spell(arguments: Mapping[str, Argument]) -> list[Scalar]:
    """Named arguments as one request to lua/lib/prelude.lua. None and False are left out."""
    words: list[Scalar] = []
    for name, value in arguments.items():
        if value is None or value is False:
            continue
        if isinstance(value, _SCALARS):
            words += (name, 1 if value is True else value)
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
