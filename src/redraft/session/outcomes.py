"""Turns a decision into the change that carries it out, on a plan or without one."""

from __future__ import annotations

import json
from collections.abc import Sequence

from redraft.errors import Conflict, InvalidInput
from redraft.session.change import Change
from redraft.session.decide import Decision
from redraft.session.limits import MAX_SESSION_ATTEMPTS
from redraft.session.plan import Move, Plan, StepState
from redraft.session.policy import Policy
from redraft.session.progress import Progress
from redraft.session.status import Reason, Status


def carry_out(
    decision: Decision, policy: Policy, progress: Progress, error: str | None = None
) -> Change:
    """Waits count towards `max_age` as they are scheduled, so time in the queue never does."""
    left = max(0.0, policy.max_age - progress.age)
    change = Change(decision.status, decision.reason, progress, error=error)
    if decision.reason is Reason.CALLER:
        change.delay = min(policy.stale_after, left)
        change.expires = Reason.STALE if policy.stale_after <= left else Reason.MAX_AGE
    elif decision.status is Status.WAITING and decision.delay:
        change.delay = min(decision.delay, left)
        change.expires = Reason.MAX_AGE if decision.delay >= left else None
        change.progress = progress.but(age=progress.age + change.delay)
    return change


def after_step_attempt(
    decision: Decision,
    policy: Policy,
    progress: Progress,
    plan: Plan,
    best: str,
    moves: Sequence[Move],
) -> Change:
    """A move that the job asked for takes the place of the decision's retry or advance."""
    if decision.status is Status.PASSED:
        plan = close_step(plan, "passed", progress, best)
    elif not moves or (moves[0].kind == "push" and decision.status is not Status.WAITING):
        # A step with no attempt left cannot come back after a nested workflow.
        return carry_out(decision, policy, progress)
    if not moves:
        return after_step(policy, progress, plan)
    try:
        for index, move in enumerate(moves):
            plan = make_move(plan, move, progress, best if index == 0 else None)
    except (Conflict, InvalidInput) as error:
        return Change(Status.FAILED, Reason.JOB_FAILED, progress, error=str(error))
    return go_on(policy, progress, plan.but(stretch=plan.stretch + 1))


def close_step(plan: Plan, state: StepState, progress: Progress, draft: str) -> Plan:
    assert progress.best is not None
    score, number = progress.best.score, progress.best.number
    return plan.recorded(state, output=json.loads(draft), score=score, attempt=number)


def make_move(plan: Plan, move: Move, progress: Progress, best: str | None) -> Plan:
    """Moving past a step that has not passed keeps its best draft, marked as below the bar."""
    if best and progress.best and not plan.finished and plan.current.state == "todo":
        if move.kind in ("advance", "break_out"):
            plan = close_step(plan, "below_bar", progress, best)
        elif move.kind == "push":
            used = plan.current.used + progress.attempts
            plan = close_step(plan, "todo", progress, best).recorded(
                "todo", set_aside=progress.best, used=used
            )
    return plan.moved(move)


def after_step(policy: Policy, progress: Progress, plan: Plan) -> Change:
    """The current step has just passed or been approved."""
    onward = plan.onward()
    if policy.auto_advance or onward.finished:
        return go_on(policy, progress, onward.but(stretch=plan.stretch + 1))
    change = carry_out(Decision(Status.PAUSED, Reason.CALLER), policy, progress)
    change.plan, change.ends_attempt = plan, True
    return change


def go_on(policy: Policy, progress: Progress, plan: Plan) -> Change:
    """Start the plan's current step afresh, or finish if there is none."""
    if plan.finished:
        status, reason = _verdict(plan)
        progress = progress.but(question=None, answer_key=None)
        return Change(status, reason, progress, plan=plan, best="", ends_attempt=True)
    progress = progress.new_round(best=None, feedback=None)
    change = Change(Status.QUEUED, None, progress, plan=plan, best="", ends_attempt=True)
    if (step := plan.current).set_aside:
        allowed = max(1, policy.max_attempts - step.used)
        change.progress = progress.but(best=step.set_aside, allowed=allowed)
        change.best = json.dumps(step.output)
        change.plan = plan = plan.recorded(
            "todo", set_aside=None, output=None, score=None, attempt=None
        )
    if progress.total >= MAX_SESSION_ATTEMPTS:
        change.status, change.reason = Status.EXHAUSTED, Reason.MAX_ATTEMPTS
    elif policy.max_steps and plan.stretch >= policy.max_steps:
        change.status, change.reason = Status.PAUSED, Reason.MAX_STEPS
        change.plan = plan.but(stretch=0)
    return change


def _verdict(plan: Plan) -> tuple[Status, Reason]:
    states = {step.state for step in plan.steps}
    if "below_bar" in states:
        return Status.EXHAUSTED, Reason.MOVED_ON
    return Status.PASSED, Reason.APPROVED if "approved" in states else Reason.THRESHOLD
