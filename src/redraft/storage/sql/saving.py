"""Writes one hand-over to the database, as one transaction."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from pydantic_core import from_json, to_json
from sqlalchemy import Connection, bindparam, delete, select, update

from redraft.storage.sql import sessions as session_rows
from redraft.storage.sql.database import indexable, insert, storable
from redraft.storage.sql.sessions import StoredSession
from redraft.storage.sql.tables import (
    AMOUNTS,
    batches,
    deployment,
    history,
    redis_keys,
    sessions,
    time_of,
    unique_buckets,
    unique_texts,
    uploads,
)

Value = dict[str, str] | list[str]

_LAST_SAVED = select(deployment.c.id, deployment.c.revision)
_PURGED = (history.c.session_id == bindparam("purged"), history.c.id < bindparam("purged_at"))


class Unsaved(NamedTuple):
    """What one reading of Redis found for the database. An empty session or key is to be deleted."""

    revision: int
    deployment: str
    sessions: Sequence[StoredSession]
    keys: Mapping[str, Value]
    entries: Sequence[tuple[int, dict[str, str]]]


def save(db: Connection, unsaved: Unsaved) -> int | None:
    """Write it, unless a later reading has been written. Gives the revision that the database now has.

    So a worker that was frozen cannot bring back an old state, or a text that has been purged.
    None means that the database is not this deployment's.
    """
    ours = deployment.c.id == unsaved.deployment
    query = select(deployment.c.revision, deployment.c.history_through).where(ours)
    found = db.execute(query.with_for_update()).first()
    if found is None:
        return None
    if found.revision >= unsaved.revision:
        return int(found.revision)
    entries = [(id, fields) for id, fields in unsaved.entries if id > found.history_through]
    through = entries[-1][0] if entries else found.history_through
    db.execute(update(deployment).values(revision=unsaved.revision, history_through=through))

    session_rows.save(db, (each for each in unsaved.sessions if each.fields))
    if gone := [each.id for each in unsaved.sessions if not each.fields]:
        # The file that a batch was started from has the text of its purged rows.
        theirs = uploads.c.batch_id.in_(select(sessions.c.batch_id).where(sessions.c.id.in_(gone)))
        db.execute(update(uploads).where(theirs).values(content=None, preview=None))
        db.execute(delete(sessions).where(sessions.c.id.in_(gone)))
    save_keys(db, unsaved.keys)
    add_entries(db, entries)
    _purge(db, [(id, fields["session_id"]) for id, fields in entries if fields["kind"] == "purge"])
    return unsaved.revision


def last_saved(db: Connection) -> tuple[str | None, int]:
    """The deployment's id, and the revision of the latest hand-over."""
    found = db.execute(_LAST_SAVED).first()
    return (found.id, found.revision) if found else (None, 0)


def check_writable(db: Connection) -> None:
    """Fails as a hand-over would."""
    db.execute(update(deployment).values(revision=deployment.c.revision))


def save_keys(db: Connection, keys: Mapping[str, Value]) -> None:
    """Write the copies of Redis's keys that are not sessions, and what analysts see of batches."""
    rows = [
        {"name": name, "value": to_json(value).decode()} for name, value in keys.items() if value
    ]
    insert(db, redis_keys, rows, replace=True)
    if gone := [name for name, value in keys.items() if not value]:
        db.execute(delete(redis_keys).where(redis_keys.c.name.in_(gone)))
    for name, fields in keys.items():
        kind, _, id = name.partition(":")
        if kind == "batch" and isinstance(fields, dict):
            _save_batch(db, id, fields)


def _save_batch(db: Connection, id: str, fields: Mapping[str, str]) -> None:
    if "name" not in fields:
        db.execute(delete(batches).where(batches.c.id == id))
        return
    with suppress(KeyError, ValueError):  # a damaged batch must not stop a hand-over
        row: dict[str, Any] = {name: storable(fields[name]) for name in ("name", "job", "source")}
        row |= {"id": id, "submit": int(fields["listing"]), "is_comparison": "comparison" in fields}
        row["created_at"] = time_of(int(fields["created"]) * 1000)
        insert(db, batches, [row], replace=True)


def add_entries(db: Connection, entries: Sequence[tuple[int, Mapping[str, Any]]]) -> None:
    """Add to the history. lua/lib/unsaved.lua makes the entries."""
    by_columns = defaultdict(list)  # each kind leaves most columns empty
    for id, fields in entries:
        row = _entry_row(id, fields)
        by_columns[tuple(row)].append(row)
    for rows in by_columns.values():
        insert(db, history, rows)


def _entry_row(id: int, fields: Mapping[str, Any]) -> dict[str, Any]:
    row, kind = {**fields, "id": id, "at": time_of(id)}, fields["kind"]
    for name in ("key", "model", "input", "text"):
        if name in row:
            row[name] = storable(row[name])
    if "person" in row:
        row["person"] = indexable(row["person"])
    if kind == "call":
        for name in AMOUNTS:
            row[name] = int(fields.get(name, 0))
    if kind in ("call", "draft", "score", "decision") and row.get("detail"):
        detail = from_json(row["detail"])
        row["attempt"] = detail.get("number")
        row["score"] = detail.get("score")
        row["model"] = row.get("model") or storable(detail.get("model"))
    if snapshot := row.pop("snapshot", None):
        own, attempts, drafts = json.loads(snapshot)
        row["input"], row["text"] = own.pop("input", None), own.pop("best", None)
        row["status"], row["reason"] = own.get("status"), own.get("reason")
        row["detail"] = json.dumps([own, attempts, drafts], ensure_ascii=False)
    return row


def _purge(db: Connection, purges: Sequence[tuple[int, str]]) -> None:
    """Of a purged session's history, only the amounts of its calls stay, and the entry of the purge."""
    if not purges:
        return
    which = [{"purged": session, "purged_at": id} for id, session in purges]
    db.execute(delete(history).where(*_PURGED, history.c.kind != "call"), which)
    db.execute(update(history).where(*_PURGED).values(key=None, prompt=None, detail=None), which)
    theirs = unique_texts.c.session_id.in_([session for _, session in purges])
    texts = select(unique_texts.c.id).where(theirs)
    db.execute(delete(unique_buckets).where(unique_buckets.c.text_id.in_(texts)))
    db.execute(delete(unique_texts).where(theirs))
