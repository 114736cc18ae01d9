"""Runs a session's post steps, and says what follows when some have failed.

They tell another system of a result, a pause for review or an undo. They never change the session.
"""

from __future__ import annotations

import random
from collections.abc import Collection, Mapping

from redraft.core.change import Change, EndPostSteps, PostState, Timer, Wait, WaitInQueue
from redraft.core.interruptions import Fail, GiveWay, OverBudget, RetryLater
from redraft.core.post_steps import BACKOFF, Delivery, PostFailures
from redraft.core.record import Record
from redraft.core.validation import clip
from redraft.engine.services import Services
from redraft.engine.state import SessionState
from redraft.engine.steps import restore, run_steps
from redraft.jobs.flow import Step, StepOutput

Interruptions = Mapping[str, tuple[BaseException, str]]
"""Each failed step's exception, and its description."""


def left_to_run(session: SessionState, gave_up: Collection[str] | None = None) -> list[Step]:
    """The post steps that are to hear of this delivery, and have neither succeeded nor given up."""
    record, flow = session.record, session.job.flow
    for name, value in record.kept_outputs.items():
        if name in flow.steps:
            session.steps.setdefault(name, StepOutput(value=value))
    restore(session, [*flow.steps.values()])
    ended = {*session.steps, *(record.post_failures.gave_up if gave_up is None else gave_up)}
    steps = [step for step in flow.phase("post") if step.hears(record.post_events)]
    return [step for step in steps if step.name not in ended]


def cut_short(session: SessionState) -> list[str]:
    """The post steps that were running when a timeout, a shutdown or a crash came."""
    left = {step.name: step for step in left_to_run(session)}
    return [name for name, step in left.items() if not left.keys() & step.after]


async def run_post_steps(services: Services, session: SessionState) -> dict[str, BaseException]:
    """Run the post steps that are left, and give the interruption of each that has one."""
    steps = left_to_run(session)
    outcomes = zip(steps, await run_steps(services, session, steps), strict=True)
    return {step.name: interruption for step, interruption in outcomes if interruption}


def after_post_steps(session: SessionState, interruptions: Interruptions) -> Change:
    """The end of the delivery, or another try."""
    record, before = session.record, session.record.post_failures
    tries, gave_up = dict(before.tries), [*before.gave_up]
    errors = {name: before.errors[name] for name in gave_up}
    since, delay, wait_queue = before.since, 0.0, None
    for step in left_to_run(session):
        interruption, text = interruptions.get(step.name, (None, ""))
        if blocked := [name for name in step.after if name in gave_up]:
            errors[step.name] = f"It did not run, because '{blocked[0]}' gave up."
            gave_up.append(step.name)
        elif isinstance(interruption, GiveWay):
            wait_queue = interruption.wait_queue
        elif interruption:
            since = since or record.now
            tries[step.name] = tries.get(step.name, 0) + 1
            errors[step.name] = clip(text or "It asked to be tried later.", 1000)
            is_spent = step.tries is not None and tries[step.name] >= step.tries
            is_hopeless = isinstance(interruption, Fail | OverBudget)
            if is_spent or is_hopeless or before.is_out_of_time(record.now):
                gave_up.append(step.name)
            else:
                asked = interruption.after if isinstance(interruption, RetryLater) else None
                delay = max(delay, asked or BACKOFF.delay(tries[step.name], random.random()))
    failures = PostFailures(since=since, tries=tries, errors=errors, gave_up=tuple(gave_up))
    if not left_to_run(session, gave_up):
        ended = _state(session, "undelivered" if gave_up else "delivered", failures)
        return Change(EndPostSteps(record.status), post_steps=ended)
    state = _state(session, failures.delivery(session.now + delay), failures)
    if delay:
        return Change(Wait(None, Timer(delay)), post_steps=state, forget=session.checkpoints.blamed)
    if wait_queue:
        return Change(WaitInQueue(None, wait_queue), post_steps=state)
    return Change(Wait(None, None), post_steps=state)


def without_its_job(record: Record, error: str) -> Change:
    """No live worker knows the job, so the delivery is behind until one does."""
    before = record.post_failures
    tries = before.tries.get(record.job, 0) + 1
    failures = before.replace(
        since=before.since or record.now,
        tries=before.tries | {record.job: tries},
        errors={**before.errors, record.job: error},
    )
    if before.is_out_of_time(record.now):
        return Change(EndPostSteps(record.status), post_steps=PostState("undelivered", failures))
    delay = BACKOFF.delay(tries, random.random())
    state = PostState(failures.delivery(record.now + delay), failures)
    return Change(Wait(None, Timer(delay)), post_steps=state)


def _state(session: SessionState, delivery: Delivery, failures: PostFailures) -> PostState:
    done, outputs = {}, {}
    for name, output in session.steps.items():
        if session.job.flow.steps[name].phase == "post":
            done[name] = output.value
        else:
            outputs[name] = output.value
    if delivery == "delivered":
        return PostState(delivery, PostFailures(), {}, outputs)
    return PostState(delivery, failures, done, outputs)
