"""Takes turns at the owners of deferred calls: collects their provider batches, and sends new ones."""

from __future__ import annotations

import asyncio
import itertools
import logging
from collections.abc import Callable, Sequence
from contextlib import suppress

from redraft.core.ids import random_id
from redraft.core.interruptions import Fenced
from redraft.delivery.polling import Observer, Polling, collect, send
from redraft.delivery.store import OutboxLease, OutboxStore
from redraft.engine.services import Services
from redraft.llm.gateway import Gateway

log = logging.getLogger("redraft.worker")

_MOST_TURNS = 8
_LOOK_SECONDS, _LEAST_SECONDS, _AFTER_AN_ERROR = 0.5, 0.1, 5.0


class Dispatcher:
    """One process's part in batch delivery. Any worker that serves an owner's queue may take a turn."""

    def __init__(
        self, services: Services, gateway: Gateway, queues: Callable[[], Sequence[str]]
    ) -> None:
        self.turns: dict[asyncio.Task[None], OutboxLease] = {}
        """Those under way. The heartbeat thread renews them."""
        self.observer: Observer = lambda sent, owner, ending: None
        self._services, self._gateway, self._queues = services, gateway, queues
        self._id, self._numbers = random_id(6), itertools.count(1)
        self._stopping, self._any_owner = asyncio.Event(), False

    async def run(self) -> None:
        """Take turns until `stop`."""
        while not self._stopping.is_set():
            try:
                rest = await self._begin() if self._queues() else None
            except Exception:
                log.exception("Could not look for deferred calls.")
                rest = None
            wait = max(_LEAST_SECONDS, min(rest or _LOOK_SECONDS, _LOOK_SECONDS))
            with suppress(TimeoutError):
                async with asyncio.timeout(wait):
                    await self._stopping.wait()

    async def step(self) -> tuple[bool, float | None]:
        """Take each turn that is due, to its end. Gives whether any was, and the time until the next."""
        rest = await self._begin()
        ended = await asyncio.gather(*self.turns)
        return bool(ended), rest

    async def stop(self, grace: float) -> None:
        """Let turns end for `grace` seconds. A last look passes on a cancel that has just come."""
        self._stopping.set()
        with suppress(TimeoutError):
            async with asyncio.timeout(grace):
                await asyncio.gather(*self.turns)
                if self._any_owner:
                    await self.step()

    async def _begin(self) -> float | None:
        token, room = f"{self._id}:{next(self._numbers)}", _MOST_TURNS - len(self.turns)
        turns, rest = await self._services.store.of(OutboxStore).claim(self._queues(), token, room)
        self._any_owner = rest is not None
        for turn in turns:
            task = asyncio.create_task(self._take(turn))
            self.turns[task] = turn
            task.add_done_callback(self.turns.pop)
        return rest

    async def _take(self, turn: OutboxLease) -> None:
        polling, rest = Polling(self._services, self._gateway, turn, self.observer), 0.0
        try:
            for sent in [*turn.state.sent.values()]:
                await collect(polling, sent)
            rest = polling.rest(await send(polling))
        except Fenced:
            pass
        except Exception:
            log.exception("The deferred calls of %s could not be polled.", turn.owner)
            rest = _AFTER_AN_ERROR
        finally:
            await self._services.store.of(OutboxStore).release(turn, rest)
