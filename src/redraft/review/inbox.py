"""What a reviewer is shown of a session: its drafts, why it waits, and how much else does."""

from __future__ import annotations

from typing import Any, NamedTuple

from redraft.core.attempt import Attempt
from redraft.core.progress import Interaction, last_decision
from redraft.core.result import Result, fault_of
from redraft.core.score import Tier
from redraft.core.status import Reason, Status
from redraft.core.validation import Frozen


class InboxCounts(Frozen):
    """How many sessions wait for a person: in all, by job, and by the name of their batch."""

    total: int
    jobs: dict[str, int]
    batches: dict[str, int]


class KeptDraft(NamedTuple):
    """A draft that a reviewer can pick: an attempt's, or one that a person typed or sent back."""

    label: str
    draft: Any
    attempt: Attempt | None = None


def waits_for_person(result: Result) -> bool:
    """Whether it is in the inbox."""
    is_asked = result.question or result.reason is Reason.REVIEW
    return result.audit or bool(result.status is Status.PAUSED and is_asked and not result.stages)


def can_run_again(result: Result) -> bool:
    """Whether a reprocess would give a row another round."""
    is_beyond_help = result.reason in (Reason.INVALID_INPUT, Reason.CORRUPT)
    return result.done and not (result.decision or is_beyond_help)


def as_in_inbox(result: Result) -> Result:
    """The result itself or, for a row in an audit, with nothing that shows how it was scored."""
    if not result.audit:
        return result
    shown = ("session_id", "job", "key", "batch", "stage", "revision", "input", "output", "audit")
    fields = {name: getattr(result, name) for name in shown}
    return Result(**fields, status=Status.PAUSED, reason=Reason.REVIEW)


def draft_under_review(result: Result) -> Any:
    """The best draft. On a plan it is the current step's or, after the last, a list of them all."""
    if result.plan is None or result.plan.finished:
        return result.output
    if result.outdated and result.score is None:
        return None
    drafts = result.output or ()
    earlier = len(result.plan.scored(stop=result.plan.position))
    return drafts[earlier] if earlier < len(drafts) else None


def best_attempt(result: Result) -> Attempt | None:
    """The attempt that wrote the draft under review, unless a person did."""
    is_own = result.decision == "edit" and not result.plan
    return result.attempts[result.best_attempt - 1] if result.best_attempt and not is_own else None


def why_it_waits(result: Result) -> str | None:
    """The question, or what is wrong with the draft under review."""
    if result.question:
        return result.question.text
    best = best_attempt(result)
    said = fault_of(best) if best else None
    return "\n".join(filter(None, [result.error, said])) or None


def breaks_a_gate(result: Result) -> bool:
    """Whether the draft under review fails a gate."""
    best = best_attempt(result)
    return bool(best and best.tier is Tier.GATE_FAILED)


def kept_drafts(result: Result) -> list[KeptDraft]:
    """Every draft that can still be picked, the attempts' first. Of drafts that are alike, the first."""
    plan, best, shown = result.plan, best_attempt(result), draft_under_review(result)
    step = plan.position if plan else None
    kept = [
        KeptDraft(f"Attempt {each.number}", shown if each is best else each.draft, each)
        for each in result.attempts
        if each.step == step and not each.flaw
    ]
    if best is None or best.step != step:
        kept.append(KeptDraft("As it stands", shown))
    for each in _of_this_step(result):
        by = f" by {each.by}" if each.by else ""
        kept += [KeptDraft(f"Sent back{by}", each.before), KeptDraft(f"Typed{by}", each.edit)]
    distinct: dict[str, KeptDraft] = {}
    for draft in kept:
        is_best = best and draft.attempt is best
        if draft.draft is not None and (is_best or repr(draft.draft) not in distinct):
            distinct[repr(draft.draft)] = draft
    return [*distinct.values()]


def after_retry(result: Result) -> Attempt | None:
    """The attempt that a reviewer's retry brought, if nothing has been decided since."""
    last = last_decision(result)
    latest = result.attempts[-1] if result.attempts and not result.done else None
    is_new = last and latest and last.kind == "retry" and latest.finished_at >= last.at
    return latest if is_new else None


def _of_this_step(result: Result) -> list[Interaction]:
    typed = [*result.interactions, *result.undone]
    if result.plan is None:
        return typed
    if result.plan.finished:  # only an edit of the whole can be picked then
        return [each for each in typed if isinstance(each.edit, list) and each.before is None]
    approvals = [each.at for each in result.interactions if each.kind in ("approve", "edit")]
    return [each for each in typed if not approvals or each.at > approvals[-1]]
