"""What becomes of a row's stored drafts under a new policy, or with new scores.

The producer applies this when that takes no call, and a worker when it does.
"""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from redraft.session.attempt import Attempt
from redraft.session.change import NO_DRAFT, Change, Finish, Pause, Queue
from redraft.session.decide import decide, extended_trail
from redraft.session.edition import Standing
from redraft.session.faults import remembered
from redraft.session.identity import fingerprint
from redraft.session.limits import clip
from redraft.session.outcomes import after_step, close_step, go_on, set_aside
from redraft.session.plan import PlanStep
from redraft.session.policy import Policy
from redraft.session.progress import Best, Progress
from redraft.session.record import Record
from redraft.session.score import Assessment, Mark, Tier
from redraft.session.status import Reason, Status

INTERRUPTED = (Status.FAILED, Status.CANCELLED, Status.EXPIRED)
"""A row that ended in one of these ways has had no verdict on its drafts."""


class StoredDraft(NamedTuple):
    """A draft that a row's result shows, with the number of its attempt."""

    number: int | None
    json: str
    decided: bool
    """A person approved it, and perhaps wrote it."""
    position: int | None = None
    """Its step's place in the plan."""


@dataclass(frozen=True, slots=True)
class Rescored:
    """A stored draft under the present checks."""

    json: str
    assessment: Assessment
    flaw: str | None = None
    new_faults: tuple[str, ...] = ()
    """What the gates that are new say against it."""
    new_marks: tuple[Mark, ...] = ()
    """The scores that the other new scorers gave it."""

    def broken_rules(self, bar: float) -> tuple[str, ...]:
        """What it fails that it was not asked for before."""
        low = [
            mark
            for mark in self.new_marks
            if mark.score.value < bar and self.assessment.score < bar
        ]
        said = (
            mark.score.feedback or f"'{mark.name}' gives it {mark.score.value:g}." for mark in low
        )
        return (*self.new_faults, *said)


Scores = Mapping[int | None, Rescored]
"""New scores by the number of the attempt. A draft that is not there keeps its own."""


def stored_drafts(record: Record) -> list[StoredDraft]:
    """The drafts that a change of the checks concerns: the best one, and that of each step."""
    plan, best, decision = record.plan, record.progress.best, record.decision
    drafts = [
        StoredDraft(step.attempt, json.dumps(step.output), step.state == "approved", position)
        for position, step in enumerate(plan.steps if plan else ())
        if step.attempt
    ]
    if record.best_json and (plan is None or plan.is_open):
        decided = plan is None and decision is not None
        drafts.append(
            StoredDraft(
                best.number if best else None,
                record.best_json,
                decided,
                plan.position if plan else None,
            )
        )
    return drafts


def reconsidered(record: Record, policy: Policy, was: Standing, scores: Scores) -> Change:
    """The change that brings a row's verdict into line with `policy` and with any new `scores`."""
    decided = [each.number for each in stored_drafts(record) if each.decided]
    if was.status is Status.REJECTED:
        return _as_it_was(was)
    for number in decided:
        if number in scores and (broken := scores[number].broken_rules(policy.threshold)):
            return _held(
                record, "A person approved this text, and it breaks a new rule:", broken, number
            )
    if decided and record.plan is None:
        why = record.error or "A person approved this text before the row was stopped."
        return _as_it_was(was) if was.status is Status.PASSED else _held(record, why)
    attempts = {
        n: _rescored(record.attempt(n), each)
        for n, each in scores.items()
        if n and n not in decided
    }
    progress = _under(policy, record, attempts)
    found = scores.get(progress.best.number) if progress.best else None
    best = found.json if found else record.best_json
    touched = bool(found and found.broken_rules(policy.threshold))
    if record.plan:
        change = _on_plan(record, policy, was, progress, scores, attempts, touched=touched)
    else:
        change = _decided(
            record, policy, was, progress, touched=touched or _lost(was, record, attempts)
        )
    same_text = all(
        fingerprint(scores[each.number].json) == fingerprint(each.json)
        for each in stored_drafts(record)
        if each.number in attempts
    )
    if (
        same_text
        and change.to.status is was.status
        and (was.status.final or (was.status is Status.PAUSED and was.reason is change.to.reason))
    ):
        same_scores = all(each.score == record.attempt(n).score for n, each in attempts.items())
        before = _as_it_was(was)
        change = replace(
            change, to=before.to, updated_at=before.updated_at if same_scores else None
        )
    return replace(
        change, rescored=[*attempts.values()], best=best if change.best is None else change.best
    )


