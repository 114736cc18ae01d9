"""A Celery pool that runs every pass of a process on one event loop.

Celery's tracer is synchronous. Each task's tracer runs in a greenlet, which steps aside while the
event loop awaits the pass, so a waiting pass costs no thread.
"""

from __future__ import annotations

import asyncio
import logging
import os
import time
from collections.abc import Callable, Coroutine
from typing import TYPE_CHECKING, Any, TypeVar

from celery.concurrency.base import BasePool
from greenlet import getcurrent, greenlet

from redraft.jobs.functions import running_loop
from redraft.storage.redis.intake import MOST_PER_TAKE
from redraft.worker.celery_internals import PASS_TASK, ConsumerLink

if TYPE_CHECKING:
    from redraft.worker.engine import Engine

log = logging.getLogger("redraft.worker")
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
    """The pool. It also takes the messages from Redis, as many as it has free slots."""

    signal_safe = False
    engine: Engine

    def on_start(self) -> None:
        """Called by Celery as the pool starts."""
        self._tasks: set[asyncio.Task[None]] = set()
        self._slot_freed = asyncio.Event()
        self._link: ConsumerLink | None = None
        self._intake: asyncio.Task[None] | None = None
        self._flush_is_due = False

    @property
    def busy(self) -> bool:
        """Whether a task is running, or messages are still being taken."""
        return bool(self._tasks) or bool(self._intake and not self._intake.done())

    def consume(self, engine: Engine, link: ConsumerLink) -> None:
        """Start taking messages, unless that has begun."""

        def begin() -> None:
            self._intake = engine.main.loop.create_task(self._take_messages(link))

        if self._link is None:
            self.engine, self._link = engine, link
            engine.main.loop.call_soon_threadsafe(begin)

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

        if args[0] == PASS_TASK and running_loop():
            self._start(self._trace_pass(traced))
        else:  # a task of the user's own, which may block
            work = self._trace_pass(traced) if args[0] == PASS_TASK else asyncio.to_thread(traced)
            self.engine.main.loop.call_soon_threadsafe(self._start, work)

    def terminate_job(self, pid: int, signal: int | None = None) -> None:
        """Does nothing: a revoke cancels the session, and that stops its pass."""

    def _start(self, work: Coroutine[Any, Any, None]) -> None:
        task = self.engine.main.loop.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._ended)

    def _ended(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        self._slot_freed.set()
        self._flush_events_soon()

    async def _trace_pass(self, traced: Callable[[], None]) -> None:
        tracer = _Tracer(traced)
        awaited = tracer.switch()
        while not tracer.dead:
            awaited = tracer.switch(await awaited)

    async def _take_messages(self, link: ConsumerLink) -> None:
        engine, more = self.engine, True
        await asyncio.wait([asyncio.wrap_future(engine.kept)], timeout=5)
        while not engine.stopping:
            room, queues = min(self.limit - len(self._tasks), MOST_PER_TAKE), engine.queues()
            if room <= 0 or not queues or not engine.passes.services.quarantine.open.is_set():
                await self._a_change()
                continue
            try:
                intake = engine.store.intake
                messages = await (intake.take(queues, room) if more else intake.wait(queues))
            except Exception:
                log.exception("Could not take messages from the queue.")
                await asyncio.sleep(1)
                continue
            more = bool(messages)
            for message in messages:
                link.deliver(message)
            if messages:
                self._flush_events_soon()

    async def _a_change(self) -> None:
        self._slot_freed.clear()
        timer = self.engine.main.loop.call_later(0.2, self._slot_freed.set)
        await self._slot_freed.wait()
        timer.cancel()

    def _flush_events_soon(self) -> None:
        def flush() -> None:
            self._flush_is_due = False
            if self._link:
                self._link.flush_events()

        if not self._flush_is_due:
            self._flush_is_due = True
            self.engine.main.loop.call_later(_EVENT_SECONDS, flush)
