"""`AsyncBatch`: watching and steering one batch."""

from __future__ import annotations

import asyncio
import os
import re
import time
from collections.abc import AsyncIterator, Callable, Collection, Iterator, Sequence
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING

from redraft.client.connection import Connection
from redraft.client.requests import check_cursor, check_limit, check_status
from redraft.errors import Conflict, InvalidInput, Unavailable
from redraft.session import amendments
from redraft.session.batch import BatchStatus, Submitted, Terms
from redraft.session.change import Change
from redraft.session.identity import derived_id
from redraft.session.limits import check_key, check_name
from redraft.session.policy import Overrides, check_overrides
from redraft.session.record import Record
from redraft.session.result import Page, Result, result_of
from redraft.session.status import Reason, Status

if TYPE_CHECKING:
    from redraft.session.report import Report
    from redraft.session.sample import Projection
    from redraft.settings import Settings

_ID = re.compile(r"b-[0-9a-f]{16}")
_PAGE = 200
_POLL_SECONDS = 0.1
_TRIPPED = (
    Reason.BAD_KEY,
    Reason.QUOTA,
    Reason.BAD_MODEL,
    Reason.NO_PRICE,
    Reason.OUTPUT_LIMIT,
    Reason.BREAKER,
)


def batch_id(settings: Settings, name: str) -> str:
    """The id of the batch with this name. An id stands for itself."""
    check_key(name, "batch name")
    return name if _ID.fullmatch(name) else f"b-{derived_id(settings.namespace, name)[:16]}"


