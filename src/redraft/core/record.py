"""A session as it was read from the store. Each part is parsed when it is first needed."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from functools import cached_property, lru_cache
from itertools import takewhile
from typing import Annotated, Any, Literal, cast

from pydantic import BaseModel, BeforeValidator, Field, SkipValidation

from redraft.core.attempt import NANO, Attempt, Usage, no_usage
from redraft.core.calls import CALL_FIELD, ModelCall, read_calls
from redraft.core.change import Change
from redraft.core.errors import Conflict
from redraft.core.fleet import PIPELINE_JOB
from redraft.core.history import SNAPSHOT_FIELDS, Rescore, Snapshot, Standing, Undo
from redraft.core.ids import digest, draft_key
from redraft.core.job_spec import MadeWith
from redraft.core.plan import Plan
from redraft.core.policy import Policy, check_overrides
from redraft.core.post_steps import Delivery, PostFailures
from redraft.core.progress import Funds, Progress
from redraft.core.stages import CANDIDATE, RowStages
from redraft.core.status import OPEN, Reason, Status

_USAGE_FIELDS = (*Usage.model_fields,)

AUDIT_ENTRY = "."
"""Starts the inbox entry of a row in an audit, which so sorts before those that start with a score."""

_DRAFTS_KEPT = 10
_STAGE_FIELD = "stage:"


def moment(seconds: float) -> datetime:
    """A time on Redis's clock, in UTC."""
    return datetime.fromtimestamp(seconds, UTC)


def usage_of(fields: Mapping[str, str]) -> Usage:
    """The usage of a session or a batch, which count it in fields of the same names."""
    if fields.keys().isdisjoint(("calls", "lost_calls", "input_tokens", "cost")):
        return no_usage()
    counts = {name: int(fields[name]) for name in _USAGE_FIELDS if name in fields}
    return Usage(**{name: n / NANO if name.endswith("cost") else n for name, n in counts.items()})


@lru_cache(256)
def _policy(stored: str) -> Policy:
    return Policy.model_validate_json(stored)


@lru_cache(256)
def _overrides(stored: str) -> Mapping[str, Any]:
    return check_overrides(_policy(stored))


@lru_cache(256)
def _merged(policy: Policy, overrides: str) -> Policy:
    return policy.merged(_overrides(overrides))


@lru_cache(256)
def _made(stored: str) -> MadeWith:
    return MadeWith.model_validate_json(stored)


Flag = Annotated[bool, BeforeValidator(bool)]
"""A field that is true if it is there at all."""


