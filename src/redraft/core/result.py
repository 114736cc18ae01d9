"""What a caller sees of a session, open or finished."""

from __future__ import annotations

import json
import operator
from collections.abc import Callable, Iterable
from contextlib import suppress
from datetime import datetime
from typing import Any, Generic, Literal

from pydantic import Field, computed_field
from typing_extensions import TypeVar

from redraft.core.attempt import Attempt, Usage
from redraft.core.calls import ModelCall
from redraft.core.decide import attempts_left
from redraft.core.plan import Plan, PlanStep
from redraft.core.post_steps import Delivery
from redraft.core.progress import Interaction, Question
from redraft.core.record import Record, possible_undo
from redraft.core.score import Tier
from redraft.core.stages import Line, RowStages, StageResult, item_column, usage_of_all
from redraft.core.status import Reason, Status
from redraft.core.validation import Frozen

DraftT = TypeVar("DraftT", default=Any)
ItemT = TypeVar("ItemT")
_RETIRED = (
    "This row is no longer in its batch's input, so no export will have it unless it returns."
)


class Result(Frozen, Generic[DraftT]):
    """A session's status, its best draft, and how it got there."""

    session_id: str
    job: str
    version: str | None = None
    """The `version` that the job had when it last worked on the session."""
    made_with: str | None = None
    """For a row: a short hash of the prompt's template, the version and the models of its drafts."""
    sampled: bool = Field(False, exclude_if=operator.not_)
    """In an export after a sample: the row is one of those that the sample ran."""
    key: str | None = None
    batch: str | None = None
    """The id of its batch."""
    tenant: str | None = None
    revision: str | None = None
    """Changes whenever anything does that a person decides on. Give it to a decision as `seen`."""
    input: Any = None
    status: Status
    reason: Reason | None = None
    output: DraftT | None = None
    """The best draft. For a plan, a list of each step's best draft."""
    outdated: bool = False
    """`output` is from before the row or its rules changed, and nothing has replaced it yet."""
    outdated_output: Any = None
    """What a row that has not passed gave before such a change, if that is not `output`."""
    score: float | None = None
    """The best draft's score. For a plan, the lowest step's."""
    best_attempt: int | None = None
    attempts: list[Attempt] = Field(default_factory=list)
    attempts_exhausted: bool = False
    feedback: str | None = None
    """What the next attempt should change: the last score's feedback, or a reviewer's note."""
    unscored_draft: Any = None
    """A draft that was written but could not be scored, or has yet to be."""
    unusable_draft: str | None = None
    """When there is no `output`, the text of the latest reply that was not usable."""
    usage: Usage = Field(default_factory=Usage)
    calls: list[ModelCall] = Field(default_factory=list)
    """With `keep_calls`, every request to a model and its reply, oldest first."""
    error: str | None = None
    question: Question | None = None
    interactions: list[Interaction] = Field(default_factory=list)
    undone: list[Interaction] = Field(default_factory=list)
    """The decisions that were taken back, and those with a text that a rerun has made void."""
    decision: Literal["approve", "edit", "reject"] | None = None
    """What a person made of the draft. With `edit`, they wrote the output or a step of it."""
    can_undo: bool = False
    audit: bool = False
    """It waits in the inbox as one of a random sample. The inbox hides its scores and its status."""
    plan: Plan | None = None
    stage: str | None = Field(None, exclude_if=operator.not_)
    """The stage of a pipeline that it is or, for a pipeline's row, the one at which that stands."""
    stages: dict[str, StageResult] = Field(default_factory=dict, exclude_if=operator.not_)
    """For a pipeline's row, each stage that has begun."""
    delivery: Delivery | None = None
    """How far its post steps have come. None if it has had none."""
    post_errors: dict[str, str] = Field(default_factory=dict)
    """The post steps that are failing or have given up, each with its last error."""
    created_at: datetime | None = None
    updated_at: datetime | None = None
    due_at: datetime | None = None
    """When a waiting session runs next, or a paused one reaches its deadline."""

    @computed_field  # type: ignore[prop-decorator]
    @property
    def passed(self) -> bool:
        """Whether the status is `passed`."""
        return self.status is Status.PASSED

    @computed_field  # type: ignore[prop-decorator]
    @property
    def done(self) -> bool:
        """Whether the status is final."""
        return self.status.final

    @computed_field  # type: ignore[prop-decorator]
    @property
    def delivered(self) -> bool:
        """Whether every post step has succeeded for this result."""
        return self.delivery == "delivered"

    @computed_field  # type: ignore[prop-decorator]
    @property
    def can_retry(self) -> bool:
        """Whether it is open and has attempts left."""
        return not self.done and not self.attempts_exhausted

    @computed_field  # type: ignore[prop-decorator]
    @property
    def is_best_so_far(self) -> bool:
        """Whether the latest attempt is the best."""
        return bool(self.attempts) and self.best_attempt == self.attempts[-1].number

    @property
    def attempt_count(self) -> int:
        """How many attempts it has had, in all its stages if it has any."""
        return len(self.attempts) + sum(each.attempts for each in self.stages.values())


