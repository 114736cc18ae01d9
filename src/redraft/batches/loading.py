"""Reads a submit's rows into the database, a chunk at a time, and has the submit accepted.

Until then nothing of the batch changes, so a submit that breaks off has no effect at all.
"""

from __future__ import annotations

import random
from collections.abc import AsyncIterable, AsyncIterator, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from redraft.batches import queries
from redraft.batches.applying import Applier, Planned, finish_submit, plan
from redraft.batches.earlier_work import with_earlier_work, with_hashes
from redraft.batches.forecast import Forecast, has_work_left
from redraft.batches.models import BatchStatus, Submitted, batch_id, batch_status, funds_of
from redraft.batches.names import batches_of_file, name_for
from redraft.batches.options import BatchOptions
from redraft.batches.row_ids import RowPlacer
from redraft.batches.rows import ReadRow, RowReader, UnformattedRows, Where
from redraft.batches.sample import Picked, Sample
from redraft.batches.store import BatchStore, Load, Submit
from redraft.core.change import NewInput
from redraft.core.errors import Conflict, InvalidInput, NotFound, RedraftError, Superseded
from redraft.core.ids import random_id
from redraft.core.policy import check_overrides
from redraft.core.text import counted
from redraft.core.validation import check_key
from redraft.files.frames import as_table
from redraft.files.rows import Table
from redraft.jobs.requests import AnyJob, name_of, queue_of
from redraft.llm.billing import Billed
from redraft.llm.prices import Prices
from redraft.reruns.submit import Reruns, Specs, specs_for
from redraft.storage.connection import Connection
from redraft.storage.redis.scripts import Argument
from redraft.telemetry import submit_span

_CHUNK_ROWS, _CHUNK_BYTES = 500, 2 * 1024 * 1024
_FEWEST_LOST = 5
"""A file that has lost fewer rows than this has been edited, however small it was."""


