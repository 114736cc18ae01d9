"""Hashes of a job's own code, by which a later pass or a rerun tells whether it has changed."""

from __future__ import annotations

import inspect
import re
import sysconfig
from collections.abc import Callable, Iterable, Mapping, Set
from enum import Enum
from functools import lru_cache, partial
from pathlib import PurePath
from types import CodeType, FrameType, FunctionType, MethodType
from typing import Any

from pydantic import BaseModel

from redraft.session.identity import digest

_NOT_THE_JOB = ("redraft.", "asyncio.", "concurrent.")


def call_site(frame: FrameType | None) -> str:
    """A hash of the job's own frames from `frame` outwards: their code, and where each stands.

    It stays the same when a function only moves within its file, and changes when it is edited.
    """
    places = []
    while frame and not frame.f_globals.get("__name__", "").startswith(_NOT_THE_JOB):
        code = frame.f_code
        places.append(f"{_code_hash(code)}+{(frame.f_lineno or 0) - code.co_firstlineno}")
        frame = frame.f_back
    return digest(" ".join(places), 6)


def function_hash(function: Callable[..., Any]) -> str:
    """A hash of a function's code, and of the data and the user's functions that it names."""
    return digest(_described(function, set()), 8)


def names_in(function: Callable[..., Any]) -> set[str]:
    """The attributes, globals and texts that a function's code names."""

    def names(code: CodeType) -> set[str]:
        inner = (
            names(each) if isinstance(each, CodeType) else {each}
            for each in code.co_consts
            if isinstance(each, CodeType | str)
        )
        return {*code.co_names}.union(*inner)

    return names(function.__code__) if isinstance(function, FunctionType) else set()


def _described(value: Any, seen: set[int], names: Set[str] = frozenset()) -> str:
    """Of a module, a class or an object, only the attributes that the function `names` count."""
    if isinstance(value, str | bytes | int | float | Enum | PurePath | re.Pattern | None):
        return repr(value)
    if isinstance(value, set | frozenset):
        return str(sorted(_described(each, seen, names) for each in value))
    parts: Iterable[Any] = ()
    if isinstance(value, list | tuple | dict | BaseModel) and id(value) not in seen:
        parts, seen = value.items() if isinstance(value, dict) else value, seen | {id(value)}
    elif isinstance(value, FunctionType):
        if id(value) in seen or _is_from_a_library(value):
            return value.__qualname__
        names, seen = names_in(value), seen | {id(value)}
        used = {name: value.__globals__[name] for name in names & value.__globals__.keys()}
        named = sorted({**used, **inspect.getclosurevars(value).nonlocals}.items())
        parts = (_code_hash(value.__code__), value.__defaults__, named)
    elif isinstance(value, partial):
        parts = (value.func, value.args, value.keywords)
    elif isinstance(value, MethodType):
        parts, names = (value.__func__, value.__self__), names | names_in(value.__func__)
    elif id(value) not in seen:
        known = value if isinstance(value, Mapping) else getattr(value, "__dict__", {})
        parts, seen = (
            [(name, known[name]) for name in sorted(names) if name in known],
            seen | {id(value)},
        )
    return f"{type(value).__name__}({','.join(_described(each, seen, names) for each in parts)})"


def _is_from_a_library(function: FunctionType) -> bool:
    path = function.__code__.co_filename
    return str(function.__module__).startswith("redraft.") or path.startswith(
        ("<frozen", sysconfig.get_path("stdlib"))
    )


@lru_cache(4096)
def _code_hash(code: CodeType) -> str:
    return digest(f"{code.co_code.hex()}{code.co_names}{[*map(_constant, code.co_consts)]}", 8)


def _constant(value: object) -> str:
    if isinstance(value, CodeType):
        return _code_hash(value)
    # The order of a set differs from one process to the next.
    return repr(sorted(map(repr, value)) if isinstance(value, frozenset) else value)
