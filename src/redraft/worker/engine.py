"""The two event loops of a worker process: one carries the runs, the other keeps their leases."""

from __future__ import annotations

import asyncio
import gc
import logging
import os
import sys
import threading
import time
from collections.abc import Callable, Coroutine, Mapping
from concurrent.futures import Future, wait
from contextlib import suppress
from functools import cache
from typing import TYPE_CHECKING, Any, TypeVar

from redraft import telemetry
from redraft.core.fleet import PRIVATE_QUEUE, WorkerInfo
from redraft.delivery.dispatcher import Dispatcher
from redraft.jobs.functions import threads
from redraft.jobs.job import Job
from redraft.llm.gateway import Gateway
from redraft.llm.prices import Prices
from redraft.schedules.api import load_configured
from redraft.storage.store import Store, locate
from redraft.worker.heartbeat import Heartbeat
from redraft.worker.intake import Intake, Limits
from redraft.worker.run import WorkerServices
from redraft.worker.runs import Runs, log_error

if TYPE_CHECKING:
    from redraft.core.settings import Settings

log = logging.getLogger("redraft.worker")
T = TypeVar("T")
_HAND_BACK_SECONDS = 3


def _wait_while(condition: Callable[[], bool], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while condition() and time.monotonic() < deadline:
        time.sleep(0.02)


class LoopThread:
    """An event loop that runs for good in a thread of its own."""

    def __init__(self, name: str) -> None:
        self.loop = asyncio.new_event_loop()
        threading.Thread(target=self._run, name=name, daemon=True).start()

    def start(self, coroutine: Coroutine[Any, Any, T]) -> Future[T]:
        """Start a coroutine on the loop from another thread."""
        return asyncio.run_coroutine_threadsafe(coroutine, self.loop)

    def wait_for(self, coroutine: Coroutine[Any, Any, T], timeout: float | None = None) -> T:
        """Run a coroutine on the loop from another thread, and give its value."""
        return self.start(coroutine).result(timeout)

    def _run(self) -> None:
        asyncio.set_event_loop(self.loop)
        while True:
            # asyncio lets these out of the loop when a task that a job started raises them.
            with suppress(SystemExit, KeyboardInterrupt):
                self.loop.run_forever()


@cache
def loops(pid: int) -> tuple[LoopThread, LoopThread]:
    """A process's two loops. They outlive an engine, because a job's own clients are bound to them."""
    return LoopThread("redraft-runs"), LoopThread("redraft-heartbeat")


class Engine:
    """A worker process's runs and its heartbeat thread, from its start to its drain.

    Unless it `owns_the_process`, stuck code does not make it exit.
    """

    def __init__(
        self,
        jobs: Mapping[str, Job[Any, Any]],
        settings: Settings,
        *,
        name: str,
        concurrency: int,
        limits: Callable[[], Limits],
        on_error: Callable[[BaseException], None] = log_error,
        owns_the_process: bool = True,
    ) -> None:
        self.settings, self._concurrency, self._limits = settings, concurrency, limits
        self._name, self._owns_the_process = name, owns_the_process
        self.main, self._background = loops(os.getpid())

        address = locate(settings)

        async def open_store() -> Store:
            return Store(address, settings, patient=True)

        self.store = self.main.wait_for(open_store())
        self._gateway = Gateway(settings)
        services = WorkerServices(
            jobs=jobs,
            settings=settings,
            store=self.store,
            models=self._gateway,
            prices=Prices(settings),
            on_error=on_error,
        )
        self.runs = Runs(services)
        self.intake = Intake(self.runs, concurrency, limits, blocks=owns_the_process)
        self.dispatcher = Dispatcher(services, self._gateway, self._queues)
        # The loop holds a task only weakly, so its future is kept.
        self._dispatching = self.main.start(self.dispatcher.run())
        self._guest = all(queue.startswith(PRIVATE_QUEUE) for queue in limits())
        self._heartbeat_store = self._background.wait_for(open_store())
        self._heartbeat = Heartbeat(
            self._heartbeat_store,
            self.runs,
            self.dispatcher,
            self.main.loop,
            self._info,
            guest=self._guest,
            may_exit=owns_the_process,
        )
        self._announced = self._background.start(self._announce())
        if owns_the_process:
            # What is loaded by now lives for good, and every full collection would walk it again.
            gc.freeze()
            # Few collections, but enough full ones: an agent's run ends as a cycle that has grown old.
            gc.set_threshold(50_000, 1, 1)

    def take_messages(self, deliver: Callable[[str], None] | None = None) -> None:
        """Start the intake loop, once the fleet has been told of this worker's jobs."""

        async def take() -> None:
            await asyncio.wait([asyncio.wrap_future(self._announced)], timeout=5)
            await self.intake.run(deliver)

        self._taking = self.main.start(take())

    def wake(self) -> None:
        """Have the intake loop look again, as after a change to the queues."""
        self.main.loop.call_soon_threadsafe(self.intake.changed.set)

    def drain(self, grace: float, before_exit: Callable[[], None] = lambda: None) -> None:
        """Let runs finish for `grace` seconds, then hand the rest back.

        If a job's thread is stuck, a process that the engine owns exits after `before_exit`.
        """
        self.intake.stopping = True
        self.wake()
        wait([self._announced], timeout=1)
        last_turns = self.main.start(self.dispatcher.stop(grace))
        _wait_while(lambda: self._is_busy() or not last_turns.done(), grace)
        try:
            self._hand_back_and_close()
        except TimeoutError:
            log.warning("Could not hand everything back. The rest resumes when its leases run out.")
        before_exit()
        if self._owns_the_process:
            telemetry.flush()
            if threads.abandoned:  # Python would wait for them for ever
                sys.stdout.flush()
                os._exit(0)
        else:
            self._taking.cancel()
            self._announced.cancel()

    def _is_busy(self) -> bool:
        return self.intake.busy or bool(self.runs.running)

    def _hand_back_and_close(self) -> None:
        handed_back = self.main.start(self.runs.hand_back())
        try:
            handed_back.result(_HAND_BACK_SECONDS)
        except TimeoutError:
            if not self._owns_the_process:  # that lives on, and so would the heartbeat
                handed_back.add_done_callback(lambda _: self.main.start(self._close()))
            raise
        _wait_while(self._is_busy, _HAND_BACK_SECONDS)
        self.main.wait_for(self._close(), _HAND_BACK_SECONDS + 1)

    async def _close(self) -> None:
        heartbeat_stopped = self._background.start(self._heartbeat.stop())
        await self._gateway.close()
        if not self._owns_the_process:
            await self.store.close()
        await asyncio.wrap_future(heartbeat_stopped)

    def _queues(self) -> list[str]:
        return list(self._limits())

    async def _announce(self) -> None:
        await self._heartbeat.start()
        if not self._guest:
            await load_configured(self._heartbeat_store)

    def _info(self) -> WorkerInfo:
        return WorkerInfo(
            name=self._name,
            jobs=sorted(self.runs.services.jobs),
            queues=self._queues(),
            concurrency=self._concurrency,
            active=len(self.runs.running),
        )
