"""What a run does when the job's code has changed since its session was submitted, or last ran."""

from __future__ import annotations

from redraft.batches.store import BatchStore
from redraft.core.change import Change, Finish, Timer, Update, Wait
from redraft.core.fleet import PRIVATE_QUEUE
from redraft.core.status import Reason, Status
from redraft.engine.services import Services
from redraft.engine.state import SessionState

_SHORTEST_WAIT, _LONGEST_WAIT = 0.5, 30


async def for_an_unfit_input(services: Services, session: SessionState) -> Change:
    """A bad input fails. One that another version of the job may take waits, for as long as need be."""
    record = session.record
    error = services.settings.redact(str(session.unfit))
    if record.origin:
        error = f"{record.origin}: {error}"
    if not await _may_fit_another_version(services, session):
        return Change(Finish(Status.FAILED, Reason.INVALID_INPUT), error=error)
    age = record.now - record.created_at.timestamp() if record.created_at else 0
    timer = Timer(min(max(_SHORTEST_WAIT, age / 4), _LONGEST_WAIT))
    return Change(Wait(Reason.UNFIT_INPUT, timer), error=error, fits=False)


async def _may_fit_another_version(services: Services, session: SessionState) -> bool:
    record, fleet = session.record, services.store.fleet
    queue = str(record.queue)
    submitted = record.created_at.timestamp() if record.created_at else 0
    if record.batch:  # each submit holds all of its rows to the job as that then is
        batch = await services.store.of(BatchStore).fields(record.batch)
        queue, submitted = batch.get("queue", queue), int(batch.get("epoch", 0)) / 1e6
    if queue.startswith(PRIVATE_QUEUE):  # no other worker will come, and its caller is waiting
        return False
    if not record.batch and (record.fits or record.policy):
        return True
    own = session.job.spec(services.settings).input_type
    _, workers = await fleet.specs(record.job, queue)
    if any(each.spec.input_type != own for each in workers):
        return True
    return await fleet.input_changed_at(record.job) > submitted


def has_other_gates(session: SessionState) -> bool:
    """Whether its drafts were held to other gates than this version's, so that none may pass as it is."""
    if session.progress.gates is None:
        return False
    try:
        if session.progress.gates == session.scoring.gates_id:
            return False
    except Exception:  # the attempt reports checks that cannot be made
        return False
    made = session.record.made
    if not (made and made.rules):
        return True
    # A rerun may have held a row to them already.
    gates = [each for each in session.scoring.scorers if each.gate]
    rules = session.scoring.rule_ids_of(gates, made.judge)
    return not {*rules} <= {*made.rules} or any(made.lacks(each.code) for each in gates)


def version_update(session: SessionState) -> Update:
    """A result names the version that last worked on it."""
    record, version = session.record, session.job.version
    if record.in_post_steps or record.rescore:
        return Update()
    return Update(
        job_version=version if version != record.job_version else None,
        fits=True if record.fits == "no" and not session.unfit else None,
    )
