"""What producers and people do to sessions."""

from __future__ import annotations

import json
from collections.abc import AsyncIterator, Sequence
from contextlib import suppress
from typing import Any

from redraft.core.change import Change, Submission
from redraft.core.client_actions import try_again, was_blameless
from redraft.core.errors import Conflict, Unavailable, no_session
from redraft.core.fleet import INTERNAL_JOB
from redraft.core.history import Edition
from redraft.core.ids import random_id
from redraft.core.record import Record, moment, readable
from redraft.core.result import Event, EventLog
from redraft.core.status import OPEN, Reason, Status
from redraft.core.validation import MAX_SESSION_ATTEMPTS
from redraft.storage.redis.changes import change_arguments, update_arguments
from redraft.storage.redis.scripts import ScriptRunner, as_dict, milliseconds

MEMORY_IS_SHORT = (
    "Redis is near its memory limit, so new work is refused while accepted work finishes. "
    "Export and purge old results, or raise maxmemory, then try again."
)
_READ_AT_ONCE = 500
_CONFLICTS = {
    "other_input": 'has another input. Use another key, or on_change="restart" to start afresh.',
    "other_job": "belongs to another job or to a batch. Use another id.",
    "other_tenant": "is not of this tenant. Use another id.",
    "open": "is still open, so rerun=True would throw its work away. Let it end or cancel it, then rerun.",
    "wrapping": "is still running its post steps. Wait for it, then submit again.",
}


def record_of(id: str, reply: Sequence[Any]) -> Record:
    """A record from what lua/lib/records.lua gives."""
    now, fields, attempts, drafts = reply
    return Record.of(id, now / 1000, Edition(as_dict(fields), attempts, drafts))


class Sessions:
    """The scripts that producers and people run."""

    def __init__(self, scripts: ScriptRunner) -> None:
        self._scripts = scripts

    async def submit(self, new: Submission, trace: str | None = None) -> bool:
        """Store a new session. Says whether it was started, rather than found."""
        reply = await self._scripts.run(
            "session/submit",
            id=new.id,
            job=new.job,
            queue=new.queue,
            request=random_id(8),
            input=new.input,
            fingerprint=new.fingerprint,
            key=new.key,
            tenant=new.tenant,
            supplied=new.start.supplied is not None,
            trace=trace,
            delay=milliseconds(new.delay) or None,
            restart=new.restart,
            rerun=new.rerun,
            high_water=self._scripts.settings.memory_high_water,
            internal=INTERNAL_JOB,
            **update_arguments(new.start),
        )
        if reply == "full":
            raise Unavailable(MEMORY_IS_SHORT)
        if reply in _CONFLICTS:
            named = f"The session with key {new.key!r}" if new.key else f"Session {new.id}"
            raise Conflict(f"{named} {_CONFLICTS[reply]}")
        if reply == "failed":
            await self._resume_if_blameless(new.id)
        return bool(reply == "created")

    async def _resume_if_blameless(self, id: str) -> None:
        for record in readable(await self.read_many([id])):
            if was_blameless(record) and (change := try_again(record)):
                await self.amend(record, change)

    async def read(self, id: str, *, drafts: bool = False) -> Record:
        """One session. Raises `NotFound`."""
        records = await self.read_many([id], drafts=drafts)
        if not records:
            raise no_session(id)
        return records[0]

    async def read_many(self, ids: Sequence[str], *, drafts: bool = False) -> list[Record]:
        """The sessions that exist, in the order given."""
        return [record async for part in self.in_parts(ids, drafts=drafts) for record in part]

    async def in_parts(
        self, ids: Sequence[str], *, drafts: bool = False
    ) -> AsyncIterator[list[Record]]:
        """The same, in parts of a few megabytes at most, so that large rows take no more memory."""
        start = 0
        while part := ids[start : start + _READ_AT_ONCE]:
            replies = await self._scripts.run(
                "session/read", ids=part, drafts=MAX_SESSION_ATTEMPTS * drafts
            )
            start += len(replies)
            yield [record_of(id, reply) for id, reply in zip(part, replies, strict=False) if reply]

    async def queue_of(self, id: str) -> str | None:
        """The queue that a session runs on, which for a row is its batch's."""
        queue: str | None = await self._scripts.run("session/read_queue", id=id)
        return queue

    async def amend(self, record: Record, change: Change) -> bool:
        """Apply a change. False if the session has changed since `record` was read."""
        reply = await self._scripts.run(
            "session/amend",
            id=record.id,
            version=record.version,
            request=random_id(8),
            drafts=change.drafts,
            high_water=self._scripts.settings.memory_high_water,
            **change_arguments(change),
        )
        if reply == "full":
            raise Unavailable(MEMORY_IS_SHORT)
        return bool(reply == "ok")

    async def cancel(self, id: str, reason: Reason = Reason.CALLER, seq: int | None = None) -> None:
        """End an open session. With `seq`, only if that is still its current message."""
        await self._scripts.run("session/cancel", id=id, reason=reason.value, seq=seq)

    async def move(self, id: str, from_queue: str, to_queue: str) -> None:
        """Hand a single session to another queue, if it is still on `from_queue`."""
        queues = {"from": from_queue, "to": to_queue}
        await self._scripts.run("session/move", id=id, **queues)

    async def purge(self, id: str, *, force: bool = False) -> bool:
        """Delete a session. False if there was none."""
        reply = await self._scripts.run("session/purge", id=id, force=force)
        if reply == "open":
            raise Conflict(f"Session {id} is still open. Cancel it first, or force the purge.")
        return bool(reply == "ok")

    async def ids(
        self,
        status: Status | None,
        job: str | None,
        before: int | None,
        limit: int,
        tenant: str | None = None,
    ) -> tuple[list[str], int | None]:
        """A page of session ids, newest first, and the order number to go on from."""
        ids, *onward = await self._scripts.run(
            "session/list",
            status=status and status.value,
            job=job,
            tenant=tenant,
            before=before,
            limit=limit,
        )
        return ids, onward[0] if onward else None

    async def starting_with(self, prefix: str, most: int) -> list[str]:
        """Some ids that start with `prefix`. It reads the indexes through, a part at a time."""
        found: list[str] = []
        for index in ("open", "paused", *(each.value for each in Status if each.final)):
            cursor = None
            while cursor != "0" and len(found) < most:
                cursor, ids = await self._scripts.run(
                    "session/find", index=index, cursor=cursor or "0", prefix=prefix
                )
                found += ids
        return found[:most]

    async def events(self, id: str, after: int) -> EventLog:
        """The events that follow `after`, and the status as of the last."""
        reply = await self._scripts.run("session/read_events", id=id, after=after)
        if not reply:
            raise no_session(id)
        first, lines, status, wrapping = reply
        events = []
        for number, line in enumerate(lines, first):
            at, _, body = line.partition(" ")
            with suppress(ValueError):  # a damaged entry must not hide the others
                events.append(Event(**json.loads(body), id=number, at=moment(int(at) / 1000)))
        record = Record.of(id, 0, Edition({"status": status, "wrapping": wrapping}))
        return EventLog(events=events, settled=record.settled, final=status not in OPEN)

    async def checkpoint(self, id: str, name: str) -> Any:
        """One checkpoint's value, or None."""
        return json.loads(
            await self._scripts.run("session/read_checkpoint", id=id, name=name) or "null"
        )