class Record(BaseModel, frozen=True, defer_build=True):
    """A stored session. storage/README.md explains its fields.

    Those that can be damaged are properties, which raise `ValueError` or `KeyError` when they are read.
    """

    id: str
    now: float
    """Redis's clock at the time of reading. No rule reads any other clock."""
    stored: SkipValidation[Snapshot]
    job: str = "unknown"
    job_version: str | None = None
    """None before its first run, or if release 1.0 ran it."""
    key: str | None = None
    batch: str | None = None
    stage: str | None = None
    """For a row of a pipeline's stage, the name of that."""
    tenant: str | None = None
    queue: str | None = None
    """The queue that it was submitted to. A row runs on its batch's."""
    origin: str | None = None
    position: str | None = Field(None, alias="row")
    error: str | None = None
    stamp: str | None = None
    supplied: str | None = None
    fits: str | None = None
    unchecked: Flag = False
    awake: str = ""
    traceparent: str | None = Field(None, alias="trace")
    best_json: str | None = Field(None, alias="best")
    unscored_json: str | None = Field(None, alias="unscored")
    crashed_in: str | None = Field(None, alias="guilty")
    has_unread_replies: Flag = Field(False, alias="unread")
    failed_before: Flag = False
    retired: Flag = False
    resumed: Flag = False
    trusted: Flag = False
    tainted: Flag = False
    sampled: Flag = False
    is_spilled: Flag = Field(False, alias="spilled")
    has_previous: Flag = False
    in_post_steps: Flag = Field(False, alias="wrapping")
    """Its post steps have yet to end, so a run does nothing else."""
    earlier: SkipValidation[tuple[Record, ...]] = ()
    """What a row was before reruns changed it, the latest first, if that has been looked up."""

    @classmethod
    def of(cls, id: str, now: float, stored: Snapshot) -> Record:
        """From a session's hash, its attempts and its drafts."""
        return cls.model_validate({**stored.fields, "id": id, "now": now, "stored": stored})

    # Where it stands

    @property
    def input(self) -> Any:
        """The input, as a JSON value."""
        return json.loads(self.stored.fields["input"])

    @property
    def fingerprint(self) -> str:
        """A hash of the input, which tells a repeated submit from a changed one."""
        return self.stored.fields["fingerprint"]

    @property
    def order(self) -> str:
        """Its number among all submits. A session that starts afresh gets a new one."""
        return self.stored.fields["order"]

    @property
    def status(self) -> Status:
        """What a caller sees."""
        return Status(self.stored.fields["status"])

    @property
    def reason(self) -> Reason | None:
        """Why it has that status."""
        return Reason(self.stored.fields["reason"]) if "reason" in self.stored.fields else None

    @property
    def standing(self) -> str:
        """The status and the reason, for a message."""
        status, reason = self.stored.fields.get("status"), self.stored.fields.get("reason")
        return f"{status} ({reason})" if reason else str(status)

    @property
    def stands(self) -> Standing:
        """Where it stands, in the form in which that can be put back."""
        updated = self.updated_at.timestamp() if self.updated_at else None
        return Standing(status=self.status, reason=self.reason, error=self.error, updated=updated)

    @property
    def settled(self) -> bool:
        """There is nothing more to wait for: it is paused or final, with its post steps done or behind."""
        busy = self.stored.fields.get("status") in ("queued", "running", "waiting")
        return not busy and self.delivery != "pending"

    @property
    def overdue(self) -> tuple[Status, Reason] | None:
        """What a paused session has become by now, if its time to expire has passed."""
        due, expires = self.due_at, self.stored.fields.get("expires")
        if self.status is Status.PAUSED and due and self.now >= due.timestamp() and expires:
            return Status.EXPIRED, Reason(expires)
        return None

    @property
    def decided(self) -> int:
        """The time that `decided_in` gives for it."""
        return decided_in(self.stored.fields)

    @property
    def work_id(self) -> str:
        """The id that `work_id_in` gives for it."""
        return work_id_in(self.id, self.stored.fields, self.stored.attempts)

    @property
    def has_expired(self) -> bool:
        """Whether its `RESULT_TTL` is over."""
        kept_until = self.stored.fields.get("kept_until", "")
        return kept_until.isdecimal() and int(kept_until) <= self.now * 1000

    @property
    def version(self) -> str:
        """A mark that changes with each commit or client action, so that two cannot cross."""
        return self.stored.fields["version"]

    @property
    def crashes(self) -> int:
        """How many times in a row its worker has died under it."""
        return int(self.stored.fields.get("crashes", 0))

    @property
    def created_at(self) -> datetime | None:
        """When it was submitted."""
        return self._time("created")

    @property
    def updated_at(self) -> datetime | None:
        """When it was last written."""
        return self._time("updated")

    @property
    def due_at(self) -> datetime | None:
        """When its timer is over."""
        return self._time("due")

    def _time(self, field: str) -> datetime | None:
        stored = self.stored.fields.get(field)
        return None if stored is None else moment(int(stored) / 1000)

    # What it has done

    @cached_property
    def overrides(self) -> Mapping[str, Any]:
        """The fields of the policy that the caller set."""
        stored = self.stored.fields.get("overrides")
        return _overrides(stored) if stored else {}

    @cached_property
    def policy(self) -> Policy | None:
        """The policy that it runs under. None until the first run has fixed it."""
        return _policy(self.stored.fields["policy"]) if "policy" in self.stored.fields else None

    def policy_under(self, jobs_own: Policy) -> Policy:
        """Its policy or, before its first run, the job's with the caller's overrides."""
        if self.policy:
            return self.policy
        overrides = self.stored.fields.get("overrides")
        return _merged(jobs_own, overrides) if overrides else jobs_own

    @property
    def made(self) -> MadeWith | None:
        """What a row was made with. None before its first run, or if release 1.0 ran it."""
        return _made(self.stored.fields["made"]) if "made" in self.stored.fields else None

    @cached_property
    def rescore(self) -> Rescore | None:
        """There while its scores are by rules that have since changed."""
        stored = self.stored.fields.get("rescore")
        return Rescore.model_validate_json(stored) if stored else None

    @property
    def may_show_previous(self) -> bool:
        """Whether its result may have a text from before a rerun, until that is replaced."""
        return self.has_previous and self.stored.fields.get("status") not in ("passed", "rejected")

    def with_previous(self, found: Iterable[tuple[int, Snapshot]]) -> Record:
        """Itself with its previous results, each of which comes with its id in the history."""
        rechecked, earlier = int(self.stored.fields.get("rechecked", 0)), []
        for id, snapshot in found:
            result = Record.of(self.id, self.now, snapshot)
            earlier.append(result.to_be_rechecked() if id < rechecked else result)
        return self.model_copy(update={"earlier": tuple(earlier)})

    def to_be_rechecked(self) -> Record:
        """Itself, with the mark that every scorer must run again."""
        mark = self.rescore or Rescore(was=self.stands)
        stored = mark.model_copy(update={"everything": True, "saved": False}).model_dump_json()
        fields = {**self.stored.fields, "rescore": stored}
        return Record.of(self.id, self.now, self.stored._replace(fields=fields))

    @property
    def made_with(self) -> str | None:
        """A short hash of the templates, the version and the models that a row's drafts are from."""
        if (made := self.made) is None:
            return None
        return digest(repr((self.stored.fields.get("template"), made.version, made.models)), 4)

    @property
    def snapshot(self) -> Snapshot:
        """Its result as it is now, in the form in which an earlier one is kept."""
        fields = {
            name: self.stored.fields[name] for name in SNAPSHOT_FIELDS if name in self.stored.fields
        }
        return Snapshot(fields | self._call_fields, self.stored.attempts, self.stored.drafts)

    @property
    def calls(self) -> list[ModelCall]:
        """The calls that `keep_calls` has kept, oldest first."""
        fields = self._call_fields
        return read_calls(fields) if fields else []

    @property
    def _call_fields(self) -> dict[str, str]:
        return {
            name: each for name, each in self.stored.fields.items() if name.startswith(CALL_FIELD)
        }

    @property
    def images(self) -> Mapping[str, str]:
        """The hash of each image that it has opened, by its path or URL."""
        stored = self.stored.fields.get("pictures")
        return {} if stored is None else json.loads(stored)

    @property
    def shown(self) -> tuple[str, ...]:
        """The images that the generator sent for the latest draft, if a scorer may want them."""
        return tuple(json.loads(self.stored.fields.get("shown", "[]")))

    @cached_property
    def progress(self) -> Progress:
        """What one run hands to the next."""
        return Progress.model_validate_json(self.stored.fields.get("progress", "{}"))

    def wants_funds(self, funds: Funds) -> bool:
        """Whether it gave up for its batch's budget, and the batch now has more `funds`."""
        gave_up = self.progress.gave_up
        return bool(gave_up and funds.exceed(gave_up.funds) and not self.decision)

    @cached_property
    def plan(self) -> Plan | None:
        """Its plan, once it has one."""
        stored = self.stored.fields.get("plan")
        return None if stored is None else Plan.model_validate_json(stored)

    @property
    def usage(self) -> Usage:
        """What its model calls have used."""
        return usage_of(self.stored.fields)

    @property
    def spent(self) -> tuple[int, float]:
        """The tokens and the dollars that count against the session's own budget."""
        fields = self.stored.fields
        return int(fields.get("spent_tokens", 0)), int(fields.get("spent_cost", 0)) / NANO

    @property
    def best_draft(self) -> Any:
        """The best draft, as a JSON value."""
        return json.loads(self.best_json or "null")

    @property
    def unscored_checkpoint(self) -> dict[str, str]:
        """The draft that has yet to be scored, as a checkpoint from which a new run would go on."""
        return {draft_key(): self.unscored_json} if self.unscored_json else {}

    @property
    def attempt_count(self) -> int:
        """How many attempts are stored."""
        return len(self.stored.attempts)

    def attempts(self, last: int | None = None) -> list[Attempt]:
        """Every attempt, or the `last` few. Those whose drafts were loaded carry them."""
        first_draft = len(self.stored.attempts) - len(self.stored.drafts)
        start = 0 if last is None else len(self.stored.attempts) - last
        attempts = []
        for index in range(max(start, 0), len(self.stored.attempts)):
            attempt = Attempt.model_validate_json(self.stored.attempts[index])
            if index >= first_draft and attempt.flaw is None:
                draft = json.loads(self.stored.drafts[index - first_draft])
                attempt = attempt.model_copy(update={"draft": draft})
            attempts.append(attempt)
        return attempts

    def attempt(self, number: int) -> Attempt:
        """One attempt as it is stored, with no draft unless that has a flaw."""
        return Attempt.model_validate_json(self.stored.attempts[number - 1])

    def attempt_with_draft(self, digest: str) -> Attempt | None:
        """The attempt of this round whose draft has this digest. The others are not parsed."""
        progress = self.progress
        start = max(progress.total - progress.attempts, progress.stale)
        for stored in self.stored.attempts[start:]:
            if digest in stored:
                attempt = Attempt.model_validate_json(stored)
                if attempt.digest == digest:
                    return attempt
        return None

    # As a pipeline's row

    @property
    def has_stages(self) -> bool:
        """Whether it is a pipeline's row."""
        return self.job == PIPELINE_JOB

    @property
    def stage_ids(self) -> list[str]:
        """The sessions of its stages, without those that it has retired."""
        names = (name for name in self.stored.fields if name.startswith(_STAGE_FIELD))
        return sorted(name.removeprefix(_STAGE_FIELD) for name in names)

    @cached_property
    def stages(self) -> RowStages | None:
        """How its stages stood at its last run."""
        stored = self.stored.fields.get("stages")
        return RowStages.model_validate_json(stored) if stored else None

    def has_news_of(self, stage: str) -> bool:
        """Whether the stage with this id has changed since the row last looked. "*" stands for all."""
        changed = self.awake.split()
        return not self.status.final and (stage in changed or "*" in changed)

    @property
    def is_candidate(self) -> bool:
        """Whether it is part of a comparison, so that no post step has heard of its result."""
        return bool(self.stage and self.stage.startswith(CANDIDATE))

    @property
    def row_id(self) -> str:
        """The id of the row that it is a stage of, or else its own."""
        return self.id.partition(".")[0] if self.stage else self.id

    # Its post steps

    @property
    def delivery(self) -> Delivery | None:
        """How far its post steps have come. None if it has had none, or has been opened again since."""
        stored: Any = self.stored.fields.get("delivery")
        is_final = self.stored.fields.get("status") not in OPEN
        if self.in_post_steps or stored == "undelivered" or (stored == "delivered" and is_final):
            return cast(Delivery | None, stored)
        return None

    @property
    def delivery_number(self) -> int:
        """How many deliveries have begun, with the present one."""
        return int(self.stored.fields.get("deliveries", 1))

    @property
    def post_events(self) -> list[str]:
        """What the present delivery tells of."""
        return self.stored.fields.get("post_events", "result").split()

    @cached_property
    def post_failures(self) -> PostFailures:
        """How the post steps of the present delivery have failed."""
        stored = self.stored.fields.get("post_failures")
        return PostFailures.model_validate_json(stored) if stored else PostFailures()

    @property
    def kept_outputs(self) -> dict[str, Any]:
        """What its steps returned, as far as a delivery needs that after their checkpoints are gone."""
        get = self.stored.fields.get
        return {**json.loads(get("outputs", "{}")), **json.loads(get("posted", "{}"))}

    # What people have seen and done

    @property
    def revision(self) -> str:
        """A hash of all that a person decides on. It starts with a letter, so a sheet keeps it as text.

        Unlike `version`, it stays the same through a write that changes nothing that they see.
        """
        progress, get = self.progress, self.stored.fields.get
        people = (
            len(progress.interactions),
            len(progress.undone),
            progress.answer_key,
            self.in_audit,
        )
        question = progress.question.id if progress.question else None
        shown = [get(name, "") for name in ("input", "status", "reason", "best", "plan")]
        return "r" + digest(
            "\0".join([self.id, *shown, *self.stored.attempts, repr((people, question))]), 6
        )

    @property
    def was_replaced(self) -> bool:
        """Whether a resubmit or a rerun has changed its input or its draft since it first waited.

        The field `waited` is "yes" from its first time in the inbox. A rerun puts a hash of what a
        person may have seen there, and a fresh start "replaced", which matches nothing.
        """
        return self.stored.fields.get("waited", "yes") not in ("yes", self._shown)

    def waited_after_a_rerun(self, *, afresh: bool = False) -> str | None:
        """The field `waited` for a rerun to write. None if no person can have seen the row."""
        waited = self.stored.fields.get("waited")
        if not (waited or self.stored.fields.get("inbox") or self.decision):
            return None
        if afresh:
            return "replaced"
        return waited if self.was_replaced else self._shown

    @property
    def waited_after_a_person(self) -> str | None:
        """The same for a person's action. What that itself brings about is no rerun's doing."""
        return "yes" if self.stored.fields.get("waited") == self._shown else None

    @property
    def _shown(self) -> str:
        return digest(
            "\0".join(self.stored.fields.get(name, "") for name in ("fingerprint", "best")), 6
        )

    @cached_property
    def decision(self) -> Literal["edit", "approve", "reject"] | None:
        """What a person made of the draft, unless they then asked for another.

        An edit stays one when it is approved again, and on a plan when later steps have run.
        """
        if self.status is Status.REJECTED:
            return "reject"
        newest_first = self.progress.interactions[::-1]
        latest = [*takewhile(lambda each: each.kind in ("approve", "edit", "reject"), newest_first)]
        if self.plan and any(step.state == "approved" or step.held for step in self.plan.steps):
            is_edited = any(each.kind == "edit" for each in newest_first)
        else:
            # Picking an attempt's draft replaces an earlier edit.
            source = next((each for each in latest if each.kind == "edit" or each.attempt), None)
            is_edited = source is not None and source.kind == "edit"
        if is_edited:
            return "edit"
        return "approve" if latest and latest[0].kind != "reject" else None

    @property
    def held(self) -> bool:
        """Whether a rerun has sent a text that a person approved back to the inbox."""
        if self.plan:
            return any(step.held for step in self.plan.steps)
        return bool(self.decision) and self.reason is Reason.REVIEW

    @property
    def in_audit(self) -> bool:
        """Whether it waits in the inbox as one of a random sample."""
        return self.stored.fields.get("inbox", "").startswith(AUDIT_ENTRY)

    @property
    def undo(self) -> Undo | None:
        """What it was before its last decision. `possible_undo` says whether that still holds."""
        stored = self.stored.fields.get("undo")
        return Undo.model_validate_json(stored) if stored else None

    def readable(self) -> Record:
        """Itself, unless it is damaged. Then it raises `Conflict`."""
        try:
            _ = self.status, self.reason, self.policy, self.progress, self.plan, self.version
        except (ValueError, KeyError):
            raise Conflict(f"Session {self.id} is damaged. Rerun it or purge it.") from None
        return self


