"""The job that carries out one tick: submit or reprocess, wait for the batch, then export.

A tick is a session like any other, so it survives crashes and waits without holding a slot.
"""

from __future__ import annotations

import logging
from contextlib import suppress
from typing import Any

from redraft.builtin.jobs import BUILT_IN
from redraft.client.synchronous import Client
from redraft.core.errors import Conflict, InvalidInput, NotFound, Unavailable
from redraft.core.interruptions import Fail, RetryLater
from redraft.core.policy import Policy
from redraft.core.validation import MAX_SECONDS
from redraft.engine.context import Context
from redraft.files.rows import Table
from redraft.jobs.job import Job
from redraft.jobs.job_file import JobFile, read_job_file
from redraft.schedules.models import TICK_JOB, Schedule, Tick

log = logging.getLogger("redraft.schedules")


def tick_job() -> Job[Tick, dict[str, Any]]:
    """The internal job that every `App` has for its schedules."""
    policy = Policy(max_attempts=1, timeout=6 * 3600, max_age=MAX_SECONDS)
    return Job(_run_tick, name=TICK_JOB, policy=policy)


def _run_tick(tick: Tick, ctx: Context) -> dict[str, Any]:
    schedule = tick.schedule
    try:
        with Client(settings=ctx.settings) as client:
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
    except (InvalidInput, NotFound, Conflict) as error:
        raise Fail(str(error)) from None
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
        batch = client.batch_for(schedule.job, _job_and_rows(schedule)[1])
    with suppress(NotFound):
        if batch.status().paused_by_operator:
            raise Fail("An operator has paused the batch, so this run left it alone. Resume it.")
        if schedule.file:  # one that cannot be read must not set yesterday's rows going
            next(iter(_job_and_rows(schedule)[1]), None)
        batch.resume(
            budget_tokens=schedule.budget_tokens,
            budget_cost=schedule.budget_cost,
            renew_budget=True,
        )


def _start(client: Client, schedule: Schedule) -> str:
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
    job, rows = _job_and_rows(schedule)
    options = schedule.batch_options() | {"policy": job.policy}
    batch = client.submit_batch(BUILT_IN.get(schedule.job, schedule.job), rows, **options)
    for note in batch.submitted.notes:
        log.warning("Schedule %s: %s", schedule.name, note)
    return batch.name


def _job_and_rows(schedule: Schedule) -> tuple[JobFile, Table]:
    job = read_job_file(schedule.job_file) if schedule.job_file else JobFile()
    job = job.under(schedule.prompt, schedule.checks, schedule.policy, schedule.images)
    return job, job.rows(
        schedule.file,
        schedule.job,
        require=[schedule.key] if schedule.key else [],
        sheet=schedule.sheet,
        delimiter=schedule.delimiter,
        encoding=schedule.encoding,
    )
