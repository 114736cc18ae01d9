"""Runs the steps of a flow: each as soon as those that it waits for have finished."""

from __future__ import annotations

import asyncio
from collections.abc import Sequence
from functools import partial

from redraft.context.context import Context
from redraft.context.conversation import StepOutput
from redraft.context.invocation import Invocation
from redraft.context.journal import Checkpoint
from redraft.context.services import Services
from redraft.context.state import SessionState
from redraft.graph.parallel import in_parallel, values_of
from redraft.jobs.flow import Phase, Step
from redraft.jobs.functions import adapter
from redraft.jobs.values import plain
from redraft.llm.request import Message
from redraft.session.checkpoint_keys import ATTEMPT_SCOPE
from redraft.session.setbacks import Fail


async def run_phase(services: Services, session: SessionState, *phases: Phase) -> None:
    """Run the steps of these phases, and raise the setback that matters most, if there is any."""
    values_of(await run_steps(services, session, session.job.flow.phase(*phases)))


async def run_steps(
    services: Services, session: SessionState, steps: Sequence[Step]
) -> list[BaseException | None]:
    """Run the steps, and give each one's setback or None. One whose input failed does not run."""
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
    """Take the outputs of those steps that have already ended from the journal."""
    for step in steps:
        for key in (step.key, _gave_up_key(step)):
            if key in session.journal:
                session.note_step(step.name, StepOutput.model_validate(session.journal[key]))


class _GaveUp(Exception):
    """An optional step failed, and the attempt goes on without it."""


async def _run_step(services: Services, session: SessionState, step: Step) -> None:
    journal, given = session.journal, session.opening_messages(step.sees)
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
        journal.log(**event(state="started"))
        try:
            return Checkpoint(await invocation.run(call), event=event(state="finished"))
        except Exception as error:
            if step.optional and not isinstance(error, Fail):
                raise _GaveUp from error
            journal.log(**event(state="failed"))
            raise

    async def nothing() -> Checkpoint:
        return Checkpoint(StepOutput(), event=event(state="failed"))

    what = f"The output of step '{step.name}'"
    try:
        stored = await journal.once(step.key, what, run)
    except _GaveUp:
        stored = await journal.once(_gave_up_key(step), what, nothing)
    session.note_step(step.name, StepOutput.model_validate(stored))


def _gave_up_key(step: Step) -> str:
    """An optional observation that failed is left out of this attempt, and tried at the next."""
    return f"{ATTEMPT_SCOPE}@gave-up/{step.name}"
