"""The loop that takes messages from Redis, as many as a worker has room for."""

from __future__ import annotations

import asyncio
import logging
from collections import Counter
from collections.abc import Callable, Coroutine, Mapping
from contextlib import suppress
from typing import Any

from redraft.storage.redis.queues import MOST_PER_TAKE, run_of
from redraft.worker.runs import Runs

log = logging.getLogger("redraft.worker")
_POLL_SECONDS = 0.05

Limits = Mapping[str, int | None]
"""The queues to serve, each with its own limit on runs at once. Those with None share the worker's."""


class Intake:
    """Starts a run for each message.

    When idle, a worker that `blocks` waits in Redis. One in a caller's process polls instead, because
    its queues change with each call, and it must stop at once.
    """

    def __init__(
        self, runs: Runs, concurrency: int, limits: Callable[[], Limits], *, blocks: bool
    ) -> None:
        self.stopping = False
        self.changed = asyncio.Event()
        """Set it to have the loop look for room at once."""
        self._runs, self._concurrency, self._limits = runs, concurrency, limits
        self._blocks = blocks
        self._queues = runs.services.store.queues
        self._tasks: set[asyncio.Task[Any]] = set()
        self._running = Counter[str]()
        self._is_taking = False

    @property
    def busy(self) -> bool:
        """Whether a task is running, or messages are still being taken."""
        return self._is_taking or bool(self._tasks)

    async def run(self, deliver: Callable[[str], None] | None) -> None:
        """Take messages until `stopping`. With `deliver`, that gets each one, and calls `start`."""
        self._is_taking = True
        while not self.stopping:
            self.changed.clear()
            try:
                if await self._take(deliver):
                    continue
            except Exception:
                log.exception("Could not take messages from the queue.")
                await asyncio.sleep(1)
            with suppress(TimeoutError):
                async with asyncio.timeout(_POLL_SECONDS):
                    await self.changed.wait()
        self._is_taking = False

    def start(self, work: Coroutine[Any, Any, Any], group: str = "") -> asyncio.Task[Any]:
        """Run a task, which counts against its group's limit until it ends."""

        def ended(task: asyncio.Task[Any]) -> None:
            self._tasks.remove(task)
            self._running[group] -= 1
            self.changed.set()

        task = asyncio.create_task(work)
        self._tasks.add(task)
        self._running[group] += 1
        task.add_done_callback(ended)
        return task

    async def _take(self, deliver: Callable[[str], None] | None) -> bool:
        """Says whether to look again at once."""
        if not self._runs.services.quarantine.open.is_set():
            return False
        limits = self._limits()
        groups = {queue: ([queue], most) for queue, most in limits.items() if most}
        groups[""] = ([queue for queue in limits if queue not in groups], self._concurrency)
        again = False
        for group, (queues, most) in groups.items():
            room = min(most - self._running[group], MOST_PER_TAKE)
            if room <= 0 or not queues:
                continue
            messages = await self._queues.take(queues, room)
            if self._blocks and not messages:
                messages = await self._queues.wait(queues)
            if messages or self._blocks:
                again = True
            for message in messages:
                if deliver:
                    deliver(message)
                else:
                    self.start(self._runs.run(*run_of(message)), group)
        return again
