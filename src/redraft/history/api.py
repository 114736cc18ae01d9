"""The part of `AsyncClient` that reads the history, and sums what was spent."""

from __future__ import annotations

import json
from collections.abc import AsyncIterator, Sequence
from datetime import UTC, date, datetime, time
from typing import Any, get_args

from sqlalchemy import (
    ColumnElement,
    Connection as SqlConnection,
    Select,
    Text,
    case,
    cast,
    func,
    select,
)

from redraft.batches.models import batch_id
from redraft.batches.store import BatchStore
from redraft.core.attempt import NANO
from redraft.core.errors import InvalidInput
from redraft.core.record import usage_of
from redraft.core.result import Page
from redraft.core.validation import check_key, check_name
from redraft.history.models import Grouping, HistoryEntry, Kind, SpendLine
from redraft.jobs.requests import AnyJob, check_cursor, check_limit, name_of
from redraft.storage.connection import Connection
from redraft.storage.sql.database import indexable, long
from redraft.storage.sql.sessions import MOST_BYTES, matching, origins
from redraft.storage.sql.tables import AMOUNTS, batches, history, microseconds_of

Moment = datetime | date | str
"""A time, or a day from its start. One with no zone is in UTC."""

_AT_ONCE = 500
_OF_EVERY_SESSION = ("call", "draft", "result")
_SUMMED = [name for name in AMOUNTS if name != "overruns"]
_IN_DETAIL = (
    "note",
    "question",
    "answer",
    "overruled",
    "name",
    "scores",
    "feedback",
    "copy_of",
    "digest",
)
_GROUPS: dict[str, Any] = {
    "tenant": history.c.tenant,
    "job": history.c.job,
    "batch": func.coalesce(batches.c.name, history.c.batch_id),
    "model": history.c.model,
    "month": func.substr(cast(history.c.at, Text), 1, 7),
    "day": func.substr(cast(history.c.at, Text), 1, 10),
}


class AsyncHistory:
    """A purge takes a session's entries out of the history, but for the amounts of its calls."""

    _connection: Connection

    async def history(
        self,
        session_id: str | None = None,
        *,
        job: AnyJob | None = None,
        batch: str | None = None,
        tenant: str | None = None,
        by: str | None = None,
        kind: Kind | Sequence[Kind] | None = None,
        since: Moment | None = None,
        until: Moment | None = None,
        after: str | datetime | None = None,
        limit: int = 50,
        newest_first: bool = False,
    ) -> Page[HistoryEntry]:
        """A page of calls, drafts, scores, decisions and operators' actions, oldest first.

        A session's history includes its stages', and that of any work which it has taken over.
        `by` is the person who decided or acted. `after` is the `cursor` of the page before, or an entry's `id`.
        """
        kinds = [kind] if isinstance(kind, str) else [*(kind or ())]
        for each in kinds:
            if each not in get_args(Kind):
                raise InvalidInput(
                    f"The kind must be one of {', '.join(get_args(Kind))}, not {each!r}."
                )
        person = None if by is None else indexable(check_key(by, "person's name"))
        owners = await self._owners(job, batch, tenant)
        if session_id is not None:
            own, earlier = await self._sessions_behind(check_name(session_id, "session id"))
            ids = [*own, *earlier]
            where = matching(history, session_id=ids, person=person, **owners, kind=kinds or None)
            if earlier:
                last = case(earlier, value=history.c.session_id, else_=history.c.id)
                where.append(history.c.id <= last)
        elif person is None and {*kinds}.isdisjoint(_OF_EVERY_SESSION):
            where = matching(history, kind=kinds or None, **owners)
        else:
            where = matching(history, person=person, **owners, kind=kinds or None)
        where += [history.c.kind != "purge", *_between(since, until)]
        if after is not None:
            if isinstance(after, datetime):
                id = _microseconds(after)
            else:
                check_cursor(after)
                id = int(after)
            where.append(history.c.id < id if newest_first else history.c.id > id)
        await self._connection.store.sessions.purge_expired()
        order = history.c.id.desc() if newest_first else history.c.id.asc()
        query = select(history).where(*where).order_by(order)
        return await self._connection.store.sql.read_fresh(_page, query, check_limit(limit))

    async def spend(
        self,
        by: Sequence[Grouping] | Grouping = (),
        *,
        job: AnyJob | None = None,
        batch: str | None = None,
        tenant: str | None = None,
        since: Moment | None = None,
        until: Moment | None = None,
    ) -> list[SpendLine]:
        """What model calls have cost: in one line, or in one for each tenant, job, batch, model, month or day."""
        groups = [by] if isinstance(by, str) else [*dict.fromkeys(by)]
        for name in groups:
            if name not in _GROUPS:
                raise InvalidInput(f"Spend is grouped by {', '.join(_GROUPS)}, not by {name!r}.")
        where = matching(history, **await self._owners(job, batch, tenant), kind="call")
        where += _between(since, until)
        return await self._connection.store.sql.read_fresh(_sums, groups, where)

    async def _sessions_behind(self, id: str) -> tuple[list[str], dict[str, int]]:
        """A session with its stages, and their `origins`."""
        store, own = self._connection.store, [id]
        for record in await store.sessions.read_many([id], previous=False):
            own += record.stage_ids
        return own, await store.sql.read_fresh(origins, own)

    async def _record_action(
        self, action: str, by: str | None, note: str | None = None, **subject: str | None
    ) -> None:
        """Add an entry. lua/record.lua says what its `subject` can name."""
        fields = {"action": action, "person": by, "detail": note and json.dumps({"note": note})}
        given = {name: each for name, each in fields.items() if each}
        await self._connection.store.scripts.run("history/record", fields=given, **subject)

    async def _ended_since(
        self, since: Moment, owners: dict[str, str | None]
    ) -> AsyncIterator[list[str]]:
        """The id of each session that has had a result since a time, once, in parts."""
        sql, after = self._connection.store.sql, _microseconds(since) - 1
        where = matching(history, **owners, kind="result")
        await sql.hand_over()
        while found := await sql.read(_latest_results, where, after):
            yield [session for _, session in found]
            after = found[-1][0]

    async def _owners(
        self, job: AnyJob | None, batch: str | None, tenant: str | None
    ) -> dict[str, str | None]:
        store, id = self._connection.store, None
        if batch is not None:
            id = batch_id(self._connection.settings, batch)
            if not await store.sql.read(_has_entries, id):  # a purged batch has its calls
                await store.of(BatchStore).status(id, batch)
        return {
            "batch_id": id,
            "tenant": None if tenant is None else check_name(tenant, "tenant name"),
            "job": None if job is None else name_of(job),
        }


