"""`AsyncBatch`: watching and steering one batch."""

from __future__ import annotations

import asyncio
import os
import random
import time
from collections.abc import AsyncIterator, Callable, Collection, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from redraft.batches.applying import finish_submit
from redraft.batches.models import BatchStatus, Submitted, batch_id, stages_of
from redraft.batches.options import Terms, takes_fields_of
from redraft.batches.store import BatchStore
from redraft.core import client_actions
from redraft.core.change import Change, Queue
from redraft.core.errors import Conflict, InvalidInput, Unavailable
from redraft.core.fleet import PRIVATE_QUEUE
from redraft.core.policy import Overrides, check_overrides
from redraft.core.record import Record, readable
from redraft.core.result import DraftT, Page, Result, lines_of, result_of
from redraft.core.status import INTERRUPTED, Reason, Status
from redraft.core.validation import MAX_SAMPLE, check_name
from redraft.jobs.requests import AnyJob, check_cursor, check_limit, check_status, typed_result
from redraft.reports.troubles import FAULTS_OF_A_BATCH
from redraft.review.audit import WANTED_SHARE, can_be_audited, drawn
from redraft.storage.connection import Connection

if TYPE_CHECKING:
    from redraft.batches.sample import Projection
    from redraft.compare.api import ComparisonReader
    from redraft.compare.report import Comparison
    from redraft.files.training_data import Form
    from redraft.reports.report import Report

_POLL_SECONDS = 0.1

T = TypeVar("T")
Rule = Callable[[Record], Change | None]
_PAGE, _USUAL_LINES = 200, 5


