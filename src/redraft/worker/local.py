"""What `app.run` and `app.map` do: submit to a private queue, and serve it in this process."""

from __future__ import annotations

import asyncio
import fcntl
import logging
import os
import socket
import tempfile
import time
import traceback
from collections import Counter
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, AsyncExitStack, asynccontextmanager, suppress
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from redraft.batches.names import sources_of, usual_name
from redraft.client.asynchronous import AsyncSession
from redraft.client.batches import AsyncBatch
from redraft.client.synchronous import SharingClient
from redraft.core.errors import InvalidInput, NotFound, Unavailable
from redraft.core.fleet import PRIVATE_QUEUE, lack_of_workers
from redraft.core.ids import digest
from redraft.core.interruptions import Fail
from redraft.core.result import Result
from redraft.core.status import Reason, Status
from redraft.core.validation import MOST_AT_ONCE, RUN_DRAIN_SECONDS, RUN_FIRST_WAVE, check_seconds
from redraft.files.frames import as_table, plain_cell
from redraft.files.read import read_rows
from redraft.files.rows import Table
from redraft.jobs.code_hashes import is_interactive
from redraft.jobs.functions import running_loop
from redraft.jobs.job import Job
from redraft.jobs.requests import SubmitOptions, id_of
from redraft.reports.progress import Progress, say_aside, say_submitted
from redraft.storage.connection import Connection
from redraft.storage.redis.intake import MOST_PER_TAKE, pass_of
from redraft.worker.engine import Engine, loops

if TYPE_CHECKING:
    from redraft.core.settings import Settings

log = logging.getLogger("redraft.pass")
_POLL_SECONDS, _WHY_SECONDS = 0.1, 3.0

_LOOK_SECONDS, _MOST_TRACEBACKS = 0.05, 5

ANOTHER_RUN = "Another run of this batch is under way. Waiting for it to end."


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


class OwnProcess:
    """An app's client and worker for the calls that run in this process."""

    def __init__(self, jobs: Mapping[str, Job[Any, Any]], settings: Settings) -> None:
        self._connection = Connection(settings)
        self._client, self._worker = (
            SharingClient(self._connection),
            OwnWorker(jobs, self._connection),
        )

    async def run(
        self, job: Job[Any, Any], input: Any, timeout: float | None, options: SubmitOptions
    ) -> Result:
        """Run one session until it is final or paused."""
        deadline, named = _deadline(timeout), options.get("key") or options.get("session_id")
        ids = options.get("key"), options.get("session_id"), options.get("tenant")
        id = id_of(self._connection.settings, job, *ids)
        # A queue of its own: a fleet on the same Redis may run other code, or another model.
        queue, home = PRIVATE_QUEUE + digest(id, 8), options.get("queue") or job.queue
        sessions = self._connection.store.sessions
        session = await self._client.submit(
            job, input, **options | {"session_id": id, "queue": queue}
        )
        borrowed_from = None
        if not session.created:
            if (record := await sessions.read(id)).settled:
                return await session.get()
            if record.queue not in (queue, None) and await self._connection.lack_of_workers(
                record.queue
            ):
                await sessions.move(id, borrowed_from := str(record.queue), queue)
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
                        fate = "Run it again to go on." if named else "It has been cancelled."
                        why = str(stop).partition(" s: ")[2]
                        stop.args = (f"Session {id} did not end in {timeout:g} s: {why} {fate}",)
                    raise
        finally:
            await self._hand_over(job, partial(sessions.move, id, queue), home, borrowed_from)

    async def map(
        self,
        job: Job[Any, Any],
        rows: Any,
        *,
        concurrency: int | None = None,
        progress: bool = True,
        timeout: float | None = None,
        **options: Any,
    ) -> AsyncBatch:
        """Run a batch until no row needs a worker, or it is paused."""
        if concurrency is not None and concurrency < 1:
            raise InvalidInput(f"The concurrency must be 1 or more, not {concurrency}.")
        deadline, home = _deadline(timeout), options.pop("queue", None) or job.queue
        rows = [row async for row in rows] if isinstance(rows, AsyncIterable) else rows
        batch = self._client.batch(options.pop("name", None) or await self._name(job, rows))
        queue = PRIVATE_QUEUE + batch.id
        options = {"first_wave": None if concurrency else RUN_FIRST_WAVE, "queue": queue} | options
        borrowed_from = None
        with RunLock(self._client.address, batch.id) as lock:
            if not options.get("dry_run") and not lock.take():
                say_aside(ANOTHER_RUN)
                while not lock.take():
                    await asyncio.sleep(_POLL_SECONDS)
            with suppress(NotFound):
                before = (await batch.status()).queue
                borrowed_from = None if before.startswith(PRIVATE_QUEUE) else before
            made = await self._client.submit_batch(job, rows, name=batch.name, **options)
            batch = AsyncBatch(self._connection, made.name, made.submitted, job)
            if progress:
                say_submitted(batch.submitted)
            if options.get("dry_run"):
                return batch
            async with AsyncExitStack() as ending:
                ending.push_async_callback(
                    self._hand_over, job, partial(batch.move, queue), home, borrowed_from
                )
                most = concurrency or min(MOST_AT_ONCE, self._connection.settings.concurrency)
                await ending.enter_async_context(self._worker.serving(queue, most))
                ending.push_async_callback(_pause_if_cut_off, batch)
                await _follow(
                    batch, deadline, ending.enter_context(Progress()) if progress else None
                )
        return batch

    async def _name(self, job: Job[Any, Any], rows: Any) -> str:
        recipe = job.recipe(self._connection.settings)
        sources = await asyncio.to_thread(sources_of, rows, recipe)
        return await usual_name(self._connection, job.name, recipe, sources)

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

    async def _hand_over(
        self,
        job: Job[Any, Any],
        move: Callable[[str], Awaitable[None]],
        home: str,
        borrowed_from: str | None,
    ) -> None:
        """Give a fleet its own work back, or what a person's decision may set going later."""
        with suppress(Unavailable):
            workers = await self._connection.store.fleet.workers()
            able = (each for each in workers if job.name in each.jobs)
            if borrowed_from or not (
                is_interactive(job.generator.fn) or lack_of_workers(home, able)
            ):
                await move(borrowed_from or home)


