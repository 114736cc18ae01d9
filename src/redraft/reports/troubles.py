"""What needs an operator, each thing with its next step."""

from __future__ import annotations

import asyncio
import shlex
from collections.abc import Iterator, Sequence
from typing import Literal

from redraft.batches.models import BatchStatus, batch_id, distinct_names, short_name
from redraft.batches.queries import invalid_rows
from redraft.batches.store import BatchStore
from redraft.core.fleet import DEFAULT_QUEUE, PRIVATE_QUEUE
from redraft.core.post_steps import Delivery
from redraft.core.result import Result, result_of
from redraft.core.status import INTERRUPTED, Reason, Status
from redraft.core.text import counted
from redraft.core.validation import Frozen
from redraft.reports.overview import Overview, QueueInfo, read_overview
from redraft.schedules.api import AsyncSchedules
from redraft.schedules.models import ScheduleStatus
from redraft.schedules.store import ScheduleStore
from redraft.storage.connection import Connection

Action = Literal["resume", "raise_budget", "pause", "rerun", "run_schedule", "redeliver"]

FAULTS_OF_A_BATCH = {
    Reason.BAD_KEY: (
        "the provider refused the API key or the account",
        "Put the workers' key right, and restart them.",
    ),
    Reason.QUOTA: (
        "the provider's account is out of credit",
        "Add credit, or raise the account's limit.",
    ),
    Reason.BAD_MODEL: ("the provider does not know the model", "Put the model's name right."),
    Reason.NO_PRICE: (
        "its model has no price",
        "Set the price in REDRAFT_PRICES, and restart the workers.",
    ),
    Reason.OUTPUT_LIMIT: (
        "the model runs out of output tokens",
        "Raise REDRAFT_MAX_OUTPUT_TOKENS, and restart the workers.",
    ),
    Reason.BREAKER: ("its first rows show that it would waste its money", "Put the cause right."),
}
"""The reasons for which a batch pauses itself until something is mended, and what to do for each."""

_LOOKED_AT, _FAILED_LATELY, _ENDED_LATELY = 20, 3600, 2 * 86400


class Trouble(Frozen):
    """One thing that needs an operator. Without a `batch` or a `schedule`, it concerns all work."""

    what: str
    next_step: str
    detail: str | None = None
    """The error behind it."""
    urgent: bool = True
    """Work has stopped or failed, and nobody asked for that."""
    command: str | None = None
    """The next step, for a terminal."""
    action: Action | None = None
    """The next step, if a client can take it."""
    statuses: tuple[Status, ...] = ()
    """The statuses of the rows or sessions that it is about."""
    delivery: Delivery | None = None
    """That of the sessions that it is about."""
    batch: BatchStatus | None = None
    schedule: str | None = None
    session_id: str | None = None


_DOWN = Trouble(
    what="The service is not running, so your work waits.",
    next_step="Nothing is lost, and it goes on by itself.",
)


def _of_fleet(
    fleet: Overview,
    singles: Sequence[Result],
    batches: Sequence[BatchStatus],
    *,
    has_schedules: bool,
) -> Iterator[Trouble]:
    """`singles` are the latest sessions outside batches that wait, or have failed lately."""
    served = {queue for worker in fleet.workers for queue in worker.queues}
    ready = sum(fleet.sessions[each] for each in ("queued", "running", "waiting")) + fleet.wrapping
    ready -= sum(each.counts[Status.QUEUED] for each in batches if each.target and not each.active)
    if not fleet.workers:
        what = "No worker is alive."
        if ready:
            what = f"No worker is alive, so {counted(ready, 'session')} cannot go on."
        elif has_schedules:
            what = "No worker is alive, so no schedule can run."
        yield Trouble(
            what=what,
            next_step="Start one.",
            command="redraft worker",
            urgent=bool(ready or has_schedules),
        )
    else:
        for queue in fleet.queues:
            if queue.depth and not (queue.name in served or queue.name.startswith(PRIVATE_QUEUE)):
                yield _of_unserved(queue)
    if fleet.database_problem:
        yield Trouble(
            what="The database takes no results, so they collect in Redis.",
            detail=fleet.database_problem,
            next_step="Nothing is lost, and they move over once it is back.",
            command="redraft doctor",
        )
    for name, error in fleet.pump_errors.items():
        yield Trouble(
            what=f"The workers cannot move the {name}.",
            detail=error,
            next_step="Something else may have written to its keys.",
            command="redraft doctor",
        )
    yield from _of_all_singles(singles)


def _of_unserved(queue: QueueInfo) -> Trouble:
    flag = "" if queue.name == DEFAULT_QUEUE else f" --queues {queue.name}"
    return Trouble(
        what=f"No worker serves the queue '{queue.name}', which has {counted(queue.depth, 'session')}.",
        next_step="Start one for it.",
        command=f"redraft worker{flag}",
    )