def _latest_results(db: SqlConnection, where: list[ColumnElement[bool]], after: int) -> list[Any]:
    c, later = history.c, history.alias("later")
    results = select(later.c.id).where(*matching(later, session_id=c.session_id, kind="result"))
    has_later_result = results.where(later.c.id > c.id).exists()
    query = select(c.id, c.session_id).where(*where, c.id > after, ~has_later_result)
    return [*db.execute(query.order_by(c.id).limit(_AT_ONCE))]


def _has_entries(db: SqlConnection, batch: str) -> bool:
    return db.scalar(select(history.c.id).where(history.c.batch_id == batch).limit(1)) is not None


def _between(since: Moment | None, until: Moment | None) -> list[ColumnElement[bool]]:
    conditions = []
    if since is not None:
        conditions.append(history.c.id >= _microseconds(since))
    if until is not None:
        conditions.append(history.c.id < _microseconds(until))
    return conditions


def _microseconds(moment: Moment) -> int:
    try:
        given = datetime.fromisoformat(moment) if isinstance(moment, str) else moment
        if not isinstance(given, datetime):
            given = datetime.combine(given, time())
        return microseconds_of(given.replace(tzinfo=given.tzinfo or UTC))
    except (ValueError, TypeError, OverflowError):
        raise InvalidInput(
            f"{moment!r} is not a time, such as 2026-03-01 or 2026-03-01T09:30Z."
        ) from None


def _page(db: SqlConnection, query: Select[Any], limit: int) -> Page[HistoryEntry]:
    entries: list[HistoryEntry] = []
    size = 0
    with db.execute(query.limit(limit + 1)) as rows:
        for row in rows.mappings():
            if len(entries) == limit or size > MOST_BYTES:
                return Page(items=entries, cursor=entries[-1].id)
            entries.append(_entry(row))
            size += sum(len(row[name] or "") for name in ("input", "prompt", "text"))
    return Page(items=entries)


def _entry(row: Any) -> HistoryEntry:
    fields = dict(row, id=str(row["id"]), at=row["at"].replace(tzinfo=UTC))
    fields |= {"by": row["person"], "batch": row["batch_id"]}
    fields |= {name: _value(row[name]) for name in ("input", "prompt", "text")}
    if row["kind"] == "call":
        fields["usage"] = usage_of({name: row[name] for name in AMOUNTS})
    if row["kind"] != "replaced" and row["detail"]:
        detail = json.loads(row["detail"])
        fields |= {name: detail[name] for name in _IN_DETAIL if name in detail}
        if detail.get("flaw") and "draft" in detail:  # the text of a reply that was not usable
            fields["text"] = detail["draft"]
    return HistoryEntry.model_validate(fields)


def _value(stored: str | None) -> Any:
    """A session that was damaged may have left text that is no JSON."""
    try:
        return stored and json.loads(stored)
    except ValueError:
        return stored


@long
def _sums(
    db: SqlConnection, by: Sequence[str], where: list[ColumnElement[bool]]
) -> list[SpendLine]:
    groups = [_GROUPS[name].label(f"by_{name}") for name in by]
    sums = [func.coalesce(func.sum(history.c[name]), 0) for name in _SUMMED]
    query = select(*groups, *sums).where(*where)
    if "batch" in by:
        query = query.join_from(history, batches, history.c.batch_id == batches.c.id, isouter=True)
    lines = []
    for row in db.execute(query.group_by(*(each.name for each in groups))):
        amounts = dict(zip(_SUMMED, map(int, row[len(by) :]), strict=True))
        dollars = {name: amounts[name] / NANO for name in ("cost", "lost_cost")}
        lines.append(SpendLine.model_validate(dict(zip(by, row, strict=False)) | amounts | dollars))
    return sorted(lines, key=lambda line: [getattr(line, name) or "" for name in by])
