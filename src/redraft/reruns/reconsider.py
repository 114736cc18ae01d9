"""What becomes of a row's stored drafts under a new policy, or with new scores.

The producer applies this when that takes no call, and a worker when it does.
"""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from redraft.core.attempt import Attempt
from redraft.core.change import NO_DRAFT, Change, Finish, Pause, Queue, back_at
from redraft.core.decide import after_step, close_step, decide, extended_trail, go_on, set_aside
from redraft.core.history import Standing
from redraft.core.ids import fingerprint
from redraft.core.plan import PlanStep
from redraft.core.policy import Policy
from redraft.core.progress import Best, Progress, Ruling, remembered
from redraft.core.record import Record
from redraft.core.score import Assessment, Mark, Tier
from redraft.core.status import Reason, Status
from redraft.core.validation import clip

Rule = Callable[[Sequence[Attempt]], Ruling]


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
    new_faults: Mapping[str, str] = field(default_factory=dict)
    """What each gate says against it, of those that it had not failed before."""
    new_marks: tuple[Mark, ...] = ()
    """The scores of the other scorers that are new, unless it had fallen short of them before."""

    def broken_rules(self, bar: float) -> tuple[str, ...]:
        """What it fails that it was not asked for before."""
        broken = [*self.new_faults.values()]
        if self.assessment.score < bar:
            for mark in self.new_marks:
                score = mark.score
                if score.value < bar:
                    broken.append(score.feedback or f"'{mark.name}' gives it {score.value:g}.")
        return tuple(broken)


Scores = Mapping[int | None, Rescored]
"""New scores by the number of the attempt. A draft that is not there keeps its own."""


def stored_drafts(record: Record) -> list[StoredDraft]:
    """The drafts that a change of the checks concerns: the best one, and that of each step."""
    plan, best, decision = record.plan, record.progress.best, record.decision
    if decision == "reject" or (record.rescore and record.rescore.was.status is Status.REJECTED):
        return []
    drafts = []
    for position, step in enumerate(plan.steps if plan else ()):
        if step.attempt:
            decided = step.state == "approved" or bool(step.held)
            drafts.append(StoredDraft(step.attempt, json.dumps(step.output), decided, position))
    number = best.number if best else None
    if record.best_json and plan is None:
        drafts.append(StoredDraft(number, record.best_json, bool(decision)))
    elif record.best_json and plan and plan.is_open:
        drafts.append(StoredDraft(number, record.best_json, bool(plan.current.held), plan.position))
    refusal_of = record.progress.refusal_of  # no new score may pass a text that a person sent back
    return [each for each in drafts if each.decided or not refusal_of(json.loads(each.json))]


def reconsidered(
    record: Record,
    policy: Policy,
    was: Standing,
    scores: Scores,
    *,
    funded: bool = False,
    rule: Rule | None = None,
) -> Change:
    """The change that brings a row's verdict into line with `policy` and with any new `scores`.

    A row that gave up for its batch's budget is `funded` once that has been raised. New scores
    are put to the job's completion `rule`, if it has one.
    """
    decided = [each.number for each in stored_drafts(record) if each.decided]
    if was.status is Status.REJECTED:
        return _as_it_was(was)
    broken = {n: scores[n].broken_rules(policy.threshold) for n in decided if n in scores}
    newly_failed = [name for n in broken for name in scores[n].new_faults]
    overruled = tuple(sorted({*record.progress.overruled, *newly_failed}))
    if decided and record.plan is None:
        progress = record.progress.replace(overruled=overruled)
        return _after_a_person(progress, was, broken.get(decided[0], ()))
    attempts = {
        n: _rescored(record.attempt(n), each)
        for n, each in scores.items()
        if n and n not in decided
    }
    progress = _under(policy, record, attempts).replace(overruled=overruled)
    if scores and progress.attempts:
        this_round = [
            attempts.get(each.number, each) for each in record.attempts(progress.attempts)
        ]
        progress = progress.replace(ruled=rule(this_round) if rule else None)
    if gives_up_no_longer(record, policy, funded=funded):
        progress = progress.replace(gave_up=None)
    found = scores.get(progress.best.number) if progress.best else None
    best = found.json if found else record.best_json
    touched = bool(found and found.broken_rules(policy.threshold))
    if record.plan:
        change = _on_plan(record, policy, was, progress, scores, attempts, broken, touched=touched)
    else:
        touched = touched or _lost(was, record, attempts)
        change = _decided(record, policy, was, progress, touched=touched)
    same_text = all(
        fingerprint(scores[each.number].json) == fingerprint(each.json)
        for each in stored_drafts(record)
        if each.number in attempts
    )
    same_pause = was.status is Status.PAUSED and was.reason is change.to.reason
    if same_text and change.to.status is was.status and (was.status.final or same_pause):
        same_scores = all(each.score == record.attempt(n).score for n, each in attempts.items())
        before = _as_it_was(was)
        change = replace(
            change, to=before.to, updated_at=before.updated_at if same_scores else None
        )
    return replace(
        change, rescored=[*attempts.values()], best=best if change.best is None else change.best
    )


def gives_up_no_longer(record: Record, policy: Policy | None, *, funded: bool) -> bool:
    """Whether a row that gave up should think again, with more money or with other choices."""

    def terms(each: Policy) -> object:
        choices = sorted(each.models), each.ladder, each.feedback
        return *choices, each.max_cost_per_pass, each.max_cost, each.max_tokens

    return funded or bool(policy and record.policy and terms(policy) != terms(record.policy))


