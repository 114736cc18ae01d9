"""Loads a claimed session for its pass, or says why it cannot be run."""

from __future__ import annotations

import random

from redraft import telemetry
from redraft.context.state import SessionState
from redraft.errors import InvalidInput
from redraft.graph import quarantine
from redraft.graph.state import Pass, WorkerServices
from redraft.session.change import Change, Finish, Timer, Update, Wait, WaitInLine, Wipe
from redraft.session.fleet import job_names
from redraft.session.record import Record
from redraft.session.setbacks import Fenced
from redraft.session.status import Reason, Status
from redraft.store.leases import Claim


async def load(run: Pass, services: WorkerServices, claim: Claim) -> Change | None:
    """Fill `run.session` and start the pass's clock. Gives a change if the pass should end here."""
    record = claim.record
    try:
        job = services.jobs.get(record.job)
        if job is None:
            return await _unknown_job(services, record)
        session = run.session = SessionState(services, job, run.lease, claim)
    except (ValueError, KeyError, TypeError):
        return Change(Finish(Status.FAILED, Reason.CORRUPT))
    if quarantine.convicted(record, session.policy.max_crashes):
        return _convicted(session)
    try:
        session.type_input()
    except Exception as error:
        # Post steps run for this failure too, and get the input as JSON.
        if not record.status.final:
            origin = f"{record.origin}: " if record.origin else ""
            cause = error if isinstance(error, InvalidInput) else f"{type(error).__name__}: {error}"
            return Change(Finish(Status.FAILED, Reason.INVALID_INPUT), error=f"{origin}{cause}")
    if session.progress.age >= session.policy.max_age and not record.status.final:
        return Change(Finish(Status.EXPIRED, Reason.MAX_AGE))
    if not quarantine.suspected(record, session.policy.max_crashes):
        await services.quarantine.admit(run)
    elif not services.quarantine.has_room_for(record):
        return Change(WaitInLine(Reason.CRASH, quarantine.LINE))
    else:
        isolation = await services.quarantine.isolate(run, record)
        try:
            await session.journal.save(Update(isolation=isolation))
        except Fenced as fenced:
            run.interrupt(fenced)
    attributes = {
        "redraft.job": run.job,
        "redraft.session_id": record.id,
        "redraft.attempt": session.progress.total + 1,
    }
    run.span = telemetry.start_pass_span(run.job, record.traceparent, attributes)
    run.start_clock()
    return None


def _convicted(session: SessionState) -> Change:
    record, progress = session.record, session.progress
    cause = f"Its worker died {record.crashes} times in a row while running it."
    if not record.status.final:
        return Change(Finish(Status.FAILED, Reason.MAX_CRASHES), error=cause)
    unfinished = [s.name for s in session.job.flow.phase("post") if s.key not in session.journal]
    errors = dict.fromkeys(unfinished, cause) | progress.post_errors
    return Change(Wipe(record.status), progress=progress.replace(post_errors=errors))


async def _unknown_job(services: WorkerServices, record: Record) -> Change:
    """It waits for a worker that knows the job. If none is alive, only for a grace period."""
    if record.post_steps_unknown:
        return Change(Wipe(record.status))
    workers = await services.store.fleet.workers()
    known = {*services.jobs, *(job for worker in workers for job in worker.jobs)}
    if record.job in known:
        return Change(Wait(Reason.UNKNOWN_JOB, Timer(random.uniform(0.1, 0.5))))
    error = f"No worker knows the job '{record.job}'. Workers know: {job_names(known)}."
    since = record.progress.unknown_since or record.now
    grace = services.settings.unknown_job_seconds
    if record.now - since >= grace:
        return Change(Finish(Status.FAILED, Reason.UNKNOWN_JOB), error=error)
    delay = min(max(0.5, (record.now - since) / 4), 5, since + grace - record.now)
    progress = record.progress.replace(unknown_since=since)
    return Change(Wait(Reason.UNKNOWN_JOB, Timer(delay)), progress=progress, error=error)
