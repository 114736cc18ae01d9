"""Decides whether a session passes, retries, pauses or stops, and makes the change that does so."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from redraft.core.change import (
    NO_DRAFT,
    Change,
    Destination,
    Finish,
    NewAttempt,
    Pause,
    Queue,
    Timer,
    Wait,
)
from redraft.core.errors import Conflict, InvalidInput
from redraft.core.plan import Move, Plan, StepState
from redraft.core.policy import Policy, exact
from redraft.core.progress import Best, Progress, remembered
from redraft.core.score import Assessment, Tier
from redraft.core.status import Reason, Status
from redraft.core.validation import CHECKPOINTS_FACTOR, MAX_SESSION_ATTEMPTS, encode


@dataclass(frozen=True, slots=True)
class Decision:
    """The status that a session takes next, and why. A retry has a `delay` in seconds."""

    status: Status
    reason: Reason
    delay: float | None = None


def tally(
    policy: Policy, progress: Progress, assessment: Assessment, **changes: object
) -> Progress:
    """The progress after one more scored draft. The first draft of the highest rank is the best."""
    best = progress.best
    if best is None or assessment.rank > best.rank:
        best = Best(number=progress.total + 1, tier=assessment.tier, score=assessment.score)
    return progress.replace(
        total=progress.total + 1,
        attempts=progress.attempts + 1,
        best=best,
        trail=extended_trail(policy, progress.trail, best.rank),
        feedback=assessment.feedback,
        faults=remembered(progress.faults, progress.feedback, assessment.feedback),
        errors=0,
        waits=0,
        failed_calls=None,
        gave_up=None,
        timed_out=False,
        **changes,
    )


def extended_trail(
    policy: Policy, trail: tuple[float, ...], best: tuple[Tier, float]
) -> tuple[float, ...]:
    """`Progress.trail` after an attempt that left the best draft at this rank."""
    if policy.plateau is None:
        return ()
    # Moving up a tier is always a gain, even if the score is lower.
    return (*trail, float(2 * best[0] + exact(best[1])))[-policy.plateau.patience - 1 :]


def attempts_left(policy: Policy, progress: Progress) -> int:
    """How many more attempts this round may have."""
    in_round = (progress.allowed or policy.max_attempts) - progress.attempts
    return max(0, min(in_round, MAX_SESSION_ATTEMPTS - progress.total))


def clears_bar(policy: Policy, progress: Progress) -> bool:
    """Whether the best draft is good enough to pass. No rule passes one that failed a gate."""
    best = progress.best
    if not (best and best.tier is Tier.SOUND):
        return False
    if progress.ruled in (None, "policy"):
        return best.score >= policy.bar(progress.attempts)
    return progress.ruled == "pass"


def decide(
    policy: Policy,
    progress: Progress,
    *,
    supplied: bool = False,
    out_of_budget: bool = False,
    random_share: float = 0.5,
) -> Decision:
    """What follows from `progress`. With `supplied`, the caller brings on the next attempt."""
    if out_of_budget:
        return _stop(policy, progress, Reason.BUDGET)
    if clears_bar(policy, progress):
        return Decision(Status.PASSED, Reason.THRESHOLD)
    if progress.ruled == "review":
        return Decision(Status.PAUSED, Reason.REVIEW)
    if progress.ruled == "stop":
        return _stop(policy, progress, Reason.RULE)
    if not attempts_left(policy, progress):
        return _stop(policy, progress, Reason.MAX_ATTEMPTS)
    if progress.gave_up:
        return _stop(policy, progress, progress.gave_up.reason)
    if progress.ruled != "retry" and _on_plateau(policy, progress.trail):
        return _stop(policy, progress, Reason.PLATEAU)
    if supplied:
        return Decision(Status.PAUSED, Reason.CALLER)
    if policy.delivery == "batch":
        # A provider's batch is wait enough, and a backoff would scatter the rows of a round.
        return Decision(Status.WAITING, Reason.BACKOFF, 0)
    delay = policy.backoff.delay(progress.attempts, random_share)
    return Decision(Status.WAITING, Reason.BACKOFF, delay)


def _on_plateau(policy: Policy, trail: tuple[float, ...]) -> bool:
    if policy.plateau is None or len(trail) <= policy.plateau.patience:
        return False
    return exact(trail[-1]) - exact(trail[0]) < exact(policy.plateau.min_gain)


def _stop(policy: Policy, progress: Progress, reason: Reason) -> Decision:
    best = progress.best
    is_low = best and policy.review_below and best.merit < policy.review_below
    if progress.sent_back or is_low:
        return Decision(Status.PAUSED, Reason.REVIEW)
    return Decision(Status.EXHAUSTED, reason)


def carry_out(
    decision: Decision, policy: Policy, progress: Progress, error: str | None = None, **more: Any
) -> Change:
    """The change that a decision calls for, with any `more` of its fields.

    Waits count towards `max_age` as they are scheduled, so time in the queue never does.
    """
    left, reason = max(0.0, policy.max_age - progress.age), decision.reason
    to: Destination
    if decision.status.final:
        to = Finish(decision.status, reason)
    elif reason is Reason.CALLER:
        expires = Reason.STALE if policy.stale_after <= left else Reason.MAX_AGE
        to = Pause(reason, Timer(min(policy.stale_after, left), expires))
    elif decision.status is Status.PAUSED:
        to = Pause(reason)
    elif decision.delay:
        timer = timer_within(decision.delay, left)
        to = Wait(reason, timer)
        progress = progress.replace(age=progress.age + timer.seconds)
    else:
        to = Wait(reason, None)
    return Change(to, progress=progress, error=error, **more)


def timer_within(seconds: float, left: float) -> Timer:
    """A timer for a wait. If that takes all that is `left` of `max_age`, the session expires then."""
    return Timer(seconds) if seconds < left else Timer(left, Reason.MAX_AGE)


def after_attempt(
    decision: Decision,
    policy: Policy,
    progress: Progress,
    new: NewAttempt,
    *,
    plan: Plan | None,
    earlier_best: str | None,
    moves: Sequence[Move],
) -> Change:
    """The change that records an attempt and carries out the decision on it.

    `progress` already counts the attempt, and `earlier_best` is the best draft before it.
    """
    is_best = progress.best is not None and progress.best.number == progress.total
    if not plan:
        return carry_out(
            decision, policy, progress, attempt=new, best=new.draft if is_best else None
        )
    best = new.draft if is_best else earlier_best
    assert best is not None
    change = _after_step_attempt(decision, policy, progress, plan, best, moves)
    best = new.draft if is_best and change.best is None else change.best
    return replace(change, attempt=new, best=best)


def _after_step_attempt(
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
        return Change(Finish(Status.FAILED, Reason.JOB_FAILED), progress=progress, error=str(error))
    return go_on(policy, progress, plan.replace(stretch=plan.stretch + 1))


def check_plan_size(plan: Plan, max_bytes: int) -> None:
    """Raises `InvalidInput` if the plan cannot be stored. `max_bytes` is the limit for one value."""
    fields = plan.model_dump(mode="json", exclude_defaults=True)
    encode(
        fields, "The plan, with its steps' drafts,", CHECKPOINTS_FACTOR * max_bytes, wrapped=True
    )


def storable(change: Change, max_bytes: int) -> Change:
    """The change itself or, if its plan has grown too large, one that fails the session."""
    try:
        if change.plan:
            check_plan_size(change.plan, max_bytes)
    except ValueError as error:
        failed = Finish(Status.FAILED, Reason.TOO_LARGE)
        return replace(change, to=failed, error=str(error), plan=None, best=None)
    return change


def close_step(plan: Plan, state: StepState, progress: Progress, draft: str) -> Plan:
    """The plan with its current step in `state`, and `draft` as that step's output."""
    assert progress.best is not None
    score, number = progress.best.score, progress.best.number
    return plan.recorded(state, output=json.loads(draft), score=score, attempt=number)


