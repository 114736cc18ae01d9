"""A Celery pool that has every run of a process on one event loop.

Celery's tracer is synchronous. Each task's tracer runs in a greenlet, which steps aside while the
event loop awaits the run, so a waiting run costs no thread.
"""

from __future__ import annotations

import asyncio
import os
import time
from collections.abc import Callable, Coroutine
from typing import TYPE_CHECKING, Any, TypeVar

from celery.concurrency.base import BasePool
from greenlet import getcurrent, greenlet

from redraft.jobs.functions import running_loop
from redraft.worker.celery_internals import RUN_TASK, ConsumerLink

if TYPE_CHECKING:
    from redraft.worker.engine import Engine

T = TypeVar("T")
_EVENT_SECONDS = 0.1


class _Tracer(greenlet):  # type: ignore[misc]
    pass


def wait_in_task(engine: Engine, coroutine: Coroutine[Any, Any, T]) -> T:
    """Await `coroutine` from the body of a Celery task, under this pool or a threaded one."""
    if isinstance(tracer := getcurrent(), _Tracer):
        outcome: T = tracer.parent.switch(coroutine)
        return outcome
    return engine.main.wait_for(coroutine)


class AsyncioPool(BasePool):  # type: ignore[misc]
    """The pool. Its messages come from the engine's intake loop, and not from Celery's consumer."""

    signal_safe = False
    engine: Engine

    def on_start(self) -> None:
        """Called by Celery as the pool starts."""
        self._link: ConsumerLink | None = None
        self._flush_is_due = False

    def consume(self, engine: Engine, link: ConsumerLink) -> None:
        """Start taking messages, unless that has begun."""
        if self._link is None:
            self.engine, self._link = engine, link
            engine.take_messages(link.deliver)

    def on_apply(
        self,
        target: Callable[..., Any],
        args: Any,
        kwargs: Any,
        callback: Callable[..., None],
        accept_callback: Callable[..., None],
        **options: Any,
    ) -> None:
        """Called by Celery to run a task."""
        accept_callback(os.getpid(), time.monotonic())

        def traced() -> None:
            callback(target(*args, **kwargs))

        if args[0] == RUN_TASK and running_loop():
            self._start(self._trace_run(traced))
        else:  # a task of the user's own, which may block
            work = self._trace_run(traced) if args[0] == RUN_TASK else asyncio.to_thread(traced)
            self.engine.main.loop.call_soon_threadsafe(self._start, work)

    def terminate_job(self, pid: int, signal: int | None = None) -> None:
        """Does nothing: a revoke cancels the session, and that stops its run."""

    def _start(self, work: Coroutine[Any, Any, None]) -> None:
        self.engine.intake.start(work).add_done_callback(lambda task: self._flush_events_soon())
        self._flush_events_soon()

    async def _trace_run(self, traced: Callable[[], None]) -> None:
        tracer = _Tracer(traced)
        awaited = tracer.switch()
        while not tracer.dead:
            awaited = tracer.switch(await awaited)

    def _flush_events_soon(self) -> None:
        def flush() -> None:
            self._flush_is_due = False
            if self._link:
                self._link.flush_events()

        if not self._flush_is_due:
            self._flush_is_due = True
            self.engine.main.loop.call_later(_EVENT_SECONDS, flush)
