"""Copies what releases 1.0 and 1.1 stored in Redis to the database.

Nothing is deleted until all of it has been committed, and what is there already is passed over, so
it can be killed and run again. storage/recovery.py then fills Redis anew.
"""

from __future__ import annotations

import asyncio
import json
import logging
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from typing import Any

from redis.exceptions import ResponseError
from sqlalchemy import Connection, select

from redraft.core.errors import RedraftError
from redraft.core.ids import fingerprint, with_plain_numbers
from redraft.core.job_spec import content_hash
from redraft.core.status import OPEN
from redraft.storage.redis.filling import Filler
from redraft.storage.redis.scripts import as_dict
from redraft.storage.sql import sessions as session_rows
from redraft.storage.sql.database import Database, insert
from redraft.storage.sql.saving import Value, add_entries, save_keys
from redraft.storage.sql.sessions import StoredSession
from redraft.storage.sql.tables import (
    AMOUNTS,
    batch_rows,
    history,
    microseconds_of,
    row_hashes,
    sessions,
)

log = logging.getLogger("redraft.store")

Entry = tuple[int, dict[str, Any]]

_SESSIONS_AT_ONCE, _ROWS_AT_ONCE = 100, 2000
_COPIED = re.compile(
    r"(batch|tenant|call|dispatch|sent):.*|outcomes:b-.*|stats|schedules|ticks|recipes|posts"
)
_PACKED_JSON = ("policy", "overrides", "progress", "made", "attempt", "event")
_BROKEN_OFF = "Its last submit broke off before the upgrade. Submit it again."


async def migrate(filler: Filler, database: Database) -> int:
    """Copy everything, and mark Redis to be emptied. Gives how many sessions the database has."""
    now, _ = await filler.scripts.read_database()
    if await filler.has_live_workers():
        raise RedraftError(
            "Workers of the earlier release are still running. Stop them, and run `redraft migrate`."
        )
    if copy := await asyncio.to_thread(filler.address.keep_a_copy):
        log.warning("Moving the stored results to %s. The old data is kept in %s.", database, copy)
    old = OldRedis(filler)
    async for names in filler.names("session:*"):
        ids = [name.removeprefix("session:") for name in names]
        for start in range(0, len(ids), _SESSIONS_AT_ONCE):
            found = await asyncio.gather(*map(old.session, ids[start : start + _SESSIONS_AT_ONCE]))
            copies = [each for each in found if each.fields]
            await database.write(_add_sessions, copies, filler.settings.result_ttl, now)
    async for names in filler.names("*"):
        keys = {name: await old.other_key(name) for name in names if _COPIED.fullmatch(name)}
        await database.write(save_keys, keys)
        for name in keys:
            if name.startswith("batch:"):
                await _copy_rows(filler, database, name.removeprefix("batch:"))
    await filler.note(step="empty")
    return await database.read(session_rows.count)


async def _copy_rows(filler: Filler, database: Database, batch: str) -> None:
    start = 0
    while ids := await filler.command("ZRANGE", f"rows:{batch}", start, start + _ROWS_AT_ONCE - 1):
        rows = [
            {"batch_id": batch, "submit": 0, "position": position, "session_id": id}
            for position, id in enumerate(ids, start)
        ]
        await database.write(insert, batch_rows, rows)
        start += len(ids)


