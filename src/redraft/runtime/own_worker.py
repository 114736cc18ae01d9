"""A worker inside the caller's own process. It runs for as long as a call has a queue for it."""

from __future__ import annotations

import asyncio
import logging
import os
import socket
import traceback
from collections import Counter
from collections.abc import AsyncIterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, suppress
from functools import cache
from typing import TYPE_CHECKING, Any

from redraft.jobs.job import Job
from redraft.runtime.engine import Engine
from redraft.session.limits import RUN_DRAIN_SECONDS
from redraft.session.setbacks import Fail
from redraft.store.intake import MOST_PER_TAKE, pass_of

if TYPE_CHECKING:
    from redraft.client.connection import Connection

log = logging.getLogger("redraft.pass")
_LOOK_SECONDS, _MOST_TRACEBACKS = 0.05, 5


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
