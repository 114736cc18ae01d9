"""Runs the steps of a flow: each as soon as those that it waits for have finished."""

from __future__ import annotations

import asyncio
from collections.abc import Sequence
from functools import partial

from redraft.context.context import Context
from redraft.context.conversation import StepOutput, conversation
from redraft.context.work import Work
from redraft.graph.parallel import in_parallel, values_of
from redraft.jobs.flow import Phase, Step
from redraft.jobs.functions import adapter
from redraft.jobs.values import plain
from redraft.llm.request import Message
from redraft.session.record import ATTEMPT_SCOPE
from redraft.session.setbacks import Fail


async def run_phase(work: Work, *phases: Phase) -> None:
    values_of(await run_steps(work, work.job.flow.phase(*phases)))


async def run_steps(work: Work, steps: Sequence[Step]) -> list[BaseException | None]:
    """Each step's setback, or None. A step whose input failed does not run."""
    restore(work, steps)
    ended = {step.name: asyncio.Event() for step in steps if step.name not in work.steps}

    async def run(step: Step) -> None:
        try:
            for name in ended.keys() & step.after:
                await ended[name].wait()
            if all(name in work.steps for name in ended.keys() & step.after):
                await _run_step(work, step)
        finally:
            ended[step.name].set()

    todo = [step for step in steps if step.name in ended]
    outcomes = dict(
        zip(ended, await in_parallel([partial(run, step) for step in todo]), strict=True)
    )
    return [outcomes.get(step.name) for step in steps]


def restore(work: Work, steps: Sequence[Step]) -> None:
    for step in steps:
        for key in (step.key, _gave_up_key(step)):
            if key in work.journal:
                work.steps[step.name] = StepOutput.model_validate_json(work.journal.entries[key])


async def _run_step(work: Work, step: Step) -> None:
    given = conversation(work.job.flow.steps.values(), work.steps, step.sees)
    ctx = Context(work, step.name, "step", messages=list(given), sees=step.sees)
    event = partial(work.event, "step", step.name, phase=step.phase)

    async def call() -> StepOutput:
        value = plain(step.callee.returns, await step.callee(work.input, ctx))
        messages = adapter(list[Message]).validate_python(ctx.messages)
        replaced = messages[: len(given)] != given
        return StepOutput(
            value=value, added=messages[0 if replaced else len(given) :], replaced=replaced
        )

    work.journal.log(**event(state="started"))
    try:
        key, output, state = step.key, await ctx._run(call), "finished"
    except Exception as error:
        if not step.optional or isinstance(error, Fail):
            work.journal.log(**event(state="failed"))
            raise
        key, output, state = _gave_up_key(step), StepOutput(), "failed"
    stored = output.model_dump(mode="json", exclude_defaults=True)
    await work.journal.put(
        key, stored, f"The output of step '{step.name}'", event=event(state=state)
    )
    work.steps[step.name] = output


def _gave_up_key(step: Step) -> str:
    """An optional observation that failed is left out of this attempt, and tried at the next."""
    return f"{ATTEMPT_SCOPE}@gave-up/{step.name}"
