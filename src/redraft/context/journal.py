"""A session's checkpoints, and the one way in which work is run once and checkpointed."""

from __future__ import annotations

import asyncio
import json
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, NamedTuple

from redraft.session.calls import Call
from redraft.session.change import Update
from redraft.session.frozen import Frozen
from redraft.session.limits import JOURNAL_FACTOR, MAX_CHECKPOINTS, TooLarge, encode
from redraft.session.setbacks import Fenced
from redraft.store.leases import Bill, Lease, Leases

_CALL = "@call"
"""Ends the key of the entry that says which call made a checkpoint."""
DEFERRED = "@deferred"
"""Ends the key of the entry that follows a call through a provider's batch."""
DOUBTED = "@doubted"
"""Ends the key of the entry that says that a rerun has changed the rules since it was deferred."""
SPARE = "@spare"
"""Ends the key of a deferred call from before a rerun, which is kept in case its request returns."""
ASKED = "@asked"
"""Ends the key of the entry with the hash of the request for a deferred reply that has been read."""
CUT_AT = "@cut_at"
"""Ends the key of the entry that has the output limit at which a budget cut a call's reply short."""


class Checkpoint(NamedTuple):
    """A value to store, with whatever must be written in the same step as it."""

    value: Any
    bill: Bill | None = None
    event: Mapping[str, Any] | None = None
    update: Update | None = None
    can_wait: bool = False
    """It follows from other checkpoints at no cost, so it may be left for the pass's commit."""
    beside: Mapping[str, str] | None = None
    """More entries, as JSON by key."""


class Journal:
    """The checkpoints of one session by key, as one pass sees them. Each write needs the lease."""

    def __init__(
        self, leases: Leases, lease: Lease, entries: dict[str, str], max_bytes: int
    ) -> None:
        self.max_bytes = max_bytes
        self.blamed: list[str] = []
        """Checkpoints that may have caused an error, and are dropped when the pass commits."""
        self.has_grown = False
        """This pass has stored a checkpoint."""
        self.unsaved: dict[str, str] = {}
        """Checkpoints that were left for the commit."""
        self._leases, self._lease, self._entries = leases, lease, entries
        values = [
            value
            for key, value in entries.items()
            if not key.endswith((_CALL, DEFERRED, DOUBTED, SPARE, ASKED, CUT_AT))
        ]
        self._count, self._size = len(values), sum(map(len, values))
        self._calls: dict[str, dict[int, Call | None]] | None = None
        self._has_deferred = self._has_read = False
        self._unsaved_calls: dict[str, str] = {}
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
        """The checkpoints `name#1`, `name#2`... that the pass began with, and the call of each."""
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

    def note_call(self, key: str, call: Call) -> None:
        """Say which call `key` is for. That is stored with its value, or with its question."""
        if key not in self._entries:
            self._unsaved_calls[key] = json.dumps(call)

    def call_entry(self, key: str) -> dict[str, str]:
        """The entry that records which call `key` is for, if that has been noted."""
        return {key + _CALL: self._unsaved_calls[key]} if key in self._unsaved_calls else {}

    def note_deferred(self, entries: Mapping[str, str]) -> None:
        """Take in the entries that were stored with a deferred call."""
        self._entries |= entries
        self._has_deferred = True

    def read_deferred(self, key: str) -> Any:
        """A deferred call's mark while it is away, then what came back. Otherwise None."""
        stored = self[key + DEFERRED] if key + DEFERRED in self._entries else None
        self._has_read |= isinstance(stored, dict)
        return stored

    @property
    def lost_its_way(self) -> bool:
        """Whether this pass has deferred new calls, and asked for none of those that came back."""
        if self._has_read or not self._has_deferred:
            return False
        return any(
            key.endswith(DEFERRED) and value[0] == "{" for key, value in self._entries.items()
        )

    async def once(self, key: str, what: str, run: Callable[[], Awaitable[Checkpoint]]) -> Any:
        """The JSON value under `key`. If there is none yet, `run` makes it and it is stored first.

        The first pass and a replay both get the stored value, so they cannot differ. Parallel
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
        bill: Bill | None = None,
        event: Mapping[str, Any] | None = None,
    ) -> None:
        """Write to the session in the middle of its pass. Raises `Fenced` if the lease is lost."""
        events = [json.dumps(event)] if event else ()
        saving = self._leases.checkpoint(
            self._lease, *filter(None, updates), journal=entries, events=events, bill=bill
        )
        if await saving != "ok":
            raise Fenced

    def log(self, **event: Any) -> None:
        """Add to the event log without waiting. It is sent before anything that follows it."""
        self._leases.checkpoint(self._lease, events=[json.dumps(event)]).cancel()

    async def _store(self, key: str, what: str, made: Checkpoint) -> None:
        value = made.value
        if isinstance(value, Frozen):
            value = value.model_dump(mode="json", exclude_defaults=True)
        try:
            stored = encode(value, what, self.max_bytes, wrapped=True)
            self._make_room(stored)
        except ValueError:
            await self.save(bill=made.bill)  # the call was paid for, though its value is refused
            raise
        entries = {key: stored, **self.call_entry(key), **(made.beside or {})}
        updates = [made.update] if made.update else []
        if made.can_wait and not updates:
            self.unsaved |= entries
        else:
            await self.save(*updates, entries=entries, bill=made.bill, event=made.event)
        self._entries[key], self.has_grown = stored, True

    def _make_room(self, stored: str) -> None:
        most = JOURNAL_FACTOR * self.max_bytes
        if self._count >= MAX_CHECKPOINTS or self._size + len(stored) > most:
            raise TooLarge(
                f"The session's checkpoints are over the limit of {MAX_CHECKPOINTS:,} entries "
                f"or {most:,} characters. Return references from steps, not large values."
            )
        self._count, self._size = self._count + 1, self._size + len(stored)
