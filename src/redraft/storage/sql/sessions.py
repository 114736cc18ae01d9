"""Sessions as rows of the database, and the queries that find them."""

from __future__ import annotations

import json
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from datetime import datetime
from functools import lru_cache
from itertools import islice
from typing import Any, NamedTuple

from pydantic_core import from_json, to_json
from sqlalchemy import BindParameter, ColumnElement, Connection, FromClause, bindparam, func, select

from redraft.core.history import Snapshot
from redraft.core.ids import digest
from redraft.core.record import decided_in, is_reviewed, work_id_in
from redraft.core.stages import CANDIDATE
from redraft.core.status import Status
from redraft.storage.sql.database import insert, long, storable
from redraft.storage.sql.tables import history, job_specs, sessions, time_of

MOST_BYTES = 4 * 1024 * 1024
"""One read stops after so much, or after one session if that is larger."""
MOVING = ("queued", "running", "waiting")
"""A session goes between these without the database being told."""
LATE = ("behind", "undelivered")
"""The values of the column `delivery`."""

_OF_THE_SPEC = ("job_version", "policy", "overrides", "stamp")
_LATEST_RESULTS = 3
_IDS: BindParameter[Any] = bindparam("ids", expanding=True)
_SIZES = select(sessions.c.id, sessions.c.size).where(sessions.c.id.in_(_IDS))
_WHOLE = (
    select(*sessions.c["id", "in_redis", "input", "output", "state"], *job_specs.c[_OF_THE_SPEC])
    .join_from(sessions, job_specs, sessions.c.job_spec_id == job_specs.c.id)
    .where(sessions.c.id.in_(_IDS))
)


class StoredSession(NamedTuple):
    """All that Redis holds of a session."""

    id: str
    fields: dict[str, str]
    attempts: Sequence[str]
    drafts: Sequence[str]
    checkpoints: Mapping[str, str]
    events: Sequence[str]
    at_rest: bool
    counters: str = ""


class Listed(NamedTuple):
    """A session in a listing, with the number to go on from. Its `status` may be outdated."""

    id: str
    number: int
    status: str | None


def save(db: Connection, copies: Iterable[StoredSession]) -> None:
    """Write sessions in place of their earlier copies."""
    specs, rows = {}, []
    for copy in copies:
        fields = dict(copy.fields)
        job = storable(fields.get("job")) or "unknown"
        spec = _spec_row(job, *(fields.pop(name, None) for name in _OF_THE_SPEC))
        specs[spec["id"]] = spec
        rows.append(_row(copy, fields, spec))
    insert(db, job_specs, [*specs.values()])
    insert(db, sessions, rows, replace=True)


@lru_cache(256)
def _spec_row(job: str, *parts: str | None) -> dict[str, Any]:
    stored = dict(zip(_OF_THE_SPEC, map(storable, parts), strict=True))
    return {"id": digest(repr((job, parts)), 8), "job": job, **stored}


def _row(copy: StoredSession, fields: dict[str, str], spec: Mapping[str, Any]) -> dict[str, Any]:
    """A damaged session must not stop a hand-over, so nothing here counts on a field."""
    input, output = storable(fields.pop("input", None)), storable(fields.pop("best", None))
    parts = {"attempts": copy.attempts, "drafts": copy.drafts, "checkpoints": copy.checkpoints}
    state = to_json({"fields": fields, **parts, "events": copy.events}).decode()
    get = fields.get
    counters = copy.counters.split()  # a stage's counter has its name in it, which may be any word
    return {
        "id": copy.id,
        "number": _number(get("order")) or 0,
        "job": spec["job"],
        "job_spec_id": spec["id"],
        "key": storable(get("key")),
        "batch_id": storable(get("batch")),
        "tenant": storable(get("tenant")),
        "status": storable(get("status")) or "failed",
        "reason": storable(get("reason")),
        "created_at": _time(get("created")),
        "updated_at": _time(get("updated")),
        "expires_at": _time(get("kept_until")),
        "reviewed": is_reviewed(fields),
        "decided": decided_in(fields),
        "work_id": _work_id(copy),
        "in_redis": None if copy.at_rest else 1,
        "inbox": storable(get("inbox")),
        "delivery": next((each for each in LATE if each in counters), None),
        "backlog_rank": _number(get("spilled")),
        "counters": copy.counters,
        "size": len(state) + len(input or "") + len(output or ""),
        "input": input,
        "output": output,
        "state": state,
    }


def _work_id(copy: StoredSession) -> str | None:
    """None for most sessions, which nothing looks for by it. A comparison's take no part in reviews."""
    fields = copy.fields
    if "batch" not in fields or fields.get("stage", "").startswith(CANDIDATE):
        return None
    if "inbox" not in fields and "decided" not in fields:
        return None
    return storable(work_id_in(copy.id, fields, copy.attempts))


