"""Finds sessions that may serve as examples, and what they were asked, in the lasting record."""

from __future__ import annotations

import json
from datetime import datetime, timedelta
from typing import Any, NamedTuple

from sqlalchemy import ColumnElement, Connection, select

from redraft.storage.sql.database import long
from redraft.storage.sql.sessions import is_counted_in, matching, origins
from redraft.storage.sql.tables import history, job_specs, microseconds_of, sessions

_CANDIDATES, _RECENT_SESSIONS = 50, 2000
_CLOCK_SLACK = timedelta(seconds=1)


class Peers(NamedTuple):
    """The sessions that may be examples for each other: those of a batch or a stage, or single ones."""

    job: str
    version: str
    tenant: str | None
    batch: str | None
    stage: str | None
    template: str | None
    """A row that an earlier prompt has written would teach that prompt's answers."""


@long
def decided(db: Connection, peers: Peers) -> list[str]:
    """The passed sessions that people have edited, and then those that they have approved."""
    c = history.c
    query = (
        select(c.session_id)
        .join_from(history, sessions, c.session_id == sessions.c.id)
        .where(c.kind == "decision", *_passed_among(peers))
        .order_by(c.id)
        .limit(_CANDIDATES)
    )
    edited = db.scalars(query.where(c.action == "edit")).all()
    return [*edited, *db.scalars(query.where(c.action == "approve"))]


@long
def passed(db: Connection, peers: Peers) -> list[str]:
    """Some passed sessions, the first to pass first, so that every worker finds the same."""
    c = sessions.c
    query = select(c.updated_at, c.id).where(*_passed_among(peers)).limit(_CANDIDATES)
    if peers.batch:
        query = query.where(c.batch_id == peers.batch).order_by(c.number)
    else:
        owner = c.tenant == peers.tenant if peers.tenant else c.job == peers.job
        recent = select(c.id).where(owner).order_by(c.number.desc()).limit(_RECENT_SESSIONS)
        query = query.where(c.id.in_(recent)).order_by(c.number)
    return [id for _, id in sorted(db.execute(query), key=lambda row: (str(row[0]), row[1]))]


def _passed_among(peers: Peers) -> list[ColumnElement[bool]]:
    """`concat` keeps SQLite from the indexes of these columns."""
    c = sessions.c
    versions = select(job_specs.c.id).where(job_specs.c.job_version == peers.version)
    conditions = [
        c.status.concat("") == "passed",
        c.job.concat("") == peers.job,
        c.tenant.concat("").is_not_distinct_from(peers.tenant),
        c.batch_id.concat("").is_not_distinct_from(peers.batch),
        c.job_spec_id.in_(versions),
        ~is_counted_in("retired"),
    ]
    for field in ("stage", "template"):
        if value := getattr(peers, field):
            stored = f'"{field}":{json.dumps(value, ensure_ascii=False)}'
            conditions.append(c.state.contains(stored, autoescape=True))
    return conditions


def first_request(db: Connection, id: str, job: str, ended: datetime) -> list[dict[str, Any]]:
    """The turns that a session's generator last sent in its first attempt, which `ended` then."""
    c, until = history.c, microseconds_of(ended + _CLOCK_SLACK)
    calls = select(c.detail, c.prompt).where(c.attempt == 1, c.id <= until, c.prompt.is_not(None))
    for each in [id, *origins(db, [id])]:
        own = calls.where(*matching(history, session_id=each, kind="call")).order_by(c.id.desc())
        for detail, prompt in db.execute(own).all():
            about = json.loads(detail)
            if about["name"] == job and not about.get("apart"):
                turns: list[dict[str, Any]] = json.loads(prompt)
                return turns
    return []
