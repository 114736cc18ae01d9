"""Spells an `Update` or a `Change` as the arguments of lua/lib/changes.lua."""

import json
import math
from functools import lru_cache

from redraft.core.attempt import NANO
from redraft.core.calls import stored_call
from redraft.core.change import Change, Finish, Pause, PostState, Update, Wait, WaitInQueue
from redraft.core.history import Snapshot
from redraft.core.ids import draft_key, fingerprint, random_id
from redraft.core.job_spec import MadeWith
from redraft.core.policy import Policy
from redraft.core.progress import Progress
from redraft.core.record import AUDIT_ENTRY, Record
from redraft.core.score import Tier
from redraft.core.stages import RowStages
from redraft.core.validation import clip
from redraft.storage.redis.scripts import Argument, milliseconds


def update_arguments(*updates: Update) -> dict[str, Argument]:
    """The `fields` and the `checkpoints` that the updates write. A later one wins."""
    if not updates:
        return {}
    fields, checkpoints = _written(*updates)
    return {
        "fields": fields,
        "checkpoints": checkpoints,
        **_rescoring(*updates),
    }


def change_arguments(change: Change, *updates: Update) -> dict[str, Argument]:
    """Everything that the change does, with any more updates to write in the same step."""
    fields, checkpoints = _written(change, *updates)
    fields["error"] = clip(change.error or "")
    if change.best is not None:
        fields["best"] = change.best
    if change.reopens:
        fields |= {"tries": "0", "spent_tokens": "", "spent_cost": ""}  # a round has a whole budget
    if change.undo is not None:
        fields["undo"] = change.undo.model_dump_json(exclude_defaults=True) if change.undo else ""
    if change.post_steps:
        fields |= _post_fields(change.post_steps)
    to, progress = change.to, change.progress
    timer = to.timer if isinstance(to, Wait | WaitInQueue | Pause) else None
    arguments: dict[str, Argument] = {
        "status": to.status.value,
        "reason": to.reason and to.reason.value,
        "delay": milliseconds(timer.seconds) if timer else None,
        "expires": timer.expires.value if timer and timer.expires else None,
        "line": to.wait_queue if isinstance(to, WaitInQueue) else None,
        "score": _inbox_rank(progress) if isinstance(to, Pause) else None,
        "ends_attempt": change.ends_attempt or change.attempt is not None,
        "fields": fields,
        "checkpoints": checkpoints,
        "forget": change.forget,
        **_rescoring(change, *updates),
        "short_of_funds": bool(progress and progress.gave_up and any(progress.gave_up.funds)),
        "audit": change.audit and f"{AUDIT_ENTRY}{random_id(4)}",
        "as_before": isinstance(to, Finish) and to.as_before,
        "is_undo": change.is_undo,
        "updated_at": milliseconds(change.updated_at),
    }
    if change.attempt:
        attempt = change.attempt.attempt
        arguments |= {
            "attempt": attempt.model_dump_json(exclude_defaults=True),
            "draft": change.attempt.draft,
            "event": f'{{"type":"score","attempt":{attempt.number},"score":{attempt.score}}}',
            "bucket": math.ceil(round(attempt.score * 10, 9)),
            "millionths": round(attempt.score * 1e6),
        }
    if outcome := change.outcome:
        situation = json.dumps(outcome.situation)
        arguments |= {"scope": outcome.scope, "situation": situation, "tally": outcome.tally}
    return arguments


def _post_fields(state: PostState) -> dict[str, str]:
    fields = {"delivery": str(state.delivery), "post_failures": ""}
    if state.failures.errors or state.failures.tries:
        fields["post_failures"] = state.failures.model_dump_json(exclude_defaults=True)
    for name, outputs in (("posted", state.done), ("outputs", state.outputs)):
        if outputs is not None:
            fields[name] = json.dumps(outputs) if outputs else ""
    return fields


def _stage_fields(row: RowStages) -> dict[str, str]:
    """A pipeline's row has the usage of its stages, which alone count it in their batch."""
    fields = {
        "stages": row.model_dump_json(exclude_defaults=True),
        "lines": " ".join(f"{status}={count}" for status, count in row.other_lines.items()),
    }
    for name, amount in row.usage:
        stored = round(amount * NANO if name.endswith("cost") else amount)
        fields[name] = str(stored) if stored else ""
    return fields


def _inbox_rank(progress: Progress | None) -> float | None:
    """A draft that failed a gate comes before every one that did not."""
    best = progress.best if progress else None
    if not best:
        return None
    return best.score + 1 if best.tier is Tier.SOUND else best.score


def _rescoring(*updates: Update) -> dict[str, Argument]:
    """Each attempt that is rewritten, by its index in the stored list, and what is kept of before."""
    previous = next((update.previous for update in updates if update.previous), None)
    return {
        "rescored": {
            str(each.number - 1): each.model_dump_json(exclude_defaults=True)
            for update in updates
            for each in update.rescored
        },
        "forget_scores": any(update.forgets_scores for update in updates),
        "previous": previous and stored_previous(previous.snapshot),
        "source": previous and previous.source,
        "rechecked": any(update.rechecked for update in updates),
    }


