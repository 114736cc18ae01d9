"""Runs a finished session's post steps. They retry by themselves and never touch the verdict."""

from __future__ import annotations

import random
from collections.abc import Mapping

from redraft.context.services import Services
from redraft.context.state import SessionState
from redraft.graph.steps import restore, run_steps
from redraft.jobs.flow import Step
from redraft.session.change import Change, Timer, Wait, WaitInLine, Wipe
from redraft.session.limits import clip
from redraft.session.setbacks import Fail, GiveWay, OverBudget, RetryLater, outage_delay


def _pending(session: SessionState, errors: Mapping[str, str]) -> list[Step]:
    """The post steps that have neither finished nor given up with one of `errors`."""
    settled = session.steps.keys() | errors.keys()
    return [step for step in session.job.flow.phase("post") if step.name not in settled]


def running_post_steps(session: SessionState) -> list[str]:
    """The post steps that a timeout or a shutdown cut short."""
    pending = {step.name: step for step in _pending(session, session.progress.post_errors)}
    return [name for name, step in pending.items() if not pending.keys() & step.after]


async def run_post_steps(services: Services, session: SessionState) -> dict[str, BaseException]:
    """Run the post steps that are left, and give the setback of each that has one."""
    restore(session, list(session.job.flow.steps.values()))
    steps = _pending(session, session.progress.post_errors)
    outcomes = zip(steps, await run_steps(services, session, steps), strict=True)
    return {step.name: setback for step, setback in outcomes if setback}


def after_post_steps(
    session: SessionState, setbacks: Mapping[str, tuple[BaseException, str]]
) -> Change:
    """The wipe, or another try. `setbacks` has each failed step's exception and its description."""
    tries, errors = dict(session.progress.post_tries), dict(session.progress.post_errors)
    delay, line = 0.0, None
    for step in _pending(session, session.progress.post_errors):
        setback, text = setbacks.get(step.name, (None, ""))
        if blocked := sorted(errors.keys() & step.after):
            errors[step.name] = f"It did not run, because '{blocked[0]}' gave up."
        elif isinstance(setback, GiveWay):
            line = setback.line
        elif setback:
            tries[step.name] = tries.get(step.name, 0) + 1
            spent = tries[step.name] >= (step.tries or session.policy.max_errors)
            if spent or isinstance(setback, Fail | OverBudget):
                errors[step.name] = clip(text, 1000)
            asked = setback.after if isinstance(setback, RetryLater) else None
            delay = max(delay, asked or outage_delay(tries[step.name], random.random()))
    progress = session.progress.replace(post_tries=tries, post_errors=errors)
    if not _pending(session, errors):
        return Change(Wipe(session.record.status), progress=progress)
    if delay:
        return Change(Wait(None, Timer(delay)), progress=progress, forget=session.journal.blamed)
    return Change(WaitInLine(None, line) if line else Wait(None, None), progress=progress)
