"""Gathers what needs an operator, by the rules in session/troubles.py."""

from __future__ import annotations

import asyncio

from redraft.client.batches import batch_id
from redraft.client.connection import Connection
from redraft.client.schedules import AsyncSchedules
from redraft.session import troubles as rules
from redraft.session.batch import BatchStatus
from redraft.session.result import Result, result_of
from redraft.session.status import Status
from redraft.session.troubles import Trouble

_LOOKED_AT, _FAILED_LATELY, _ENDED_LATELY = 20, 3600, 2 * 86400


async def troubles(connection: Connection, batch: str | None) -> list[Trouble]:
    """What concerns one batch or, with none, everything that is not long over. The urgent first."""
    store, settings = connection.store, connection.settings
    fleet, schedules = await asyncio.gather(
        store.fleet.overview(), AsyncSchedules(connection).list()
    )
    has_schedules = any(not each.paused for each in schedules)
    if batch:
        batches = [await store.batches.status(id := batch_id(settings, batch), batch)]
        schedules = [each for each in schedules if batch_id(settings, each.batch_name) == id]
        singles: list[Result] = []
    else:
        recent, singles, (now, _) = await asyncio.gather(
            store.batches.recent(), _singles(connection), store.schedules.read()
        )
        batches = [each for each in recent if _is_current(each, now)]
    found = [
        *rules.of_fleet(fleet, singles, has_schedules=has_schedules),
        *map(rules.of_batch, batches),
        *map(rules.of_schedule, schedules),
    ]
    return sorted(filter(None, found), key=lambda each: not each.urgent)


def _is_current(batch: BatchStatus, now: float) -> bool:
    is_recent = now - (batch.started_at or batch.created_at).timestamp() < _ENDED_LATELY
    return batch.state != "done" or (is_recent and batch.standing != "cancelled")


async def _singles(connection: Connection) -> list[Result]:
    sessions, found = connection.store.sessions, []
    for status in (Status.WAITING, Status.FAILED):
        ids, _ = await sessions.ids(status, None, None, _LOOKED_AT)
        for record in await sessions.read_many(ids):
            if record.batch:
                continue
            at = (result := result_of(record)).updated_at
            if not result.done or (at and record.now - at.timestamp() < _FAILED_LATELY):
                found.append(result)
    return found