class OldRedis:
    """Reads the keys of formats 1 and 2, and gives them in the present form."""

    def __init__(self, filler: Filler) -> None:
        self._filler = filler
        self._words: dict[str, list[str]] = {}

    async def session(self, id: str) -> StoredSession:
        """A session. It is marked as at work, so that Redis decides where it stands."""
        fields, attempts, drafts, checkpoints, events = await asyncio.gather(
            self._hash(f"session:{id}"),
            self._list(f"attempts:{id}"),
            self._list(f"drafts:{id}"),
            self._hash(f"journal:{id}"),
            self._list(f"events:{id}"),
        )
        if fields.pop("packed", None):
            fields.pop("progress", None)  # a stand-in, which made workers of release 1.0 give way
            for name, value in await self._unpacked(id, fields["batch"]):
                if name == "attempt":
                    attempts.append(value)
                elif name == "event":
                    events.append(value)
                else:
                    fields.setdefault(name, value)
        for name, value in checkpoints.items():
            if "chat" in name and value.startswith('{"text"'):
                checkpoints[name] = re.sub(r', ?"cut": ?true}$', ',"flaw":"cut_off"}', value)
        fields.pop("format", None)
        if fields.get("reason") == "newer_format":
            del fields["reason"]
        with suppress(ValueError, AttributeError):
            fields |= _delivery_of(fields)
        return StoredSession(id, fields, attempts, drafts, checkpoints, events, at_rest=False)

    async def other_key(self, name: str) -> Value:
        """A batch, a tenant, a deferred call, or another key that the database keeps a copy of."""
        kind = name.partition(":")[0]
        if kind == "sent":
            return await self._list(name)
        fields = await self._hash(name)
        if kind == "batch" and fields:
            return _batch(fields)
        if kind == "call" and fields:
            queue = (await self._hash(f"session:{fields['session']}")).get("queue", "default")
            return fields | {"owner": fields["batch"] or f"queue:{queue}"}
        if kind == "stats":
            outdated = re.compile("size:.*|backlog:.*|running|waiting|undescribed:")
            return {name: value for name, value in fields.items() if not outdated.fullmatch(name)}
        if kind == "recipes":  # release 1.0 said too little of a job for a rerun to go by
            fields = {name: v for name, v in fields.items() if " " in name or '"checks":' in v}
        if kind in ("schedules", "recipes"):
            return {name: _without_marks(value) for name, value in fields.items()}
        return fields

    async def _unpacked(self, id: str, batch: str) -> list[tuple[str, str]]:
        """A packed row is a run of `LENGTH:TEXT`. The first part names the others.

        In that part and in redraft's own JSON, two bytes stand for a word of the batch's list.
        """
        if batch not in self._words:
            self._words[batch] = await self._list(f"words:{batch}")
        words = self._words[batch]

        def spelled_out(text: str) -> str:
            return re.sub(
                r"(?s)[\x01\x02].",
                lambda m: words[(ord(m[0][0]) - 1) * 94 + ord(m[0][1]) - 33],
                text,
            )

        packed = str(await self._filler.command("GET", f"packed:{id}")).encode()
        with suppress(ValueError, IndexError):  # a damaged row comes over as one
            first, *parts = _parts_of(packed)
            pairs = zip(re.findall(r',"(.*?)":', spelled_out(first)), parts, strict=True)
            return [(name, spelled_out(v) if name in _PACKED_JSON else v) for name, v in pairs]
        return []

    async def _hash(self, name: str) -> dict[str, str]:
        return as_dict(await self._read("HGETALL", name))

    async def _list(self, name: str) -> list[str]:
        return await self._read("LRANGE", name, 0, -1)

    async def _read(self, command: str, name: str, *arguments: int) -> list[str]:
        try:
            return list(await self._filler.command(command, name, *arguments))
        except ResponseError as error:
            if "WRONGTYPE" not in str(error):
                raise
            return []


def _delivery_of(fields: Mapping[str, str]) -> dict[str, str]:
    """Post steps that gave up left only their errors. Such a result can now be sent again."""
    errors = json.loads(fields.get("progress", "{}")).get("post_errors", {})
    found = {}
    if errors:
        found["delivery"] = "undelivered"
        found["post_failures"] = json.dumps({"errors": errors, "gave_up": [*errors]})
    if fields.get("wrapping") == "yes":
        found["delivery"] = "pending"
    return found


def _parts_of(packed: bytes) -> Iterator[str]:
    start = 0
    while start < len(packed):
        colon = packed.index(b":", start)
        start = colon + 1 + int(packed[start:colon])
        yield packed[colon + 1 : start].decode()


def _batch(fields: dict[str, str]) -> dict[str, str]:
    for name in ("format", "packs", "loaded", "refused", "swept"):
        fields.pop(name, None)
    if "sealed" not in fields:
        fields |= {
            "sealed": "1",
            "state": "paused",
            "reason": "invalid_input",
            "message": _BROKEN_OFF,
        }
    return fields | {"listing": "0", "migrated": "1"}


def _without_marks(stored: str) -> str:
    """Format 2 gives a schedule its own number, and keeps a part of a job's policy apart."""
    with suppress(ValueError, AttributeError, TypeError):
        fields = json.loads(stored)
        if fields.pop("format", None) or "later_policy" in fields:
            if "later_policy" in fields:
                fields["policy"] |= fields.pop("later_policy")
            return json.dumps(fields)
    return stored


def _add_sessions(db: Connection, copies: Sequence[StoredSession], ttl: float, now: int) -> None:
    ids = [each.id for each in copies]
    there = {*db.scalars(select(sessions.c.id).where(sessions.c.id.in_(ids)))}
    copies = [each for each in copies if each.id not in there]
    entries: list[Entry] = []
    hashes = []
    for copy in copies:
        fields = copy.fields
        is_in_a_batch = "batch" in fields and "retired" not in fields
        if ttl and fields.get("status") not in OPEN and not is_in_a_batch:
            fields["kept_until"] = str(now + round(ttl * 1000))
        with suppress(ValueError, KeyError, TypeError):  # a damaged session has no history to tell
            previous = json.loads(fields.get("earlier", "[]"))
            inputs = {own["input"] for own, *_ in previous if "input" in own}
            if "batch" not in fields and fields["fingerprint"] == fingerprint(fields["input"]):
                fields["fingerprint"] = fingerprint(with_plain_numbers(fields["input"]))
            entries += _entries_of(copy, previous)
            if "batch" in fields:
                repeat = int(copy.id.partition("-")[2] or 1)
                for input in {fields["input"], *inputs}:
                    found = content_hash(fields["job"], json.loads(input))
                    hashes.append({"hash": found + repeat, "session_id": copy.id})
    session_rows.save(db, copies)
    add_entries(db, _with_free_ids(db, entries))
    insert(db, row_hashes, hashes)