class Loader:
    """Takes one submit's rows and stages them. A dry run only counts them, and a sample stages its own."""

    def __init__(
        self, connection: Connection, job: AnyJob, rows: Any, options: BatchOptions
    ) -> None:
        self.rows = rows = as_table(rows)
        """What to `take`."""
        if isinstance(rows, str | bytes | Mapping):
            raise InvalidInput(
                "rows must be an iterable of inputs, or a frame. For a file, use read_rows(path), "
                "and of a dataset with splits, give one split."
            )
        self._connection, self._job, self._options = connection, job, options
        self._table = rows if isinstance(rows, Table) else None
        with submit_span(name_of(job)) as trace:
            self._trace = trace
        self._previews = bool(options.dry_run or options.sample)
        self._forecast, self._unformatted = Forecast(), UnformattedRows()
        self._where = Where(options.where) if options.where else None
        self._before: BatchStatus | None = None
        self._chunk: list[ReadRow] = []
        self._picked: list[Planned] = []
        self._size = self._rows_read = self._staged = self._lost = 0
        self._has_begun = self._is_accepted = self._found_work = self._was_taken_over = False

    async def begin(self) -> None:
        """Find the batch as it is, and how the job reads a row. Call it before `take`."""
        connection, job, options = self._connection, self._job, self._options
        store, settings = connection.store, connection.settings
        self._load = load = await self._describe()
        await store.sql.hand_over()  # this finds out if Redis has come back with older data
        while "pending" in (stored := await store.of(BatchStore).fields(load.id)):
            await finish_submit(store, load.id)
        await self._check_batch(stored)
        await store.sql.hand_over()  # another submit may have ended just before the batch was read
        self._stored, self._number = stored, await store.of(BatchStore).begin()
        if stored:
            self._before = batch_status(load.id, stored)
            if self._where and self._before.finished < self._before.rows:
                self._load = load = replace(load, sample=True)
        self._wanted = Specs(
            fleet=tuple(await specs_for(connection, job, load.queue, settle=bool(self._before))),
            own=None if isinstance(job, str) else job.spec(settings),
            recheck=options.recheck,
            funds=funds_of(self._stored, options),
        )
        self._reruns = Reruns(job, self._wanted, load.overrides)
        self._reader = RowReader(load, self.rows, options, settings.max_bytes)
        self._reader.spec = self._reruns.spec
        if self._before:
            self._reader.earlier_key = self._before.key
        elif load.source:
            self._reader.earlier_batches = await batches_of_file(
                self._connection, load.source, load.tenant
            )
        self._reader.reads_twice = "migrated" in self._stored
        jobs, since = self._jobs_of_drafts, int(stored.get("listing", 0))
        self._has_news = bool(stored) and (
            await store.sql.read(queries.has_comparisons)
            or await store.sql.read(queries.has_decisions_elsewhere, jobs, load.id, since)
        )
        self._placer, self._has_begun = RowPlacer(store, load), True

    def take(self, item: Any) -> bool:
        """Add a row to the chunk. Says whether the chunk is now full, and should be sent."""
        if self._where and not self._where.picks(item):
            return False
        self._rows_read += 1
        return self._add(self._read(item))

    async def send(self, *, changed: bool = False) -> None:
        """Send the rows taken so far. `changed` ones have no key, and no stored row's content."""
        store, placer, reruns = self._connection.store, self._placer, self._reruns
        chunk, self._chunk, self._size = self._chunk, [], 0
        if self._reader.reads_twice and not changed:
            chunk = await self._unformatted.put_back(chunk, store.sessions, reruns)
        if not changed:
            chunk = [with_hashes(row, self._load, reruns, placer.ids) for row in chunk]
        if self._before and not placer.is_indexed and any(not (r.key or r.error) for r in chunk):
            await placer.index(reruns.spec, self._reader.telling_columns(self._before.columns))
        existed = bool(self._before)
        placed = (
            placer.placed(row, reruns.spec, existed=existed, changed=changed) for row in chunk
        )
        rows = [row for row in placed if row]
        if rows and not self._options.fresh:
            rows = await with_earlier_work(
                store, rows, self._load, reruns, placer.ids, has_news=self._has_news
            )
        for row in rows:
            self._found_work |= bool(row.earlier_work)
            if row.good_id:
                placer.ids.count(f"work of {row.good_id}")
        await self._pass_on(rows)

    async def finish(self) -> tuple[str, Submitted]:
        """Send the last rows, have the submit accepted and apply it. Gives its batch's name, and what it did."""
        self._check_input()
        await self.send()
        for row in self._placer.ids.rows_put_off():
            if self._add(row):
                await self.send(changed=True)
        await self.send(changed=True)
        if self._before and not self._load.append:
            await self._send_rows_that_leave(self._before)
        self._placer.ids.close()
        if not self._options.dry_run:
            applier = Applier(self._connection.store, await self._accepted(), self._reruns)
            try:
                await applier.run()
            except Superseded:  # unless a worker or a reader has applied the rest
                stored = await self._connection.store.of(BatchStore).fields(self._load.id)
                if stored.get("epoch") != str(self._number):
                    raise
                await finish_submit(self._connection.store, self._load.id)
                self._was_taken_over = not self._previews
            if not self._previews:
                self._forecast = applier.forecast
            await self._connection.submitted(self._job, self._load.queue)
        return self._load.name, self._for_the_target(await self._submitted())

    async def broken_off(self, error: BaseException) -> None:
        """Drop the rows of a submit that has failed, or say that it takes effect all the same."""
        if not self._has_begun:
            return
        self._placer.ids.close()
        if self._is_accepted:
            error.add_note(
                "The submit is stored whole. A worker or the next command applies the rest."
            )
        elif self._staged:
            with suppress(RedraftError):
                await self._connection.store.of(BatchStore).withdraw(self._load.id, self._number)

    async def _describe(self) -> Load:
        connection, options, table = self._connection, self._options, self._table
        job = name_of(self._job)
        name = options.name
        if table and not name:
            name = await name_for(connection, job, table, options.tenant)
        name = check_key(name or f"batch-{random_id(4)}", "batch name")
        return Load(
            id=batch_id(connection.settings, name),
            name=name,
            source=table.path if table else None,
            job=job,
            job_file=table.job_file if table else None,
            template=table.template if table else "",
            queue=queue_of(self._job, options.queue),
            overrides=check_overrides(options.policy),
            trace=self._trace,
            sample=bool(options.sample),
            append=options.append or bool(options.where),
            trusted=connection.trusts_inputs,
            tenant=options.tenant,
        )

    async def _check_batch(self, stored: Mapping[str, str]) -> None:
        """Raises unless the batch with these stored fields can take this submit."""
        name = self._load.name
        if not stored:
            batches = self._connection.store.of(BatchStore)
            if self._options.append and (full := await batches.name_of_file(name)):
                raise InvalidInput(f"There is no batch {name!r} to append to. Name it as {full!r}.")
            return
        if ("comparison" in stored) != bool(self._table and self._table.comparison):
            kind = "a comparison" if "comparison" in stored else "no comparison"
            raise Conflict(f"The batch {name!r} is {kind}. Use another name.")
        if stored.get("tenant") != self._load.tenant:
            owner = f"the tenant {stored['tenant']!r}" if "tenant" in stored else "no tenant"
            raise Conflict(
                f"The batch {name!r} belongs to {owner}. Submit it as that, or use another name."
            )

    def _read(self, item: Any) -> ReadRow:
        return self._reader.read(item)

    def _check_input(self) -> None:
        """Raises `InvalidInput` for a mistake that shows only once all rows have been read."""
        if self._where:
            self._where.check_some_were_picked()

    def _add(self, row: ReadRow) -> bool:
        self._chunk.append(row)
        self._size += len(row.input.json)
        return len(self._chunk) >= _CHUNK_ROWS or self._size >= _CHUNK_BYTES

    async def _pass_on(self, rows: Sequence[ReadRow]) -> None:
        if not self._previews:
            await self._stage(rows)
            return
        store, existed = self._connection.store, bool(self._before)
        for planned in await plan(store, self._reruns, rows, existed=existed):
            planned.count_in(self._forecast)
            row, _, record, revision, *_ = planned
            if record and planned.is_a_copy:
                self._forecast.found[record.batch or ""] += 1
            can_run = not (row.error or row.leaves) and has_work_left(record, revision)
            if self._options.sample and can_run:
                self._maybe_pick(planned, self._options.sample)

    async def _stage(self, rows: Sequence[ReadRow]) -> None:
        if rows:
            self._staged += len(rows)
            stored = [(row.position, row.stored()) for row in rows]
            await self._connection.store.sql.write(
                queries.stage, self._load.id, self._number, stored
            )

    async def _send_rows_that_leave(self, before: BatchStatus) -> None:
        """A file that was cut short looks just like one whose rows were taken out on purpose."""
        lost = before.rows - int(self._stored.get("other_lines", 0)) - self._rows_read
        if lost > self._rows_read and lost >= _FEWEST_LOST and not self._options.allow_shrink:
            self._lost = lost
            if not self._previews:
                raise Conflict(f"{self._shrinkage()} Nothing was changed.")
        position = self._rows_read
        async for ids in self._placer.left_over():
            rows = []
            for id in ids:
                position += 1
                is_replaced = self._placer.ids.count(f"work of {id}") > 1
                row = ReadRow(id, position, "", "", NewInput("null", ""), "")
                rows.append(row._replace(leaves="replaced" if is_replaced else "for_good"))
            await self._pass_on(rows)

    def _shrinkage(self) -> str:
        return (
            f"The input has {self._rows_read:,} rows, and the batch has {self._rows_read + self._lost:,}. "
            "If it has been cut short, put that right. To let the other rows leave the batch, add "
            "--allow-shrink, or to keep them, --append."
        )

    def _maybe_pick(self, planned: Planned, size: int) -> None:
        """Reservoir sampling: each row so far is equally likely to be among those picked."""
        if len(self._picked) < size:
            self._picked.append(planned)
        elif (slot := random.SystemRandom().randrange(self._forecast.to_run)) < size:
            self._picked[slot] = planned

    async def _staged_sample(self) -> Sample:
        self._picked.sort(key=lambda each: each.row.position)
        await self._stage([each.row for each in self._picked])
        picked = []
        for row, _, record, revision, *_ in self._picked:
            if record and revision and revision.snapshot is None and not record.has_stages:
                picked.append(Picked(id=row.id, usage=record.usage, attempts=record.attempt_count))
            else:
                picked.append(Picked(id=row.id))
        counts = self._forecast
        return Sample(picked=picked, rows=counts.rows, to_run=counts.to_run, passed=counts.passed)

    async def _accepted(self) -> Submit:
        store, load = self._connection.store, self._load
        sample = await self._staged_sample() if self._options.sample else None
        listing, first_position, columns = self._number, 0, self._reader.headers
        if self._before and load.adds_only:
            listing = int(self._stored["listing"])
            await store.of(BatchStore).unlist_purged(load.id, listing)
            first_position = await store.sql.read(queries.next_position, load.id, listing)
            if load.append:
                columns = self._before.columns | columns
        submit = Submit(
            load=load,
            number=self._number,
            listing=listing,
            first_position=first_position,
            existed=bool(self._before),
            wanted=self._wanted,
            sample=sample,
        )
        await store.of(BatchStore).accept(
            submit,
            self._options.model_copy(update={"key": self._reader.chosen_key or self._options.key}),
            columns,
            staged=self._staged,
            follows=self._stored.get("epoch"),
            holds_rows=bool(self._before) or self._found_work,
            examples=self._shows_examples,
            pipeline=await self._of_a_pipeline(),
        )
        self._is_accepted = True
        return submit

    @property
    def _jobs_of_drafts(self) -> list[str]:
        return [self._load.job]

    @property
    def _shows_examples(self) -> bool:
        return self._reruns.policy.shows_examples

    async def _of_a_pipeline(self) -> Mapping[str, Argument]:
        """What lua/accept.lua takes for one."""
        return {}

    async def _submitted(self) -> Submitted:
        reruns, store = self._reruns, self._connection.store
        notes = [*self._reader.notes, *self._unformatted.notes]
        if self._forecast.has_run_before:
            notes += reruns.notes
        if self._lost:
            notes.append(self._shrinkage())
        if self._was_taken_over:
            notes.append(
                "The submit was held up and then applied in full. These counts lack some rows."
            )
        if kept := self._forecast.by_other_code:
            notes.append(
                f"The generator's code has changed since {kept:,} of the rows were written, and they "
                "are kept. To regenerate them, raise the job's version, as in @app.job(version=2)."
            )
        found = {}
        for batch, rows in self._forecast.found.most_common():
            with suppress(NotFound):
                found[(await store.of(BatchStore).status(batch)).name] = rows
        return self._forecast.submitted(
            await self._unpriced_cost(self._forecast, reruns),
            notes=notes,
            found=found,
            sampled=len(self._picked),
        )

    def _towards_a_target(self) -> tuple[int, int]:
        """How many rows will stay passed, and how many have work to do."""
        return self._forecast.passed, self._forecast.to_run

    def _for_the_target(self, submitted: Submitted) -> Submitted:
        """With the estimate for only as many rows as a target needs, if all of them pass."""
        target, (passed, to_run) = self._options.target, self._towards_a_target()
        if not (target and to_run) or self._options.sample:
            return submitted
        note = f"It stops at {counted(target, 'passed row')}, and the estimate is for those."
        scaled = _scaled(submitted, min(1, max(0, target - passed) / to_run))
        return scaled.model_copy(update={"notes": [*submitted.notes, note]})

    async def _unpriced_cost(self, forecast: Forecast, reruns: Reruns) -> float | None:
        settings, unpriced = self._connection.settings, forecast.unpriced
        model, delivery = reruns.model or settings.model, reruns.policy.delivery
        if not (unpriced and unpriced.calls and model):
            return None
        # Priced for one call, because a long input can cost more for each token.
        call = Billed(
            round(unpriced.input_tokens / unpriced.calls),
            round(unpriced.output_tokens / unpriced.calls),
            tier=None if delivery == "now" else delivery,
        )
        one = await Prices(settings).cost(model, call)
        return one and one * unpriced.calls


def _scaled(submitted: Submitted, share: float) -> Submitted:
    return submitted.model_copy(
        update={
            "tokens": submitted.tokens and round(submitted.tokens * share),
            "cost": submitted.cost and round(submitted.cost * share, 6),
            "stages": {name: _scaled(each, share) for name, each in submitted.stages.items()},
        }
    )


async def load(loader: Loader) -> tuple[str, Submitted]:
    """Submit rows that are read on the event loop."""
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
