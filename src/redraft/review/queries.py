"""The queries on the inbox."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from sqlalchemy import Connection, func, select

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
    if backwards:
        return db.execute(query.where(c.inbox <= storable(cursor)).order_by(c.inbox.desc())).all()
    return db.execute(query.where(c.inbox > storable(cursor)).order_by(c.inbox)).all()


def counts(db: Connection, tenant: str | None) -> InboxCounts:
    """How many sessions wait for a person."""
    c = sessions.c
    waits = [c.inbox.is_not(None), *matching(sessions, tenant=tenant)]
    by_job = select(c.job, func.count()).where(*waits).group_by(c.job)
    jobs = dict(db.execute(by_job).all())
    by_batch = select(c.batch_id, func.count().label("count")).where(*waits)
    counted = by_batch.group_by(c.batch_id).subquery()
    named = select(batches.c.name, counted.c["count"]).join(
        counted, counted.c.batch_id == batches.c.id
    )
    found = dict(db.execute(named.order_by(batches.c.created_at.desc())).all())
    return InboxCounts(total=sum(jobs.values()), jobs=jobs, batches=found)
