"""The queries on the inbox."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from sqlalchemy import Connection, func, select

from redraft.review.inbox import InboxCounts
from redraft.storage.sql.database import storable
from redraft.storage.sql.sessions import matching
from redraft.storage.sql.tables import batches, sessions


def waiting(
    db: Connection, job: str | None, batch: str | None, tenant: str | None, after: str, limit: int
) -> Sequence[tuple[str, str]]:
    """The entry and the id of each session that waits for a person: an audit's, and then the worst."""
    c = sessions.c
    query = select(c.inbox, c.id).where(
        c.inbox > storable(after), *matching(sessions, batch_id=batch, tenant=tenant, job=job)
    )
    return db.execute(query.order_by(c.inbox).limit(limit)).all()


def counts(db: Connection) -> InboxCounts:
    """How many sessions wait for a person."""
    c = sessions.c
    by_job = select(c.job, func.count()).where(c.inbox.is_not(None)).group_by(c.job)
    jobs = dict(db.execute(by_job).all())
    by_batch = select(c.batch_id, func.count().label("count")).where(c.inbox.is_not(None))
    counted = by_batch.group_by(c.batch_id).subquery()
    named = select(batches.c.name, counted.c["count"]).join(
        counted, counted.c.batch_id == batches.c.id
    )
    found = dict(db.execute(named.order_by(batches.c.created_at.desc())).all())
    return InboxCounts(total=Counter(jobs).total(), jobs=jobs, batches=found)
