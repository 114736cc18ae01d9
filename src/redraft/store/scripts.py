"""Loads the Lua scripts, and spells their arguments."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from functools import cache
from hashlib import sha1
from pathlib import Path
from typing import NamedTuple

LUA = Path(__file__).parent / "lua"
_INCLUDE = re.compile(r"^--#include (\w+)$", re.MULTILINE)

Scalar = str | int | float
Argument = Scalar | Sequence[Scalar] | Mapping[str, str] | None


class Script(NamedTuple):
    source: str
    sha: str


@cache
def script(name: str) -> Script:
    included: set[str] = set()

    def include(line: re.Match[str]) -> str:
        if line[1] in included:
            return ""
        included.add(line[1])
        return _INCLUDE.sub(include, (LUA / "lib" / f"{line[1]}.lua").read_text("utf-8"))

    body = (LUA / f"{name}.lua").read_text("utf-8")
    source = _INCLUDE.sub(include, f"--#include prelude\n--#include keys\n{body}")
    return Script(source, sha1(source.encode(), usedforsecurity=False).hexdigest())


def spell(arguments: Mapping[str, Argument]) -> list[Scalar]:
    """Named arguments as lua/lib/prelude.lua reads them. None and False are left out."""
    words: list[Scalar] = []
    for name, value in arguments.items():
        if value is None or value is False:
            continue
        if isinstance(value, str | int | float):
            words += (name, 1 if value is True else value)
        elif value:
            flat = (
                [word for pair in value.items() for word in pair]
                if isinstance(value, Mapping)
                else value
            )
            words += (f"#{name}", len(flat), *flat)
    return words


def milliseconds(seconds: float | None) -> int | None:
    return None if seconds is None else round(seconds * 1000)


def as_dict(flat: Sequence[str]) -> dict[str, str]:
    words = iter(flat)
    return dict(zip(words, words, strict=True))
