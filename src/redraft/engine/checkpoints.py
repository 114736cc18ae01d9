"""A session's checkpoints: how work is run once, and named so that a replay finds it."""

from __future__ import annotations

import asyncio
import itertools
import json
import re
from collections.abc import Awaitable, Callable, Container, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import is_dataclass
from datetime import date
from decimal import Decimal
from enum import Enum
from pathlib import PurePath
from typing import Any, NamedTuple
from uuid import UUID

from pydantic import BaseModel
from pydantic_core import to_jsonable_python

from redraft.core.change import Update
from redraft.core.ids import ATTEMPT_SCOPE, DEFERRED, SESSION_SCOPE, SPARE, digest
from redraft.core.interruptions import Fail, Fenced, RetryLater
from redraft.core.validation import CHECKPOINTS_FACTOR, MAX_CHECKPOINTS, Frozen, TooLarge, encode
from redraft.storage.redis.leases import Charge, Lease, Leases

_CALL = "@call"
"""Ends the key of the entry that says which call made a checkpoint."""
DOUBTED = "@doubted"
"""Ends the key of the entry that says that a rerun has changed the rules since it was deferred."""
ASKED = "@asked"
"""Ends the key of the entry with the hash of the request for a deferred reply that has been read."""
CUT_AT = "@cut_at"
"""Ends the key of the entry that has the output limit at which a budget cut a call's reply short."""

_DATA_ERRORS = (ValueError, LookupError, TypeError, AttributeError, AssertionError, SyntaxError)
_OUTSIDE = re.compile("Connect|Timeout|Transport|Network|Unavailable|Operational|Interface")
_current: ContextVar[Scope | None] = ContextVar("scope", default=None)


class Checkpoint(NamedTuple):
    """A value to store, with whatever must be written in the same step as it."""

    value: Any
    charge: Charge | None = None
    event: Mapping[str, Any] | None = None
    update: Update | None = None
    can_wait: bool = False
    """The run's commit is next, and may stand in for it."""
    beside: Mapping[str, str] | None = None
    """More entries, as JSON by key."""


