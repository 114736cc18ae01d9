"""Tells a function that has been defined again, as by a notebook's cell, from a clash of names."""

from __future__ import annotations

import inspect
import sys
from typing import Any

from redraft.jobs.code_hashes import wording_hash


def is_interactive(fn: Any) -> bool:
    """Whether it was typed into a notebook or a prompt, whose code is in no module's file."""
    home = getattr(inspect.unwrap(fn), "__globals__", None)
    return home is not None and home.get("__name__") == "__main__" and "__file__" not in home


def cell_run() -> int | None:
    """The number of the run of a notebook's cell, if that cell itself is what is calling redraft."""
    frame, ipython = inspect.currentframe(), sys.modules.get("IPython")
    while frame and frame.f_globals.get("__name__", "").startswith("redraft."):
        frame = frame.f_back
    shell = ipython and ipython.get_ipython()
    return shell.execution_count if shell and frame and frame.f_globals is shell.user_ns else None


def cell_hash(fn: Any) -> str:
    """What tells that a notebook's function has been edited. It is empty for any other."""
    fn = fn and inspect.unwrap(fn)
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