class AsyncBatch:
    """A handle on one batch. `submitted` says what the submit that made the handle did."""

    def __init__(
        self, connection: Connection, name: str, submitted: Submitted | None = None
    ) -> None:
        self.id = batch_id(connection.settings, name)
        self.name = name
        self.submitted = submitted or Submitted()
        self._connection = connection

    def __repr__(self) -> str:
        return f"<AsyncBatch {self.name}>"

    async def status(self) -> BatchStatus:
        """Progress and spend. Raises `NotFound`."""
        return await self._connection.store.batches.status(self.id, self.name)

    async def wait(self, timeout: float | None = None) -> BatchStatus:
        """Returns when no row needs a worker, or the batch is paused. Else `TimeoutError`."""
        deadline = None if timeout is None else time.monotonic() + timeout
        while True:
            try:
                if (status := await self.status()).settled:
                    return status
            except Unavailable:
                pass
            if deadline is not None and time.monotonic() >= deadline:
                raise TimeoutError(f"The batch {self.name!r} did not settle in {timeout:g} s.")
            await asyncio.sleep(_POLL_SECONDS)

    async def pause(self) -> BatchStatus:
        """Start no more model calls. Those in flight finish and are kept."""
        await self._connection.store.batches.pause(self.id)
        return await self.status()

    async def resume(
        self,
        *,
        budget_tokens: int | None = None,
        budget_cost: float | None = None,
        renew_budget: bool = False,
        deadline: datetime | float | None = None,
    ) -> BatchStatus:
        """Go on, under new caps if given.

        After the breaker, failed rows get the attempts that they have left. So do the rows that a
        learned ladder gave up on, if the budget is raised.
        """
        new_terms = Terms.of(
            budget_tokens=budget_tokens,
            budget_cost=budget_cost,
            deadline=deadline,
            renew_budget=renew_budget,
        )

        def tried_again(record: Record) -> Change | None:
            failed = record.status is Status.FAILED
            return amendments.reopen(record, {}, new_round=False) if failed else None

        if (await self.status()).reason in _TRIPPED:
            await self._amend(tried_again)
        batches = self._connection.store.batches
        await batches.resume(self.id, new_terms)
        if funds := await batches.funds_to_offer(self.id):
            await self._amend(lambda record: amendments.funded(record, funds))
        return await self.status()

    async def cancel(self) -> BatchStatus:
        """Cancel every open row. Each keeps its best draft."""
        await self._connection.store.batches.cancel(self.id)
        return await self.status()

    async def reprocess(
        self,
        *,
        status: Collection[Status | str] | str | None = None,
        below: float | None = None,
        policy: Overrides | None = None,
        model: str | None = None,
        budget_tokens: int | None = None,
        budget_cost: float | None = None,
        renew_budget: bool = False,
        deadline: datetime | float | None = None,
    ) -> int:
        """Give finished rows another round, and say how many. An earlier, better draft stays best.

        Picks rows with the given `status`, scoring `below` the given value, or both; by default,
        those that are exhausted, failed or expired. Rows that a person approved are left alone.
        """
        if below is not None and not 0 <= below <= 1:
            raise InvalidInput(f"below must be a score from 0 to 1, not {below}.")
        usual = {Status.EXHAUSTED, Status.FAILED, Status.EXPIRED}
        named = {
            check_status(each) for each in ([status] if isinstance(status, str) else status or ())
        }
        statuses = named or (usual if below is None else usual | {Status.PASSED})
        overrides = check_overrides(policy) | (
            check_overrides({"models": [model]}) if model else {}
        )
        new_terms = Terms.of(
            budget_tokens=budget_tokens,
            budget_cost=budget_cost,
            deadline=deadline,
            renew_budget=renew_budget,
        )

        def reopened(record: Record) -> Change | None:
            best = record.progress.best
            chosen = record.status in statuses and (below is None or not best or best.score < below)
            return amendments.reopen(record, overrides) if chosen else None

        await self.status()
        await self._connection.store.batches.resume(self.id, new_terms)
        return await self._amend(reopened)

    async def page(self, *, limit: int = 50, cursor: str | None = None) -> Page[Result]:
        """A page of the rows' results, in input order."""
        records, onward = await self._records(
            check_cursor(cursor, of_rows=True), check_limit(limit)
        )
        return Page(items=[*map(result_of, records)], cursor=onward)

    async def results(self) -> AsyncIterator[Result]:
        """Every row's result, in input order."""
        await self.status()
        async for records in self._all_records():
            for record in records:
                yield result_of(record)

    async def export(self, path: str | os.PathLike[str]) -> int:
        """Write every row to a .jsonl, .csv, .tsv or .xlsx file, atomically. Gives the row count."""
        from redraft.tables.export import export

        status, loop, pages = await self.status(), asyncio.get_running_loop(), self._all_records()

        async def next_page() -> list[Record] | None:
            return await anext(pages, None)

        def results() -> Iterator[Result]:
            while (
                page := asyncio.run_coroutine_threadsafe(next_page(), loop).result()
            ) is not None:
                yield from map(result_of, page)

        return await asyncio.to_thread(export, results(), Path(path), status)

    async def report(self, *, what_if: Sequence[str | Overrides] = ()) -> Report:
        """What passed, at which attempt, and what it cost. It reads every row, and calls no model.

        Each `what_if` is a policy to replay on the recorded scores, such as `{"threshold": 0.7}`
        or "threshold=0.7,max_attempts=2".
        """
        from redraft.session.report import ReportBuilder

        builder = ReportBuilder(
            await self.status(), [what_if] if isinstance(what_if, str) else what_if
        )
        async for records in self._all_records():
            for record in records:
                builder.add(record)
        return builder.finish()

    async def projection(self, *, concurrency: int | None = None) -> Projection:
        """The rows of the latest `sample`, and the whole input's pass rate, cost and time, with ranges.

        Call it after `wait`. The time is for `concurrency` rows at once, by default the live workers'.
        """
        from redraft.session.sample import project

        store, status = self._connection.store, await self.status()
        if (sample := await store.batches.sample(self.id)) is None:
            raise Conflict(
                f"The latest submit of {self.name!r} was of no sample. Submit it with sample=N."
            )
        records = await store.sessions.read_many([each.id for each in sample.picked], drafts=True)
        slots = concurrency or sum(
            each.concurrency for each in await store.fleet.workers() if status.queue in each.queues
        )
        return project(sample, [*map(result_of, records)], max(1, slots))

    async def move(self, from_queue: str, to_queue: str) -> None:
        """Hand the batch from a queue that served only it to another. Else this does nothing."""
        queues = (check_name(queue, "queue name") for queue in (from_queue, to_queue))
        await self._connection.store.batches.move(self.id, *queues)

    async def purge(self, *, force: bool = False) -> None:
        """Delete the batch and its results. One with open rows needs `force`."""
        status = await self.status()
        if status.finished < status.rows and not force:
            raise Conflict(
                f"The batch {self.name!r} has open rows. Cancel it first, or force the purge."
            )
        await self._connection.store.batches.purge(self.id)

    async def _records(self, after: str | None, limit: int) -> tuple[list[Record], str | None]:
        store = self._connection.store
        ids, onward = await store.batches.rows(self.id, after, limit)
        return await store.sessions.read_many(ids, drafts=True), onward

    async def _all_records(self) -> AsyncIterator[list[Record]]:
        after = None
        while True:
            records, after = await self._records(after, _PAGE)
            yield records
            if after is None:
                return

    async def _amend(self, change_for: Callable[[Record], Change | None]) -> int:
        sessions, reopened = self._connection.store.sessions, 0
        async for records in self._all_records():
            amending = []
            for record in records:
                try:
                    change = change_for(record.readable())
                except Conflict:
                    continue
                if change:
                    amending.append(sessions.amend(record, change))
            reopened += sum(await asyncio.gather(*amending))
        return reopened
