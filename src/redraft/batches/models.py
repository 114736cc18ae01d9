"""A batch's id, its budget and its status, and what a submit did with its rows."""

from __future__ import annotations

import json
import operator
import posixpath
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from datetime import datetime
from typing import TYPE_CHECKING, Literal

from pydantic import Field, computed_field

from redraft.batches.options import Terms
from redraft.core.attempt import NANO, Usage, cap_in_nanos
from redraft.core.ids import derived_id
from redraft.core.policy import Money, Tokens
from redraft.core.progress import Funds
from redraft.core.record import moment, usage_of
from redraft.core.status import INTERRUPTED, Reason, Status
from redraft.core.validation import Frozen, check_key
from redraft.delivery.rules import Dispatch, ProviderBatch

if TYPE_CHECKING:
    from redraft.core.settings import Settings

NO_DISK = "Redis cannot write to its disk, which is probably full. Free some space there."

_ID = re.compile(r"b-[0-9a-f]{16}")


class Submitted(Frozen):
    """What one submit did with a batch's rows or, in a dry run, would do.

    Each row is counted in one of `started`, `kept` and `bad`.
    """

    started: int = 0
    """Rows that will be given attempts."""
    changed: int = 0
    """Those of them that are redone, because a change touches them."""
    kept: int = 0
    """Rows that were there already, and need no new draft as far as the submit can tell."""
    unfinished: int = 0
    """Those of the kept rows that had not ended, and go on."""
    edits: int = 0
    """Those of the kept rows whose text a person edited, and that stay as they are."""
    decided: int = 0
    """Those that got another verdict, or an earlier result back, at no cost."""
    to_check: int = 0
    """Those that a worker will score again. Any that fail then are redone."""
    to_review: int = 0
    """Those whose text a person approved, and must now look at again."""
    retired: int = 0
    """Stored rows that the input no longer has. They leave the counts and the export."""
    retired_edits: int = 0
    """Those of them that a person had edited."""
    found: dict[str, int] = Field(default_factory=dict)
    """How many rows took over earlier work, by the name of the batch that had it."""
    tokens: int | None = None
    """An estimate of what the batch's open rows will use, or None if nothing tells."""
    cost: float | None = None
    """The same in US dollars, or None if the model has no price either."""
    sampled: int = 0
    """With `sample`, how many rows were picked. The other counts are then those of a dry run."""
    bad: int = 0
    problems: list[str] = Field(default_factory=list)
    """What is wrong with the first hundred bad rows."""
    notes: list[str] = Field(default_factory=list)
    """What else the submitter should know about how the rows were read."""
    stages: dict[str, Submitted] = Field(default_factory=dict, exclude_if=operator.not_)
    """For a pipeline, the same for each stage. One whose input is yet to be written counts as to run."""


class Budget(Frozen):
    """Caps on a batch's spend. None leaves a cap as it is."""

    tokens: Tokens | None = None
    cost: Money | None = None


BatchStanding = Literal[
    "loading",
    "running",
    "held_up",
    "in_review",
    "paused",
    "stopping",
    "needs_attention",
    "cancelled",
    "failed",
    "done",
]


def standing_at_end(counts: Mapping[Status, int]) -> BatchStanding:
    """How rows with these statuses have done, once none needs a worker."""
    rows = sum(counts.values())
    if unfinished := sum(counts.get(each, 0) for each in INTERRUPTED):
        return "failed" if unfinished == rows else "needs_attention"
    if counts.get(Status.PAUSED):
        return "in_review"
    return "done" if counts.get(Status.PASSED) or not rows else "needs_attention"


def short_name(name: str) -> str:
    """A batch's name without its folder, if it is a file's path."""
    if not name.startswith("/"):
        return name
    return posixpath.basename(name) or name


def distinct_names(names: Iterable[str]) -> dict[str, str]:
    """For each batch's name, its short one with as many of its folders as tell it from the others."""
    alike = defaultdict(set)
    for name in names:
        alike[short_name(name)].add(name)
    shown: dict[str, str] = {}
    for short, group in alike.items():
        if len(group) == 1:
            shown[group.pop()] = short
            continue
        folders = [posixpath.dirname(each) for each in group if each.startswith("/")]
        shared = posixpath.commonpath(folders) + "/" if len(folders) > 1 else ""
        shown |= {name: name.removeprefix(shared) for name in group}
    return shown