def _deadline(timeout: float | None) -> float:
    return time.monotonic() + (
        float("inf") if timeout is None else check_seconds(timeout, "timeout")
    )


async def _follow(batch: AsyncBatch, deadline: float, progress: Progress | None) -> None:
    while True:
        try:
            status = await batch.status()
            if progress:
                progress.show(status)
            if status.settled:
                break
            if progress and progress.wants_a_reason:
                progress.explain(status)
        except Unavailable as error:
            if progress:
                progress.say_why(str(error))
        if time.monotonic() > deadline:
            raise TimeoutError(
                f"The batch {batch.name!r} did not end in time, and is paused. Map it again to go on."
            )
        await asyncio.sleep(_POLL_SECONDS)
    if status.state == "paused" and status.reason is not Reason.CALLER:
        cure = "Raise the budget" if status.reason is Reason.BUDGET else "Put that right"
        log.warning("Paused (%s). %s %s, and map it again.", status.reason, status.message, cure)
    elif progress and status.counts[Status.FAILED] > batch.submitted.bad:
        failed = await batch.page(status=Status.FAILED, limit=min(1000, batch.submitted.bad + 1))
        say_aside(f"{status.counts[Status.FAILED]:,} failed, such as: {failed.items[-1].error}")


async def _pause_if_cut_off(batch: AsyncBatch) -> None:
    with suppress(NotFound, Unavailable):
        if not (await batch.status()).settled:
            await batch.pause()


@cache
def _in_turn(pid: int) -> ThreadPoolExecutor:
    """Starts and stops block, and must happen in the order in which they were asked for."""
    return ThreadPoolExecutor(1, "redraft-own-worker")


class OwnWorker:
    """Takes the messages of private queues, with no Celery. Calls that overlap share one engine."""

    def __init__(self, jobs: Mapping[str, Job[Any, Any]], connection: Connection) -> None:
        self._jobs, self._connection = jobs, connection
        self._served: dict[object, tuple[str, int | None]] = {}
        self._running: _Running | None = None

    @asynccontextmanager
    async def serving(self, queue: str, concurrency: int | None = None) -> AsyncIterator[None]:
        """Serve a queue for the length of a block, with at most so many of its passes at once."""
        call, turns = object(), _in_turn(os.getpid())
        try:
            await asyncio.wrap_future(turns.submit(self._join, call, (queue, concurrency)))
            yield
        finally:
            await asyncio.shield(asyncio.wrap_future(turns.submit(self._leave, call)))

    def _join(self, call: object, served: tuple[str, int | None]) -> None:
        self._running = self._running or _Running(self._jobs, self._connection)
        self._served[call] = served
        self._running.serve(dict(self._served.values()))

    def _leave(self, call: object) -> None:
        self._served.pop(call, None)
        if self._running and self._served:
            self._running.serve(dict(self._served.values()))
        elif running := self._running:
            self._running = None
            running.stop()


