"""What a second submit does to a row that is there already.

Drafts are what was paid for, and scores and verdicts follow from them. So a row is generated
again only if what it is generated from has changed, and whatever that replaces is added to the
history. reruns/comparison.py finds the result to go on from, and `revise` gives the write.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from typing import Literal

from redraft.core.change import Change, Finish, NewInput, Pause, Queue, Update, back_at
from redraft.core.decide import go_on, set_aside
from redraft.core.history import Previous, Rescore, Snapshot, Standing
from redraft.core.ids import DEFERRED, SPARE
from redraft.core.job_spec import JobSpec, with_timing_of
from redraft.core.plan import Plan
from redraft.core.progress import Progress
from redraft.core.record import Record
from redraft.core.result import has_text
from redraft.core.score import Tier
from redraft.core.status import INTERRUPTED, Reason, Status
from redraft.reruns.comparison import Difference
from redraft.reruns.reconsider import Scores, gives_up_no_longer, held_step, reconsidered

RerunAction = Literal["kept", "decided", "checked", "held", "continued", "redone"]
"""What a rerun means for a row: nothing, another verdict at no cost, scoring by a worker, the
inbox, more attempts under the same rules, or new drafts because of a change."""

_NOTHING = Update()


@dataclass(frozen=True)
class RowUpdate:
    """What to write to a row, in one step. A plain `Update` leaves it where it is."""

    action: RerunAction
    update: Update | None = None
    snapshot: Snapshot | None = None
    """What takes the place of the row's present result first. An empty one starts it afresh."""
    other_maker: bool = False
    """What it cost before says little of what it will cost now."""
    other_outcome: bool = False
    """Its attempts would end otherwise now, so a ladder should not go on learning from them."""

    def status_of(self, record: Record) -> Status:
        """The status that a row has once this is written."""
        return self.update.to.status if isinstance(self.update, Change) else record.status


def revise(
    record: Record,
    row: NewInput,
    closest: Difference,
    scores: Scores | None = None,
    rules: tuple[str, ...] | None = None,
) -> RowUpdate:
    """What to write so that the row agrees with what is wanted.

    `scores` are its drafts' scores by the present `rules`, or None if only a worker can tell.
    """
    revision = _revise(record, row, closest, scores, rules)
    if closest.source or closest.checks or _asks_otherwise(closest):
        revision = replace(revision, other_outcome=True)
    if revision.update:
        waited = record.waited_after_a_rerun(afresh=revision.snapshot is not None)
        revision = replace(revision, update=replace(revision.update, waited=waited))
    if not (closest.wanted.recheck and record.has_previous):
        return revision
    return replace(revision, update=replace(revision.update or _NOTHING, rechecked=True))


def copy_of(record: Record, checkpoints: Mapping[str, str]) -> RowUpdate:
    """What makes a row stand where another does. Calls that are at a provider stay the other's."""
    change = Change(Queue())
    is_untold = record.is_candidate and not record.progress.interactions
    if is_untold and record.status in (Status.PASSED, Status.EXHAUSTED):
        # A worker reaches the verdict anew, at no cost, so that the job's post steps run.
        undecided = Rescore(was=Standing(status=Status.QUEUED), saved=True)
        change = Change(Queue(), progress=record.progress, rescore=undecided)
    elif record.status.final or record.reason is Reason.REVIEW:
        was = record.stands
        change = Change(
            back_at(was), progress=record.progress, error=was.error, updated_at=was.updated
        )
    own = {key: each for key, each in checkpoints.items() if not key.endswith((DEFERRED, SPARE))}
    change = replace(change, checkpoints={**record.unscored_checkpoint, **own})
    fields = {**record.snapshot.fields, "decided": str(record.decided), "work_id": record.work_id}
    if "undo" in record.stored.fields:
        fields["undo"] = record.stored.fields["undo"]
    return RowUpdate("kept", change, record.snapshot._replace(fields=fields))


def replacing(stored: Record, spec: JobSpec, copy: RowUpdate) -> RowUpdate:
    """A copy that takes the place of a row's result, which goes into the history as after any rerun."""
    assert copy.update
    waited = stored.waited_after_a_rerun(afresh=True)
    return replace(
        copy, update=replace(copy.update, previous=_previous(stored, spec), waited=waited)
    )


def _asks_otherwise(closest: Difference) -> bool:
    made, old, wanted = closest.made, closest.base.policy, closest.wanted
    if wanted.inputs_only or not (made and old):
        return False
    return (made.version, old.threshold) != (wanted.made.version, wanted.policy.threshold)