def _of_all_singles(singles: Sequence[Result]) -> Iterator[Trouble]:
    for reason in (Reason.OUTAGE, Reason.UNKNOWN_JOB, Reason.UNFIT_INPUT, *FAULTS_OF_A_BATCH):
        if latest := next((each for each in singles if each.reason is reason), None):
            yield _of_singles(latest, reason)


def _of_singles(latest: Result, reason: Reason) -> Trouble:
    command = "redraft doctor"
    if reason is Reason.OUTAGE:
        what = "Sessions are waiting for a provider."
        step = "They go on by themselves when it answers."
    elif reason is Reason.UNKNOWN_JOB:
        what, step = f"No worker knows the job '{latest.job}'.", "Start one with its app."
    elif reason is Reason.UNFIT_INPUT:
        what = f"Sessions wait, because their input no longer fits the job '{latest.job}'."
        step = "Deploy a version that takes it, or submit them again in the new form."
        command = "redraft ls --status waiting"
    else:
        cause, cure = FAULTS_OF_A_BATCH[reason]
        what, step = f"Sessions have failed: {cause}.", f"{cure} Then try them again."
        command = "redraft retry-failed"
    return Trouble(
        what=what,
        next_step=step,
        detail=latest.error,
        command=command,
        statuses=(latest.status,),
    )


async def _of_deliveries(connection: Connection, fleet: Overview) -> list[Trouble]:
    """The results whose post steps are failing or have given up, each kind with its latest error."""
    sessions, found = connection.store.sessions, []
    kinds: list[tuple[Delivery, int, str, str]] = [
        ("behind", fleet.behind, "is behind", "Each is tried again every few minutes."),
        ("undelivered", fleet.undelivered, "has given up", "They are kept."),
    ]
    for delivery, count, state, meanwhile in kinds:
        if not count:
            continue
        ids, _ = await sessions.ids(None, None, None, 1, delivery=delivery)
        latest = [result_of(record).post_errors for record in await sessions.read_many(ids)]
        errors = [f"{step}: {error}" for each in latest for step, error in each.items()]
        found.append(
            Trouble(
                what=f"The delivery of {counted(count, 'result')} {state}.",
                next_step=f"{meanwhile} Put the cause right, and send them again.",
                detail="; ".join(errors) or None,
                command="redraft redeliver",
                action="redeliver",
                delivery=delivery,
            )
        )
    return found


def of_batch(batch: BatchStatus, name: str = "", invalid: int = 0) -> Trouble | None:
    """What keeps a batch from a good end, if anything does. `invalid` rows have failed for their input."""
    name, given, counts = name or short_name(batch.name), shlex.quote(batch.name), batch.counts

    def trouble(what: str, step: str, action: Action | None, **more: object) -> Trouble:
        fields = {"what": f"The batch {name} {what}.", "next_step": step, "action": action}
        return Trouble.model_validate({"batch": batch} | fields | more)

    resume = {"command": f"redraft batch resume {given}", "detail": batch.message}
    is_stopped = batch.state == "paused" or (batch.state == "done" and counts[Status.FAILED])
    if is_stopped and batch.reason in FAULTS_OF_A_BATCH:
        cause, cure = FAULTS_OF_A_BATCH[batch.reason]
        return trouble(f"has stopped: {cause}", f"{cure} Then resume it.", "resume", **resume)
    if batch.state == "paused" and batch.reason is Reason.BUDGET:
        what = f"has reached its budget, with {counted(batch.active, 'row')} to go"
        flag = "--budget-cost" if batch.budget.cost else "--budget-tokens"
        resume["command"] = f"{resume['command']} {flag} TOTAL"
        return trouble(what, "Give it a new total to go on.", "raise_budget", **resume)
    if batch.state == "paused" and batch.reason is Reason.INVALID_INPUT:
        step = "Put the cause right, and submit it again."
        return trouble("was only partly submitted", step, None, detail=batch.message)
    if batch.state == "paused" and batch.sampled and not batch.paused_by_operator:
        return trouble("has run only a sample", "Submit it again for the rest.", None, urgent=False)
    if batch.state == "paused":
        step = "No model call starts until it is resumed."
        return trouble("is paused", step, "resume", urgent=False, **resume)
    if batch.waiting_for:
        step = "They go on by themselves when the cause has gone. Pause it to stop trying."
        return trouble("has rows that are held up", step, "pause", detail=batch.waiting_for)
    if batch.state == "loading":
        step = "If its submit was cut off, a worker or a resume applies the rest."
        return trouble("is still loading", step, None, urgent=False)
    if batch.state not in ("done", "waiting") or batch.reason is Reason.TARGET:
        return None
    if batch.state == "done" and batch.is_short_of_target and not batch.reason:
        step = "Add rows to it, or give those that did not pass another round."
        command = f"redraft batch reprocess {given}"
        return trouble("has not met its target", step, None, detail=batch.message, command=command)
    unfinished = tuple(s for s in INTERRUPTED if counts[s])
    command = f"redraft batch reprocess {given} --status {','.join(unfinished)}"
    if unfinished == (Status.FAILED,) and counts[Status.FAILED] <= invalid:
        what = f"has {counted(counts[Status.FAILED], 'row')} whose input cannot be used"
        return trouble(what, "Put the input right, and submit it again.", None, statuses=unfinished)
    if unfinished:
        is_cancelled = batch.standing == "cancelled"
        of_all = f"of its {counted(batch.rows, 'row')}"
        if is_cancelled:
            rows = sum(counts[each] for each in unfinished)
            what = f"was cancelled, with {rows:,} {of_all} unfinished"
            step = "Each keeps its best draft, and can be run again."
        else:
            listed = " and ".join(f"{counts[each]:,} {each}" for each in unfinished)
            what, step = f"has {listed} {of_all}", "See why, and run them again."
        detail = batch.last_error if counts[Status.FAILED] else None
        more = {"statuses": unfinished, "command": command, "urgent": not is_cancelled}
        return trouble(what, step, "rerun", detail=detail, **more)
    if batch.standing == "needs_attention":
        step = "Its report shows the checks that they fail."
        command = f"redraft batch report {given}"
        return trouble("has ended, and none of its rows passed", step, None, command=command)
    return None