def _entries_of(copy: StoredSession, previous: Sequence[Any]) -> list[Entry]:
    """The history that a session's record tells. It takes its `previous` results out of its fields."""
    fields, entries = copy.fields, list[Entry]()
    fields.pop("earlier", None)
    for own, attempts, drafts in reversed(previous):
        fields["has_previous"] = "1"
        entries += _work_of(own, attempts, drafts)
        snapshot = json.dumps([own, attempts, drafts])
        entries.append((_time_of(own), {"kind": "replaced", "snapshot": snapshot}))
    # A result that was only scored again has its attempts and its usage in common with the next.
    entries = _without_repeats([*entries, *_work_of(fields, copy.attempts, copy.drafts)])
    if fields["status"] not in OPEN:
        ended = {"kind": "result", "status": fields["status"], "reason": fields.get("reason")}
        entries.append((_time_of(fields), ended))
    whose = {"session_id": copy.id, "job": fields["job"], "key": fields.get("key")}
    whose |= {"batch_id": fields.get("batch"), "tenant": fields.get("tenant")}
    return [(at, entry | whose) for at, entry in entries]


def _work_of(fields: dict[str, str], attempts: Sequence[str], drafts: Sequence[str]) -> list[Entry]:
    """The drafts, calls and decisions of one result. Its calls are known only in sum."""
    progress = json.loads(fields.get("progress", "{}"))
    decisions = [*progress.get("undone", ()), *progress.get("interactions", ())]
    is_edited = any(each["kind"] == "edit" for each in progress.get("interactions", ()))
    texts = dict(zip(range(len(attempts), 0, -1), reversed(drafts), strict=False))
    if "best" in progress and "best" in fields and not is_edited:
        texts[progress["best"]["number"]] = fields["best"]
    entries: list[Entry] = []
    model = None
    for stored in attempts:
        attempt = json.loads(stored)
        model = attempt.get("model")
        draft = {"kind": "draft", "detail": stored, "text": texts.get(attempt["number"])}
        entries.append((_parsed_time(attempt["finished_at"]), draft))
    if amounts := {name: fields[name] for name in AMOUNTS if name in fields}:
        began = entries[0][0] - 1 if entries else _time_of(fields)
        entries.append((began, {"kind": "call", "model": model, **amounts}))
    for each in decisions:
        if "seen" in each and "revision" not in each:
            # Only one with a `request` was given as `seen`.
            each |= {"revision": each["seen"], "seen": each["seen"] if "request" in each else None}
        text = json.dumps(each["edit"]) if "edit" in each else None
        if each is decisions[-1] and each["kind"] in ("approve", "edit"):
            text = text or fields.get("best")
        decision = {"kind": "decision", "action": each["kind"], "person": each.get("by")}
        detail = json.dumps({"note": each.get("note")})
        entries.append((_parsed_time(each["at"]), decision | {"text": text, "detail": detail}))
    if decisions:
        fields["progress"] = json.dumps(progress, ensure_ascii=False, separators=(",", ":"))
    return entries


def _without_repeats(entries: Sequence[Entry]) -> list[Entry]:
    latest = {(at, entry["kind"]): entry for at, entry in entries if entry["kind"] != "replaced"}
    replaced = [(at, entry) for at, entry in entries if entry["kind"] == "replaced"]
    return [*((at, entry) for (at, _), entry in latest.items()), *replaced]


def _time_of(fields: Mapping[str, str]) -> int:
    return int(fields.get("updated") or fields["created"]) * 1000


def _parsed_time(text: str) -> int:
    return microseconds_of(datetime.fromisoformat(text))


def _with_free_ids(db: Connection, entries: Sequence[Entry]) -> list[Entry]:
    """An entry's id is its time in microseconds, or the next one that no other entry has."""
    placed: dict[int, dict[str, Any]] = {}
    taken: set[int] = set()
    looked_at = range(0)
    for at, entry in sorted(entries, key=lambda each: each[0]):
        while True:
            if at not in looked_at:
                looked_at = range(at, at + 10_000)
                among = history.c.id.between(looked_at[0], looked_at[-1])
                taken = {*db.scalars(select(history.c.id).where(among))}
            if at not in taken and at not in placed:
                break
            at += 1
        placed[at] = entry
    return [*placed.items()]