def held_step(record: Record, step: PlanStep, why: str, feedback: str | None = None) -> PlanStep:
    """An approved step that the plan will stop at, for a person to decide on its text again."""
    best = _best_of(step, record, {})
    return step.model_copy(
        update={
            "state": "todo",
            "held": why,
            "feedback": feedback,
            "seen_done": True,
            "set_aside": best,
            "applied": False,
        }
    )


def _after_a_person(progress: Progress, was: Standing, faults: Sequence[str]) -> Change:
    """A text that a person approved stays as it is: passed, or in the inbox with the reason."""
    if faults:
        return Change(
            Pause(Reason.REVIEW),
            progress=progress.replace(feedback=clip("\n".join(faults))),
            error=_why(faults),
        )
    if was.status is Status.PASSED:
        return _as_it_was(was)
    why = was.error or "A person approved this text before the row was stopped."
    return Change(
        Pause(Reason.REVIEW),
        error=why,
        updated_at=was.updated if was.reason is Reason.REVIEW else None,
    )


def _why(faults: Sequence[str]) -> str:
    return clip(" ".join(["A person approved this text, and it breaks a new rule:", *faults]))


def _as_it_was(was: Standing) -> Change:
    return Change(back_at(was), updated_at=was.updated)


def _rescored(attempt: Attempt, found: Rescored) -> Attempt:
    new = found.assessment
    fields = {
        name: getattr(new, name)
        for name in ("score", "tier", "feedback", "details", "scores", "failed_fields")
    }
    if found.flaw and not attempt.flaw:
        fields |= {"flaw": found.flaw, "draft": json.loads(found.json)}
    return attempt.model_copy(update=fields)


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
            best=Best.of(new),
            feedback=progress.feedback if noted and progress.allowed else new.feedback,
            faults=remembered((), new.feedback),
            stale=progress.total,
        )
    has_other_limit = old and policy.max_attempts != old.max_attempts
    if has_other_limit and progress.allowed and policy.max_attempts > progress.allowed:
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
    fresh = progress.afresh()
    if touched and (was.status.final or decision.status is not Status.WAITING):
        return Change(Queue(), progress=fresh.new_round(faults=progress.faults), reopens=True)
    if decision.status is Status.WAITING and same_caps and _ran_out_of_budget(was, record):
        decision = decide(policy, progress, out_of_budget=True)
    if decision.status is Status.WAITING:
        if was.status.final:
            progress = fresh.replace(question=None, answer_key=None)
        return Change(Queue(), progress=progress)
    if decision.status is Status.PAUSED:
        return Change(Pause(decision.reason), progress=progress)
    return Change(Finish(decision.status, decision.reason), progress=progress)


def _ran_out_of_budget(was: Standing, record: Record) -> bool:
    """A row that waits for review with attempts left has stopped for its own budget too."""
    if record.progress.gave_up or (record.policy and record.policy.may_give_up and record.rescore):
        return False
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
    broken: Mapping[int | None, Sequence[str]],
    *,
    touched: bool,
) -> Change:
    """Each step that ran is decided again. The plan goes back for those that no longer pass."""
    assert record.plan is not None
    plan = record.plan
    reopened: list[int] = []
    steps = list(plan.steps)
    tried = Counter(each.step for each in record.attempts())
    for position, step in enumerate(steps):
        if step.state == "approved" and (faults := broken.get(step.attempt)):
            steps[position] = held_step(record, step, _why(faults), clip("\n".join(faults)))
            reopened.append(position)
        if step.state in ("approved", "skipped") or step.held or step.attempt is None:
            continue
        best, found = _best_of(step, record, attempts), scores.get(step.attempt)
        used = tried[position]
        outcome: dict[str, object] = {"score": best.score}
        if found:
            outcome["output"] = json.loads(found.json)
        if step.state == "todo":
            outcome["set_aside"] = step.set_aside and best
        elif progress.ruled and best.rank >= record.attempt(best.number).assessment.rank:
            pass  # a completion rule has closed it, and nothing new speaks against that
        elif best.tier is Tier.SOUND and best.score >= policy.bar(used):
            outcome["state"] = "passed"
        elif step.state == "passed":
            outcome |= {
                "state": "todo",
                "set_aside": best,
                "seen_done": True,  # its old work must not be taken for work done by hand
                "applied": False,
                "used": 0 if found else used,
            }
            outcome["feedback"] = attempts.get(best.number, record.attempt(best.number)).feedback
            reopened.append(position)
        steps[position] = step.model_copy(update=outcome)
    plan = plan.replace(steps=steps)
    fresh = progress.replace(age=0)
    if reopened:
        plan = set_aside(plan, progress, record.best_json).replace(
            position=min(reopened), stretch=0
        )
        change = go_on(policy, fresh, plan)
        return replace(change, reopens=isinstance(change.to, Queue))
    if plan.finished:
        return go_on(policy, progress, plan)
    if not plan.is_open:
        return after_step(policy, fresh, plan)
    if plan.current.held:
        return Change(Pause(Reason.REVIEW), progress=progress, plan=plan, error=plan.current.held)
    change = _decided(record, policy, was, progress, touched=touched)
    if change.to.status is not Status.PASSED:
        return replace(change, plan=plan)
    found = scores.get(progress.best.number) if progress.best else None
    draft = found.json if found else record.best_json or NO_DRAFT
    return after_step(policy, fresh, close_step(plan, "passed", progress, draft))


def _best_of(step: PlanStep, record: Record, attempts: Mapping[int, Attempt]) -> Best:
    assert step.attempt is not None
    return Best.of(attempts.get(step.attempt) or record.attempt(step.attempt))
