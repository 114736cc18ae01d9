"""Carries schedules out.

Each tick is a session of a built-in job, and its id comes from the schedule's name and the tick's
time. So it starts once however many workers see it come due, and survives crashes like any other.
"""

from __future__ import annotations

import logging
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from redraft.client.requests import submission
from redraft.client.synchronous import Client
from redraft.context.context import Context
from redraft.errors import Conflict, InvalidInput, NotFound, Unavailable
from redraft.jobs.job import Job
from redraft.session.limits import MAX_SECONDS
from redraft.session.policy import Policy
from redraft.session.record import moment
from redraft.session.schedule import LATE, Schedule, read_schedules
from redraft.session.setbacks import Fail, RetryLater
from redraft.store.store import Store
from redraft.tables.files import read_rows

log = logging.getLogger("redraft.schedules")

TICK_JOB = "redraft.schedule"


class Tick(BaseModel):
    schedule: Schedule
    time: float


async def put(store: Store, schedule: Schedule) -> None:
    now, _ = await store.schedules.read()
    definition = schedule.model_dump_json(exclude_defaults=True)
    await store.schedules.put(schedule.name, definition, schedule.tick_after(now))


async def load(store: Store, path: Path) -> list[Schedule]:
    """Make the stored schedules agree with the file. Those added by command are left alone."""
    schedules = read_schedules(path)
    for schedule in schedules:
        await put(store, schedule)
    _, stored = await store.schedules.read()
    for name in stored.keys() - {schedule.name for schedule in schedules}:
        if Schedule.model_validate_json(stored[name].definition).from_file:
            await store.schedules.remove(name)
    return schedules


async def load_configured(store: Store) -> None:
    if store.settings.schedules.is_file():
        try:
            await load(store, store.settings.schedules)
        except InvalidInput as error:
            log.error("%s The stored schedules stay as they were.", error)


async def fire(store: Store, name: str) -> None:
    """Start the tick that is due, and move on to the first one after now."""
    now, stored = await store.schedules.read()
    if name not in stored or stored[name].next_tick > now:
        return
    definition, time, last = stored[name]
    schedule = Schedule.model_validate_json(definition)
    if await _still_going(store, last):
        log.warning("Schedule %s skips a tick: its last run is still going.", name)
    elif schedule.missed == "skip" and now - time > LATE.total_seconds():
        log.warning("Schedule %s skips the ticks that it missed.", name)
    else:
        last = await _submit(store, schedule, time)
    await store.schedules.advance(name, time, schedule.tick_after(now), last)


async def fire_now(store: Store, name: str) -> str:
    now, stored = await store.schedules.read()
    if name not in stored:
        raise NotFound(f"There is no schedule {name!r}.")
    definition, next_tick, last = stored[name]
    if await _still_going(store, last):
        raise Conflict(f"The last run of {name!r} is still going: session {last}.")
    last = await _submit(store, Schedule.model_validate_json(definition), now)
    await store.schedules.advance(name, next_tick, next_tick, last)
    return last


async def _still_going(store: Store, session_id: str | None) -> bool:
    runs = await store.sessions.read_many([session_id] if session_id else [])
    return any(not run.settled for run in runs)


async def _submit(store: Store, schedule: Schedule, time: float) -> str:
    tick = Tick(schedule=schedule, time=time).model_dump(mode="json", exclude_defaults=True)
    key = f"{schedule.name}@{moment(time):%Y-%m-%dT%H:%M:%SZ}"
    new = submission(store.settings, TICK_JOB, tick, {"key": key, "queue": schedule.queue})
    with suppress(Conflict):  # this tick has run, under an earlier definition of the schedule
        await store.sessions.submit(new)
    return new.id


def tick_job() -> Job[Tick, dict[str, Any]]:
    policy = Policy(max_attempts=1, timeout=6 * 3600, max_age=MAX_SECONDS)
    return Job(_run_tick, name=TICK_JOB, policy=policy)


def _run_tick(tick: Tick, ctx: Context) -> dict[str, Any]:
    schedule = tick.schedule
    try:
        with Client(settings=ctx._work.settings) as client:
            # A step of its own: a crash in the middle of the submit must not renew it again.
            _: Any = ctx.step("renew", _renew_budget, client, schedule, once=True)
            name: Any = ctx.step("start", _start, client, schedule, once=True)
            batch = client.batch(name)
            if not (status := batch.status()).settled:
                raise RetryLater(
                    f"The batch has {status.active:,} rows to go.", min(10, 1 + status.active / 100)
                )
            if out := schedule.out_at(tick.time):
                batch.export(out)
    except Unavailable as error:
        raise RetryLater(str(error)) from None
    except (InvalidInput, NotFound) as error:
        raise Fail(str(error)) from None
    if status.state == "paused":
        raise Fail(
            f"The batch paused ({status.reason}) with {status.active:,} rows to go. {status.message or ''}"
        )
    return {
        "batch": name,
        "out": out,
        "rows": {key: rows for key, rows in status.counts.items() if rows},
    }


def _renew_budget(client: Client, schedule: Schedule) -> None:
    batch = client.batch(
        schedule.reprocess or schedule.batch or os.path.realpath(schedule.file or "")
    )
    with suppress(NotFound):
        batch.resume(
            budget_tokens=schedule.budget_tokens,
            budget_cost=schedule.budget_cost,
            renew_budget=True,
        )


def _start(client: Client, schedule: Schedule) -> str:
    terms: dict[str, Any] = {
        "policy": schedule.policy,
        "budget_tokens": schedule.budget_tokens,
        "budget_cost": schedule.budget_cost,
        "deadline": schedule.deadline,
    }
    if schedule.reprocess:
        batch = client.batch(schedule.reprocess)
        batch.reprocess(status=schedule.status, below=schedule.below, **terms)
        return batch.name
    assert schedule.file is not None
    rows = read_rows(
        schedule.file,
        prompt=schedule.prompt,
        defaults=schedule.checks,
        require=[schedule.key] if schedule.key else [],
        sheet=schedule.sheet,
        delimiter=schedule.delimiter,
        encoding=schedule.encoding,
    )
    return client.submit_batch(
        schedule.job,
        rows,
        name=schedule.batch,
        key=schedule.key or "id",
        queue=schedule.queue,
        breaker=schedule.breaker,
        **terms,
    ).name