def is_reviewed(fields: Mapping[str, str]) -> bool:
    """Whether a person has acted on a session. It parses nothing, so a damaged one raises nothing."""
    return '"interactions":' in fields.get("progress", "")


def decided_in(fields: Mapping[str, str]) -> int:
    """When a person last decided on a session or else when its work began, in milliseconds.

    Of the copies of a row in several batches, the one for which this is latest counts.
    """
    time = fields.get("decided")
    if not time:
        time = fields.get("updated" if is_reviewed(fields) else "created", "")
    return int(time) if time.isdecimal() and len(time) < 15 else 0


def work_id_in(id: str, fields: Mapping[str, str], attempts: Sequence[str]) -> str:
    """What a row has in common with its copies in other batches, until one is generated again."""
    if "work_id" in fields:
        return fields["work_id"]
    with suppress(ValueError, LookupError, TypeError):  # it has no attempt, or is damaged
        return digest(f"{id} {json.loads(attempts[0])['finished_at']}", 12)
    return digest(id, 12)


def readable(records: Iterable[Record]) -> Iterator[Record]:
    """Those that are not damaged."""
    for record in records:
        with suppress(Conflict):
            yield record.readable()


def undo_for(record: Record, decision: Change) -> Undo:
    """What to store with a decision on this record."""
    return Undo(
        was=record.stands,
        progress=record.progress.replace(interactions=(), undone=()),
        plan=record.plan,
        best=record.best_json,
        drafts=tuple(record.stored.drafts[-_DRAFTS_KEPT:]),
        calls=record.usage.calls,
        led_to=decision.to.status,
        left=_mark(record, decision),
    )


def possible_undo(record: Record) -> Undo | None:
    """What would take the last decision back, unless the session has moved on since."""
    if (undo := record.undo) is None:
        return None
    status = record.status
    if undo.led_to.final:
        if status is not undo.led_to:
            return None
    elif status.final or record.usage.calls > undo.calls:
        return None
    if status is Status.RUNNING and record.plan and record.plan.has_effect:
        return None  # the effect may be running
    return undo if undo.left == _mark(record) else None


def _mark(record: Record, change: Change | None = None) -> str:
    """A hash of a session's input, its rules and its work: as they are, or after `change`."""
    progress, plan, best = record.progress, record.plan, record.best_json
    if change:
        progress = change.progress or progress
        plan = change.plan or plan
        if change.best is not None:
            best = change.best
    steps = None
    if plan:
        steps = [(each.state, each.output) for each in plan.steps], plan.unapplied
    rules = record.fingerprint, record.supplied, record.stamp, record.stored.fields.get("made")
    work = best or None, steps, record.attempt_count, len(progress.interactions)
    return digest(repr([rules, work]), 6)