def _number(text: str | None) -> int | None:
    if text and len(text) < 16 and text.removeprefix("-").isdecimal():
        return int(text)
    return None


def _time(milliseconds: str | None) -> datetime | None:
    number = _number(milliseconds)
    if number is None or not 0 < number < 10**14:
        return None
    return time_of(number * 1000)


def load(db: Connection, ids: Sequence[str]) -> tuple[dict[str, StoredSession], int]:
    """The sessions among the first `ids` that fit in one read, and how many ids that covers."""
    sizes = dict(db.execute(_SIZES, {"ids": ids}).all())
    wanted, covered, total = [], 0, 0
    for id in ids:
        if total > MOST_BYTES:
            break
        covered += 1
        if id in sizes:
            wanted.append(id)
            total += sizes[id]
    rows = db.execute(_WHOLE, {"ids": wanted}).all() if wanted else []
    return {row[0]: _stored(*row) for row in rows}, covered


def _stored(
    id: str, in_redis: int | None, input: str | None, output: str | None, state: str, *spec: Any
) -> StoredSession:
    parts = from_json(state)
    apart = zip(("input", "best", *_OF_THE_SPEC), (input, output, *spec), strict=True)
    parts["fields"].update((name, value) for name, value in apart if value is not None)
    return StoredSession(id, **parts, at_rest=not in_redis)


def previous_results(
    db: Connection, sources: Mapping[str, str | None]
) -> dict[str, list[tuple[int, Snapshot]]]:
    """What reruns have replaced of each session, the latest first, with its id in the history.

    A row may have hundreds. It gets the latest few, the latest that passed, and those that were made
    from its source, if it is given with one.
    """
    c = history.c
    replaced = matching(history, session_id=[*sources], kind="replaced")
    listing = select(c.id, c.session_id, c.status, c.source).where(*replaced)
    listed = db.execute(listing.order_by(c.id.desc()))
    statuses: dict[str, list[str]] = defaultdict(list)
    wanted = []
    for id, session, status, source in listed:
        is_latest_pass = status == "passed" and status not in statuses[session]
        is_latest = len(statuses[session]) < _LATEST_RESULTS
        if is_latest or is_latest_pass or (source and source == sources[session]):
            wanted.append(id)
        statuses[session].append(status)
    found = defaultdict(list)
    for start in range(0, len(wanted), 1000):
        whole = select(c.id, c.session_id, c.input, c.text, c.detail).order_by(c.id.desc())
        for id, session, input, text, detail in db.execute(
            whole.where(c.id.in_(wanted[start : start + 1000]), c.detail.is_not(None))
        ):
            fields, attempts, drafts = from_json(detail)
            fields |= {name: each for name, each in (("input", input), ("best", text)) if each}
            found[session].append((id, Snapshot(fields, attempts, drafts)))
    return found


def origins(db: Connection, ids: Sequence[str]) -> dict[str, int]:
    """The sessions whose work these have taken over at any remove, nearest first.

    Each comes with its last entry that counts, since it may have gone on after it was copied.
    """
    c = history.c
    found: dict[str, int] = {}
    wanted = [*ids]
    while wanted:
        query = select(c.id, c.session_id, c.detail).order_by(c.id.desc())
        entries = db.execute(query.where(*matching(history, session_id=wanted, kind="copied")))
        wanted = []
        for entry, session, detail in entries.all():
            origin = from_json(detail)["copy_of"]
            counts = entry <= found.get(session, entry)
            if counts and origin not in ids and entry > found.get(origin, 0):
                found[origin] = entry
                wanted.append(origin)
    return found


class Copy(NamedTuple):
    """One of the rows that share their work."""

    id: str
    work_id: str
    decided: int


def copies(db: Connection, work_ids: Sequence[str]) -> list[Copy]:
    """The rows with these work ids, the one that was decided on last at the end."""
    c = sessions.c
    query = select(c.id, c.work_id, c.decided).where(c.work_id.in_(work_ids))
    return [Copy(*row) for row in db.execute(query.order_by(c.decided))]


def newest(
    db: Connection,
    status: Status | None,
    job: str | None,
    tenant: str | None,
    delivery: str | None,
    before: int | None,
    limit: int,
) -> list[Listed]:
    """Sessions that may have the status, newest first."""
    c = sessions.c
    query = select(c.id, c.number, c.status).order_by(c.number.desc()).limit(limit)
    if before is not None:
        query = query.where(c.number < before)
    name = status.value if status else None
    if delivery:
        late = matching(sessions, delivery=delivery, tenant=tenant, job=job, status=name)
        return [Listed(*row) for row in db.execute(query.where(*late))]
    if status is Status.PASSED:  # most sessions are, so the job narrows it down more
        filters = [matching(sessions, tenant=tenant, job=job, status=name)]
    else:
        filters = [matching(sessions, tenant=tenant, status=name, job=job)]
    if status in MOVING:
        filters.append(matching(sessions, in_redis=1, tenant=tenant, job=job))
    found = {row.id: Listed(*row) for each in filters for row in db.execute(query.where(*each))}
    return sorted(found.values(), key=lambda each: -each.number)[:limit]


