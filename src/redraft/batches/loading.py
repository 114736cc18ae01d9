"""Sends a batch's rows to Redis a chunk at a time, so that memory stays flat."""

from __future__ import annotations

import asyncio
import random
from collections.abc import AsyncIterable, AsyncIterator, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

from redraft.batches.forecast import Forecast, has_work_left
from redraft.batches.models import BatchStatus, Submitted, batch_id
from redraft.batches.options import BatchOptions
from redraft.batches.row_ids import RowPlacer
from redraft.batches.rows import ReadRow, RowReader, UnformattedRows
from redraft.batches.sample import Picked, Sample
from redraft.batches.store import BatchStore, Load, StoredRow
from redraft.core.errors import InvalidInput, NotFound, Superseded, Unavailable
from redraft.core.fleet import is_job_file
from redraft.core.history import stored_editions
from redraft.core.ids import random_id
from redraft.core.policy import check_overrides
from redraft.core.record import Record
from redraft.core.status import Reason
from redraft.core.validation import check_key, clip
from redraft.files.frames import as_table
from redraft.files.rows import Table
from redraft.jobs import job_file
from redraft.jobs.requests import AnyJob, name_of, queue_of
from redraft.llm.billing import Billed
from redraft.llm.prices import Prices
from redraft.reruns.rules import RowUpdate
from redraft.reruns.submit import UNREADABLE, Reruns, present_images, specs_for
from redraft.storage.connection import Connection
from redraft.telemetry import submit_span

_CHUNK_ROWS, _CHUNK_BYTES = 500, 2 * 1024 * 1024


class _Planned(NamedTuple):
    """A row and, if it is there already, what it is and what to write to it."""

    row: ReadRow
    record: Record | None = None
    revision: RowUpdate | None = None
    earlier: str = ""
    """For a bad row, the result of the good one that it stands in for, to show as outdated."""

    @property
    def starts(self) -> bool:
        """Whether it is new or finished, and will now run."""
        is_open = self.record and not self.record.status.final
        return not is_open and has_work_left(self.record, self.revision)


