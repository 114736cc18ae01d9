"""The local runner behind `app.run`, `app.map` and `redraft run`.

It submits to a private queue, and has a worker of its own serve that. A fleet on the same Redis may
run other code, or another model.
"""

from __future__ import annotations

import asyncio
import itertools
import logging
import math
import os
import tempfile
import time
from collections.abc import AsyncIterable, Awaitable, Callable, Mapping
from contextlib import AsyncExitStack, suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from filelock import BaseFileLock, FileLock, Timeout

from redraft.batches.names import sources_of, usual_name
from redraft.batches.store import BatchStore
from redraft.client.asynchronous import AsyncSession, submit_one
from redraft.client.batches import AsyncBatch
from redraft.client.following import follow
from redraft.client.synchronous import SharingClient
from redraft.core.errors import InvalidInput, NotFound, Superseded, Unavailable
from redraft.core.fleet import PIPELINE_JOB, PRIVATE_QUEUE, lack_of_workers
from redraft.core.ids import digest
from redraft.core.result import Result
from redraft.core.status import Reason, Status
from redraft.core.text import counted
from redraft.core.validation import MOST_AT_ONCE, RUN_DRAIN_SECONDS, RUN_FIRST_WAVE, check_seconds
from redraft.files.frames import as_table, plain_cell
from redraft.files.read import read_rows
from redraft.files.rows import Table
from redraft.jobs.code_hashes import is_interactive
from redraft.jobs.functions import running_loop
from redraft.jobs.job import Job
from redraft.jobs.job_file import JobFile
from redraft.jobs.requests import SubmitOptions, id_of
from redraft.pipelines.one_row import one_row
from redraft.pipelines.running import ROW_SPEC
from redraft.reports.progress import say_aside, say_submitted
from redraft.storage.connection import Connection
from redraft.worker.engine import loops
from redraft.worker.local_workers import ChildWorker, InProcessWorker

if TYPE_CHECKING:
    from redraft.core.settings import Settings

log = logging.getLogger("redraft.pass")
_POLL_SECONDS, _WHY_SECONDS = 0.1, 3.0


def rereadable(rows: Any) -> Any:
    """Rows that can be gone through twice. A database cursor is read here, in its caller's thread."""
    rows = read_rows(rows) if isinstance(rows, str | os.PathLike) else as_table(rows)
    if isinstance(rows, Table | Mapping | bytes | AsyncIterable):
        return rows
    return [plain_cell(row) if type(row) is dict else row for row in rows]  # as from `to_dict`


def check_may_block(method: str) -> None:
    """Refuse to block the loop that would have to run the job."""
    if running_loop() and running_loop() is loops(os.getpid())[0].loop:
        raise InvalidInput(f"In an async job, use `await app.a{method}(...)`, not app.{method}.")