def _revise(
    record: Record,
    row: NewInput,
    closest: Difference,
    scores: Scores | None,
    rules: tuple[str, ...] | None,
) -> RowUpdate:
    base = closest.base
    stopped = base.status in INTERRUPTED or base.reason is Reason.DEADLINE
    has_nothing = stopped and not (_has_work(base) or base.has_unread_replies)
    if closest.needs_drafts or has_nothing:
        return _afresh(record, row, closest)
    running = base is record and record.status is Status.RUNNING
    update = Update(
        input=row if base.fingerprint != row.fingerprint else None,
        overrides=closest.wanted.overrides if base.overrides != closest.wanted.overrides else None,
        forgets_scores=closest.checks,
    )
    is_changed = closest.checks or update.overrides is not None
    if base.policy is None and not stopped and not (running and is_changed):
        return RowUpdate("kept", None if update == _NOTHING else update)  # its first run is to come
    update = _with_job_spec(update, closest, rules)
    funded = base.wants_funds(closest.wanted.funds)
    if base is record and not (closest.checks or update.policy or stopped or funded):
        return RowUpdate("kept", None if update == _NOTHING else update)
    has_effects = base is not record and base.plan and base.plan.has_effect
    if running or base.rescore or has_effects or (closest.checks and scores is None):
        return _left_to_a_worker(record, closest, update)
    policy = update.policy or base.policy or closest.wanted.policy
    change = reconsidered(base, policy, base.stands, scores or {}, funded=funded)
    return _carried_out(record, closest, _together(change, update))


def _with_job_spec(update: Update, closest: Difference, rules: tuple[str, ...] | None) -> Update:
    """A row that is not generated again counts as made by the present job spec, but for its version."""
    base, wanted = closest.base, closest.wanted
    if wanted.inputs_only and base.policy:
        if base.made and rules and rules != base.made.rules:
            update = replace(update, made=base.made.model_copy(update={"rules": rules}))
        return replace(update, overrides=None)
    old = closest.made or wanted.made
    own = {
        "version": old.version,
        "generator_code": old.generator_code or wanted.made.generator_code,
        "rules": rules or old.rules,
    }
    if old.scorer_code is not None and not rules:  # the worker that scores it again notes the new
        own["scorer_code"] = old.scorer_code
    made, policy = wanted.made.model_copy(update=own), wanted.policy
    if base.policy and base.stamp == wanted.stamp:  # one that a reprocess gave it holds until then
        ended = base.status.final and base.status not in INTERRUPTED
        may_run_again = closest.checks or base.wants_funds(wanted.funds)
        policy = base.policy if ended and not may_run_again else with_timing_of(base.policy, policy)
    return replace(
        update,
        policy=policy if policy != base.policy else None,
        stamp=wanted.stamp if base.stamp != wanted.stamp else None,
        made=made if made != base.made else None,
        job_version=None if base.policy else made.version,
    )


def _afresh(record: Record, row: NewInput, closest: Difference) -> RowUpdate:
    """New drafts or, where a person wrote the text, their decision on it."""
    wanted = closest.wanted
    start = Update(
        input=row, overrides=wanted.overrides, previous=_previous(record, closest.wanted.spec)
    )
    if record.decision != "edit":
        action: RerunAction = "redone" if closest.needs_drafts else "continued"
        done = (*record.progress.undone, *record.progress.interactions)
        texts = tuple(each for each in done if each.edit is not None or each.before is not None)
        change = Change(Queue(), progress=Progress(undone=texts) if texts else None)
        return RowUpdate(action, _together(change, start), Snapshot(), closest.maker)
    why = "A person edited this text, and the row's input has changed since."
    start = replace(
        start,
        policy=wanted.policy,
        stamp=wanted.stamp,
        job_version=wanted.made.version,
        made=wanted.made,
        rescore=False,
    )
    if record.plan is None:
        progress = Progress(
            interactions=record.progress.interactions, undone=record.progress.undone
        )
        change = Change(Pause(Reason.REVIEW), error=why, best=record.best_json, progress=progress)
        return RowUpdate("held", _together(change, start), Snapshot())
    # The plan stays, because an edit belongs to one of its steps. The other steps are written again.
    plan = set_aside(record.plan, record.progress, record.best_json)
    steps = [
        held_step(record, step, why) if step.state == "approved" or step.held else step.cleared()
        for step in plan.steps
    ]
    change = go_on(
        wanted.policy, record.progress.replace(age=0), plan.replace(steps=steps, stretch=0).onward()
    )
    return RowUpdate("held", _together(replace(change, reopens=True), start), record.snapshot)