def _of_schedule(schedule: ScheduleStatus) -> Trouble | None:
    """A schedule's last run, if that has gone wrong."""
    last = schedule.runs[0] if schedule.runs and not schedule.paused else None
    if last is None or last.standing not in ("failed", "needs_attention"):
        return None
    ended = "failed" if last.standing == "failed" else "needs attention"
    rows = ", ".join(f"{count:,} {status}" for status, count in last.rows.items())
    return Trouble(
        what=f"The last run of the schedule {schedule.name} {ended}.",
        detail=last.error or f"Its rows: {rows}.",
        next_step="Put the cause right, and run it again.",
        command=f"redraft schedule run {schedule.name}",
        action="run_schedule",
        schedule=schedule.name,
        session_id=last.session_id,
    )


async def troubles(connection: Connection, batch: str | None, tenant: str | None) -> list[Trouble]:
    """What concerns one batch or, with none, everything that is not long over. The urgent first.

    A `tenant` is told of its own work alone, and of the fleet only that it is down.
    """
    store, settings = connection.store, connection.settings
    fleet = await read_overview(store)
    if fleet.database_problem:  # the rest cannot be read
        return [_DOWN] if tenant else [*_of_fleet(fleet, (), (), has_schedules=False)]
    schedules = [e for e in await AsyncSchedules(connection).list() if tenant in (None, e.tenant)]
    has_schedules = any(not each.paused for each in schedules)
    if batch:
        id = batch_id(settings, batch)
        batches = [await store.of(BatchStore).status(id, batch)]
        schedules = [each for each in schedules if batch_id(settings, each.batch_name) == id]
        singles: list[Result] = []
    else:
        recent, singles, (now, _) = await asyncio.gather(
            store.of(BatchStore).recent(),
            _singles(connection, tenant),
            store.of(ScheduleStore).read(),
        )
        batches = [each for each in recent if _is_current(each, now)]
    found: list[Trouble | None] = []
    if tenant:
        batches = [each for each in batches if each.tenant == tenant]
        found += [None if fleet.workers else _DOWN, *_of_all_singles(singles)]
    else:
        found += _of_fleet(fleet, singles, batches, has_schedules=has_schedules)
        if not batch or batches[0].undelivered:
            found += await _of_deliveries(connection, fleet)
    with_failed = [each.id for each in batches if each.counts[Status.FAILED] and not each.active]
    invalid = await store.sql.read_fresh(invalid_rows, with_failed) if with_failed else {}
    names = distinct_names(each.name for each in batches)
    found += [of_batch(each, names[each.name], invalid.get(each.id, 0)) for each in batches]
    found += map(_of_schedule, schedules)
    return sorted(filter(None, found), key=lambda each: not each.urgent)


def _is_current(batch: BatchStatus, now: float) -> bool:
    is_recent = now - (batch.started_at or batch.created_at).timestamp() < _ENDED_LATELY
    return batch.state != "done" or (is_recent and batch.standing != "cancelled")


async def _singles(connection: Connection, tenant: str | None) -> list[Result]:
    sessions, found = connection.store.sessions, []
    for status in (Status.WAITING, Status.FAILED):
        ids, _ = await sessions.ids(status, None, None, _LOOKED_AT, tenant)
        for record in await sessions.read_many(ids):
            if record.batch:
                continue
            result = result_of(record)
            at = result.updated_at
            if not result.done or (at and record.now - at.timestamp() < _FAILED_LATELY):
                found.append(result)
    return found
