"""Names checkpoints so that a replay finds the same ones."""

from __future__ import annotations

import asyncio
import json
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from pydantic_core import to_jsonable_python

from redraft.context.journal import Journal
from redraft.session.identity import digest
from redraft.session.record import ATTEMPT_SCOPE, SESSION_SCOPE
from redraft.session.setbacks import Fail, RetryLater

_DATA_ERRORS = (ValueError, LookupError, TypeError)
_current: ContextVar[Scope | None] = ContextVar("scope", default=None)


class Scope:
    """The checkpoints of one call of a user's function: a generator, a scorer or a step."""

    def __init__(self, name: str, candidate: int, parent: Scope | None = None) -> None:
        self.name, self.candidate = name, candidate
        self.has_reserved = False
        self.root: Scope | None = parent and (parent.root or parent)
        """The scope of the job's own function, if this one is a step inside it."""
        self.owner = asyncio.current_task()
        self._seen: dict[str, int] = {}
        self.trail: list[tuple[str, bool]] = []
        """The checkpoints so far, each with whether it is a model's reply."""
        self._step_error: BaseException | None = None

    def innermost(self) -> Scope:
        """The scope of the step that is being run inside this one, if there is any."""
        current = _current.get()
        return current if current and current.root is self else self

    def key(self, name: str, arguments: Any, *, once: bool, shared: bool = False) -> str:
        """The key of the next checkpoint with this name.

        Calls in sequence are told apart by their order.

        Calls from parallel tasks can come in another order on a replay, so theirs is the order
        among calls with the same arguments. A `once` checkpoint belongs to its caller, unless it
        is `shared` because the user has named it.
        """
        if asyncio.current_task() is not self.owner:
            name = f"{name}~{digest(json.dumps(_comparable(arguments)), 8)}"
        home = SESSION_SCOPE if once else f"{ATTEMPT_SCOPE}{self.candidate}/"
        key = f"{home}{name}" if once and shared else f"{home}{self.name}/{name}"
        self._seen[key] = self._seen.get(key, 0) + 1
        return f"{key}#{self._seen[key]}"

    def passed(self, key: str, *, reply: bool) -> None:
        """Note that the function has got a checkpoint's value, which may be a model's `reply`."""
        self.trail.append((key, reply))

    def answered(self) -> None:
        """Note that a person has acted on what came before, so that none of it is made anew."""
        for scope in (self, self.root or self):
            scope.trail.clear()

    def step_failed(self, error: BaseException) -> None:
        """Note that an error came out of `ctx.step`, and not from the function's own code."""
        self._step_error = error

    @contextmanager
    def running(self, journal: Journal, errors: int) -> Iterator[None]:
        """Blames an error on the model's last reply, so that the retry asks again.

        Each further error in a row looks one checkpoint further back. A step that fails for a
        reason other than bad data (its database is down) blames no reply.
        """
        token = _current.set(self)
        try:
            yield
        except (Fail, RetryLater):
            raise
        except Exception as error:
            if error is not self._step_error or isinstance(error, _DATA_ERRORS):
                recent = self.trail[-errors - 1 :]
                first = next((i for i, (_, reply) in enumerate(recent) if reply), len(recent))
                journal.blamed += [key for key, _ in recent[first:]]
            raise
        finally:
            _current.reset(token)


def _comparable(arguments: Any) -> Any:
    try:
        return to_jsonable_python(arguments, fallback=lambda value: type(value).__name__)
    except ValueError:
        return None
