"""Runs the steps of a flow, each as soon as its inputs are there.

Post steps run after the verdict. They retry by themselves, and never change it.
"""

from __future__ import annotations

import asyncio
import random
from collections.abc import Mapping, Sequence
from functools import partial

from redraft.core.change import Change, Timer, Wait, WaitInQueue, Wipe
from redraft.core.ids import ATTEMPT_SCOPE
from redraft.core.interruptions import Fail, GiveWay, OverBudget, RetryLater, outage_delay
from redraft.core.validation import clip
from redraft.engine.checkpoints import Checkpoint
from redraft.engine.context import Context
from redraft.engine.invocation import Invocation
from redraft.engine.parallel import in_parallel, values_of
from redraft.engine.services import Services
from redraft.engine.state import SessionState
from redraft.jobs.flow import Phase, Step, StepOutput
from redraft.jobs.functions import adapter, plain
from redraft.llm.request import Message


async def run_phase(services: Services, session: SessionState, *phases: Phase) -> None:
    """Run the steps of these phases, and raise the interruption that matters most, if there is any."""
    values_of(await run_steps(services, session, session.job.flow.phase(*phases)))


async def run_steps(
    services: Services, session: SessionState, steps: Sequence[Step]
) -> list[BaseException | None]:
    """Run the steps, and give each one's interruption or None. One whose input failed does not run."""
    restore(session, steps)
    ended = {step.name: asyncio.Event() for step in steps if step.name not in session.steps}

    async def run(step: Step) -> None:
        try:
            for name in ended.keys() & step.after:
                await ended[name].wait()
            if all(name in session.steps for name in ended.keys() & step.after):
                await _run_step(services, session, step)
        finally:
            ended[step.name].set()

    todo = [step for step in steps if step.name in ended]
    outcomes = dict(
        zip(ended, await in_parallel([partial(run, step) for step in todo]), strict=True)
    )
    return [outcomes.get(step.name) for step in steps]


def restore(session: SessionState, steps: Sequence[Step]) -> None:
    """Take the outputs of those steps that have already ended from the checkpoints."""
    for step in steps:
        for key in (step.key, _gave_up_key(step)):
            if key in session.checkpoints:
                session.steps[step.name] = StepOutput.model_validate(session.checkpoints[key])


class _GaveUp(Exception):
    """An optional step failed, and the attempt goes on without it."""


async def _run_step(services: Services, session: SessionState, step: Step) -> None:
    checkpoints, given = session.checkpoints, session.opening_messages(step.sees)
    invocation = Invocation(services, session, "step", step.name, sees=step.sees)
    ctx = Context(invocation, list(given))
    event = partial(session.event, "step", step.name, phase=step.phase)

    async def call() -> StepOutput:
        value = plain(step.function.returns, await step.function(session.input, ctx))
        messages = adapter(list[Message]).validate_python(ctx.messages)
        replaced = messages[: len(given)] != given
        return StepOutput(
            value=value, added=messages[0 if replaced else len(given) :], replaced=replaced
        )

    async def run() -> Checkpoint:
        checkpoints.log(**event(state="started"))
        try:
            return Checkpoint(await invocation.run(call), event=event(state="finished"))
        except Exception as error:
            if step.optional and not isinstance(error, Fail):
                raise _GaveUp from error
            checkpoints.log(**event(state="failed"))
            raise

    async def nothing() -> Checkpoint:
        return Checkpoint(StepOutput(), event=event(state="failed"))

    what = f"The output of step '{step.name}'"
    try:
        stored = await checkpoints.once(step.key, what, run)
    except _GaveUp:
        stored = await checkpoints.once(_gave_up_key(step), what, nothing)
    session.steps[step.name] = StepOutput.model_validate(stored)


def _gave_up_key(step: Step) -> str:
    """An optional observation that failed is left out of this attempt, and tried at the next."""
    return f"{ATTEMPT_SCOPE}@gave-up/{step.name}"


def _pending(session: SessionState, errors: Mapping[str, str]) -> list[Step]:
    """The post steps that have neither finished nor given up with one of `errors`."""
    settled = session.steps.keys() | errors.keys()
    return [step for step in session.job.flow.phase("post") if step.name not in settled]


def running_post_steps(session: SessionState) -> list[str]:
    """The post steps that a timeout or a shutdown cut short."""
    pending = {step.name: step for step in _pending(session, session.progress.post_errors)}
    return [name for name, step in pending.items() if not pending.keys() & step.after]


async def run_post_steps(services: Services, session: SessionState) -> dict[str, BaseException]:
    """Run the post steps that are left, and give the interruption of each that has one."""
    restore(session, list(session.job.flow.steps.values()))
    steps = _pending(session, session.progress.post_errors)
    outcomes = zip(steps, await run_steps(services, session, steps), strict=True)
    return {step.name: interruption for step, interruption in outcomes if interruption}


def after_post_steps(
    session: SessionState, interruptions: Mapping[str, tuple[BaseException, str]]
) -> Change:
    """The wipe, or another try. `interruptions` has each failed step's exception and its description."""
    tries = dict(session.progress.post_tries)
    errors = dict(session.progress.post_errors)
    delay, wait_queue = 0.0, None
    for step in _pending(session, session.progress.post_errors):
        interruption, text = interruptions.get(step.name, (None, ""))
        if blocked := sorted(errors.keys() & step.after):
            errors[step.name] = f"It did not run, because '{blocked[0]}' gave up."
        elif isinstance(interruption, GiveWay):
            wait_queue = interruption.wait_queue
        elif interruption:
            tries[step.name] = tries.get(step.name, 0) + 1
            spent = tries[step.name] >= (step.tries or session.policy.max_errors)
            if spent or isinstance(interruption, Fail | OverBudget):
                errors[step.name] = clip(text, 1000)
            asked = interruption.after if isinstance(interruption, RetryLater) else None
            delay = max(delay, asked or outage_delay(tries[step.name], random.random()))
    progress = session.progress.replace(post_tries=tries, post_errors=errors)
    if not _pending(session, errors):
        return Change(Wipe(session.record.status), progress=progress)
    if delay:
        return Change(
            Wait(None, Timer(delay)), progress=progress, forget=session.checkpoints.blamed
        )
    return Change(
        WaitInQueue(None, wait_queue) if wait_queue else Wait(None, None), progress=progress
    )