def _left_to_a_worker(record: Record, closest: Difference, update: Update) -> RowUpdate:
    """Mark the row, so that its next run scores it again and then decides."""
    base = closest.base
    undoes = base is not record
    saves = closest.checks and has_text(base) and not base.rescore
    keeps_input = base.decision or (closest.made and closest.made.rules is None)
    mark = base.rescore or Rescore(
        was=base.stands,
        saved=saves and not undoes,
        scored_input=base.input if keeps_input else None,
    )
    update = replace(
        update,
        rescore=mark.model_copy(update={"everything": mark.everything or closest.wanted.recheck}),
        previous=_previous(record, closest.wanted.spec) if saves or undoes else None,
    )
    if not undoes and record.status is Status.RUNNING and not record.rescore:
        # Its run may be paying for a call, so it is left to end.
        return RowUpdate("checked", update)
    progress = base.progress.replace(age=0, errors=0)
    if gives_up_no_longer(base, update.policy, funded=base.wants_funds(closest.wanted.funds)):
        progress = progress.replace(gave_up=None)
    change = Change(
        Queue(), progress=progress, plan=_undone(record, base), checkpoints=base.unscored_checkpoint
    )
    return RowUpdate("checked", _together(change, update), base.snapshot if undoes else None)


def _carried_out(record: Record, closest: Difference, change: Change) -> RowUpdate:
    """A decision that the producer could make itself, as the least write that carries it out."""
    base, to = closest.base, change.to
    undoes = base is not record
    same_pause = isinstance(to, Pause) and to.reason is base.reason
    stands = same_pause or (isinstance(to, Finish) and to.as_before)
    same_draft = change.best in (None, base.best_json)
    if not undoes and same_draft and (change.updated_at or _goes_on(base, change)):
        parts = {each.name: getattr(change, each.name) for each in fields(Update)}
        return RowUpdate("kept", Update(**parts))
    if undoes and isinstance(to, Finish) and record.status.final:
        # Its post steps have seen another result, so they run again.
        change = replace(change, to=Finish(to.status, to.reason))
    if undoes or (closest.checks and not stands):
        change = replace(change, previous=_previous(record, closest.wanted.spec))
    # If only the rows that keep their verdict stayed in an audit, it would be no random sample.
    best = (change.progress or base.progress).best
    is_sound = best and best.tier is Tier.SOUND
    if record.in_audit and is_sound and not undoes and isinstance(to, Finish | Pause):
        change = replace(change, audit=True)
    action: RerunAction = "kept" if stands and not undoes else "decided"
    if isinstance(to, Queue):
        was_cut_short = base.status in INTERRUPTED or base.progress.gave_up
        action = "continued" if was_cut_short and not change.reopens else "redone"
    elif isinstance(to, Pause) and change.error:
        action = "held"
    return RowUpdate(
        action,
        replace(change, checkpoints=base.unscored_checkpoint),
        base.snapshot if undoes else None,
    )


def _goes_on(base: Record, change: Change) -> bool:
    """Whether an open row just carries on, and so can keep its timer or its question."""
    same_step = not (base.plan and change.plan) or base.plan.position == change.plan.position
    was_open = not base.status.final and base.reason is not Reason.REVIEW
    waits_for_caller = base.reason is Reason.CALLER and base.policy and not base.policy.auto_retry
    if waits_for_caller and change.policy and change.policy.auto_retry:
        return False
    return isinstance(change.to, Queue) and was_open and same_step and not change.reopens


def _undone(record: Record, base: Record) -> Plan | None:
    """An earlier plan, whose effects must run again where the present one has put other text."""
    plan = base.plan
    if plan is None or base is record:
        return plan
    now = record.plan.steps if record.plan else ()
    for position, step in enumerate(plan.steps):
        if position >= len(now) or now[position].output != step.output:
            plan = plan.with_step(position, applied=False)
    return plan


def _has_work(base: Record) -> bool:
    return bool(base.attempt_count or base.unscored_json or base.best_json or base.plan)


def _previous(record: Record, spec: JobSpec) -> Previous | None:
    """The present result for the history, unless it has no work of its own."""
    is_held_copy = record.held and record.has_previous and not record.plan
    if is_held_copy or (record.rescore and record.rescore.saved) or not _has_work(record):
        return None
    return Previous(record.snapshot, spec.source_of(record.input))


def _together(change: Change, update: Update) -> Change:
    """The change, with those parts of an update that it does not set itself."""
    names = [each.name for each in fields(Update)]
    unset = [name for name in names if getattr(change, name) == getattr(_NOTHING, name)]
    return replace(change, **{name: getattr(update, name) for name in unset})
