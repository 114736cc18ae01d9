"""Runs the steps of a flow, each as soon as its inputs are there."""

from __future__ import annotations

import asyncio
from collections.abc import Sequence
from functools import partial

from redraft.core.ids import ATTEMPT_SCOPE
from redraft.core.interruptions import Fail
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
        for key in (step.key + _suffix(session, step), _gave_up_key(step)):
            if key in session.checkpoints:
                session.steps[step.name] = StepOutput.model_validate(session.checkpoints[key])


class _GaveUp(Exception):
    """An optional step failed, and the attempt goes on without it."""


async def _run_step(services: Services, session: SessionState, step: Step) -> None:
    checkpoints, given = session.checkpoints, session.opening_messages(step.sees)
    suffix = _suffix(session, step)
    invocation = Invocation(services, session, "step", step.name + suffix, sees=step.sees)
    ctx = Context(invocation, list(given))
    event = partial(session.event, "step", step.name, phase=step.phase)

    async def call() -> StepOutput:
        value = plain(step.function.returns, await step.function(session.input_for(step), ctx))
        messages = adapter(list[Message]).validate_python(ctx.messages)
        replaced = messages[: len(given)] != given
        added = messages if replaced else messages[len(given) :]
        return StepOutput(value=value, added=added, replaced=replaced)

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
        stored = await checkpoints.once(step.key + suffix, what, run)
    except _GaveUp:
        stored = await checkpoints.once(_gave_up_key(step), what, nothing)
    session.steps[step.name] = StepOutput.model_validate(stored)


def _suffix(session: SessionState, step: Step) -> str:
    """Each delivery has checkpoints of its own, since no wipe follows that of a pause."""
    number = session.record.delivery_number
    return f"@{number}" if step.phase == "post" and number > 1 else ""


def _gave_up_key(step: Step) -> str:
    """An optional observation that failed is left out of this attempt, and tried at the next."""
    return f"{ATTEMPT_SCOPE}@gave-up/{step.name}"
