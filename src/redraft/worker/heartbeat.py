"""A worker's background duties. They have a thread of their own, so no job can hold them up."""

from __future__ import annotations

import asyncio
import faulthandler
import logging
import os
import signal
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial

from redraft.batches.feeding import feed, needs_the_database, serve_due_batch
from redraft.core.errors import RedraftError, Unavailable
from redraft.core.fleet import WorkerInfo
from redraft.delivery.dispatcher import Dispatcher
from redraft.delivery.store import OutboxStore
from redraft.jobs.functions import threads
from redraft.jobs.job import described
from redraft.schedules import api
from redraft.storage.redis.leases import DueWork
from redraft.storage.store import Store
from redraft.worker.run import lingering
from redraft.worker.runs import Runs

log = logging.getLogger("redraft.worker")

Duty = Callable[[], Awaitable[float]]

DUE_SECONDS = 0.2
STUCK_EXIT_CODE = 75
_DESCRIBE_EVERY = 10
_POLL_SECONDS = 0.05
_EXPIRE_SECONDS = 2
_LAST_HAND_OVER_SECONDS = 3
_STANDARD_ERROR = 2

# A forked child has no such thread, and would wait for it when it exits.
os.register_at_fork(before=faulthandler.cancel_dump_traceback_later)


class Heartbeat:
    """Does what is due, renews leases, hands results over, sends the heartbeat and watches for stuck code."""

    def __init__(
        self,
        store: Store,
        runs: Runs,
        dispatcher: Dispatcher,
        run_loop: asyncio.AbstractEventLoop,
        describe: Callable[[], WorkerInfo],
        *,
        guest: bool,
        may_exit: bool,
    ) -> None:
        self._store, self._runs, self._run_loop = store, runs, run_loop
        self._dispatcher, self._describe, self._guest = dispatcher, describe, guest
        self._settings, self._may_exit = store.settings, may_exit
        self._beats = 0
        self._abandoned_at: dict[object, float] = {}
        self._recycling = False
        self._has_unsaved, self._problem = False, ""
        self._due_batches: dict[str, dict[str, str]] = {}
        self._serving: dict[str, asyncio.Task[None]] = {}
        self._duties: list[asyncio.Task[None]] = []

    async def start(self) -> None:
        """Announce the worker, and start every duty."""
        await self._heartbeat()
        duties: list[Duty] = [
            self._run_due,
            self._renew,
            self._heartbeat,
            self._serve_due_batches,
            self._with_database(self._hand_over),
            self._with_database(self._expire),
        ]
        if self._may_exit:
            duties.append(self._watch_for_stuck_code)
        self._duties = [asyncio.create_task(_repeat(duty)) for duty in duties]

    async def stop(self) -> None:
        """End the duties, and tell the fleet that this worker has gone."""
        for duty in [*self._duties, *self._serving.values()]:
            duty.cancel()
        if self._may_exit:
            faulthandler.cancel_dump_traceback_later()
        await self._store.fleet.announce(self._runs.id, None)
        with suppress(RedraftError, TimeoutError):
            async with asyncio.timeout(_LAST_HAND_OVER_SECONDS):
                if self._store.link.address.is_in_memory:
                    await self._store.sessions.copy_open()
                await self._store.sql.hand_over()
        await self._store.close()

    async def _run_due(self) -> float:
        work = await run_due(self._store, self._runs.id)
        self._fence(work.fenced)
        self._has_unsaved = work.has_unsaved
        self._due_batches |= {id: b for id, b in work.batches.items() if needs_the_database(b)}
        for subject, problem in work.errors.items():
            log.error(
                "The %s is due but cannot move on, and will be tried again: %s", subject, problem
            )
        for name in work.schedules:
            try:
                await api.fire(self._store, name)
            except (Unavailable, ValueError) as error:
                log.error("Schedule %s cannot start, and will be tried again: %s", name, error)
        return DUE_SECONDS if work.next_due is None else min(DUE_SECONDS, work.next_due + 0.002)

    def _with_database(self, duty: Duty) -> Duty:
        """The duty, with a database error logged once, and stored for operators to see."""

        async def guarded() -> float:
            try:
                return await duty()
            except RedraftError as error:
                if str(error) != self._problem:
                    log.warning("%s Results stay in Redis meanwhile.", error)
                self._problem = str(error)
                await self._store.sql.note_problem(error)
                return 1

        return guarded

    async def _hand_over(self) -> float:
        if self._has_unsaved or self._problem:
            self._has_unsaved = False
            await self._store.sql.hand_over(in_turn=True)
        if self._problem:
            await self._store.sql.check()
            log.warning("The database is back.")
            self._problem = ""
        return DUE_SECONDS

    async def _serve_due_batches(self) -> float:
        """Each batch has a task of its own, so that a long submit holds up no other batch."""
        for id in self._due_batches.keys() - self._serving.keys():
            serve = partial(self._serve_batch, id, self._due_batches.pop(id))
            self._serving[id] = asyncio.create_task(_do_once(self._with_database(serve)))
            self._serving[id].add_done_callback(partial(self._serving.pop, id))
        return _POLL_SECONDS

    async def _serve_batch(self, id: str, fields: dict[str, str]) -> float:
        await serve_due_batch(self._store, id, fields)
        return 0

    async def _expire(self) -> float:
        await self._store.sql.hand_over(in_turn=True)  # it notices a Redis that has lost writes
        await self._store.sessions.purge_expired()
        return _EXPIRE_SECONDS

    async def _renew(self) -> float:
        running = list(self._runs.running.values())
        claimed = {run.lease.token for run in running if run.claimed}
        lost = await self._store.leases.renew([run.lease for run in {*running, *lingering()}])
        self._fence(list(claimed.intersection(lost)))
        await asyncio.gather(
            *map(self._store.of(OutboxStore).renew, list(self._dispatcher.turns.values()))
        )
        return self._settings.lease_seconds / 4

    async def _heartbeat(self) -> float:
        jobs = None
        if self._beats % _DESCRIBE_EVERY == 0:  # again now and then, in case Redis lost them
            jobs = described(self._runs.services.jobs, self._settings)
        self._beats += 1
        await self._store.fleet.announce(self._runs.id, self._describe(), jobs, guest=self._guest)
        return self._settings.lease_seconds / 4

    async def _watch_for_stuck_code(self) -> float:
        """Python cannot stop a thread or a blocked loop, so the whole process has to go."""
        now, patience = time.monotonic(), self._settings.stuck_seconds
        # Code that holds the GIL stops this thread too. faulthandler's runs outside the interpreter:
        # unless we come back in time, it prints where each thread is, and ends the process.
        faulthandler.dump_traceback_later(
            max(patience, self._settings.lease_seconds) + 1, file=_STANDARD_ERROR, exit=True
        )
        for run in list(self._runs.running.values()):
            deadline = run.deadline
            if deadline and now > deadline + patience:
                log.critical(
                    "Session %s ignores its timeout. Exiting, to be restarted.", run.lease.id
                )
                os._exit(STUCK_EXIT_CODE)
        self._abandoned_at = {
            call: self._abandoned_at.get(call, now) for call in threads.abandoned.copy()
        }
        if not self._recycling and now > min(self._abandoned_at.values(), default=now) + patience:
            log.error("A plain function is stuck past its timeout. Draining, to be restarted.")
            self._recycling = True
            os.kill(os.getpid(), signal.SIGTERM)
        return 1

    def _fence(self, tokens: list[str]) -> None:
        if tokens:
            self._run_loop.call_soon_threadsafe(self._runs.fence, tokens)


async def _repeat(duty: Duty) -> None:
    while True:
        await _do_once(duty)


async def _do_once(duty: Duty) -> None:
    """A duty says how long to rest after each round. One that fails is logged."""
    try:
        rest = await duty()
    except Exception:
        log.exception("A background duty failed.")
        rest = 1
    await asyncio.sleep(rest)


async def run_due(store: Store, worker: str) -> DueWork:
    """Do whatever has come due, and feed the batches that have room."""
    work = await store.leases.run_due(worker)
    for id, fields in work.batches.items():
        if error := await feed(store, id, fields, work.now):
            work.errors[f"batch {id}"] = error
    return work