def make_move(plan: Plan, move: Move, progress: Progress, best: str | None) -> Plan:
    """The plan after a move. A step that it leaves unpassed keeps its best draft, below the bar."""
    if move.kind == "push":
        plan = set_aside(plan, progress, best)
    elif move.kind in ("advance", "break_out") and best and progress.best and plan.is_open:
        plan = close_step(plan, "below_bar", progress, best)
    return plan.moved(move)


def set_aside(plan: Plan, progress: Progress, best: str | None) -> Plan:
    """The plan with the current step's best draft kept, so that another step can run first."""
    if not (best and progress.best and plan.is_open):
        return plan
    used = plan.current.used + progress.attempts
    return close_step(plan, "todo", progress, best).recorded(
        "todo", set_aside=progress.best, used=used
    )


def after_step(policy: Policy, progress: Progress, plan: Plan) -> Change:
    """The change that follows when the current step has passed or been approved."""
    if plan.unapplied:
        return Change(Queue(), progress=progress, plan=plan, ends_attempt=True)
    onward = plan.onward()
    if policy.auto_advance or onward.finished:
        return go_on(policy, progress, onward.replace(stretch=plan.stretch + 1))
    paused = carry_out(Decision(Status.PAUSED, Reason.CALLER), policy, progress)
    return replace(paused, plan=plan, ends_attempt=True)


def go_on(policy: Policy, progress: Progress, plan: Plan) -> Change:
    """The change that starts the plan's current step afresh, or finishes if there is none."""
    best = NO_DRAFT
    if plan.finished:
        progress = progress.replace(question=None, answer_key=None)
        ending = Queue() if plan.unapplied else _verdict(plan)
        return Change(ending, progress=progress, plan=plan, best=best, ends_attempt=True)
    progress = progress.new_round(best=None, feedback=None)
    step = plan.current
    if step.set_aside:
        allowed = max(1, policy.max_attempts - step.used)
        progress = progress.replace(best=step.set_aside, allowed=allowed, feedback=step.feedback)
        best = json.dumps(step.output)
        plan = plan.recorded(
            "todo", set_aside=None, feedback=None, output=None, score=None, attempt=None
        )
    to: Destination = Queue()
    error = None
    if step.held:
        to, error = Pause(Reason.REVIEW), step.held
    elif progress.total >= MAX_SESSION_ATTEMPTS:
        to = Finish(Status.EXHAUSTED, Reason.MAX_ATTEMPTS)
    elif policy.max_steps and plan.stretch >= policy.max_steps:
        to, plan = Pause(Reason.MAX_STEPS), plan.replace(stretch=0)
    return Change(to, progress=progress, plan=plan, best=best, ends_attempt=True, error=error)


def _verdict(plan: Plan) -> Finish:
    states = {step.state for step in plan.steps}
    if "below_bar" in states:
        return Finish(Status.EXHAUSTED, Reason.MOVED_ON)
    return Finish(Status.PASSED, Reason.APPROVED if "approved" in states else Reason.THRESHOLD)
