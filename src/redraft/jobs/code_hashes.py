"""Hashes of a job's own code, which show a change after a deploy or in a notebook's cell."""

from __future__ import annotations

import dis
import inspect
import re
import sys
import sysconfig
from collections.abc import Callable, Iterable, Mapping, Set
from enum import Enum
from functools import lru_cache, partial
from itertools import chain
from pathlib import PurePath
from types import CodeType, FrameType, FunctionType, MethodType
from typing import Any

from pydantic import BaseModel
from typing_extensions import Format, get_annotations

from redraft.core.ids import digest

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


def wording_hash(function: FunctionType) -> str:
    """A hash of a function's code, and of the texts, numbers and user's functions that it reads.

    Unlike `function_hash`, it leaves out whatever running the function may change, such as a list.
    """
    functions, constants, assigned = [function], dict[str, Any](), set[str]()
    for each in functions:
        steps = _instructions(each.__code__)
        assigned |= {
            step.argval for step in steps if step.opname in ("STORE_GLOBAL", "STORE_DEREF")
        }
        read = {step.argval for step in steps if step.opname == "LOAD_GLOBAL"}
        named = {name: each.__globals__[name] for name in read & each.__globals__.keys()}
        named |= inspect.getclosurevars(each).nonlocals
        defaults = [*(each.__defaults__ or ()), *(each.__kwdefaults__ or {}).values()]
        named |= {f"{each.__name__} {number}": value for number, value in enumerate(defaults)}
        named |= {f"{each.__name__} {name}": kind for name, kind in _annotations(each).items()}
        for name, value in sorted(named.items()):
            if isinstance(value, str | int | float):
                constants[name] = value
            for found in _functions_in(value):
                if found.__globals__ is function.__globals__ and found not in functions:
                    functions.append(found)
    fixed = [(name, constants[name]) for name in sorted(constants.keys() - assigned)]
    return digest(f"{[_code_hash(each.__code__) for each in functions]}{fixed}", 8)


def _annotations(function: FunctionType) -> dict[str, type]:
    classes = {}
    for name, kind in get_annotations(function, format=Format.FORWARDREF).items():
        if isinstance(kind, str):
            kind = function.__globals__.get(kind)
        if isinstance(kind, type):
            classes[name] = kind
    return classes


def _functions_in(value: Any) -> list[FunctionType]:
    """A function from under its decorators, or the methods of a class."""
    members = vars(value).values() if isinstance(value, type) else [value]
    plain = (each.fget if isinstance(each, property) else each for each in members)
    bare = (each.__func__ if isinstance(each, classmethod) else each for each in plain)
    found = (inspect.unwrap(each) for each in bare if callable(each))
    return [each for each in found if isinstance(each, FunctionType)]


def _instructions(code: CodeType) -> list[dis.Instruction]:
    inner = (_instructions(each) for each in code.co_consts if isinstance(each, CodeType))
    return [*dis.get_instructions(code), *chain.from_iterable(inner)]


def keywords_in(function: FunctionType) -> set[str]:
    """The names of the keyword arguments in a function's calls, among other texts."""
    groups = (each for each in function.__code__.co_consts if isinstance(each, tuple))
    return {name for group in groups for name in group if isinstance(name, str)}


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
        parts = value.items() if isinstance(value, dict) else value
        seen = seen | {id(value)}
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
        parts = [(name, known[name]) for name in sorted(names) if name in known]
        seen = seen | {id(value)}
    return f"{type(value).__name__}({','.join(_described(each, seen, names) for each in parts)})"


def _is_from_a_library(function: FunctionType) -> bool:
    path = function.__code__.co_filename
    return is_ours(function) or path.startswith(("<frozen", sysconfig.get_path("stdlib")))


def is_ours(function: object) -> bool:
    """Whether a function is redraft's own."""
    return str(getattr(function, "__module__", "")).startswith("redraft.")


@lru_cache(4096)
def _code_hash(code: CodeType) -> str:
    return digest(f"{code.co_code.hex()}{code.co_names}{[*map(_constant, code.co_consts)]}", 8)


def _constant(value: object) -> str:
    if isinstance(value, CodeType):
        return _code_hash(value)
    # The order of a set differs from one process to the next.
    return repr(sorted(map(repr, value)) if isinstance(value, frozenset) else value)


def is_interactive(fn: Any) -> bool:
    """Whether it was typed into a notebook or a prompt, whose code is in no module's file."""
    home = getattr(inspect.unwrap(fn), "__globals__", None)
    return home is not None and home.get("__name__") == "__main__" and "__file__" not in home


def cell_run() -> int | None:
    """The number of the run of a notebook's cell, if that cell itself is what is calling redraft."""
    frame, ipython = inspect.currentframe(), sys.modules.get("IPython")
    while frame and frame.f_globals.get("__name__", "").startswith("redraft."):
        frame = frame.f_back
    shell = ipython.get_ipython() if ipython else None
    if shell and frame and frame.f_globals is shell.user_ns:
        return int(shell.execution_count)
    return None


def cell_hash(fn: Any) -> str:
    """What tells that a notebook's function has been edited. It is empty for any other."""
    fn = inspect.unwrap(fn)
    return wording_hash(fn) if inspect.isfunction(fn) and is_interactive(fn) else ""


def redefines(new: Any, old: Any) -> bool:
    """Whether `new` is meant to take the place of `old`: it is from a later cell, or a reload."""
    if not (inspect.isfunction(new) and inspect.isfunction(old)) or new.__code__ is old.__code__:
        return False
    if is_interactive(new) and is_interactive(old):
        return True
    places = {
        (each.__module__, each.__qualname__, each.__code__.co_firstlineno) for each in (new, old)
    }
    return len(places) == 1 and new.__name__ != "<lambda>"
