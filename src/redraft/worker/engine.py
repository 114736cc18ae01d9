"""The two event loops of a worker process: one runs the passes, the other keeps their leases."""

from __future__ import annotations

import asyncio
import logging
import os
import threading
import time
from collections.abc import Callable, Coroutine, Mapping
from contextlib import suppress
from functools import cache
from typing import TYPE_CHECKING, Any, TypeVar

from redraft.core.fleet import PRIVATE_QUEUE, WorkerInfo
from redraft.delivery.dispatcher import Dispatcher
from redraft.jobs.job import Job
from redraft.llm.gateway import Gateway
from redraft.llm.prices import Prices
from redraft.schedules import api
from redraft.storage.redis.address import Address
from redraft.storage.redis.store import Store
from redraft.worker.heartbeat import Keeper
from redraft.worker.run import WorkerServices
from redraft.worker.runs import Passes, log_error

if TYPE_CHECKING:
    from redraft.core.settings import Settings

log = logging.getLogger("redraft.worker")
T = TypeVar("T")
_HAND_BACK_SECONDS = 3


class LoopThread:
    """An event loop that runs for good in a thread of its own."""

    def __init__(self, name: str) -> None:
        self.loop = asyncio.new_event_loop()
        threading.Thread(target=self._run, name=name, daemon=True).start()

    def wait_for(self, coroutine: Coroutine[Any, Any, T], timeout: float | None = None) -> T:
        """Run a coroutine on the loop from another thread, and give its value."""
        return asyncio.run_coroutine_threadsafe(coroutine, self.loop).result(timeout)

    def _run(self) -> None:
        asyncio.set_event_loop(self.loop)
        while True:
            # asyncio lets these out of the loop when a task that a job started raises them.
            with suppress(SystemExit, KeyboardInterrupt):
                self.loop.run_forever()


@cache
def loops(pid: int) -> tuple[LoopThread, LoopThread]:
    """A process's two loops. They outlive an engine, because a job's own clients are bound to them."""
    return LoopThread("redraft-passes"), LoopThread("redraft-keeper")


class Engine:
    """A worker process's passes and its keeper, from its start to its drain.

    Unless it `owns_the_process`, stuck code does not make it exit.
    """

    def __init__(
        self,
        jobs: Mapping[str, Job[Any, Any]],
        settings: Settings,
        address: Address,
        *,
        name: str,
        concurrency: int,
        queues: Callable[[], list[str]],
        on_error: Callable[[BaseException], None] = log_error,
        owns_the_process: bool = True,
    ) -> None:
        self.settings, self.concurrency, self.queues = settings, concurrency, queues
        self.stopping = False
        self._name = name
        self.main, self._beside = loops(os.getpid())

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
        self.passes = Passes(services)
        self.dispatcher = Dispatcher(services, self._gateway, queues)
        self._dispatching = asyncio.run_coroutine_threadsafe(self.dispatcher.run(), self.main.loop)
        self._guest = all(queue.startswith(PRIVATE_QUEUE) for queue in queues())
        self._keeper_store = self._beside.wait_for(open_store())
        self._keeper = Keeper(
            self._keeper_store,
            self.passes,
            self.dispatcher,
            self.main.loop,
            self._info,
            guest=self._guest,
            may_exit=owns_the_process,
        )
        self.kept = asyncio.run_coroutine_threadsafe(self._keep(), self._beside.loop)
        """Done once the fleet has been told of this worker's jobs."""

    def drain(self, grace: float, busy: Callable[[], bool]) -> None:
        """Let passes finish for `grace` seconds, then hand the rest back."""
        self.stopping = True
        deadline = time.monotonic() + grace
        last_turns = asyncio.run_coroutine_threadsafe(self.dispatcher.stop(grace), self.main.loop)
        while (busy() or not last_turns.done()) and time.monotonic() < deadline:
            time.sleep(0.02)
        try:
            self.main.wait_for(self.passes.hand_back(), _HAND_BACK_SECONDS)
            deadline = time.monotonic() + _HAND_BACK_SECONDS
            while busy() and time.monotonic() < deadline:
                time.sleep(0.02)
            self._beside.wait_for(self._keeper.stop(), 1)
            self.main.wait_for(self._gateway.close(), 1)
        except TimeoutError:
            log.warning("Could not hand everything back. The rest resumes when its leases run out.")

    async def _keep(self) -> None:
        await self._keeper.start()
        if not self._guest:
            await api.load_configured(self._keeper_store)

    def _info(self) -> WorkerInfo:
        return WorkerInfo(
            name=self._name,
            jobs=sorted(self.passes.services.jobs),
            queues=self.queues(),
            concurrency=self.concurrency,
            active=len(self.passes.running),
        )
