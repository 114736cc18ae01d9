"""What producers and people do to sessions, whether those are in Redis or at rest in the database."""

from __future__ import annotations

import asyncio
import json
from collections.abc import AsyncIterator, Collection, Mapping, Sequence
from contextlib import suppress
from typing import Any

from redraft.core.change import Change, Submission
from redraft.core.client_actions import try_again, was_blameless
from redraft.core.errors import Conflict, OtherJobFile, Unavailable, no_session
from redraft.core.fleet import INTERNAL_JOB
from redraft.core.history import Snapshot
from redraft.core.ids import draft_key, random_id
from redraft.core.record import Record, moment, readable
from redraft.core.result import Event, EventLog
from redraft.core.status import OPEN, Reason, Status
from redraft.core.validation import MAX_SESSION_ATTEMPTS
from redraft.storage.hand_over import SqlStore
from redraft.storage.redis.changes import change_arguments, decision_entry, update_arguments
from redraft.storage.redis.leases import record_of
from redraft.storage.redis.scripts import Argument, ScriptRunner, as_dict, milliseconds
from redraft.storage.sql import sessions as queries
from redraft.storage.sql.sessions import LATE, MOVING, Listed, StoredSession

MEMORY_IS_SHORT = (
    "Redis is near its memory limit, so new work is refused while accepted work finishes. "
    "Try again later, or raise maxmemory."
)
_AT_ONCE, _FILTER_REACH = 500, 1000
_FEW = 4
"""A read of no more sessions than this shares its query with others."""
_CONFLICTS = {
    "other_input": 'has another input. Use another key, or on_change="restart" to start afresh.',
    "other_job": "belongs to another job or to a batch. Use another id.",
    "other_tenant": "is not of this tenant. Use another id.",
    "open": "is still open, so rerun=True would throw its work away. Let it end or cancel it, then rerun.",
}


