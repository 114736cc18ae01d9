"""The queries on a batch's rows: their order, those of a submit under way, and their hashes."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import NamedTuple

from sqlalchemy import (
    Column,
    ColumnElement,
    Connection,
    Table,
    and_,
    bindparam,
    delete,
    func,
    or_,
    select,
)

from redraft.core.status import Status
from redraft.storage.sql.database import insert, long
from redraft.storage.sql.sessions import (
    MOST_BYTES,
    MOVING,
    Listed,
    is_counted_in,
    is_stored,
    matching,
)
from redraft.storage.sql.tables import (
    batch_rows,
    batches,
    history,
    job_specs,
    row_hashes,
    sessions,
    staged_rows,
    uploads,
)

_ORDERS_KEPT, _HOUR_IN_MICROSECONDS = 5, 3_600_000_000
"""A reader that began before a submit goes on in the old order, for an hour and so many submits."""
_STAGED_AT_ONCE, _DROPPED_AT_ONCE = 500, 5000
_HAS_A_DECISION = (
    select(history.c.id)
    .where(*matching(history, session_id=sessions.c.id, kind="decision"))
    .exists()
)
_DECIDED = select(*sessions.c["id", "decided"]).where(
    sessions.c.id.in_(bindparam("ids", expanding=True))
)
_WITH_HASH = (
    select(row_hashes.c.hash, *sessions.c["id", "batch_id", "reviewed", "status", "decided"])
    .add_columns(job_specs.c.stamp, job_specs.c.policy, _HAS_A_DECISION)
    .join_from(row_hashes, sessions, row_hashes.c.session_id == sessions.c.id)
    .join(job_specs, sessions.c.job_spec_id == job_specs.c.id)
    .where(row_hashes.c.hash.in_(bindparam("hashes", expanding=True)))
)


class Match(NamedTuple):
    """A stored row that has, or once had, one of a new row's hashes."""

    hash: int
    id: str
    batch: str
    reviewed: bool
    status: str
    decided: int
    stamp: str | None
    policy: str | None
    has_a_decision: bool
    """Unlike `reviewed`, this counts one that was undone, and not one that it took over."""


@long
def in_order(
    db: Connection, batch: str, submit: int, after: int, limit: int, statuses: Collection[Status]
) -> list[Listed] | None:
    """The rows of one submit's input that may have one of any `statuses`. None if that order is gone."""
    c = batch_rows.c
    of_the_submit = and_(c.batch_id == batch, c.submit == submit)
    query = (
        select(c.session_id, c.position, sessions.c.status)
        .join_from(batch_rows, sessions, c.session_id == sessions.c.id, isouter=True)
        .where(of_the_submit, c.position > after)
    )
    if statuses:
        wanted: list[ColumnElement[bool]] = [
            sessions.c.status.concat("").in_([each.value for each in statuses])
        ]
        if any(each in MOVING for each in statuses):
            wanted.append(sessions.c.in_redis + 0 == 1)
        query = query.where(or_(*wanted))
    found = [Listed(*row) for row in db.execute(query.order_by(c.position).limit(limit))]
    if found or after < 0 or db.execute(select(c.position).where(of_the_submit).limit(1)).first():
        return found
    return None


def next_position(db: Connection, batch: str, submit: int) -> int:
    """The position after the last row of one submit's input."""
    c = batch_rows.c
    last = db.scalar(select(func.max(c.position)).where(c.batch_id == batch, c.submit == submit))
    return 0 if last is None else int(last) + 1


def spilled(db: Connection, batch: str, under: int | None, limit: int, room: int) -> list[str]:
    """The next rows of a backlog, if the first of them ranks `under` a score. They about fit in `room` bytes."""
    c = sessions.c
    query = select(c.id, c.backlog_rank, c.size).where(
        c.batch_id == batch, c.backlog_rank.is_not(None)
    )
    found = db.execute(query.order_by(c.backlog_rank).limit(limit)).all()
    if not found or (under is not None and found[0].backlog_rank >= under):
        return []
    return [row.id for row in found[: _how_many_fit([row.size for row in found], room)]]


def stage(db: Connection, batch: str, submit: int, rows: Sequence[tuple[int, str]]) -> None:
    """Keep rows by their positions, until their submit has been accepted and applied."""
    of_the_submit = {"batch_id": batch, "submit": submit}
    values = [of_the_submit | {"position": at, "size": len(row), "row": row} for at, row in rows]
    insert(db, staged_rows, values)


def staged(db: Connection, batch: str, submit: int, after: int) -> list[str]:
    """The next staged rows that fit in one read."""
    c = staged_rows.c
    rest = and_(c.batch_id == batch, c.submit == submit, c.position > after)
    sizes = db.scalars(select(c.size).where(rest).order_by(c.position).limit(_STAGED_AT_ONCE)).all()
    return [*db.scalars(select(c.row).where(rest).order_by(c.position).limit(_how_many_fit(sizes)))]


def _how_many_fit(sizes: Sequence[int], room: int = MOST_BYTES) -> int:
    total = 0
    for count, size in enumerate(sizes, 1):
        total += size
        if total > room:
            return count
    return len(sizes)