class Checkpoints:
    """The checkpoints of one session by key, as one run sees them. Each write needs the lease."""

    def __init__(
        self, leases: Leases, lease: Lease, entries: dict[str, str], max_bytes: int
    ) -> None:
        self.max_bytes = max_bytes
        self.blamed: list[str] = []
        """Checkpoints that may have caused an error, and are dropped when the run commits."""
        self.has_grown = False
        """This run has stored a checkpoint."""
        self._unsaved: dict[str, str] = {}
        self._unsaved_charge: Charge | None = None
        self._leases, self._lease, self._entries = leases, lease, entries
        values = [
            value
            for key, value in entries.items()
            if not key.endswith((_CALL, DEFERRED, DOUBTED, SPARE, ASKED, CUT_AT))
        ]
        self._count, self._size = len(values), sum(map(len, values))
        self._calls: dict[str, dict[int, Call | None]] | None = None
        self._has_deferred = self._has_read = False
        self._unsaved_calls: dict[str, dict[tuple[Call, object], str]] = {}
        """By name, the key of each call and caller that no stored entry records yet."""
        self._running: dict[str, asyncio.Future[None]] = {}

    def __contains__(self, key: str) -> bool:
        return key in self._entries

    def __getitem__(self, key: str) -> Any:
        return json.loads(self._entries[key])

    def has_any(self, prefix: str) -> bool:
        """Whether any checkpoint's key starts like this."""
        return any(key.startswith(prefix) for key in self._entries)

    def ending_in(self, suffix: str) -> list[str]:
        """The keys that end like this."""
        return [key for key in self._entries if key.endswith(suffix)]

    def calls(self, name: str) -> Mapping[int, Call | None]:
        """The checkpoints `name#1`, `name#2`... that the run began with, and the call of each."""
        if self._calls is None:
            self._calls = {}
            # A question that has no answer yet has its place too.
            for key in {key.removesuffix(_CALL) for key in self._entries}:
                base, _, slot = key.rpartition("#")
                if slot.isdecimal():
                    made = self._entries.get(key + _CALL)
                    self._calls.setdefault(base, {})[int(slot)] = (
                        Call(*json.loads(made)) if made else None
                    )
        return self._calls.get(name, {})

    def note_call(self, key: str, call: Call, caller: object) -> None:
        """Say which call `key` is for. That is stored with its value, or with its question.

        The same call again from the same `caller` is a retry, and replaces the try that failed.
        """
        if key not in self._entries:
            self._unsaved_calls.setdefault(_name_in(key), {})[call, caller] = key

    def call_entries(self, key: str) -> dict[str, str]:
        """The unsaved entries that record which calls `key` and the other keys of its name are for.

        Those calls have failed or still run. With no entry, each would replay as this one.
        """
        noted = self._unsaved_calls.get(_name_in(key), {})
        return {each + _CALL: json.dumps(call) for (call, _), each in noted.items()}

    def take_call_entries(self, key: str) -> dict[str, str]:
        """The same, for a caller that is about to save them."""
        entries = self.call_entries(key)
        self._unsaved_calls.pop(_name_in(key), None)
        return entries

    def note_deferred(self, entries: Mapping[str, str]) -> None:
        """Take in the entries that were stored with a deferred call."""
        self._entries |= entries
        self._has_deferred = True

    def read_deferred(self, key: str) -> Any:
        """A deferred call's mark while it is away, then what came back. Otherwise None."""
        stored = self[key + DEFERRED] if key + DEFERRED in self._entries else None
        if isinstance(stored, dict):
            self._has_read = True
        return stored

    @property
    def has_diverged(self) -> bool:
        """Whether this run has deferred new calls, and asked for none of those that came back."""
        if self._has_read or not self._has_deferred:
            return False
        return any(
            key.endswith(DEFERRED) and value[0] == "{" for key, value in self._entries.items()
        )

    async def once(self, key: str, what: str, run: Callable[[], Awaitable[Checkpoint]]) -> Any:
        """The JSON value under `key`. If there is none yet, `run` makes it and it is stored first.

        The first run and a replay both get the stored value, so they cannot differ. Parallel
        callers of one key take turns, and only the first runs it. Errors call the value `what`.
        """
        while key in self._running:
            await asyncio.wait([self._running[key]])
        if key not in self._entries:
            self._running[key] = asyncio.get_running_loop().create_future()
            try:
                await self._store(key, what, await run())
            finally:
                self._running.pop(key).set_result(None)
        return self[key]

    async def idle(self) -> None:
        """Wait until nothing runs under `once`. That work is being paid for, so it may finish."""
        while self._running:
            await asyncio.wait(self._running.values())

    async def save(
        self,
        *updates: Update | None,
        entries: Mapping[str, str] | None = None,
        charge: Charge | None = None,
        event: Mapping[str, Any] | None = None,
    ) -> None:
        """Write to the session in the middle of its run. Raises `Fenced` if the lease is lost."""
        self._send_a_paid_reply()
        events = [json.dumps(event)] if event else ()
        saving = self._leases.checkpoint(
            self._lease, *filter(None, updates), checkpoints=entries, events=events, charge=charge
        )
        if await saving != "ok":
            raise Fenced

    def log(self, **event: Any) -> None:
        """Add to the event log without waiting. It is sent before anything that follows it."""
        self._leases.checkpoint(self._lease, events=[json.dumps(event)]).cancel()

    def send_unsaved(self) -> None:
        """Write what was left for the commit, without waiting."""
        if self._unsaved:
            entries = self._unsaved
            self._leases.checkpoint(
                self._lease, checkpoints=entries, charge=self.take_charge()
            ).cancel()

    def take_charge(self) -> Charge | None:
        """Forget what was left for the commit, and give the charge that went with it."""
        charge, self._unsaved, self._unsaved_charge = self._unsaved_charge, {}, None
        return charge

    def _send_a_paid_reply(self) -> None:
        if self._unsaved_charge:
            self.send_unsaved()

    async def _store(self, key: str, what: str, made: Checkpoint) -> None:
        value = made.value
        if isinstance(value, Frozen):
            value = value.model_dump(mode="json", exclude_defaults=True)
        try:
            stored = encode(value, what, self.max_bytes, wrapped=True)
            self._make_room(stored)
        except ValueError:
            # The call was paid for, though its value is refused.
            await self.save(charge=made.charge)
            raise
        entries = {key: stored, **self.take_call_entries(key), **(made.beside or {})}
        if made.can_wait and not made.update and not (made.charge and self._unsaved_charge):
            self._unsaved |= entries
            if made.charge:  # it must not wait through anything that the run waits for
                self._unsaved_charge = made.charge
                asyncio.get_running_loop().call_soon(self._send_a_paid_reply)
        else:
            await self.save(made.update, entries=entries, charge=made.charge, event=made.event)
        self._entries[key], self.has_grown = stored, True

    def _make_room(self, stored: str) -> None:
        most = CHECKPOINTS_FACTOR * self.max_bytes
        if self._count >= MAX_CHECKPOINTS or self._size + len(stored) > most:
            raise TooLarge(
                f"The session's checkpoints are over the limit of {MAX_CHECKPOINTS:,} entries "
                f"or {most:,} characters. Return references from steps, not large values."
            )
        self._count, self._size = self._count + 1, self._size + len(stored)