class Loader:
    """Takes one submit's rows, compares them with those that are stored, and sends them in chunks.

    Nothing is written until the first chunk is full, so a file that cannot be read does no harm.
    A dry run writes nothing at all, and a sample only its own rows, at the end.
    """

    def __init__(
        self, connection: Connection, job: AnyJob, rows: Any, options: BatchOptions
    ) -> None:
        if connection.trusts_inputs and is_job_file(job):
            from redraft.builtin.jobs import BUILT_IN

            rows, policy = job_file.for_rows(job, rows, options.policy)
            job = BUILT_IN["generate"]
            options = options.model_copy(update={"policy": policy})
        self.rows = rows = as_table(rows)
        """What to `take`."""
        if isinstance(rows, str | bytes | Mapping):
            raise InvalidInput(
                "rows must be an iterable of inputs, or a frame. For a file, use read_rows(path), "
                "and of a dataset with splits, give one split."
            )
        self._connection, self._job, self._options = connection, job, options
        table = rows if isinstance(rows, Table) else None
        name = check_key(
            options.name or (table and table.name) or f"batch-{random_id(4)}", "batch name"
        )
        id, overrides = batch_id(connection.settings, name), check_overrides(options.policy)
        with submit_span(name_of(job)) as trace:
            queue = queue_of(job, options.queue)
            path = table.path if table else None
            self._load = Load(
                id,
                name,
                path,
                name_of(job),
                queue,
                overrides,
                trace,
                bool(options.sample),
                connection.trusts_inputs,
            )
        self._reader = RowReader(self._load, rows, options, connection.settings.max_bytes)
        self._placer, self._forecast = RowPlacer(connection, self._load), Forecast()
        self._unformatted = UnformattedRows()
        self._reruns: Reruns | None = None
        self._epoch: int | None = None
        self._before: BatchStatus | None = None
        self._existed = self._ran_before = False
        self._stood_in_for: set[str] = set()
        self._chunk: list[ReadRow] = []
        self._picked: list[ReadRow] = []
        self._size = self._sent = 0

    async def begin(self) -> None:
        """Find out how the job reads a row. Call it before `take`."""
        self._reader.spec = (await self._prepared()).spec
        self._reader.earlier_key = self._before.key if self._before else None

    def take(self, item: Any) -> bool:
        """Add a row to the chunk. Says whether the chunk is now full, and should be sent."""
        return self._add(self._reader.read(item))

    async def send(self, *, changed: bool = False) -> None:
        """Send the rows taken so far. `changed` ones have no key, and no stored row's content."""
        reruns = await self._prepared()
        writes = not (self._options.dry_run or self._options.sample)
        chunk, self._chunk, self._size = self._chunk, [], 0
        if writes:
            await self._opened()
        if self._existed and not changed:
            chunk = await self._unformatted.put_back(chunk, self._connection.store.sessions, reruns)
        placer, existed = self._placer, self._existed
        if existed and not placer.is_indexed and any(not (row.key or row.error) for row in chunk):
            before = self._before.columns if self._before else ()
            await placer.index(reruns.spec, self._reader.telling_columns(before))
        placed = (
            placer.placed(row, reruns.spec, existed=existed, changed=changed) for row in chunk
        )
        rows = [row for row in placed if row]
        planned = await self._planned(rows, reruns)
        for row, record, revision, _ in await self._write(planned, reruns) if writes else planned:
            self._forecast.add(row.input, row.error, record, revision)
            if self._options.sample and not row.error and has_work_left(record, revision):
                self._maybe_pick(row, self._options.sample)

    async def finish(self) -> tuple[str, Submitted]:
        """Send the last rows, seal the batch, and give its name and what the submit did."""
        await self.send()
        for row in self._placer.ids.rows_put_off():
            if self._add(row):
                await self.send(changed=True)
        await self.send(changed=True)
        if self._existed:
            await self._count_rows_that_leave()
        self._placer.ids.close()
        if not self._options.dry_run:
            if self._existed:  # counters that were damaged would keep it from ever ending
                await self._connection.store.of(BatchStore).recount(self._load.id)
            sample = await self._write_sample() if self._options.sample else None
            await self._connection.store.of(BatchStore).seal(
                self._load,
                await self._opened(),
                self._reader.headers,
                sample,
                self._forecast.unchanged,
            )
            self._epoch = None  # nothing is left to break off
        return self._load.name, await self._submitted()

    async def broken_off(self, error: BaseException) -> None:
        """Pause a batch whose rows could not be read to their end, and say so in the error."""
        self._placer.ids.close()
        if self._epoch is None or isinstance(error, Superseded | Unavailable):
            return
        advice = f"The first {self._sent:,} rows are in, and paused. Mend this, and submit again."
        cause = str(error) or type(error).__name__
        if not isinstance(error, Exception):
            cause = "It was interrupted."
        why = self._connection.settings.redact(clip(cause, 1000))
        with suppress(Unavailable):
            await self._connection.store.of(BatchStore).break_off(
                self._load.id, self._epoch, f"Its submit broke off: {why} {advice}"
            )
        if type(error) is InvalidInput:
            error.args = (f"{error} {advice}",)
        else:
            error.add_note(advice)

    def _add(self, row: ReadRow) -> bool:
        self._chunk.append(row)
        self._size += len(row.input.json)
        return len(self._chunk) >= _CHUNK_ROWS or self._size >= _CHUNK_BYTES

    async def _prepared(self) -> Reruns:
        if self._reruns is None:
            connection, job, load = self._connection, self._job, self._load
            with suppress(NotFound):
                self._before = await connection.store.of(BatchStore).status(load.id)
                self._existed = True
            specs = await specs_for(connection, job, load.queue, settle=self._existed)
            own = None if isinstance(job, str) else job.spec(connection.settings)
            funds = await connection.store.of(BatchStore).funds(load.id, self._options)
            self._reruns = Reruns(
                job, own, specs, load.overrides, recheck=self._options.recheck, funds=funds
            )
        return self._reruns

    async def _opened(self) -> int:
        if self._epoch is None:
            self._epoch = await self._connection.store.of(BatchStore).open(
                self._load, self._options, self._reader.headers
            )
            self._existed = self._epoch > 1
        return self._epoch

    async def _count_rows_that_leave(self) -> None:
        async for record in self._placer.left_over():
            with suppress(ValueError, KeyError):
                if (
                    record.id not in self._stood_in_for
                    and record.reason is not Reason.INVALID_INPUT
                ):
                    self._forecast.add_retired(record)

    async def _planned(self, rows: Sequence[ReadRow], reruns: Reruns) -> list[_Planned]:
        ids = [
            row.good_id or row.id
            for row in rows
            if self._existed and (row.good_id or not row.error)
        ]
        records = {
            each.id: each
            for each in await self._connection.store.sessions.read_many(ids, drafts=True)
        }
        self._ran_before |= any(each.stamp for each in records.values())
        planned = []
        images = await present_images(records.values() if self._load.trusted else ())
        for row in rows:
            record, revision = records.get(row.id), None
            if good := records.get(row.good_id or ""):
                self._stood_in_for.add(good.id)
                planned.append(_Planned(row, earlier=stored_editions([good.edition])))
                continue
            with suppress(*UNREADABLE):
                if record and record.readable().reason is not Reason.CORRUPT:
                    revision = await reruns.revision(record, replace(row.input, images=images))
            planned.append(_Planned(row, record if revision else None, revision))
        return planned

    async def _write(self, planned: list[_Planned], reruns: Reruns) -> list[_Planned]:
        """Write the rows, and give each as it was planned in the end."""
        batches = self._connection.store.of(BatchStore)
        epoch = await self._opened()
        if planned:
            starting = sum(each.starts for each in planned)
            await batches.add(self._load, epoch, self._sent, [*map(_stored, planned)], starting)
            self._sent += len(planned)
        done = {each.row.id: each for each in planned}
        while due := [
            (row, record, change)
            for row, record, change, _ in planned
            if record and change and change.update
        ]:
            written = await asyncio.gather(
                *(batches.revise(self._load, epoch, *each[1:]) for each in due)
            )
            moved_on = [each[0] for each, ok in zip(due, written, strict=True) if not ok]
            planned = await self._planned(moved_on, reruns)
            done |= {each.row.id: each for each in planned}
        return [*done.values()]

    def _maybe_pick(self, row: ReadRow, size: int) -> None:
        """Reservoir sampling: each row so far is equally likely to be among those picked."""
        if len(self._picked) < size:
            self._picked.append(row)
        elif (slot := random.SystemRandom().randrange(self._forecast.to_run)) < size:
            self._picked[slot] = row

    async def _write_sample(self) -> Sample:
        reruns = await self._prepared()
        forecast = self._forecast
        await self._opened()
        rows = sorted(self._picked, key=lambda row: row.position)
        picked = []
        for row, record, revision, _ in await self._write(
            await self._planned(rows, reruns), reruns
        ):
            goes_on = record and revision and revision.edition is None
            before = (
                {"usage": record.usage, "attempts": record.attempt_count}
                if record and goes_on
                else {}
            )
            picked.append(Picked(id=row.id, **before))
        return Sample(
            picked=picked, rows=forecast.rows, to_run=forecast.to_run, passed=forecast.passed
        )

    async def _submitted(self) -> Submitted:
        reruns = await self._prepared()
        settings = self._connection.settings
        model = reruns.model or settings.model
        unpriced = self._forecast.unpriced
        cost = None
        if unpriced and unpriced.calls and model:
            # Priced for one call, because a long input can cost more for each token.
            call = Billed(
                round(unpriced.input_tokens / unpriced.calls),
                round(unpriced.output_tokens / unpriced.calls),
                tier=None if reruns.delivery == "now" else reruns.delivery,
            )
            one = await Prices(settings).cost(model, call)
            cost = one and one * unpriced.calls
        notes = [*self._reader.notes, *self._unformatted.notes]
        notes += [reruns.note] if reruns.note and self._ran_before else []
        return self._forecast.submitted(cost, notes=notes, sampled=len(self._picked))


def _stored(planned: _Planned) -> StoredRow:
    row = planned.row
    input = "" if planned.record else row.input.json
    return StoredRow(
        row.id,
        row.position,
        row.origin,
        input,
        row.key,
        row.input.fingerprint,
        row.error,
        planned.earlier,
    )


async def load(
    connection: Connection, job: AnyJob, rows: Any, options: BatchOptions
) -> tuple[str, Submitted]:
    """Submit rows that are read on the event loop."""
    loader = Loader(connection, job, rows, options)
    try:
        await loader.begin()
        rows = loader.rows
        async for row in rows if isinstance(rows, AsyncIterable) else _in_turn(rows):
            if loader.take(row):
                await loader.send()
        return await loader.finish()
    except BaseException as error:
        await loader.broken_off(error)
        raise


async def _in_turn(rows: Iterable[Any]) -> AsyncIterator[Any]:
    for row in rows:
        yield row