def stored_previous(snapshot: Snapshot) -> str:
    """A row's previous result, as storage/sql/saving.py takes it."""
    return json.dumps(snapshot, ensure_ascii=False, separators=(",", ":"))


def decision_entry(record: Record, change: Change) -> dict[str, str] | None:
    """The history's entry for a change that is a person's decision, an answer or an undo."""
    progress = change.progress or record.progress
    before, after = record.progress.interactions, progress.interactions
    if len(after) < len(before):
        return {"action": "undo"} | ({"person": change.undone_by} if change.undone_by else {})
    if len(after) == len(before):
        return None
    done = after[-1]
    text = None if done.edit is None else json.dumps(done.edit, ensure_ascii=False)
    if done.kind in ("approve", "edit"):
        text = _approved_text(record, change)
    best = progress.best or record.progress.best
    detail = done.model_dump(mode="json", include={"note", "question", "answer", "overruled"})
    entry = {"action": done.kind, "person": done.by, "text": text}
    entry["detail"] = json.dumps(detail | {"number": best and best.number}, ensure_ascii=False)
    return {name: value for name, value in entry.items() if value}


def _approved_text(record: Record, change: Change) -> str | None:
    plan = change.plan or record.plan
    if not (plan and record.plan):
        return change.best or record.best_json
    if record.plan.finished:
        return json.dumps([step.output for step in plan.scored()], ensure_ascii=False)
    return json.dumps(plan.steps[record.plan.position].output, ensure_ascii=False)


@lru_cache(256)
def _stored_policy(policy: Policy) -> str:
    return policy.model_dump_json()


@lru_cache(256)
def _stored_made(made: MadeWith) -> str:
    return made.model_dump_json(exclude_defaults=True)


def _failure_count(progress: Progress) -> int:
    """How often the present call has failed, with a timeout counted twice."""
    failed = progress.failed_calls
    if failed and (count := failed.count + failed.timeouts):
        return count
    # The job's own waits hold up a batch's retries just as its failed calls would.
    return max(0, progress.waits - 1)


def _written(*updates: Update) -> tuple[dict[str, str], dict[str, str]]:
    """The record's fields and the checkpoints, by name. An empty value deletes a field."""
    fields: dict[str, str] = {}
    checkpoints: dict[str, str] = {}
    for update in updates:
        checkpoints |= update.checkpoints
        if update.progress:
            fields["progress"] = update.progress.model_dump_json(exclude_defaults=True)
            fields["stumbles"] = str(_failure_count(update.progress) or "")
        if update.plan:
            fields["plan"] = update.plan.model_dump_json(exclude_defaults=True)
        if update.policy:
            fields["policy"] = _stored_policy(update.policy)
            # The wipe runs in Lua, and needs this without parsing the policy.
            fields["keep_drafts"] = (
                "1" if update.policy.keep_drafts or update.policy.keep_calls else ""
            )
        if update.overrides is not None:
            fields["overrides"] = json.dumps(update.overrides) if update.overrides else ""
        if update.input:
            fields |= {"input": update.input.json, "fingerprint": update.input.fingerprint}
            fields["trusted"] = "1" if update.input.trusted else ""
            fields["template"] = update.input.template
        if update.trusted:
            fields["trusted"] = "1"
        if update.tainted:
            fields["tainted"] = "1"
        if update.job_file:
            fields["job_file"] = update.job_file
        if update.said:
            fields |= stored_call(update.said)
        if update.images:
            fields["pictures"] = json.dumps(update.images)
        if update.shown is not None:
            fields["shown"] = json.dumps(update.shown) if update.shown else ""
        if update.made:
            fields["made"] = _stored_made(update.made)
        if update.rescore is not None:
            fields["rescore"] = (
                update.rescore.model_dump_json(exclude_defaults=True) if update.rescore else ""
            )
        if update.job_version:
            fields["job_version"] = update.job_version
        if update.stamp:
            fields["stamp"] = update.stamp
        if update.fits is not None:
            fields["fits"] = "yes" if update.fits else "no"
        if update.waited:
            fields["waited"] = update.waited
        if update.stages is not None:
            fields |= _stage_fields(update.stages) if update.stages else {"stages": "", "lines": ""}
        if update.earlier_work:
            fields["earlier_work"] = update.earlier_work
        if update.unchecked is not None:
            fields["unchecked"] = "1" if update.unchecked else ""
        if update.awake is not None:
            fields["awake"] = "-" if update.awake else ""
        if update.looked_again:
            fields["resumed"] = ""
        if update.outlived_crash:
            fields |= {"crashes": "", "guilty": ""}
        if update.isolation:
            fields["alone"] = update.isolation
        if update.supplied is not None:
            fields["supplied"] = fingerprint(update.supplied)
            checkpoints[draft_key()] = f'{{"value":{update.supplied}}}'
    return fields, checkpoints
