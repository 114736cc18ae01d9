"""The queries on the inbox."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from sqlalchemy import ColumnElement, Connection, and_, case, func, select

from redraft.review.inbox import InboxCounts
from redraft.storage.sql.database import storable
from redraft.storage.sql.sessions import matching
from redraft.storage.sql.tables import batches, sessions


def waiting(
    db: Connection, which: Mapping[str, str | None], cursor: str, limit: int, *, backwards: bool
) -> Sequence[tuple[str, str]]:
    """The entry and the id of each session that waits for a person: an audit's, and then the worst."""
    c = sessions.c
    query = select(c.inbox, c.id).where(*matching(sessions, **which)).limit(limit)
    if which["batch_id"] is None:
        query = query.where(~_has_a_later_copy())
    if backwards:
        return db.execute(query.where(c.inbox <= storable(cursor)).order_by(c.inbox.desc())).all()
    return db.execute(query.where(c.inbox > storable(cursor)).order_by(c.inbox)).all()


def counts(db: Connection, tenant: str | None) -> InboxCounts:
    """How many sessions wait for a person."""
    c = sessions.c
    waits = [c.inbox.is_not(None), *matching(sessions, tenant=tenant)]
    by_job = select(c.job, func.count()).where(*waits, ~_has_a_later_copy()).group_by(c.job)
    jobs = dict(db.execute(by_job).all())
    by_batch = select(c.batch_id, func.count().label("count")).where(*waits)
    counted = by_batch.group_by(c.batch_id).subquery()
    named = select(batches.c.name, counted.c["count"]).join(
        counted, counted.c.batch_id == batches.c.id
    )
    found = dict(db.execute(named.order_by(batches.c.created_at.desc())).all())
    return InboxCounts(total=sum(jobs.values()), jobs=jobs, batches=found)


def _has_a_later_copy() -> ColumnElement[bool]:
    """The condition that a row's newer copy waits with the same text, or one has been decided on since."""
    own, copy = sessions.c, sessions.alias("copy").c
    waits_alike = and_(copy.inbox.is_not(None), copy.output == own.output)
    is_later = case((waits_alike, copy.number > own.number), else_=copy.decided > own.decided)
    return select(copy.id).where(copy.work_id == own.work_id, is_later).exists()
