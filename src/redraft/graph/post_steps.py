"""Runs a finished session's post steps. They retry by themselves and never touch the verdict."""

from __future__ import annotations

import random
from collections.abc import Mapping

from redraft.context.work import Work
from redraft.graph.steps import restore, run_steps
from redraft.jobs.flow import Step
from redraft.session.change import Change
from redraft.session.limits import clip
from redraft.session.setbacks import Fail, Held, OverBudget, RetryLater, outage_delay
from redraft.session.status import Status


def pending_post_steps(work: Work) -> list[Step]:
    """Those that have neither finished nor given up."""
    settled = work.steps.keys() | work.progress.post_errors.keys()
    return [step for step in work.job.flow.phase("post") if step.name not in settled]


def running_post_steps(work: Work) -> list[str]:
    """Those that a timeout or a shutdown cut short."""
    pending = {step.name: step for step in pending_post_steps(work)}
    return [name for name, step in pending.items() if not pending.keys() & step.after]


async def run_post_steps(work: Work) -> dict[str, BaseException]:
    restore(work, list(work.job.flow.steps.values()))
    steps = pending_post_steps(work)
    outcomes = zip(steps, await run_steps(work, steps), strict=True)
    return {step.name: setback for step, setback in outcomes if setback}


def after_post_steps(work: Work, setbacks: Mapping[str, tuple[BaseException, str]]) -> Change:
    """`setbacks` has each failed step's exception and its description."""
    tries, errors = dict(work.progress.post_tries), dict(work.progress.post_errors)
    delay, line = 0.0, None
    for step in pending_post_steps(work):
        setback, text = setbacks.get(step.name, (None, ""))
        if blocked := sorted(errors.keys() & step.after):
            errors[step.name] = f"It did not run, because '{blocked[0]}' gave up."
        elif isinstance(setback, Held):
            line = setback.line
        elif setback:
            tries[step.name] = tries.get(step.name, 0) + 1
            spent = tries[step.name] >= (step.tries or work.policy.max_errors)
            if spent or isinstance(setback, Fail | OverBudget):
                errors[step.name] = clip(text, 1000)
            asked = setback.after if isinstance(setback, RetryLater) else None
            delay = max(delay, asked or outage_delay(tries[step.name], random.random()))
    work.progress = work.progress.but(post_tries=tries, post_errors=errors)
    if not pending_post_steps(work):
        return Change(work.record.status, progress=work.progress)
    line, forget = (None, work.journal.doomed) if delay else (line, [])
    return Change(Status.WAITING, None, work.progress, delay, line=line, forget=forget)