def oldest(db: Connection, /, after: int, limit: int, **columns: Any) -> list[Listed]:
    """The sessions that have these values in their columns, oldest first."""
    c = sessions.c
    query = select(c.id, c.number, c.status).where(c.number > after, *matching(sessions, **columns))
    return [Listed(*row) for row in db.execute(query.order_by(c.number).limit(limit))]


def matching(table: FromClause, /, **columns: Any) -> list[ColumnElement[bool]]:
    """The conditions that rows have these values. None stands for any value, and a list for any in it.

    Name the column that fewest rows match first. The others are text, and are kept from their
    indexes, because SQLite would choose among those blindly.
    """
    conditions: list[ColumnElement[bool]] = []
    for name, value in columns.items():
        if value is None:
            continue
        column = table.c[name].concat("") if conditions else table.c[name]
        conditions.append(column.in_(value) if isinstance(value, list) else column == value)
    return conditions


def is_counted_in(counter: str) -> ColumnElement[bool]:
    """The condition that a session is in one of its batch's counters. Another's name may contain this one."""
    return (" " + sessions.c.counters + " ").contains(f" {counter} ", autoescape=True)


def is_stored(id: ColumnElement[str]) -> ColumnElement[bool]:
    """The condition that another table's column names a session which the database has."""
    return select(sessions.c.id).where(sessions.c.id == id).exists()


def starting_with(db: Connection, prefix: str, limit: int) -> list[str]:
    """Some ids that start with `prefix`."""
    id = sessions.c.id
    return [*db.scalars(select(id).where(id >= prefix, id < prefix + "~").limit(limit))]


@long
def containing(db: Connection, text: str, tenant: str | None, limit: int) -> list[str]:
    """The newest sessions with `text` in their key, and then those with it in their input or output."""
    c, in_json = sessions.c, json.dumps(text, ensure_ascii=False)[1:-1]
    newest = select(c.id).where(*matching(sessions, tenant=tenant)).order_by(c.number.desc())
    ids = [*db.scalars(newest.where(_has(db, c.key, text)).limit(limit))]
    in_a_text = _has(db, c.input, in_json) | _has(db, c.output, in_json)
    texts = newest.add_columns(c.input, c.output).where(in_a_text)
    with db.execute(texts.execution_options(yield_per=limit)) as found:
        # The query also finds it in the names of fields, which every row has.
        ids += islice((id for id, *own in found if _in_a_value(text, own)), limit - len(ids))
    return ids


def _in_a_value(text: str, stored: Sequence[str | None]) -> bool:
    values = [from_json(each) for each in stored if each]
    while values:
        value = values.pop()
        if isinstance(value, dict):
            values += value.values()
        elif isinstance(value, list):
            values += value
        elif text.casefold() in str(value).casefold():
            return True
    return False


def _has(db: Connection, column: ColumnElement[str], text: str) -> ColumnElement[bool]:
    """LIKE knows the case of ASCII alone in SQLite, and goes by the locale in Postgres."""
    is_sqlite, pattern = db.dialect.name == "sqlite", ""
    for each in storable(text) or "":
        cases = {case for case in (each, each.lower(), each.upper()) if len(case) == 1}
        if len(cases) > 1 or (is_sqlite and each in "*?["):
            pattern += f"[{''.join(sorted(cases))}]"
        else:
            pattern += each if is_sqlite else re.escape(each)
    return column.bool_op("GLOB")(f"*{pattern}*") if is_sqlite else column.regexp_match(pattern)


def expired(db: Connection, now: float, limit: int) -> list[str]:
    """The ids of sessions whose time is over."""
    is_over = sessions.c.expires_at <= time_of(int(now * 1e6))
    return [*db.scalars(select(sessions.c.id).where(is_over).limit(limit))]


@long
def counted(db: Connection, /, by: Collection[str], **columns: Any) -> Sequence[Any]:
    """The number of sessions for each value of some columns, their status and their counters."""
    groups = sessions.c[*by, "status", "counters"]
    return db.execute(
        select(*groups, func.count()).where(*matching(sessions, **columns)).group_by(*groups)
    ).all()


@long
def count(db: Connection) -> int:
    """The number of all sessions."""
    return db.scalar(select(func.count()).select_from(sessions)) or 0
