"""The runs that are under way in one process, and the leases that they hold."""

from __future__ import annotations

import asyncio
import itertools
import logging
from collections.abc import Iterable

from redraft.core.ids import random_id
from redraft.core.interruptions import Fail, Fenced, GiveWay
from redraft.storage.redis.leases import Lease
from redraft.worker.graph import run_session
from redraft.worker.logs import current_run
from redraft.worker.run import Run, RunOutcome, WorkerServices

log = logging.getLogger("redraft.pass")


def log_error(error: BaseException) -> None:
    """Log an exception that a job raised."""
    if isinstance(error, Fail):  # on purpose, so a traceback would say nothing
        log.warning("The session fails: %s", error)
    else:
        log.warning("The job raised %s.", type(error).__name__, exc_info=error)


class Runs:
    """Starts each run of this process, and can stop any of them."""

    def __init__(self, services: WorkerServices) -> None:
        self.services = services
        self.id = random_id(6)
        self.running: dict[str, Run] = {}
        """By token. The heartbeat thread reads it too."""
        self._numbers = itertools.count(1)
        self._handing_back = False

    async def run(self, job: str, session_id: str, seq: int) -> RunOutcome:
        """Carry out the run that a message asks for."""
        # Listed before the claim is sent, so the lease is renewed even if a job blocks the loop
        # before the reply is read.
        run = Run(job, Lease(session_id, f"{self.id}:{next(self._numbers)}"), seq)
        self.running[run.lease.token] = run
        current_run.set(run)
        if self._handing_back:
            run.interrupt(GiveWay())
        try:
            outcome = await run_session(run, self.services)
        except Exception as error:
            log.exception("The run broke down. Its lease will run out, and it will run again.")
            outcome = RunOutcome(f"internal error: {type(error).__name__}", raised=True)
        finally:
            del self.running[run.lease.token]
        log.info("%s", outcome.summary)
        return outcome

    def fence(self, tokens: Iterable[str]) -> None:
        """Stop the runs whose leases have been taken away."""
        for token in tokens:
            if run := self.running.get(token):
                run.interrupt(Fenced())

    async def hand_back(self) -> None:
        """Every run gives its session back to the queue, with no crash or error counted."""
        self._handing_back = True
        for run in self.running.values():
            run.interrupt(GiveWay())
        while self.running:
            await asyncio.sleep(0.01)