class AsyncBatch(Generic[DraftT]):
    """A handle on one batch. `submitted` says what the submit that made the handle did."""

    def __init__(
        self,
        connection: Connection,
        name: str,
        submitted: Submitted | None = None,
        job: AnyJob = "",
    ) -> None:
        self.id = batch_id(connection.settings, name)
        self.name = name
        self.submitted = submitted or Submitted()
        self._connection, self._job = connection, job
        self._rows = BatchRows(connection, self.id)

    def __repr__(self) -> str:
        return f"<AsyncBatch {self.name}>"

    async def status(self) -> BatchStatus:
        """Progress and spend. Raises `NotFound`."""
        return await self._connection.store.of(BatchStore).status(self.id, self.name)

    async def wait(self, timeout: float | None = None) -> BatchStatus:
        """Returns when no row needs a worker, or the batch is paused. Else `TimeoutError`."""
        await self._connection.before_a_wait()
        deadline = None if timeout is None else time.monotonic() + timeout
        while True:
            status = None
            with suppress(Unavailable):
                status = await self.status()
            if status and status.settled:
                await self._connection.store.sql.try_hand_over()
                return status
            if deadline is not None and time.monotonic() >= deadline:
                why = "Redis is unavailable."
                if status:
                    why = await self._connection.lack_of_workers(status.queue)
                    why = why or status.waiting_for or f"{status.active:,} of its rows are to go."
                raise TimeoutError(
                    f"The batch {self.name!r} did not settle in {timeout:g} s. {why}"
                )
            await asyncio.sleep(_POLL_SECONDS)

    async def pause(self) -> BatchStatus:
        """Start no more model calls. Those in flight finish and are kept."""
        await self._connection.store.of(BatchStore).pause(self.id)
        return await self._saved_status()

    @takes_fields_of(Terms)
    async def resume(self, /, **terms: Any) -> BatchStatus:
        """Go on, under new caps if given.

        After the breaker, failed rows get the attempts that they have left. So do the rows that a
        learned ladder gave up on, if the budget is raised.
        """
        new_terms = Terms.of(**terms)
        await self._rows.ready()
        before = await self.status()
        if before.standing == "cancelled":  # it has nothing to go on with, and stays what it is
            return before
        if before.reason in FAULTS_OF_A_BATCH:
            await self._rows.apply_change(client_actions.try_again)
        batches = self._connection.store.of(BatchStore)
        await batches.resume(self.id, new_terms)
        if funds := await batches.funds_to_offer(self.id):
            await self._rows.apply_change(lambda record: client_actions.funded(record, funds))
        return await self._saved_status()

    async def cancel(self) -> BatchStatus:
        """Cancel every open row. Each keeps its best draft."""
        while not await self._connection.store.of(BatchStore).cancel(self.id):
            await self._rows.ready()
        return await self.status()

    @takes_fields_of(Terms)
    async def reprocess(
        self,
        /,
        *,
        status: Collection[Status | str] | str | None = None,
        below: float | None = None,
        policy: Overrides | None = None,
        model: str | None = None,
        session_ids: Collection[str] | None = None,
        keep_paused: bool = False,
        **terms: Any,
    ) -> int:
        """Give finished rows another round, and say how many. An earlier, better draft stays best.

        Picks rows with the given `status`, scoring `below` the given value, or both; by default,
        those that are exhausted, failed or expired. A draft that failed a gate is below every score.
        `session_ids` limits it to those rows. Rows that a person approved are left alone.
        With `keep_paused`, a paused batch stays paused, with its terms as they are.
        """
        by_default = {Status.EXHAUSTED, Status.FAILED, Status.EXPIRED}
        if session_ids:
            by_default = {*Status}
        elif below is not None:
            by_default.add(Status.PASSED)
        wanted = RowFilter(status or by_default, below)
        overrides = check_overrides(policy)
        if model:
            overrides = overrides | check_overrides({"models": [model]})
        new_terms = Terms.of(**terms)

        def reopened(record: Record) -> Change | None:
            return client_actions.reopen(record, overrides) if wanted.matches(record) else None

        before = await self.status()
        if before.state != "paused" or not keep_paused:
            await self._connection.store.of(BatchStore).resume(self.id, new_terms)
        rows = await self._rows.requeue_stopped(wanted, session_ids) if before.stages else 0
        return rows + await self._rows.apply_change(reopened, session_ids)

    async def audit(self, sample: int = 50) -> int:
        """Send a random sample of the scored rows to the inbox, with their scores hidden. Gives how many.

        They keep their status until a person decides. `report` then says what "passed" is worth.
        Calling it again adds rows that have not been drawn yet.
        """
        if not 1 <= sample <= MAX_SAMPLE:
            raise InvalidInput(f"The sample must be from 1 to {MAX_SAMPLE:,} rows, not {sample}.")
        # The rows that end first are the easy ones, so they are no sample of the batch.
        status = await self.status()
        if status.active and status.state != "paused":
            raise Conflict(f"The batch {self.name!r} is still running. Wait for it, or pause it.")
        picked: list[tuple[float, str]] = []
        async for records in self._rows.with_drafts():
            picked += [
                (random.random(), each.id) for each in readable(records) if can_be_audited(each)
            ]
            picked = sorted(picked)[:sample]
        if picked:
            await self._connection.store.of(BatchStore).note_audit(self.id)
        return await self._rows.apply_change(drawn, [id for _, id in picked])

    async def page(
        self,
        *,
        limit: int = 50,
        cursor: str | None = None,
        status: Collection[Status | str] | str | None = None,
        below: float | None = None,
    ) -> Page[Result[DraftT]]:
        """A page of the rows' results, in input order. `status` and `below` pick as in `reprocess`."""
        store = self._connection.store
        wanted = RowFilter(status, below)
        found = list[Record]()
        cursor, limit = check_cursor(cursor, of_rows=True), check_limit(limit)
        if cursor is None:
            await self._rows.ready()
        if any(each.per_item for each in stages_of(await store.of(BatchStore).fields(self.id))):
            return await self._page_of_lines(limit, cursor, wanted)
        while True:
            ids, cursor = await store.of(BatchStore).rows(
                self.id, cursor, limit - len(found), wanted.statuses
            )
            records = await store.sessions.read_many(ids, drafts=True)
            found += records if below is None else filter(wanted.matches, readable(records))
            if cursor is None or len(found) == limit:
                return Page(items=[typed_result(self._job, each) for each in found], cursor=cursor)

    async def _page_of_lines(self, limit: int, cursor: str | None, wanted: RowFilter) -> Page[Any]:
        """A page ends with a whole row, so with `each` it may have more lines than the limit."""
        store, found = self._connection.store, list[Result]()
        while True:
            rows = max(1, (limit - len(found)) // _USUAL_LINES)
            ids, cursor = await store.of(BatchStore).rows(self.id, cursor, rows)
            for record in await store.sessions.read_many(ids):
                found += filter(wanted.matches_line, lines_of(record))
            if cursor is None or len(found) >= limit:
                return Page(items=found, cursor=cursor)

    async def results(self) -> AsyncIterator[Result[DraftT]]:
        """Every row's result, in input order."""
        await self.status()
        async for records in self._rows.parts():
            for record in records:
                if record.has_stages:
                    for line in lines_of(record):
                        yield line
                else:
                    yield typed_result(self._job, record)

    async def export(
        self,
        path: str | os.PathLike[str],
        *,
        form: Form = "results",
        status: Collection[Status | str] | str | None = None,
    ) -> int:
        """Write every row to a .jsonl, .csv, .tsv, .xlsx or .parquet file, atomically. Gives the count.

        With `status`, it writes only the rows that have that, or one of those. With `keep_calls`,
        the form "chat" writes the passed rows as chat examples, and "pairs" writes their passed and
        failed drafts as preference pairs, both as JSON Lines. A comparison's drafts are written side
        by side, with the rows that differ first.
        """
        from redraft.files.export import export

        wanted = RowFilter(status, None).statuses or {*Status}
        await self._rows.ready()
        batch = await self.status()
        if batch.is_comparison and form == "results":
            if status:
                raise InvalidInput("A comparison's export has all its rows. Leave out the status.")
            return await (await self._compared(batch)).export(Path(path))

        def write(results: Iterator[Result]) -> int:
            return export(
                (each for each in results if each.status in wanted), Path(path), batch, form
            )

        return await self._rows.in_a_thread(write, with_drafts=form != "results")

    async def to_pandas(self) -> Any:
        """A pandas frame with the columns of an export, in input order. Lists and objects stay whole."""
        from redraft.files.result_table import pandas_frame

        status = await self.status()
        return await self._rows.in_a_thread(lambda rows: pandas_frame(rows, status))

    async def report(
        self, *, what_if: Sequence[str | Overrides] = (), wanted: float = WANTED_SHARE
    ) -> Report:
        """What passed, at which attempt, and what it cost. It reads every row, and calls no model.

        Each `what_if` is a policy to replay on the recorded scores, such as `{"threshold": 0.7}`
        or "threshold=0.7,max_attempts=2". After an audit, it gives the lowest threshold at which
        people accept the `wanted` share of the passed rows.
        """
        from redraft.examples.report import name_by_keys
        from redraft.reports.report import ReportBuilder

        builder = ReportBuilder(
            await self.status(), [what_if] if isinstance(what_if, str) else what_if, wanted
        )
        async for records in self._rows.with_drafts():
            for record in records:
                builder.add(record)
        report = builder.finish()
        for part in (report, *report.stages.values()):
            if part.examples:
                ids = [id for row in part.examples.by_set for id in row.examples]
                name_by_keys(part.examples, await self._connection.store.sessions.read_many(ids))
        return report

    async def comparison(self, *, drafts: int = 0, start: int = 0) -> Comparison:
        """How a comparison's candidates did, with the `drafts` of so many rows from `start` on."""
        reader = await self._compared(await self.status())
        return await reader.comparison(max(0, drafts), max(0, start))

    async def _compared(self, status: BatchStatus) -> ComparisonReader:
        from redraft.compare.api import ComparisonReader

        return await ComparisonReader.read(self._connection.store, status, self._rows.parts)

    async def projection(self, *, concurrency: int | None = None) -> Projection:
        """The rows of the latest `sample`, and the whole input's pass rate, cost and time, with ranges.

        Call it after `wait`. The time is for `concurrency` rows at once, by default the live workers'.
        """
        from redraft.batches.sample import project

        store = self._connection.store
        status = await self.status()
        if (sample := await store.of(BatchStore).sample(self.id)) is None:
            raise Conflict(
                f"The latest submit of {self.name!r} was of no sample. Submit it with sample=N."
            )
        records = await store.sessions.read_many([each.id for each in sample.picked], drafts=True)
        slots = concurrency or sum(
            each.concurrency for each in await store.fleet.workers() if status.queue in each.queues
        )
        return project(sample, [*map(result_of, records)], max(1, slots))

    async def recount(self) -> BatchStatus:
        """Rebuild the counts from the rows, as after Redis has lost a part of its data."""
        await self.status()
        if not await self._connection.store.of(BatchStore).recount(self.id):
            raise Conflict(
                f"The rows of {self.name!r} changed as they were counted. Pause it, and try again."
            )
        return await self.status()

    async def move(self, from_queue: str, to_queue: str) -> None:
        """Hand the batch from the private queue of a `redraft run` to another, if it is still there."""
        if not from_queue.startswith(PRIVATE_QUEUE):
            raise InvalidInput("To change a batch's queue, submit it again with that queue.")
        queues = (check_name(queue, "queue name") for queue in (from_queue, to_queue))
        await self._connection.store.of(BatchStore).move(self.id, *queues)

    async def purge(self, *, force: bool = False) -> None:
        """Delete the batch and its results. One with open rows needs `force`."""
        status = await self.status()
        if (status.active or status.counts[Status.PAUSED]) and not force:
            raise Conflict(
                f"The batch {self.name!r} has open rows. Cancel it first, or force the purge."
            )
        await self._connection.store.of(BatchStore).purge(self.id)

    async def _saved_status(self) -> BatchStatus:
        await self._connection.store.sql.try_hand_over()
        return await self.status()


class BatchRows:
    """The rows of one batch, in input order."""

    def __init__(self, connection: Connection, batch: str) -> None:
        self._connection, self._batch = connection, batch

    async def ready(self) -> None:
        """Wait until no submit is half applied."""
        await finish_submit(self._connection.store, self._batch)

    async def parts(self) -> AsyncIterator[list[Record]]:
        """Every row, in parts that are bounded in rows and in bytes."""
        await self.ready()
        store, after = self._connection.store, None
        while True:
            ids, after = await store.of(BatchStore).rows(self._batch, after, _PAGE)
            async for records in store.sessions.in_parts(ids, drafts=True):
                yield records
            if after is None:
                return

    async def with_drafts(self) -> AsyncIterator[list[Record]]:
        """The same, with a pipeline's stages in place of its rows."""
        async for records in self.parts():
            yield [each for each in records if not each.has_stages]
            stages = [id for each in records for id in each.stage_ids]
            async for part in self._connection.store.sessions.in_parts(stages, drafts=True):
                yield part

    async def in_a_thread(
        self, use: Callable[[Iterator[Result]], T], *, with_drafts: bool = False
    ) -> T:
        """Let blocking code go through the results."""
        parts = self.with_drafts() if with_drafts else self.parts()
        sample = await self._connection.store.of(BatchStore).sample(self._batch)
        picked = {each.id for each in sample.picked} if sample else set()
        loop = asyncio.get_running_loop()

        async def next_part() -> list[Record] | None:
            return await anext(parts, None)

        def records() -> Iterator[Record]:
            while True:
                part = asyncio.run_coroutine_threadsafe(next_part(), loop).result()
                if part is None:
                    return
                yield from part

        def results() -> Iterator[Result]:
            for record in records():
                for line in lines_of(record):
                    if record.id in picked:
                        line = line.model_copy(update={"sampled": True})
                    yield line

        return await asyncio.to_thread(use, results())

    async def apply_change(self, change_for: Rule, ids: Collection[str] | None = None) -> int:
        """Apply a rule to every row, or to those with these `ids`. Gives how many it changed."""
        if ids is None:
            changed = 0
            async for part in self.with_drafts():
                changed += await self._apply_changes(part, change_for)
            return changed
        wanted = [check_name(id, "session id") for id in dict.fromkeys(ids)]
        sessions = self._connection.store.sessions
        records = [each for each in await sessions.read_many(wanted) if each.batch == self._batch]
        stages = await sessions.read_many([id for each in records for id in each.stage_ids])
        records = [each for each in records if not each.has_stages]
        records += [each for each in readable(stages) if each.status is not Status.PASSED]
        return await self._apply_changes(records, change_for)

    async def requeue_stopped(self, wanted: RowFilter, ids: Collection[str] | None) -> int:
        """Queue a pipeline's rows that were stopped between stages. Gives how many had no stage yet."""
        sessions, unbegun = self._connection.store.sessions, 0
        async for records in self.parts():
            stopped = [
                each
                for each in readable(records)
                if each.status in INTERRUPTED and each.reason is not Reason.INVALID_INPUT
                if each.has_stages and wanted.matches(each) and (ids is None or each.id in ids)
            ]
            await sessions.apply_changes([(each, Change(Queue())) for each in stopped])
            unbegun += sum(not each.stage_ids for each in stopped)
        return unbegun

    async def _apply_changes(self, records: Sequence[Record], change_for: Rule) -> int:
        changes = [(record, change_for(record)) for record in readable(records)]
        due = [(record, change) for record, change in changes if change]
        return await self._connection.store.sessions.apply_changes(due)


class RowFilter:
    """Rows with one of some statuses, whose best draft is `below` a score."""

    def __init__(self, status: Collection[Status | str] | str | None, below: float | None) -> None:
        if below is not None and not 0 <= below <= 1:
            raise InvalidInput(f"below must be a score from 0 to 1, not {below}.")
        self.statuses = {*map(check_status, [status] if isinstance(status, str) else status or ())}
        self._below = below

    def matches(self, record: Record) -> bool:
        """Whether the row is one of them."""
        if record.has_stages:
            return self.matches_line(result_of(record))
        best, below = record.progress.best, self._below
        is_low = below is None or not best or best.merit < below
        return is_low and (not self.statuses or record.status in self.statuses)

    def matches_line(self, line: Result) -> bool:
        """The same for a pipeline's line, which has its lowest stage's score."""
        is_low = self._below is None or not line.passed or (line.score or 0) < self._below
        return is_low and (not self.statuses or line.status in self.statuses)