def _held(
    record: Record, why: str, faults: Sequence[str] = (), number: int | None = None
) -> Change:
    """Send a person's text to the inbox, as it is, for them to decide again."""
    why, feedback = " ".join([why, *faults]), clip("\n".join(faults)) or None
    if record.plan is None:
        return Change(
            Pause(Reason.REVIEW), progress=record.progress.replace(feedback=feedback), error=why
        )
    plan = record.plan
    position = next(i for i, step in enumerate(plan.steps) if step.attempt == number)
    step = plan.steps[position]
    progress = record.progress.new_round(best=_best_of(step, record, {}), feedback=feedback)
    plan = set_aside(plan, record.progress, record.best_json).replace(position=position)
    plan = plan.recorded("todo", output=None, score=None, attempt=None)
    return Change(
        Pause(Reason.REVIEW), progress=progress, plan=plan, best=json.dumps(step.output), error=why
    )


def _as_it_was(was: Standing) -> Change:
    assert was.reason is not None
    if was.status.final:
        return Change(Finish(was.status, was.reason, as_before=True), updated_at=was.updated)
    return Change(Pause(was.reason), updated_at=was.updated)


def _rescored(attempt: Attempt, found: Rescored) -> Attempt:
    new = found.assessment
    fields = {
        name: getattr(new, name)
        for name in ("score", "tier", "feedback", "details", "scores", "failed_fields")
    }
    flawed = (
        {"flaw": found.flaw, "draft": json.loads(found.json)}
        if found.flaw and not attempt.flaw
        else {}
    )
    return attempt.model_copy(update=fields | flawed)


def _lost(was: Standing, record: Record, attempts: Mapping[int, Attempt]) -> bool:
    """Whether a row that had passed now scores less than it did."""
    return was.status is Status.PASSED and any(
        each.assessment.rank < record.attempt(number).assessment.rank
        for number, each in attempts.items()
    )


def _under(policy: Policy, record: Record, attempts: Mapping[int, Attempt]) -> Progress:
    """The progress with the best draft's new score, and with what the new policy needs."""
    progress, old = record.progress, record.policy
    if progress.best and (new := attempts.get(progress.best.number)):
        # What the old rules said of other drafts may no longer hold. A reviewer's note does.
        noted = progress.feedback != record.attempt(progress.total).feedback
        progress = progress.replace(
            best=Best(number=new.number, tier=new.tier, score=new.score),
            feedback=progress.feedback if noted and progress.allowed else new.feedback,
            faults=remembered((), new.feedback),
            stale=progress.total,
        )
    if (
        progress.allowed
        and old
        and policy.max_attempts != old.max_attempts
        and policy.max_attempts > progress.allowed
    ):
        progress = progress.replace(allowed=None)
    if old and policy.plateau != old.plateau:
        trail: tuple[float, ...] = ()
        ranks = [each.assessment.rank for each in record.attempts(progress.attempts)]
        for count in range(1, len(ranks) + 1):
            trail = extended_trail(policy, trail, max(ranks[:count]))
        progress = progress.replace(trail=trail)
    return progress


