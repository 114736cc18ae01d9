"""Going through a batch's rows, a part at a time: to read them, or to change them by a rule."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Callable, Collection, Iterator, Sequence
from typing import TypeVar

from redraft.client.connection import Connection
from redraft.client.requests import check_status
from redraft.errors import InvalidInput
from redraft.session.change import Change
from redraft.session.limits import check_name
from redraft.session.record import Record, readable
from redraft.session.result import Result, result_of
from redraft.session.status import Status

T = TypeVar("T")
Rule = Callable[[Record], Change | None]
_PAGE = 200


class BatchRows:
    """The rows of one batch, in input order."""

    def __init__(self, connection: Connection, batch: str) -> None:
        self._connection, self._batch = connection, batch

    async def parts(self) -> AsyncIterator[list[Record]]:
        """Every row, in parts that are bounded in rows and in bytes."""
        store, after = self._connection.store, None
        while True:
            ids, after = await store.batches.rows(self._batch, after, _PAGE)
            async for records in store.sessions.in_parts(ids, drafts=True):
                yield records
            if after is None:
                return

    async def in_a_thread(self, use: Callable[[Iterator[Result]], T]) -> T:
        """Let blocking code go through the results."""
        loop, parts = asyncio.get_running_loop(), self.parts()

        async def next_part() -> list[Record] | None:
            return await anext(parts, None)

        def results() -> Iterator[Result]:
            while (
                part := asyncio.run_coroutine_threadsafe(next_part(), loop).result()
            ) is not None:
                yield from map(result_of, part)

        return await asyncio.to_thread(use, results())

    async def amend(self, change_for: Rule, ids: Collection[str] | None = None) -> int:
        """Apply a rule to every row, or to those with these `ids`. Gives how many it changed."""
        if ids is None:
            return sum([await self._amend_all(part, change_for) async for part in self.parts()])
        wanted = [check_name(id, "session id") for id in dict.fromkeys(ids)]
        records = await self._connection.store.sessions.read_many(wanted)
        return await self._amend_all(
            [each for each in records if each.batch == self._batch], change_for
        )

    async def _amend_all(self, records: Sequence[Record], change_for: Rule) -> int:
        amend = self._connection.store.sessions.amend
        changes = [(record, change_for(record)) for record in readable(records)]
        return sum(await asyncio.gather(*(amend(record, each) for record, each in changes if each)))


class RowFilter:
    """Rows with one of some statuses, whose best draft is `below` a score."""

    def __init__(self, status: Collection[Status | str] | str | None, below: float | None) -> None:
        if below is not None and not 0 <= below <= 1:
            raise InvalidInput(f"below must be a score from 0 to 1, not {below}.")
        self.statuses = {*map(check_status, [status] if isinstance(status, str) else status or ())}
        self._below = below

    def takes(self, record: Record) -> bool:
        """Whether the row is one of them."""
        best, below = record.progress.best, self._below
        is_low = below is None or not best or best.merit < below
        return is_low and (not self.statuses or record.status in self.statuses)