class Page(Frozen, Generic[ItemT]):
    """Part of a listing. Pass `cursor` to get the next part; it is None on the last."""

    items: list[ItemT]
    cursor: str | None = None

    def __iter__(self) -> Any:
        return iter(self.items)

    def __len__(self) -> int:
        return len(self.items)

    def __getitem__(self, index: int) -> ItemT:
        return self.items[index]


class Event(Frozen):
    """One thing that happened in a session. `id` counts from 1."""

    id: int
    at: datetime
    type: Literal["step", "text", "score", "decision"]
    attempt: int | None = None
    name: str | None = None
    """The step's name, or who is writing the text."""
    phase: str | None = None
    state: Literal["started", "finished", "failed"] | None = None
    text: str | None = None
    score: float | None = None
    status: Status | None = None
    reason: Reason | None = None
    delay: float | None = None


class EventLog(Frozen):
    """The events that a session's log holds at one moment, and whether more are to come."""

    events: list[Event]
    settled: bool
    """The session is paused or final, with its post steps done or behind."""
    final: bool

    def ended(self, *, through_pauses: bool = False) -> bool:
        """Whether a reader that follows the session has reached its end."""
        return self.settled and (self.final or not through_pauses)


def result_of(record: Record) -> Result:
    """A record as a caller sees it. A damaged one gives a failed result, and breaks no listing."""
    with suppress(ValueError, KeyError, TypeError):
        return _of_a_pipeline(record) if record.has_stages else _read(record)
    return Result(
        session_id=record.id,
        job=record.job,
        key=record.key,
        batch=record.batch,
        tenant=record.tenant,
        status=Status.FAILED,
        reason=Reason.CORRUPT,
        output=_salvage(lambda: record.best_draft),
        input=_salvage(lambda: record.input),
        error="The stored session is damaged. Submit it again with rerun=True, or purge it.",
    )


def lines_of(record: Record) -> list[Result]:
    """A row as an export has it: one result or, in a pipeline with `each`, one for each item."""
    whole = result_of(record)
    row = record.stages if whole.stages else None
    if not (row and any(line.path for line in row.lines)):
        return [whole]
    results, counted = [], set[str]()
    for line in row.lines:
        result = _line_of(record, whole, row, line)
        own = [row.stages[label] for label in line.labels if label not in counted]
        counted.update(line.labels)  # so that the lines' costs add up to the row's
        results.append(result.model_copy(update={"usage": usage_of_all(own)}))
    return results


def _of_a_pipeline(record: Record) -> Result:
    result, row = _read(record), record.stages
    if row is None:
        return result.model_copy(update={"outdated": result.output is not None})
    update = {"stages": row.stages, "score": _lowest_score(row.stages.values())}
    if any(record.has_news_of(each.session_id) for each in row.stages.values()):
        return result.model_copy(update=update | {"outdated": True})
    return result.model_copy(
        update=update | {"stage": row.decisive.stage, "feedback": row.decisive.why}
    )


def _line_of(record: Record, whole: Result, row: RowStages, line: Line) -> Result:
    stages = {row.stages[label].stage: row.stages[label] for label in line.labels}
    outputs = whole.output or {}
    update = {
        "key": f"{record.key or record.id}{line.path}",
        "input": whole.input | {item_column(whole.input): line.item},
        "output": {
            row.stages[each].stage: outputs[each] for each in line.labels if each in outputs
        },
        "score": _lowest_score(stages.values()),
        "stages": stages,
    }
    own = [row.stages[label] for label in line.labels if label.endswith(line.path)]
    if own:
        update["session_id"] = next((e for e in own if e.stage == line.stage), own[-1]).session_id
    was_stopped = record.status.final and not line.status.final
    update["outdated"] = any(record.has_news_of(each.session_id) for each in stages.values())
    if not (update["outdated"] or was_stopped):
        update |= {"status": line.status, "reason": line.reason, "stage": line.stage}
        update |= {"feedback": line.why, "error": stopped_at(line)}
    return whole.model_copy(update=update)