def _name_in(key: str) -> str:
    """A key such as `name#2`, without its number."""
    return key.rpartition("#")[0]


class Scope:
    """The checkpoints of one call of a user's function: a generator, a scorer or a step."""

    def __init__(self, name: str, candidate: int, parent: Scope | None = None) -> None:
        self.name, self.candidate = name, candidate
        self.has_reserved = False
        self.root: Scope | None = None
        """The scope of the job's own function, if this one is a step inside it."""
        if parent:
            self.root = parent.root or parent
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
        checkpoints: Checkpoints,
        name: str,
        arguments: Any,
        site: str,
        *,
        once: bool,
        shared: bool = False,
    ) -> str:
        """The key of the checkpoint for one call, which no other call of this run gets.

        Calls from parallel tasks can come in another order on a replay, so their names hold their
        arguments. A `once` checkpoint belongs to its caller, unless it is `shared` because the
        user has named it; then that name and its order are all that count.
        """
        call = Call(_hash_of(arguments), site)
        task = asyncio.current_task()
        is_parallel = task is not self.owner
        if is_parallel:
            name = f"{name}~{digest(json.dumps(_comparable(arguments)), 8)}"
        home = SESSION_SCOPE if once else f"{ATTEMPT_SCOPE}{self.candidate}/"
        by_name = once and shared
        base = f"{home}{name}" if by_name else f"{home}{self.name}/{name}"
        taken = self._taken.setdefault(base, set())
        slot = len(taken) + 1
        if not by_name:
            slot = slot_for(call, slot, checkpoints.calls(base), taken, by_site=not is_parallel)
            checkpoints.note_call(f"{base}#{slot}", call, task if is_parallel else None)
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
    def running(self, checkpoints: Checkpoints, errors: int, max_errors: int) -> Iterator[None]:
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
                checkpoints.blamed += [key for key, _ in recent[first:]]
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
        if _holds_an_iterator(arguments):  # pydantic would use it up before the call
            return None
        return to_jsonable_python(arguments, fallback=lambda value: type(value).__name__)
    except (ValueError, TypeError, RecursionError):
        return None


def _holds_an_iterator(value: Any) -> bool:
    if isinstance(value, BaseModel) or is_dataclass(value):
        value = getattr(value, "__dict__", None)
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return any(map(_holds_an_iterator, value))
    return isinstance(value, Iterator)


class Call(NamedTuple):
    """What a call of `ctx` is known by: hashes of its arguments, and of its place in the code."""

    arguments: str
    site: str


def slot_for(
    call: Call,
    position: int,
    stored: Mapping[int, Call | None],
    taken: Container[int],
    *,
    by_site: bool,
) -> int:
    """The number of the checkpoint that a call gets: one that it made before, or else a free one.

    `position` counts this run's calls of its kind, and `taken` are their checkpoints. A stored
    checkpoint has None if release 1.0 made it, and then its position is all that is known.

    The same arguments mean the same call, wherever it now stands. With `by_site`, so does the same
    place in unchanged code, because a prompt may hold the time or a random pick.
    """
    if position not in taken and position in stored and stored[position] in (None, call):
        return position
    # Of equal matches the earliest wins, so that calls which are alike keep their order.
    matches = []
    for slot, made in stored.items():
        if made is None or slot in taken:
            continue
        if made.arguments == call.arguments or (by_site and made.site == call.site):
            matches.append((made.arguments != call.arguments, made.site != call.site, slot))
    if matches:
        return min(matches)[-1]
    return next(
        slot for slot in itertools.count(position) if slot not in stored and slot not in taken
    )
