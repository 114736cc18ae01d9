"""Turns a claimed session into work, or says why it cannot be run."""

from __future__ import annotations

import random
from typing import Any

from redraft import telemetry
from redraft.context.journal import Journal
from redraft.context.work import Work
from redraft.errors import InvalidInput
from redraft.graph import quarantine
from redraft.graph.state import Pass, Worker
from redraft.jobs.job import Job
from redraft.session.change import Change
from redraft.session.fleet import job_names
from redraft.session.record import Record
from redraft.session.setbacks import Fenced
from redraft.session.status import Reason, Status
from redraft.store.leases import Claim


async def load(run: Pass, worker: Worker, claim: Claim) -> Change | None:
    """Fills `run.work`. Gives a change if the pass should end here."""
    record = claim.record
    try:
        job = worker.jobs.get(record.job)
        if job is None:
            return await _unknown_job(worker, record)
        work = run.work = _work(job, run, worker, claim)
        stored = record.json("input") if record.fields["input"] else None
        if work.progress.total != len(record.stored_attempts):
            raise ValueError("attempts are missing")
    except (ValueError, KeyError, TypeError):
        return Change(Status.FAILED, Reason.CORRUPT)
    if quarantine.convicted(record, work.policy.max_crashes):
        return _convicted(work)
    try:
        work.input = job.typed_input(stored, row="batch" in record.fields)
    except Exception as error:  # a validator of the job's own may raise anything
        if not record.status.final:
            origin = f"{record.fields['origin']}: " if "origin" in record.fields else ""
            cause = error if isinstance(error, InvalidInput) else f"{type(error).__name__}: {error}"
            return Change(Status.FAILED, Reason.INVALID_INPUT, error=f"{origin}{cause}")
        work.input = stored  # post steps run for this failure too, and get the input as JSON
    if work.progress.age >= work.policy.max_age and not record.status.final:
        return Change(Status.EXPIRED, Reason.MAX_AGE)
    if not quarantine.suspected(record, work.policy.max_crashes):
        await worker.quarantine.admit(run)
    elif worker.quarantine.occupied:
        return Change(Status.WAITING, Reason.CRASH, line=quarantine.LINE)
    else:
        isolation = await worker.quarantine.isolate(run, record)
        try:
            await work.journal.save(fields={"alone": isolation})
        except Fenced as fenced:
            run.interrupt(fenced)
    attributes = {
        "redraft.job": run.job,
        "redraft.session_id": record.id,
        "redraft.attempt": work.progress.total + 1,
    }
    run.span = telemetry.start_pass_span(run.job, record.fields.get("trace"), attributes)
    run.start_clock()
    return None


def _work(job: Job[Any, Any], run: Pass, worker: Worker, claim: Claim) -> Work:
    record, progress, leases = claim.record, claim.record.progress, worker.store.leases
    return Work(
        job=job,
        record=record,
        policy=record.policy or job.policy.merged(record.json("overrides") or {}),
        progress=progress.but(unknown_since=None) if progress.unknown_since else progress,
        plan=record.plan,
        journal=Journal(leases, run.lease, claim.journal, worker.settings.max_bytes),
        settings=worker.settings,
        models=worker.models,
        prices=worker.prices,
        congestion=worker.congestion,
        leases=leases,
        lease=run.lease,
    )


def _convicted(work: Work) -> Change:
    cause = f"Its worker died {quarantine.crashes(work.record)} times in a row while running it."
    if not work.record.status.final:
        return Change(Status.FAILED, Reason.MAX_CRASHES, error=cause)
    unfinished = [s.name for s in work.job.flow.phase("post") if s.key not in work.journal]
    errors = dict.fromkeys(unfinished, cause) | work.progress.post_errors
    return Change(work.record.status, progress=work.progress.but(post_errors=errors))


async def _unknown_job(worker: Worker, record: Record) -> Change:
    """It waits for a worker that knows the job. If none is alive, only for a grace period."""
    if record.fields.get("wrapping") == "maybe":
        return Change(record.status)
    known = {
        *worker.jobs,
        *(job for each in await worker.store.fleet.workers() for job in each.jobs),
    }
    if record.job in known:
        return Change(Status.WAITING, Reason.UNKNOWN_JOB, delay=random.uniform(0.1, 0.5))
    error = f"No worker knows the job '{record.job}'. Workers know: {job_names(known)}."
    progress = record.progress
    since, grace = progress.unknown_since or record.now, worker.settings.unknown_job_seconds
    if record.now - since >= grace:
        return Change(Status.FAILED, Reason.UNKNOWN_JOB, error=error)
    delay = min(max(0.5, (record.now - since) / 4), 5, since + grace - record.now)
    progress = progress.but(unknown_since=since)
    return Change(Status.WAITING, Reason.UNKNOWN_JOB, progress, delay=delay, error=error)