def stopped_at(line: Line) -> str | None:
    """At which stage a line has stopped, and why. None if it has not."""
    if line.status in (Status.PASSED, Status.WAITING, Status.QUEUED):
        return None
    what = f"is paused ({line.reason})" if line.status is Status.PAUSED else f"ended {line.status}"
    return f"The stage '{line.stage}' {what}. {line.why or ''}".rstrip()


def output_and_score(record: Record) -> tuple[Any, float | None]:
    """A session's best draft and its score. For a plan, each step's best and the lowest score."""
    best, plan = record.progress.best, record.plan
    output = record.best_draft
    score = best.score if best else None
    if plan is None:
        return output, score
    if record.best_json and score is not None and plan.is_open:
        plan = plan.with_step(plan.position, output=output, score=score)
    return [step.output for step in plan.scored()], _lowest_score(plan.steps)


def _lowest_score(parts: Iterable[PlanStep | StageResult]) -> float | None:
    return min((each.score for each in parts if each.score is not None), default=None)


def has_text(record: Record) -> bool:
    """Whether a session has an output that could be used."""
    best = record.progress.best
    flawed = best and best.tier is Tier.FAULTY and not (record.plan or record.decision)
    return not flawed and output_and_score(record)[0] not in (None, [])


def _earlier_text(record: Record) -> dict[str, Any]:
    """The fields of a result that show what a row gave before a rerun, until that is replaced."""
    if not record.earlier or record.status in (Status.PASSED, Status.REJECTED):
        return {}
    usable = [
        each for each in record.earlier if has_text(each) and each.status is not Status.REJECTED
    ]
    passed = [each for each in usable if each.status is Status.PASSED]
    if record.reason is Reason.REVIEW:
        replaces_output = False
    elif has_text(record):
        replaces_output = bool(passed) and not record.status.final
    else:
        replaces_output = True
    if passed:
        before = passed[0]
    elif usable and replaces_output:
        before = usable[0]
    else:
        return {}
    output = output_and_score(before)[0]
    if output == output_and_score(record)[0]:
        return {"outdated": True}
    if replaces_output:
        return {"outdated": True, "output": output, "score": None, "best_attempt": None}
    return {"outdated_output": output}


def _read(record: Record) -> Result:
    progress, status, plan = record.progress, record.status, record.plan
    best = progress.best
    output, score = output_and_score(record)
    attempts = record.attempts()
    unscored = json.loads(record.unscored_json or "{}")
    this_round = attempts[len(attempts) - progress.attempts :] if plan else attempts
    unusable = (each.draft for each in reversed(this_round) if each.flaw and each.draft)
    result: Result = Result(
        session_id=record.id,
        job=record.job,
        version=record.job_version,
        made_with=record.made_with,
        key=record.key,
        batch=record.batch,
        tenant=record.tenant,
        revision=record.revision,
        input=record.input,
        status=status,
        reason=record.reason,
        output=output,
        score=score,
        best_attempt=best.number if best else None,
        attempts=attempts,
        attempts_exhausted=bool(record.policy and not attempts_left(record.policy, progress)),
        feedback=progress.feedback,
        unscored_draft=unscored.get("value", unscored.get("text")),
        unusable_draft=next(unusable, None) if record.best_json == "null" else None,
        usage=record.usage,
        calls=record.calls,
        error=_RETIRED if record.retired and status is Status.PAUSED else record.error,
        question=progress.question if status is Status.PAUSED else None,
        interactions=list(progress.interactions),
        undone=list(progress.undone),
        decision=record.decision,
        can_undo=possible_undo(record) is not None,
        audit=record.in_audit,
        plan=plan,
        stage=record.stage,
        delivery=record.delivery,
        post_errors=dict(record.post_failures.errors) if record.delivery else {},
        created_at=record.created_at,
        updated_at=record.updated_at,
        due_at=record.due_at,
    )
    earlier = _earlier_text(record)
    return result.model_copy(update=earlier) if earlier else result


def _salvage(read: Callable[[], Any]) -> Any:
    try:
        return read()
    except (ValueError, KeyError):
        return None


def why_not_passed(result: Result) -> str | None:
    """What is wrong with the draft that a result shows, which need not be the last one."""
    if result.passed:
        return None
    shown = result.attempts
    if result.unusable_draft is not None:
        shown = [each for each in shown if each.flaw and each.draft]
    elif result.best_attempt:
        shown = shown[: result.best_attempt]
    fault = fault_of(shown[-1]) if shown else None
    return fault or result.feedback


def fault_of(attempt: Attempt) -> str | None:
    """What is wrong with an attempt's draft, in words."""
    if attempt.feedback or attempt.passed:
        return attempt.feedback
    return f"Its score, {attempt.score:.2f}, is under {attempt.threshold:g}."