@long
def count_staged(db: Connection, batch: str, submit: int) -> int:
    """How many rows a submit has staged."""
    c = staged_rows.c
    return db.scalar(select(func.count()).where(c.batch_id == batch, c.submit == submit)) or 0


@long
def submits_before(db: Connection, submit: int) -> Sequence[tuple[str, int]]:
    """The batch and the number of each earlier submit that has staged rows."""
    c = staged_rows.c
    return db.execute(select(c.batch_id, c.submit).where(c.submit < submit).distinct()).all()


@long
def drop_staged(db: Connection, batch: str, submit: int) -> None:
    """Delete what is left of one submit's staged rows."""
    c = staged_rows.c
    db.execute(delete(staged_rows).where(c.batch_id == batch, c.submit == submit))


def list_rows(
    db: Connection,
    batch: str,
    listing: int,
    positions: Sequence[tuple[int, str]],
    hashes: Sequence[tuple[int, str]],
    applied: tuple[int, int],
) -> None:
    """Give rows their positions and hashes, and drop a submit's staged rows that are `applied` by now."""
    of_the_listing = {"batch_id": batch, "submit": listing}
    insert(
        db,
        batch_rows,
        [of_the_listing | {"position": at, "session_id": id} for at, id in positions],
    )
    insert(db, row_hashes, [{"hash": hash, "session_id": id} for hash, id in sorted(hashes)])
    c, (submit, through) = staged_rows.c, applied
    db.execute(
        delete(staged_rows).where(c.batch_id == batch, c.submit == submit, c.position <= through)
    )


@long
def tidy_up(db: Connection, batch: str, submit: int) -> None:
    """After a submit, drop what it and those before it have staged, and the oldest orders of the rows."""
    db.execute(
        delete(staged_rows).where(staged_rows.c.batch_id == batch, staged_rows.c.submit <= submit)
    )
    c = batch_rows.c
    oldest = submit + 1
    for _ in range(_ORDERS_KEPT):
        earlier = select(func.max(c.submit)).where(c.batch_id == batch, c.submit < oldest)
        oldest = db.scalar(earlier) or 0
        if oldest < submit - _HOUR_IN_MICROSECONDS:
            break
    db.execute(delete(batch_rows).where(c.batch_id == batch, c.submit < oldest))


@long
def forget(db: Connection, batch: str) -> None:
    """Delete what is left of a batch whose rows have been purged."""
    for table in (batch_rows, staged_rows, uploads):
        db.execute(delete(table).where(table.c.batch_id == batch))


def forget_uploads(db: Connection, tenant: str) -> None:
    """Delete a tenant's uploaded files, those that no batch has used too."""
    db.execute(delete(uploads).where(uploads.c.tenant == tenant))


def invalid_rows(db: Connection, ids: Collection[str]) -> dict[str, int]:
    """How many present rows of each of some batches have failed for their input, which no rerun mends."""
    c = sessions.c
    is_invalid = matching(sessions, status="failed", reason="invalid_input", batch_id=[*ids])
    query = select(c.batch_id, func.count()).where(*is_invalid)
    query = query.where(~is_counted_in("retired"), ~is_counted_in("of_a_stage"))
    return dict(db.execute(query.group_by(c.batch_id)).all())


def is_purged(table: Table, since: int = 0) -> ColumnElement[bool]:
    """Whether a row's session has been purged after a revision. One that is missing may only be very new."""
    id = table.c.session_id
    purges = select(history.c.id).where(*matching(history, session_id=id, kind="purge"))
    return and_(~is_stored(id), purges.where(history.c.id > since).exists())


@long
def next_values(
    db: Connection, column: Column[int], after: int | None, where: ColumnElement[bool]
) -> list[int]:
    """The next values of a column in the rows that meet a condition."""
    query = select(column).where(where).order_by(column).limit(_DROPPED_AT_ONCE)
    return [*db.scalars(query if after is None else query.where(column > after))]


def drop_values(
    db: Connection, column: Column[int], values: Sequence[int], where: ColumnElement[bool]
) -> None:
    """Delete the rows that `next_values` has found."""
    db.execute(delete(column.table).where(column.in_(values), where))


def matches(db: Connection, hashes: Sequence[int]) -> list[Match]:
    """The stored rows that have one of these hashes."""
    return [Match(*row) for row in db.execute(_WITH_HASH, {"hashes": hashes})]


def decided(db: Connection, ids: Sequence[str]) -> dict[str, int]:
    """The column `decided` of those sessions that are there."""
    return dict(db.execute(_DECIDED, {"ids": ids}).all())


@long
def has_decisions_elsewhere(db: Connection, jobs: list[str], batch: str, since: int) -> bool:
    """Whether a person has decided on a row of these jobs in another batch after a revision."""
    c = history.c
    decisions = select(c.id).where(*matching(history, kind="decision", job=jobs), c.id > since)
    return db.execute(decisions.where(c.batch_id.concat("") != batch).limit(1)).first() is not None


def has_comparisons(db: Connection) -> bool:
    """Whether any batch is one."""
    return db.scalar(select(batches.c.id).where(batches.c.is_comparison).limit(1)) is not None