class LocalRunner:
    """A client, and the worker that serves what it submits."""

    def __init__(
        self,
        settings: Settings,
        jobs: dict[str, Job[Any, Any]],
        worker: InProcessWorker | ChildWorker,
    ) -> None:
        self._connection = Connection(settings)
        self._connection.jobs = jobs
        self._client = SharingClient(self._connection)
        self._worker = worker

    async def close(self) -> None:
        """Close the connections."""
        await self._client.close()

    async def run(
        self,
        job: Job[Any, Any],
        input: Any,
        timeout: float | None,
        options: SubmitOptions,
        job_file: str | None = None,
    ) -> Result:
        """Run one session until it is final or paused."""
        deadline = _deadline(timeout)
        named = options.get("key") or options.get("session_id")
        ids = options.get("key"), options.get("session_id"), options.get("tenant")
        id = id_of(self._connection.settings, job, *ids)
        queue, home = PRIVATE_QUEUE + digest(id, 8), options.get("queue") or job.queue
        sessions = self._connection.store.sessions
        options = options | {"session_id": id, "queue": queue}
        session = await submit_one(self._connection, job, input, options, job_file)
        owed_to = None
        if not session.created:
            record = await sessions.read(id)
            if record.delivery in ("behind", "undelivered"):
                await sessions.redeliver([id])
            elif record.settled:
                return await session.get()
            other = record.queue
            if other and other != queue and await self._connection.lack_of_workers(other):
                owed_to = other
                await sessions.move(id, other, queue)
        try:
            async with self._worker.serving(queue):
                try:
                    return await self._settled(session, deadline)
                except (asyncio.CancelledError, TimeoutError) as stop:
                    if not named:  # nobody could find it again
                        await session.cancel()
                        with suppress(TimeoutError):
                            await session.wait(RUN_DRAIN_SECONDS)  # for its post steps
                    if isinstance(stop, TimeoutError):
                        advice = "Run it again to go on." if named else "It has been cancelled."
                        why = str(stop).partition(" s: ")[2]
                        stop.args = (f"Session {id} did not end in {timeout:g} s: {why} {advice}",)
                    raise
        finally:
            await self._give_back(job, partial(sessions.move, id, queue), home, owed_to)

    async def run_pipeline(
        self, file: JobFile, input: Any, timeout: float | None, options: SubmitOptions
    ) -> Result:
        """The same for one input of a pipeline."""
        row = await one_row(self._connection, file, input, options)
        job = self._connection.jobs["generate"]
        await self.run_batch(job, row.table, progress=False, timeout=timeout, **row.options)
        return await self._client.get(row.id)

    async def map(
        self, job: Job[Any, Any], rows: Any, *, progress: bool = True, **options: Any
    ) -> AsyncBatch:
        """`run_batch` for a caller in Python, who is told in the log if it has paused."""
        if isinstance(rows, AsyncIterable):
            rows = [row async for row in rows]
        name = options.pop("name", None) or await self._name(job, rows, options.get("tenant"))
        batch = await self.run_batch(job, rows, name, progress=progress, **options)
        if options.get("dry_run"):
            return batch
        status = await batch.status()
        failed, bad = status.counts[Status.FAILED], batch.submitted.bad
        if status.state == "paused" and status.reason is not Reason.CALLER:
            cure = "Raise the budget" if status.reason is Reason.BUDGET else "Put that right"
            log.warning(
                "Paused (%s). %s %s, and map it again.", status.reason, status.message, cure
            )
        elif status.undelivered:
            late = counted(status.undelivered, "row")
            log.warning("The post steps of %s have failed. Map it again to retry them.", late)
        elif progress and failed > bad:
            page = await batch.page(status=Status.FAILED, limit=min(1000, bad + 1))
            say_aside(f"{failed:,} failed, such as: {page.items[-1].error}")
        return batch

    async def run_batch(
        self,
        job: Job[Any, Any],
        rows: Any,
        name: str,
        *,
        concurrency: int | None = None,
        progress: bool = True,
        timeout: float | None = None,
        patience: float = math.inf,
        prepare: Callable[[AsyncBatch], Awaitable[None]] | None = None,
        **options: Any,
    ) -> AsyncBatch:
        """Run a batch until no row needs a worker. If this is cut off, it pauses the batch.

        `prepare` gets the batch before the submit, when no other run on this machine has it.
        """
        if concurrency is not None and concurrency < 1:
            raise InvalidInput(f"The concurrency must be 1 or more, not {concurrency}.")
        deadline = _deadline(timeout)
        batch = self._client.batch(name)
        queue, home = PRIVATE_QUEUE + batch.id, options.pop("queue", None) or job.queue
        options.setdefault("first_wave", None if concurrency else RUN_FIRST_WAVE)
        is_dry_run = options.get("dry_run")
        async with AsyncExitStack() as ending:
            if not is_dry_run:
                ending.callback((await self._lock(batch)).release)
                if prepare:
                    await prepare(batch)
            move = partial(batch.move, queue)
            give_back = partial(self._give_back, job, move, home, await self._owner(batch, home))
            try:
                made = await self._client.submit_batch(job, rows, name=name, queue=queue, **options)
            except BaseException as error:
                # A batch that was superseded belongs to another machine's run.
                if not (is_dry_run or isinstance(error, Superseded)):
                    await give_back()
                raise
            batch = AsyncBatch(self._connection, name, made.submitted, job)
            if progress:
                say_submitted(batch.submitted)
            if is_dry_run:
                return batch
            ending.push_async_callback(give_back)
            if (await batch.status()).undelivered:
                await self._client.redeliver(batch=batch.id)
            # The worker starts only now, so that rows which cannot be read to their end cost nothing.
            most = concurrency or min(MOST_AT_ONCE, self._connection.settings.concurrency)
            await ending.enter_async_context(self._worker.serving(queue, most))
            ending.push_async_callback(self._pause_if_cut_off, batch)
            status = await follow(
                self._client,
                batch,
                shown=progress,
                deadline=deadline,
                patience=patience,
                each_turn=self._worker.restart_dead,
            )
            if status is None:
                raise TimeoutError(
                    f"The batch {name!r} did not end in time, and is paused. Map it again to go on."
                )
        return batch

    async def _pause_if_cut_off(self, batch: AsyncBatch) -> None:
        """That is no operator's wish that it stay paused, so a schedule still starts it again."""
        with suppress(NotFound, Unavailable):
            if not (await batch.status()).settled:
                batches = self._connection.store.of(BatchStore)
                await batches.pause(batch.id, Reason.CALLER, "Its run was interrupted.")

    async def _owner(self, batch: AsyncBatch, home: str) -> str | None:
        """The queue that gets the batch afterwards, whether or not a worker serves it now."""
        if isinstance(self._worker, ChildWorker):  # its job is in a file, for any worker to load
            return home
        with suppress(NotFound):
            queue = (await batch.status()).queue
            if not queue.startswith(PRIVATE_QUEUE):
                return queue
        return None

    async def _lock(self, batch: AsyncBatch) -> BaseFileLock:
        """Two runs of one batch would share a queue, and each would stop the other's rows."""
        name = f"redraft-{os.getuid()}-{digest(self._client.address + batch.id, 8)}.lock"
        lock = FileLock(Path(tempfile.gettempdir()) / name, blocking=False, thread_local=False)
        for tries in itertools.count():
            with suppress(Timeout):
                lock.acquire()
                break
            if not tries:
                say_aside("Another run of this batch is under way. Waiting for it to end.")
            await asyncio.sleep(_POLL_SECONDS)
        return lock

    async def _name(self, job: Job[Any, Any], rows: Any, tenant: str | None) -> str:
        name, spec = job.name, job.spec(self._connection.settings)
        if isinstance(rows, Table) and rows.stages:
            name, spec = PIPELINE_JOB, ROW_SPEC
        sources = await asyncio.to_thread(sources_of, rows, spec)
        job_file = rows.job_file if isinstance(rows, Table) else None
        return await usual_name(self._connection, name, job_file or "", spec, sources, tenant)

    async def _settled(self, session: AsyncSession[Any], deadline: float) -> Result:
        told = set[str]()
        while (left := deadline - time.monotonic()) > _WHY_SECONDS:
            with suppress(TimeoutError):
                return await session.wait(_WHY_SECONDS)
            with suppress(Unavailable):
                result = await session.get()
                is_held_up = result.status is Status.WAITING and result.reason is not Reason.ERROR
                if is_held_up and result.error and result.error not in told:
                    told.add(result.error)
                    log.warning("waiting: %s", result.error)
        return await session.wait(max(0, round(left, 1)))

    async def _give_back(
        self,
        job: Job[Any, Any],
        move: Callable[[str], Awaitable[None]],
        home: str,
        owed_to: str | None,
    ) -> None:
        """Give a fleet its own work back, or what a person's decision may set going later."""
        with suppress(Unavailable):
            workers = await self._connection.store.fleet.workers()
            able = (each for each in workers if job.name in each.jobs)
            if owed_to or not (is_interactive(job.generator.fn) or lack_of_workers(home, able)):
                await move(owed_to or home)


def _deadline(timeout: float | None) -> float:
    if timeout is None:
        return math.inf
    return time.monotonic() + check_seconds(timeout, "timeout")