class StageStatus(Frozen):
    """One stage of a pipeline, and how many of its sessions have each status."""

    name: str
    job: str
    per_item: bool
    counts: dict[Status, int]


class BatchStatus(Frozen):
    """A batch's progress and spend. It is read from counters, in constant time."""

    id: str
    name: str
    job: str
    tenant: str | None = None
    source: str | None = None
    """The file that its rows came from."""
    key: str | None = None
    """The column that identifies its rows, if a submit has named one other than `id`."""
    queue: str
    state: Literal["loading", "running", "waiting", "paused", "stopping", "done"]
    """`loading` while a submit is being applied.

    `waiting` when every open row waits for a person or a caller.
    """
    reason: Reason | None = None
    message: str | None = None
    paused_by_operator: bool = False
    """An operator has paused it, so no schedule starts it again."""
    sampled: bool = False
    """Its latest submit ran only a sample."""
    last_error: str | None = None
    """The latest error that a row has failed with since it was started."""
    waiting_for: str | None = None
    """The latest outage or error, while rows are held up."""
    at_provider: list[ProviderBatch] = Field(default_factory=list)
    """The provider batches that have yet to be collected, the oldest first."""
    rows: int
    counts: dict[Status, int]
    """In a pipeline with `each`, a row counts once for each of its items, as soon as it has them."""
    stages: list[StageStatus] = Field(default_factory=list, exclude_if=operator.not_)
    is_comparison: bool = Field(False, exclude_if=operator.not_)
    """Its stages are candidates, which `Batch.comparison` compares."""
    advancing: int = Field(0, exclude=True)
    """A pipeline's rows that are about to gather their stages, which a pause does not stop."""
    retired: int = 0
    """Rows that the input no longer has. No other count includes them."""
    target: int | None = None
    """It stops when this many rows have passed, and leaves the others queued."""
    passed_first: int
    """Rows that passed at attempt 1."""
    active: int
    """Rows that still need a worker: neither final nor paused."""
    undelivered: int = 0
    """Rows whose post steps are behind, or have given up."""
    usage: Usage
    spent_tokens: int
    spent_cost: float
    """What counts against the budget: usage, and in full every call whose reply was lost."""
    reserved_tokens: int = 0
    reserved_cost: float = 0
    """Set aside for the calls in flight."""
    budget: Budget
    deadline: datetime | None = None
    created_at: datetime
    started_at: datetime | None = None
    """When it was last submitted or resumed."""
    audited_at: datetime | None = None
    """When an audit last drew from its rows."""
    columns: dict[str, str]
    """Each input field, with the header that it had in the file."""

    @computed_field  # type: ignore[prop-decorator]
    @property
    def finished(self) -> int:
        """The number of rows with a final status."""
        return sum(count for status, count in self.counts.items() if status.final)

    @computed_field  # type: ignore[prop-decorator]
    @property
    def pass_rate(self) -> float:
        """The share of all its rows that have passed."""
        return self.counts[Status.PASSED] / max(1, self.rows)

    @computed_field  # type: ignore[prop-decorator]
    @property
    def standing(self) -> BatchStanding:
        """Its `state` as an operator needs it. `done` only if rows passed, and none failed or was stopped."""
        if self.state == "paused":
            return "paused" if self.reason is Reason.CALLER else "needs_attention"
        if self.state == "done" and self.reason is Reason.CALLER and self.counts[Status.CANCELLED]:
            return "cancelled"
        if self.state == "done" and self.reason is Reason.TARGET:
            return "done"
        if self.state == "done" and self.is_short_of_target:
            return "needs_attention"
        if self.state == "done" or self.state == "waiting":
            return standing_at_end(self.counts)
        return "held_up" if self.waiting_for else self.state

    @property
    def is_short_of_target(self) -> bool:
        """Whether it has a target, and fewer rows have passed."""
        return self.counts[Status.PASSED] < (self.target or 0)

    @property
    def settled(self) -> bool:
        """Nothing more happens until someone acts."""
        is_running = self.counts[Status.RUNNING] or any(
            each.counts[Status.RUNNING] for each in self.stages
        )
        paused = self.state == "paused" and not (is_running or self.advancing)
        return paused or self.state in ("waiting", "done")


