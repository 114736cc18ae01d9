"""Finds sessions by whatever an operator has at hand."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import AsyncIterator

from redraft.batches.store import BatchStore
from redraft.core.errors import InvalidInput
from redraft.core.ids import row_id
from redraft.core.record import Record, readable
from redraft.core.result import Page, Result, result_of
from redraft.core.status import Status
from redraft.core.validation import MAX_KEY_LENGTH, NAME_PATTERN, check_name
from redraft.jobs.requests import AnyJob, check_cursor, check_limit, check_status, id_of, name_of
from redraft.storage.connection import Connection
from redraft.storage.sql.sessions import LATE, containing

_MOST_FOUND, _SHORTEST_START, _AT_ONCE = 50, 6, 200
_MOST_LOOKS = 50
"""Each looks at a thousand sessions, so a page of a rare job may be short, with a cursor."""


async def find(connection: Connection, text: str, tenant: str | None) -> list[Record]:
    """The sessions that `text` names.

    An id follows from a key with its job or batch, so each of those is tried.
    """
    store, is_name = connection.store, re.fullmatch(NAME_PATTERN, text)
    ids = []
    if is_name:
        ids.append(text)
        if task_session := text.rpartition("-")[0]:  # a task's id is its session's, with a suffix
            ids.append(task_session)
    if 0 < len(text) <= MAX_KEY_LENGTH:
        settings = connection.settings
        ids += [id_of(settings, job, text, None, tenant) for job in await store.fleet.jobs()]
    ids += [
        row_id(batch.id, batch.job, "key", text)
        for batch in await store.of(BatchStore).recent()
        if tenant in (None, batch.tenant)
    ]
    found = await store.sessions.read_many(ids, drafts=True)
    if is_name and len(text) >= _SHORTEST_START and not found:
        ids = await store.sessions.starting_with(text, _MOST_FOUND)
        found = await store.sessions.read_many(ids, drafts=True)
    return _first_distinct(found)


async def search(connection: Connection, text: str, tenant: str | None) -> list[Record]:
    """Those that `find` gives and, unless `text` is an id, those that contain it."""
    store, text = connection.store, unicodedata.normalize("NFC", text)
    found = [each for each in await find(connection, text, tenant) if tenant in (None, each.tenant)]
    if text.strip() and (not found or any(each.key == text for each in found)):
        ids = await store.sql.read_fresh(containing, text[:MAX_KEY_LENGTH], tenant, _MOST_FOUND)
        found += await store.sessions.read_many(ids)
    return _first_distinct(found)


def _first_distinct(records: list[Record]) -> list[Record]:
    by_id = {each.id: each for each in records}
    return [*by_id.values()][:_MOST_FOUND]


async def page(
    connection: Connection,
    status: Status | str | None,
    job: AnyJob | None,
    tenant: str | None,
    limit: int,
    cursor: str | None,
    delivery: str | None = None,
) -> Page[Result]:
    """A page of the sessions that have whichever of a status, a job, a tenant and a delivery are given."""
    if delivery not in (None, *LATE):
        raise InvalidInput(f"The delivery must be {' or '.join(LATE)}, not {delivery!r}.")
    sessions, found = connection.store.sessions, list[Record]()
    wanted = check_status(status) if status else None
    name = name_of(job) if job else None
    owner = None if tenant is None else check_name(tenant, "tenant name")
    cursor = check_cursor(cursor)
    before = int(cursor) if cursor else None
    limit = check_limit(limit)
    for _ in range(_MOST_LOOKS):
        ids, before = await sessions.ids(wanted, name, before, limit - len(found), owner, delivery)
        found += await sessions.read_many(ids)
        if before is None or len(found) == limit:
            break
    items = [result_of(record).model_copy(update={"calls": []}) for record in found]
    return Page(items=items, cursor=None if before is None else str(before))


async def every(
    connection: Connection, status: Status, job: AnyJob | None, tenant: str | None
) -> AsyncIterator[Record]:
    """All the sessions with a status, and with any job and tenant that are given."""
    sessions, before = connection.store.sessions, None
    name = name_of(job) if job else None
    owner = None if tenant is None else check_name(tenant, "tenant name")
    while True:
        ids, before = await sessions.ids(status, name, before, _AT_ONCE, owner)
        for record in readable(await sessions.read_many(ids)):
            yield record
        if before is None:
            return
