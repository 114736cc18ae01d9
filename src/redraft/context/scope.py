"""Names checkpoints so that a replay finds the same ones."""

from __future__ import annotations

import asyncio
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import is_dataclass
from datetime import date
from decimal import Decimal
from enum import Enum
from pathlib import PurePath
from typing import Any
from uuid import UUID

from pydantic import BaseModel
from pydantic_core import to_jsonable_python

from redraft.context.journal import Journal
from redraft.session.calls import Call, slot_for
from redraft.session.checkpoint_keys import ATTEMPT_SCOPE, SESSION_SCOPE
from redraft.session.identity import digest
from redraft.session.setbacks import Fail, RetryLater

_DATA_ERRORS = (ValueError, LookupError, TypeError, AttributeError, AssertionError, SyntaxError)
_OUTSIDE = re.compile("Connect|Timeout|Transport|Network|Unavailable|Operational|Interface")
_current: ContextVar[Scope | None] = ContextVar("scope", default=None)


class Scope:
    """The checkpoints of one call of a user's function: a generator, a scorer or a step."""

    def __init__(self, name: str, candidate: int, parent: Scope | None = None) -> None:
        self.name, self.candidate = name, candidate
        self.has_reserved = False
        self.root: Scope | None = parent and (parent.root or parent)
        """The scope of the job's own function, if this one is a step inside it."""
        self.owner = asyncio.current_task()
        self._taken: dict[str, set[int]] = {}
        self.trail: list[tuple[str, bool]] = []
        """The checkpoints so far, each with whether it is a model's reply."""
        self._step_error: BaseException | None = None

    def innermost(self) -> Scope:
        """The scope of the step that is being run inside this one, if there is any."""
        current = _current.get()
        return current if current and current.root is self else self

    def key(
        self,
        journal: Journal,
        name: str,
        arguments: Any,
        site: str,
        *,
        once: bool,
        shared: bool = False,
    ) -> str:
        """The key of the checkpoint for one call, which no other call of this pass gets.

        Calls from parallel tasks can come in another order on a replay, so their names hold their
        arguments. A `once` checkpoint belongs to its caller, unless it is `shared` because the
        user has named it; then that name and its order are all that count.
        """
        call = Call(_hash_of(arguments), site)
        if asyncio.current_task() is not self.owner:
            name = f"{name}~{digest(json.dumps(_comparable(arguments)), 8)}"
        home = SESSION_SCOPE if once else f"{ATTEMPT_SCOPE}{self.candidate}/"
        base = f"{home}{name}" if once and shared else f"{home}{self.name}/{name}"
        taken = self._taken.setdefault(base, set())
        slot = len(taken) + 1
        if not (once and shared):
            slot = slot_for(call, slot, journal.calls(base), taken)
            journal.note_call(f"{base}#{slot}", call)
        taken.add(slot)
        return f"{base}#{slot}"

    def passed(self, key: str, *, reply: bool) -> None:
        """Note that the function has got a checkpoint's value, which may be a model's `reply`."""
        self.trail.append((key, reply))

    def answered(self) -> None:
        """Note that a person or a tool has acted on what came before, so that none of it is made anew."""
        for scope in (self, self.root or self):
            scope.trail.clear()

    def step_failed(self, error: BaseException) -> None:
        """Note that an error came out of `ctx.step`, and not from the function's own code."""
        self._step_error = error

    @contextmanager
    def running(self, journal: Journal, errors: int, max_errors: int) -> Iterator[None]:
        """Blames an error that looks like bad data on the last reply, so that the retry asks again.

        Each further error in a row looks one checkpoint further back. An error of the outside
        world (a database is down) blames no reply. One that could be either keeps the reply until
        a single try is left.
        """
        token = _current.set(self)
        try:
            yield
        except (Fail, RetryLater):
            raise
        except Exception as error:
            is_unclear = error is not self._step_error and not _is_from_outside(error)
            if isinstance(error, _DATA_ERRORS) or (is_unclear and errors + 2 >= max_errors):
                recent = self.trail[-errors - 1 :]
                first = next((i for i, (_, reply) in enumerate(recent) if reply), len(recent))
                journal.blamed += [key for key, _ in recent[first:]]
            raise
        finally:
            _current.reset(token)


def _is_from_outside(error: Exception) -> bool:
    """Database drivers and HTTP clients share no base class, but they do share these names."""
    kinds = (kind.__name__ for kind in type(error).__mro__)
    return isinstance(error, OSError) or any(map(_OUTSIDE.search, kinds))


def _hash_of(arguments: Any) -> str:
    """A hash of a call's arguments. An iterator counts by its type, so that it is not used up."""
    try:
        return digest(_ARGUMENTS.encode(arguments), 8)
    except (ValueError, TypeError, RecursionError):
        return digest("", 8)


def _as_json(value: Any) -> Any:
    if isinstance(value, BaseModel) or is_dataclass(value):
        return getattr(value, "__dict__", type(value).__name__)
    has_text = isinstance(value, date | Decimal | Enum | PurePath | UUID | bytes)
    return str(value) if has_text else type(value).__name__


_ARGUMENTS = json.JSONEncoder(default=_as_json)


def _comparable(arguments: Any) -> Any:
    """The arguments as format 1 hashes them into the key of a call from a parallel task."""
    try:
        return to_jsonable_python(arguments, fallback=lambda value: type(value).__name__)
    except (ValueError, TypeError):
        return None
