"""The job that carries out one tick: submit or reprocess, wait for the end, then export.

A tick is a session like any other, so it survives crashes and waits without holding a slot.
"""

from __future__ import annotations

import asyncio
import inspect
import logging
import pkgutil
from collections.abc import AsyncIterator, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

from redraft.client.synchronous import Client
from redraft.core.errors import Conflict, InvalidInput, NotFound, Unavailable
from redraft.core.interruptions import Fail, RetryLater
from redraft.core.policy import Policy
from redraft.core.record import moment
from redraft.core.status import INTERRUPTED
from redraft.core.validation import MAX_SECONDS
from redraft.engine.context import Context
from redraft.jobs.functions import event_loop
from redraft.jobs.job import Job
from redraft.jobs.job_file import JobFile, read_job_file
from redraft.jobs.requests import AnyJob
from redraft.schedules.models import TICK_JOB, Schedule, Tick

log = logging.getLogger("redraft.schedules")


def tick_job(jobs: Mapping[str, Job[Any, Any]]) -> Job[Tick, dict[str, Any]]:
    """The internal job that every `App` has for its schedules. `jobs` are that app's."""

    def run_tick(tick: Tick, ctx: Context) -> dict[str, Any]:
        try:
            with Client(settings=ctx.settings, jobs=jobs.values()) as client:
                job = jobs.get(tick.schedule.job, tick.schedule.job)
                if tick.schedule.input is None:
                    return _run_batch(client, job, tick, ctx)
                return _run_session(client, job, tick, ctx)
        except Unavailable as error:
            raise RetryLater(str(error)) from None
        except (InvalidInput, NotFound, Conflict) as error:
            raise Fail(str(error)) from None

    policy = Policy(max_attempts=1, timeout=6 * 3600, max_age=MAX_SECONDS)
    return Job(run_tick, name=TICK_JOB, policy=policy)


def _run_session(client: Client, job: AnyJob, tick: Tick, ctx: Context) -> dict[str, Any]:
    schedule = tick.schedule

    def submit() -> str:
        given, input = _job_file(schedule), schedule.input
        if given.prompt or given.defaults:
            row = given.row(input)
            if row.error:
                raise Fail(f"The input does not fit the schedule's prompt: {row.error}")
            input = row.input
        key = f"{schedule.name}@{moment(tick.time):%Y-%m-%dT%H:%M:%SZ}"
        options: Any = {"policy": given.policy, "queue": schedule.queue, "tenant": schedule.tenant}
        target = given.path if given.stages and given.path else job
        return client.submit(target, input, key=key, **options).id

    id: Any = ctx.step("submit", submit, once=True)
    try:
        result = client.wait(id, timeout=0)
    except TimeoutError:
        raise RetryLater(f"Session {id} has yet to end.", 2) from None
    if result.status in INTERRUPTED:
        raise Fail(f"Session {id} ended {result.status}. {result.error or ''}".strip())
    return {"session_id": id, "rows": {result.status: 1}}


def _run_batch(client: Client, job: AnyJob, tick: Tick, ctx: Context) -> dict[str, Any]:
    schedule = tick.schedule
    # A step of its own: a crash in the middle of the submit must not renew it again.
    _: Any = ctx.step("renew", _renew_budget, client, schedule, once=True)
    name: Any = ctx.step("start", partial(_start, client, job, schedule), once=True)
    batch = client.batch(name)
    if not (status := batch.status()).settled:
        raise RetryLater(
            f"The batch has {status.active:,} rows to go.", min(10, 1 + status.active / 100)
        )
    if out := schedule.out_at(tick.time):
        batch.export(out)
    if status.state == "paused":
        raise Fail(
            f"The batch paused ({status.reason}) with {status.active:,} rows to go. {status.message or ''}"
        )
    counts = {key: rows for key, rows in status.counts.items() if rows}
    if status.standing in ("failed", "cancelled"):
        rows = ", ".join(f"{count:,} {each}" for each, count in counts.items())
        ended = "was cancelled" if status.standing == "cancelled" else "failed"
        raise Fail(
            f"The batch {ended}: {rows}. {status.message or status.last_error or ''}".strip()
        )
    return {"batch": name, "out": out, "rows": counts}


def _renew_budget(client: Client, schedule: Schedule) -> None:
    batch = client.batch(schedule.batch_name)
    if schedule.file and not schedule.batch:
        batch = client.batch_for(schedule.job, _rows(schedule), tenant=schedule.tenant)
    with suppress(NotFound):
        if batch.status().paused_by_operator:
            raise Fail("An operator has paused the batch, so this run left it alone. Resume it.")
        if schedule.file:  # one that cannot be read must not set yesterday's rows going
            next(iter(_rows(schedule)), None)
        batch.resume(
            budget_tokens=schedule.budget_tokens,
            budget_cost=schedule.budget_cost,
            renew_budget=True,
        )


def _start(client: Client, job: AnyJob, schedule: Schedule) -> str:
    if schedule.reprocess:
        batch = client.batch(schedule.reprocess)
        batch.reprocess(
            status=schedule.status,
            below=schedule.below,
            policy=schedule.policy,
            budget_tokens=schedule.budget_tokens,
            budget_cost=schedule.budget_cost,
            deadline=schedule.deadline,
        )
        return batch.name
    options = schedule.batch_options() | {"policy": _job_file(schedule).policy}
    batch = client.submit_batch(job, _rows(schedule), **options)
    for note in batch.submitted.notes:
        log.warning("Schedule %s: %s", schedule.name, note)
    return batch.name


def _job_file(schedule: Schedule) -> JobFile:
    job = read_job_file(schedule.job_file) if schedule.job_file else JobFile()
    return job.under(schedule.prompt, schedule.checks, schedule.policy, schedule.images)


def _rows(schedule: Schedule) -> Any:
    job = _job_file(schedule)
    if schedule.rows:
        rows = _call(schedule.rows)
        return job.rows(rows, schedule.job) if job.prompt or job.defaults or job.stages else rows
    return job.rows(
        schedule.file,
        schedule.job,
        require=[schedule.key] if schedule.key else [],
        sheet=schedule.sheet,
        delimiter=schedule.delimiter,
        encoding=schedule.encoding,
    )


def _call(name: str) -> Any:
    """What a function of the app gives. An async one runs on the worker's loop, as a job's would."""
    try:
        function = pkgutil.resolve_name(name)
    except (ImportError, AttributeError) as error:
        raise Fail(f"The schedule's rows, {name}, cannot be found: {error}") from None
    rows, loop = function(), event_loop.get()
    if inspect.isasyncgen(rows):
        rows = _gathered(rows)
    if inspect.iscoroutine(rows):
        return asyncio.run_coroutine_threadsafe(rows, loop).result()
    return rows


async def _gathered(rows: AsyncIterator[Any]) -> list[Any]:
    return [row async for row in rows]
