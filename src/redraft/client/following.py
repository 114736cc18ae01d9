"""Waits for a batch, and shows it meanwhile."""

from __future__ import annotations

import asyncio
import math
import time
from collections.abc import Callable

from redraft.batches.models import NO_DISK, BatchStatus
from redraft.client.asynchronous import AsyncClient
from redraft.client.batches import AsyncBatch
from redraft.core.errors import NeedsRepair, Unavailable
from redraft.reports.progress import ProgressDisplay

_POLL_SECONDS = 0.1


async def follow(
    client: AsyncClient,
    batch: AsyncBatch,
    *,
    shown: bool = True,
    deadline: float = math.inf,
    patience: float = math.inf,
    each_turn: Callable[[], None] = lambda: None,
) -> BatchStatus | None:
    """The batch's status once it has settled, or None at the `deadline`, on the monotonic clock.

    Raises `NeedsRepair` once Redis has been unable to save or to start for `patience` seconds.
    """
    worked_at = time.monotonic()
    with ProgressDisplay(shown) as progress:
        while True:
            problem = None
            try:
                status = await batch.status()
                progress.show(status)
                if status.settled:
                    return status
                if progress.wants_a_reason:
                    progress.explain(status, (await client.overview()).workers)
                if status.waiting_for == NO_DISK:
                    problem = NO_DISK
            except Unavailable as error:
                progress.say_why(str(error))
                if isinstance(error, NeedsRepair):
                    problem = str(error)
            now = time.monotonic()
            if not problem:
                worked_at = now
            elif now - worked_at > patience:
                raise NeedsRepair(f"{problem} Then run the same command again.")
            if now > deadline:
                return None
            each_turn()
            await asyncio.sleep(_POLL_SECONDS)