def funds_of(fields: Mapping[str, str], terms: Terms | None = None) -> Funds:
    """A batch's funds, from its stored fields. With `terms`, as they will be under those."""

    def funds(unit: str, used: tuple[str, ...], new_cap: int | None) -> int:
        cap = new_cap or int(fields.get(f"max_{unit}", 0))
        if not cap:
            return 0
        ever = sum(int(fields.get(name, 0)) for name in (*used, f"lost_{unit}"))
        counted = 0 if terms and terms.renew_budget else int(fields.get(f"spent_{unit}", 0))
        return cap + ever - counted

    tokens, cost = (terms.budget_tokens, cap_in_nanos(terms.budget_cost)) if terms else (None, None)
    return Funds(
        funds("tokens", ("input_tokens", "output_tokens"), tokens), funds("cost", ("cost",), cost)
    )


def stages_of(fields: Mapping[str, str]) -> list[StageStatus]:
    """A batch's stages, from its stored fields."""
    return [
        StageStatus(
            name=name,
            job=job,
            per_item=per_item,
            counts={each: int(fields.get(f"stage:{name}:{each}", 0)) for each in Status},
        )
        for name, job, per_item in json.loads(fields.get("stages", "[]"))
    ]


def batch_status(id: str, fields: Mapping[str, str]) -> BatchStatus:
    """A batch's status, from its stored fields."""

    def count(name: str) -> int:
        return int(fields.get(name, 0))

    counts = {status: count(status) for status in Status}
    open_rows = sum(rows for status, rows in counts.items() if not status.final)
    active = open_rows - counts[Status.PAUSED] + count("wrapping")
    state, reason, message = fields["state"], fields.get("reason"), fields.get("message")
    passed, target = counts[Status.PASSED], count("target")
    if target and passed + counts[Status.PAUSED] >= target and "sample" not in fields:
        active = count("begun") + count("items") + count("wrapping")
        open_rows = active + counts[Status.PAUSED]
    active += count("woken")
    if "pending" in fields:
        state = "loading"
    elif not open_rows and not active:
        state = "done"
    elif state == "running" and not active:
        state = "waiting"
    by_a_caller = fields["state"] == "paused" and reason == "caller"
    by_operator = by_a_caller and not message and "sample" not in fields
    if state == "done" and target and passed >= target:
        reason, message = "target", None
    elif state == "done" and target and not reason:
        message = (
            f"The input ran out with {passed:,} of the {target:,} passed rows that were wanted."
        )
    has_more = "sample" in fields and json.loads(fields["sample"]).get("to_run")
    if has_more and (state in ("done", "waiting") or reason == "caller"):
        state = "paused"
        reason = "caller"
        message = "Only a sample has run. Submit it again for the rest."
    dispatch = Dispatch.model_validate_json(fields.get("dispatch", "{}"))
    holdup = fields.get("holdup") if count("blocked") else None
    if state in ("running", "loading", "stopping"):
        holdup = fields.get("problem") or holdup
    return BatchStatus(
        id=id,
        name=fields["name"],
        job=fields["job"],
        tenant=fields.get("tenant"),
        source=fields.get("source") or None,
        key=fields.get("key"),
        queue=fields["queue"],
        state=state,
        reason=reason,
        message=message or None,
        paused_by_operator=by_operator or "on_hold" in fields,
        sampled="sample" in fields,
        last_error=fields.get("last_error"),
        waiting_for=NO_DISK if "no_disk" in fields else dispatch.problem or holdup,
        at_provider=dispatch.shown,
        rows=sum(counts.values()),
        counts=counts,
        stages=stages_of(fields),
        is_comparison="comparison" in fields,
        advancing=count("advancing"),
        retired=count("retired"),
        target=target or None,
        passed_first=count("first"),
        active=active,
        undelivered=count("behind") + count("undelivered"),
        usage=usage_of(fields),
        spent_tokens=count("spent_tokens"),
        spent_cost=count("spent_cost") / NANO,
        reserved_tokens=count("held_tokens"),
        reserved_cost=count("held_cost") / NANO,
        started_at=moment(count("started") / 1000) if "started" in fields else None,
        audited_at=moment(count("audited") / 1000) if "audited" in fields else None,
        budget=Budget(tokens=count("max_tokens") or None, cost=count("max_cost") / NANO or None),
        deadline=moment(count("deadline") / 1000) if "deadline" in fields else None,
        created_at=moment(count("created") / 1000),
        columns=json.loads(fields.get("columns", "{}")),
    )


def batch_id(settings: Settings, name: str) -> str:
    """The id of the batch with this name. An id stands for itself."""
    check_key(name, "batch name")
    return name if _ID.fullmatch(name) else f"b-{derived_id(settings.namespace, name)[:16]}"