class _Running:
    """An engine, and the loop that feeds it."""

    def __init__(self, jobs: Mapping[str, Job[Any, Any]], connection: Connection) -> None:
        self._queues: Mapping[str, int | None] = {}
        self._tasks: dict[asyncio.Task[Any], str] = {}
        self._changed, self._shown = asyncio.Event(), set[object]()
        self._engine = Engine(
            jobs,
            connection.settings,
            connection.address,
            name=f"python-{os.getpid()}@{socket.gethostname()}",
            concurrency=connection.settings.concurrency,
            queues=lambda: [*self._queues],
            on_error=self._show_once,
            owns_the_process=False,
        )
        self._intake = asyncio.run_coroutine_threadsafe(self._feed(), self._engine.main.loop)

    def serve(self, queues: Mapping[str, int | None]) -> None:
        self._queues = queues
        self._engine.main.loop.call_soon_threadsafe(self._changed.set)

    def stop(self) -> None:
        engine, engine.stopping = self._engine, True
        engine.main.loop.call_soon_threadsafe(self._changed.set)
        with suppress(TimeoutError):
            engine.kept.result(1)
        engine.drain(RUN_DRAIN_SECONDS, lambda: bool(self._tasks) or not self._intake.done())
        self._intake.cancel()
        engine.kept.cancel()
        asyncio.run_coroutine_threadsafe(engine.store.close(), engine.main.loop)

    async def _feed(self) -> None:
        while not self._engine.stopping:
            self._changed.clear()
            try:
                if self._engine.passes.services.quarantine.open.is_set() and await self._take():
                    continue
            except Exception:
                log.exception("Could not take messages from the queue.")
                await asyncio.sleep(1)
            with suppress(TimeoutError):
                async with asyncio.timeout(_LOOK_SECONDS):
                    await self._changed.wait()

    async def _take(self) -> bool:
        engine, before, taken = self._engine, Counter(self._tasks.values()), False
        sessions = [queue for queue, most in self._queues.items() if most is None]
        groups = [("", sessions, engine.concurrency)]
        groups += [(queue, [queue], most) for queue, most in self._queues.items() if most]
        for group, queues, most in groups:
            room = min(most - before[group], MOST_PER_TAKE)
            for message in (
                await engine.store.intake.take(queues, room) if queues and room > 0 else ()
            ):
                task, taken = asyncio.create_task(engine.passes.run(*pass_of(message))), True
                self._tasks[task] = group
                task.add_done_callback(self._ended)
        return taken

    def _ended(self, task: asyncio.Task[Any]) -> None:
        del self._tasks[task]
        self._changed.set()

    def _show_once(self, error: BaseException) -> None:
        """A fault that every row has would otherwise fill a notebook with one traceback."""
        frames = traceback.extract_tb(error.__traceback__)
        place = (type(error), *((each.filename, each.lineno) for each in frames))
        if isinstance(error, Fail) or place in self._shown or len(self._shown) >= _MOST_TRACEBACKS:
            return
        self._shown.add(place)
        shown = "".join(traceback.format_exception(error)).rstrip()
        log.warning("The job raised an error.\n%s", self._engine.settings.redact(shown))


class RunLock(AbstractContextManager["RunLock"]):
    """Two runs of one batch would share a queue, and each would stop the other's rows."""

    def __init__(self, address: str, batch: str) -> None:
        name = f"redraft-{os.getuid()}-{digest(address + batch, 8)}.lock"
        self._file = (Path(tempfile.gettempdir()) / name).open("a")

    def take(self, *, wait: bool = False) -> bool:
        """Says whether this run now has the lock."""
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        except BlockingIOError:
            return False
        return True

    def __exit__(self, *exception: object) -> None:
        self._file.close()
