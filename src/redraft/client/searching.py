"""Finds sessions by whatever an operator has at hand."""

from __future__ import annotations

import re

from redraft.client.connection import Connection
from redraft.session.identity import derived_id, row_id
from redraft.session.limits import NAME_PATTERN
from redraft.session.record import Record

_MOST_FOUND, _SHORTEST_START, _AT_ONCE = 50, 6, 500


async def find(connection: Connection, text: str) -> list[Record]:
    """An id follows from a key with its job or batch, so each of those is tried."""
    store, is_name = connection.store, re.fullmatch(NAME_PATTERN, text)
    ids = [each for each in (text, text.rpartition("-")[0]) if is_name and each]
    ids += [
        derived_id(connection.settings.namespace, job, text) for job in await store.fleet.jobs()
    ]
    ids += [row_id(batch.id, batch.job, "key", text) for batch in await store.batches.recent()]
    found: list[Record] = []
    for start in range(0, len(ids), _AT_ONCE):
        found += await store.sessions.read_many(ids[start : start + _AT_ONCE], drafts=True)
    if is_name and len(text) >= _SHORTEST_START and not found:
        ids = await store.sessions.starting_with(text, _MOST_FOUND)
        found = await store.sessions.read_many(ids, drafts=True)
    return [*{each.id: each for each in found}.values()][:_MOST_FOUND]
