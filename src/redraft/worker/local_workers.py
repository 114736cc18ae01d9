"""The two workers of a local run: one in the caller's own process, and one in a supervised child."""

from __future__ import annotations

import asyncio
import logging
import os
import signal
import socket
import time
import traceback
from collections.abc import AsyncIterator, Collection, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from functools import cache
from typing import Any

from redraft.core.interruptions import Fail
from redraft.core.settings import Settings
from redraft.core.validation import RUN_DRAIN_SECONDS
from redraft.jobs.job import Job
from redraft.reports.progress import say_aside
from redraft.worker.celery_guest import share_current_app
from redraft.worker.engine import Engine
from redraft.worker.intake import Limits
from redraft.worker.supervisor import Supervisor

log = logging.getLogger("redraft.pass")
_MOST_TRACEBACKS = 5


@cache
def _in_turn(pid: int) -> ThreadPoolExecutor:
    """Starts and stops block, and must happen in the order in which they were asked for."""
    return ThreadPoolExecutor(1, "redraft-own-worker")


class InProcessWorker:
    """Runs for as long as a call has a queue for it. Calls that overlap share one engine."""

    def __init__(self, jobs: Mapping[str, Job[Any, Any]], settings: Settings) -> None:
        self._jobs, self._settings = jobs, settings
        self._calls: dict[object, tuple[str, int | None]] = {}
        self._limits: Limits = {}
        self._engine: Engine | None = None
        self._shown: set[object] = set()

    @asynccontextmanager
    async def serving(self, queue: str, concurrency: int | None = None) -> AsyncIterator[None]:
        """Serve a queue for the length of a block, with at most so many of its runs at once."""
        call, turns = object(), _in_turn(os.getpid())
        try:
            await asyncio.wrap_future(turns.submit(self._join, call, queue, concurrency))
            yield
        finally:
            await asyncio.shield(asyncio.wrap_future(turns.submit(self._leave, call)))

    def restart_dead(self) -> None:
        """Does nothing: this worker dies only with its caller."""

    def _join(self, call: object, queue: str, concurrency: int | None) -> None:
        self._calls[call] = (queue, concurrency)
        self._limits = dict(self._calls.values())
        if self._engine is None:
            self._shown.clear()
            self._engine = Engine(
                self._jobs,
                self._settings,
                name=f"python-{os.getpid()}@{socket.gethostname()}",
                concurrency=self._settings.concurrency,
                limits=lambda: self._limits,
                on_error=self._show_once,
                owns_the_process=False,
            )
            self._engine.take_messages()
        self._engine.wake()

    def _leave(self, call: object) -> None:
        self._calls.pop(call, None)
        if self._calls:
            self._limits = dict(self._calls.values())
        elif self._engine:
            engine, self._engine = self._engine, None
            engine.drain(RUN_DRAIN_SECONDS)

    def _show_once(self, error: BaseException) -> None:
        """A fault that every row has would otherwise fill a notebook with one traceback."""
        frames = traceback.extract_tb(error.__traceback__)
        place = (type(error), *((each.filename, each.lineno) for each in frames))
        if isinstance(error, Fail) or place in self._shown or len(self._shown) >= _MOST_TRACEBACKS:
            return
        self._shown.add(place)
        shown = "".join(traceback.format_exception(error)).rstrip()
        log.warning("The job raised an error.\n%s", self._settings.redact(shown))


class ChildWorker:
    """A worker process that is started again if a job crashes it. It runs `serve_alone`."""

    def __init__(self, supervisor: Supervisor) -> None:
        self._supervisor = supervisor
        self.restart_dead = supervisor.restart_dead

    @asynccontextmanager
    async def serving(self, queue: str, concurrency: int | None = None) -> AsyncIterator[None]:
        """Stops the process after a block. Its supervisor has its queue and its concurrency."""
        try:
            yield
        except asyncio.CancelledError:
            say_aside("Stopping. Calls in flight get a few seconds to finish.")
            raise
        finally:
            await asyncio.to_thread(self._supervisor.stop)


def serve_alone(
    jobs: Mapping[str, Job[Any, Any]], settings: Settings, queues: Collection[str], drain: float
) -> None:
    """Serve queues with no Celery. SIGTERM drains, and SIGQUIT hands back at once."""
    share_current_app()
    engine = Engine(
        jobs,
        settings,
        name=f"redraft-{os.getpid()}@{socket.gethostname()}",
        concurrency=settings.concurrency,
        limits=lambda: dict.fromkeys(queues),
    )

    def stop(*details: object) -> None:
        engine.intake.stopping = True

    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, stop)
    signal.signal(signal.SIGQUIT, signal.default_int_handler)
    engine.take_messages()
    try:
        while not engine.intake.stopping:
            time.sleep(0.02)
        engine.drain(drain)
    except KeyboardInterrupt:
        engine.drain(0)