class Sessions:
    """A read asks Redis, and then the database. A change brings the session back into Redis."""

    def __init__(self, scripts: ScriptRunner, sql: SqlStore) -> None:
        self._scripts, self._sql = scripts, sql
        self._wanted: list[tuple[str, asyncio.Future[StoredSession | None]]] = []
        self._looking_up: asyncio.Task[None] | None = None

    async def run_on(self, id: str, script: str, /, **arguments: Argument) -> Any:
        """Run a script that finds its session by lua/lib/resting.lua."""
        found: dict[str, Argument] = {}
        while True:
            reply = await self._scripts.run(script, id=id, **arguments, **found)
            if not isinstance(reply, list):
                return reply
            found = {"departure": reply[1], **_stored_arguments(await self._look_up(id))}

    async def submit(self, new: Submission, trace: str | None = None) -> bool:
        """Store a new session. Says whether it was started, rather than found."""
        reply = await self.run_on(
            new.id,
            "session/submit",
            job=new.job,
            queue=new.queue,
            request=random_id(8),
            input=new.input,
            fingerprint=new.fingerprint,
            key=new.key,
            is_new=new.has_random_id,
            tenant=new.tenant,
            supplied=new.start.supplied is not None,
            trace=trace,
            delay=milliseconds(new.delay) or None,
            restart=new.restart,
            rerun=new.rerun,
            urgent=new.urgent,
            job_file=new.start.job_file,
            renamed_from=new.renamed_from,
            internal=INTERNAL_JOB,
            **update_arguments(new.start),
        )
        if reply == "full":
            raise Unavailable(MEMORY_IS_SHORT)
        if reply in _CONFLICTS:
            named = f"The session with key {new.key!r}" if new.key else f"Session {new.id}"
            raise Conflict(f"{named} {_CONFLICTS[reply]}")
        if reply.startswith("other_file:"):
            raise _other_job_file(new, reply.removeprefix("other_file:"))
        if reply == "failed":
            await self._resume_if_blameless(new.id)
        return bool(reply == "created")

    async def _resume_if_blameless(self, id: str) -> None:
        for record in readable(await self.read_many([id])):
            if was_blameless(record) and (change := try_again(record)):
                await self.apply_change(record, change)

    # Reading

    async def read(self, id: str, *, drafts: bool = False) -> Record:
        """One session. Raises `NotFound`."""
        records = await self.read_many([id], drafts=drafts)
        if not records:
            raise no_session(id)
        return records[0]

    async def read_many(
        self, ids: Sequence[str], *, drafts: bool = False, previous: bool = True
    ) -> list[Record]:
        """The sessions that exist, in the order given. Without `previous` results, it needs no hand-over."""
        parts = self.in_parts(ids, drafts=drafts, previous=previous)
        return [record async for part in parts for record in part]

    async def in_parts(
        self, ids: Sequence[str], *, drafts: bool = False, previous: bool = True
    ) -> AsyncIterator[list[Record]]:
        """As `read_many`, in parts of a few megabytes at most, so that large rows take no more memory."""
        start = 0
        while part := ids[start : start + _AT_ONCE]:
            replies = await self._scripts.run(
                "session/read", ids=part, drafts=MAX_SESSION_ATTEMPTS if drafts else 0
            )
            stored, covered = await self._load_resting(part, replies)
            start += covered
            records = []
            for id, reply in zip(part[:covered], replies, strict=False):
                if isinstance(reply, list):
                    records.append(record_of(id, reply))
                elif reply and id in stored:
                    records.append(_record_of(stored[id], reply / 1000, drafts))
            # The database has these as at work, so Redis has lost them, unless they are very new.
            await self.touch([each.id for each in stored.values() if not each.at_rest])
            yield await self._shown(records, previous=previous)

    async def _load_resting(
        self, ids: Sequence[str], replies: Sequence[Any]
    ) -> tuple[dict[str, StoredSession], int]:
        """The sessions that lua/session/read.lua left to the database, and how many ids both reads cover."""
        positions = [n for n, reply in enumerate(replies) if isinstance(reply, int)]
        resting = [ids[n] for n in positions]
        if not resting:
            return {}, len(replies)
        if len(resting) <= _FEW:
            found = await asyncio.gather(*map(self._look_up, resting))
            return {each.id: each for each in found if each}, len(replies)
        stored, loaded = await self._sql.read(queries.load, resting)
        if loaded < len(resting):
            return stored, positions[loaded]
        return stored, len(replies)

    async def _shown(self, records: list[Record], *, previous: bool) -> list[Record]:
        """Without those that have expired, and with the earlier text of those that a rerun is replacing."""
        if expired := {each.id for each in records if each.has_expired}:
            purged = await self._purge_each(expired, expired=True)
            records = [each for each in records if each.id not in purged]
            await self._sql.erase_if_due()
        outdated = {each.id: None for each in records if previous and each.may_show_previous}
        return await self.with_previous(records, outdated)

    async def with_previous(
        self, records: Sequence[Record], sources: Mapping[str, str | None]
    ) -> list[Record]:
        """The records, and for those in `sources` their previous results: the latest, and any of that source."""
        wanted = {r.id: sources[r.id] for r in records if r.has_previous and r.id in sources}
        if not wanted:
            return [*records]
        found = await self._sql.read_fresh(queries.previous_results, wanted)
        return [
            each.with_previous(found[each.id]) if each.id in found else each for each in records
        ]

    async def queue_of(self, id: str) -> str | None:
        """The queue that a session runs on, which for a row is its batch's."""
        records = await self.read_many([id])
        if not records:
            return None
        record = records[0]
        if record.batch and (found := await self._scripts.run("batches/read", id=record.batch)):
            return as_dict(found[0][1]).get("queue")
        return record.queue

    async def events(self, id: str, after: int) -> EventLog:
        """The events that follow `after`, and the status as of the last."""
        if reply := await self._scripts.run("session/read_events", id=id, after=after):
            total, lines, status, is_pending = reply
        else:
            stored = await self._at_rest(id)
            total, lines = int(stored.fields.get("events", 0)), stored.events
            status, is_pending = stored.fields["status"], False
        events = []
        for number, line in enumerate(lines, total - len(lines) + 1):
            at, _, body = line.partition(" ")
            with suppress(ValueError):  # a damaged entry must not hide the others
                events.append(Event(**json.loads(body), id=number, at=moment(int(at) / 1000)))
        events = [each for each in events if each.id > after]
        settled = status not in MOVING and not is_pending
        return EventLog(events=events, settled=settled, final=status not in OPEN)

    async def checkpoints(self, id: str) -> Mapping[str, str]:
        """A session's checkpoints, as JSON by key. Raises `NotFound`."""
        flat = await self._scripts.run("session/read_checkpoints", id=id)
        if flat is None:
            return (await self._at_rest(id)).checkpoints
        return as_dict(flat)

    async def _at_rest(self, id: str) -> StoredSession:
        await self.read(id)  # the database may still have one that is purged or has expired
        await self._sql.hand_over()
        if (stored := await self._look_up(id)) is None:
            raise no_session(id)
        return stored

    # Listing

    async def ids(
        self,
        status: Status | None,
        job: str | None,
        before: int | None,
        limit: int,
        tenant: str | None = None,
        delivery: str | None = None,
    ) -> tuple[list[str], int | None]:
        """A page of session ids, newest first, and the number to go on from. It may come back short."""
        reach = max(limit, _FILTER_REACH) if status in MOVING else limit
        found = await self._sql.read_fresh(
            queries.newest, status, job, tenant, delivery, before, reach + 1
        )
        return await self.page_of(found, reach, limit, [status] if status else [])

    async def page_of(
        self, found: Sequence[Listed], reach: int, limit: int, statuses: Collection[Status]
    ) -> tuple[list[str], int | None]:
        """The first `limit` of those `found` that now have one of the `statuses`, and the number to go on from.

        No `statuses` means any. Only `reach` are looked at, and one more in `found` means that there are more.
        """
        matches = [*found[:reach]]
        if statuses and matches:
            live = await self._scripts.run("session/read_statuses", ids=[m.id for m in matches])
            pairs = zip(matches, live, strict=True)
            matches = [each for each, now in pairs if (now or each.status) in statuses]
        onward = None
        if len(matches) > limit:
            onward = matches[limit - 1].number
        elif len(found) > reach:
            onward = found[reach - 1].number
        return [each.id for each in matches[:limit]], onward

    async def listed(self, **columns: Any) -> AsyncIterator[list[Listed]]:
        """Every session that has these values in the database's columns, oldest first, in parts."""
        await self._sql.hand_over()
        after = -1
        while part := await self._sql.read(queries.oldest, after, _AT_ONCE, **columns):
            yield part
            after = part[-1].number

    async def starting_with(self, prefix: str, most: int) -> list[str]:
        """Some ids that start with `prefix`."""
        return await self._sql.read_fresh(queries.starting_with, prefix, most)

    # Changing

    async def apply_change(self, record: Record, change: Change) -> bool:
        """Apply a change. False if the session has changed since `record` was read."""
        return bool(await self.apply_changes([(record, change)]))

    async def apply_changes(self, changes: Sequence[tuple[Record, Change]]) -> int:
        """Apply a change to each session that is as it was read. Gives how many those are."""
        replies = await asyncio.gather(
            *(
                self.run_on(
                    record.id,
                    "session/apply_change",
                    version=record.version,
                    request=random_id(8),
                    drafts=change.drafts,
                    decision=decision_entry(record, change),
                    **change_arguments(change),
                )
                for record, change in changes
            )
        )
        rows = {(record.row_id, record.batch or "") for record, _ in changes if record.stage}
        await asyncio.gather(*(self.wake(*each) for each in rows))
        if changes:
            await self._sql.try_hand_over()
        return replies.count("ok")

    async def wake(self, id: str, batch: str, *, always: bool = False) -> None:
        """Have a pipeline's row look at its stages, if one of them has left it a note."""
        await self.run_on(id, "session/wake", batch=batch, always=always)

    async def cancel(self, id: str, reason: Reason = Reason.CALLER, seq: int | None = None) -> None:
        """End an open session. With `seq`, only if that is still its current message."""
        await self.run_on(id, "session/cancel", reason=reason.value, seq=seq)
        for record in await self.read_many([id]):
            if record.stage and record.batch:
                await self.wake(record.row_id, record.batch, always=True)
            if record.reason is reason:
                for stage in record.stage_ids:
                    await self.run_on(stage, "session/cancel", reason=reason.value)
        await self._sql.try_hand_over()

    async def redeliver(self, ids: Collection[str]) -> list[str]:
        """Have the sessions' post steps run again now. Gives the reply of lua/session/redeliver.lua for each."""
        replies = await asyncio.gather(*(self.run_on(id, "session/redeliver") for id in ids))
        await self._sql.try_hand_over()
        return replies

    async def redeliver_late(self, **columns: Any) -> int:
        """Redeliver all that are behind or undelivered, and have these values. Gives how many."""
        sent = 0
        for delivery in LATE:
            async for part in self.listed(delivery=delivery, **columns):
                sent += (await self.redeliver([each.id for each in part])).count("ok")
        return sent

    async def move(self, id: str, from_queue: str, to_queue: str) -> None:
        """Hand a single session to another queue, if it is still on `from_queue`."""
        await self.run_on(id, "session/move", **{"from": from_queue, "to": to_queue})
        await self._sql.try_hand_over()

    async def touch(self, ids: Collection[str]) -> None:
        """Have sessions copied to the database as they are now. Any that Redis has lost are put back."""
        await asyncio.gather(*(self.run_on(id, "session/touch") for id in ids))

    async def copy_open(self, **columns: Any) -> None:
        """Bring the database up to date on the sessions that are at work, or on some of them."""
        async for part in self.listed(in_redis=1, **columns):
            await self.touch([each.id for each in part])
            await self._sql.hand_over()

    async def purge(self, id: str, *, force: bool = False) -> bool:
        """Delete a session, and the text in its history. False if there was none.

        A pipeline's row and its stages have each other's text, so they go together.
        """
        records = await self.read_many([id])
        is_of_a_pipeline = any(each.stage or each.has_stages for each in records)
        if is_of_a_pipeline:
            id = records[0].row_id
        reply = await self.run_on(id, "session/purge", force=force)
        if reply == "open":
            raise Conflict(f"Session {id} is still open. Cancel it first, or force the purge.")
        while is_of_a_pipeline and (stages := await self.starting_with(f"{id}.", _AT_ONCE)):
            await self._purge_each(stages, force=True)
        await self._sql.erase_deleted()
        return bool(reply == "ok")

    async def purge_all(self, **columns: Any) -> int:
        """Delete every session that has these values in its columns. Gives how many."""
        purged = 0
        async for part in self.listed(**columns):
            async for records in self.in_parts([each.id for each in part]):  # to bound the bytes
                purged += len(await self._purge_each([each.id for each in records], force=True))
        return purged

    async def purge_expired(self) -> None:
        """Delete the sessions whose `RESULT_TTL` is over."""
        now = await self._sql.now()
        while ids := await self._sql.read(queries.expired, now, _AT_ONCE):
            if not await self._purge_each(ids, expired=True):
                break
        await self._sql.erase_if_due()

    async def _purge_each(self, ids: Collection[str], **how: bool) -> set[str]:
        replies = await asyncio.gather(*(self.run_on(id, "session/purge", **how) for id in ids))
        await self._sql.hand_over()
        return {id for id, reply in zip(ids, replies, strict=True) if reply != "open"}

    # The lookups of one moment share a query.

    def _look_up(self, id: str) -> asyncio.Future[StoredSession | None]:
        found: asyncio.Future[StoredSession | None] = asyncio.get_running_loop().create_future()
        self._wanted.append((id, found))
        if self._looking_up is None:
            self._looking_up = asyncio.create_task(self._look_up_all())
        return found

    async def _look_up_all(self) -> None:
        try:
            while part := self._wanted[:_AT_ONCE]:
                stored, covered = await self._sql.read(queries.load, [id for id, _ in part])
                del self._wanted[:covered]
                for id, found in part[:covered]:
                    if not found.done():
                        found.set_result(stored.get(id))
        except Exception as error:
            for _, found in self._wanted:
                if not found.done():
                    found.set_exception(error)
        finally:
            self._wanted, self._looking_up = [], None


def _stored_arguments(stored: StoredSession | None) -> dict[str, Argument]:
    if stored is None:
        return {}
    return {
        "stored_fields": stored.fields,
        "stored_attempts": stored.attempts,
        "stored_drafts": stored.drafts,
        "stored_checkpoints": stored.checkpoints,
        "stored_events": stored.events,
        "was_at_rest": stored.at_rest,
    }


def _record_of(stored: StoredSession, now: float, drafts: bool) -> Record:
    """As lua/session/read.lua would give it."""
    fields = stored.fields
    if draft_key() in stored.checkpoints and fields.get("status") in OPEN:
        fields = fields | {"unscored": stored.checkpoints[draft_key()]}
    return Record.of(
        stored.id, now, Snapshot(fields, stored.attempts, stored.drafts if drafts else ())
    )


def _other_job_file(new: Submission, name: str) -> OtherJobFile:
    key, own = new.key or new.id, str(new.start.job_file).removesuffix(".toml")
    error = OtherJobFile(
        f"The key {key!r} has a session of {name}. "
        f"Give each job file its own keys, such as '{own}:{key}'."
    )
    error.name = name
    return error