def _decided(
    record: Record, policy: Policy, was: Standing, progress: Progress, *, touched: bool
) -> Change:
    """The decision on the best draft. One that a new rule has `touched` gets a new round."""
    old = record.policy or policy
    same_caps = (old.max_tokens, old.max_cost) == (policy.max_tokens, policy.max_cost)
    decision = decide(policy, progress)
    if decision.status is Status.PASSED:
        return Change(Finish(Status.PASSED, decision.reason), progress=progress)
    fresh = progress.replace(errors=0, waits=0, age=0, post_tries={}, post_errors={})
    if touched and (was.status.final or decision.status is not Status.WAITING):
        return Change(Queue(), progress=fresh.new_round(faults=progress.faults), reopens=True)
    if decision.status is Status.WAITING and same_caps and _ran_out_of_budget(was, record):
        decision = decide(policy, progress, out_of_budget=True)
    if decision.status is Status.WAITING:
        return Change(
            Queue(),
            progress=fresh.replace(question=None, answer_key=None)
            if was.status.final
            else progress,
        )
    if decision.status is Status.PAUSED:
        return Change(Pause(decision.reason), progress=progress)
    return Change(Finish(decision.status, decision.reason), progress=progress)


def _ran_out_of_budget(was: Standing, record: Record) -> bool:
    """A row that waits for review with attempts left has stopped for its own budget too."""
    if was.reason is Reason.REVIEW and record.policy:
        return decide(record.policy, record.progress).status is Status.WAITING
    return was.status is Status.EXHAUSTED and was.reason is Reason.BUDGET


def _on_plan(
    record: Record,
    policy: Policy,
    was: Standing,
    progress: Progress,
    scores: Scores,
    attempts: Mapping[int, Attempt],
    *,
    touched: bool,
) -> Change:
    """Each step that ran is decided again. The plan goes back for those that no longer pass."""
    assert record.plan is not None
    plan, reopened = record.plan, {}
    steps, tried = list(plan.steps), Counter(each.step for each in record.attempts())
    for position, step in enumerate(steps):
        if step.state in ("approved", "skipped") or step.attempt is None:
            continue
        best, found = _best_of(step, record, attempts), scores.get(step.attempt)
        used = tried[position]
        outcome = {"score": best.score} | ({"output": json.loads(found.json)} if found else {})
        if step.state == "todo":
            outcome["set_aside"] = step.set_aside and best
        elif best.tier is Tier.SOUND and best.score >= policy.bar(used):
            outcome["state"] = "passed"
        elif step.state == "passed":
            outcome |= {
                "state": "todo",
                "set_aside": best,
                "applied": False,
                "used": 0 if found else used,
            }
            reopened[position] = attempts.get(best.number, record.attempt(best.number)).feedback
        steps[position] = step.model_copy(update=outcome)
    plan = plan.replace(steps=steps)
    fresh = progress.replace(age=0, post_tries={}, post_errors={})
    if reopened:
        plan = set_aside(plan, progress, record.best_json).replace(
            position=min(reopened), stretch=0
        )
        change = go_on(policy, fresh, plan)
        assert change.progress is not None
        return replace(
            change, progress=change.progress.replace(feedback=reopened[min(reopened)]), reopens=True
        )
    if plan.finished:
        return go_on(policy, progress, plan)
    if not plan.is_open:
        return after_step(policy, fresh, plan)
    change = _decided(record, policy, was, progress, touched=touched)
    if change.to.status is not Status.PASSED:
        return replace(change, plan=plan)
    found = scores.get(progress.best.number) if progress.best else None
    return after_step(
        policy,
        fresh,
        close_step(plan, "passed", progress, found.json if found else record.best_json or NO_DRAFT),
    )


def _best_of(step: PlanStep, record: Record, attempts: Mapping[int, Attempt]) -> Best:
    assert step.attempt is not None
    attempt = attempts.get(step.attempt) or record.attempt(step.attempt)
    return Best(number=attempt.number, tier=attempt.tier, score=attempt.score)
