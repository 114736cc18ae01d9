"""What the API's requests carry. The names are those of the client's arguments."""

from __future__ import annotations

from typing import Annotated, Any, Literal

from fastapi import Path, Query
from pydantic import AfterValidator, AwareDatetime, BaseModel, ConfigDict, Field

from redraft.batches import options
from redraft.core.fleet import INTERNAL_JOB
from redraft.core.plan import Workflow
from redraft.core.policy import NUMBER, Policy, Seconds, Share
from redraft.core.status import Status
from redraft.core.validation import MAX_SAMPLE, MAX_TEXT, NAME_PATTERN, Key, Name
from redraft.jobs.requests import MAX_PAGE
from redraft.limits.tenants import TenantBudget
from redraft.users.models import Role


def _not_reserved(job: str) -> str:
    """A schedule's run reads and writes the worker's files, which is the operator's right alone."""
    if job.startswith(INTERNAL_JOB):
        raise ValueError(
            f"jobs whose names start with '{INTERNAL_JOB}' cannot be submitted over HTTP"
        )
    return job


Id = Annotated[str, Path(pattern=f"^{NAME_PATTERN}$")]
Limit = Annotated[int, Query(ge=1, le=MAX_PAGE)]
Timeout = Annotated[float, Query(ge=0, le=300, description="Seconds to wait before a 202.")]
JobName = Annotated[Name, AfterValidator(_not_reserved)]
Text = Annotated[str, Field(max_length=MAX_TEXT)]


class _Body(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)


class _Start(_Body):
    job: JobName
    policy: Policy | None = None
    queue: Name | None = None
    tenant: Name | None = None


class Submit(_Start):
    """A new session."""

    input: Any
    key: Key | None = None
    delay: Seconds = 0
    session_id: Name | None = None
    plan: list[str] | dict[str, list[str]] | list[Workflow] | None = None
    on_change: Literal["conflict", "restart"] = "conflict"
    rerun: bool = False
    urgent: bool = False


class Review(_Start):
    """A draft of the caller's own, to be scored."""

    draft: Any
    key: Key
    input: Any = None
    on_change: Literal["conflict", "restart"] = "conflict"
    rerun: bool = False


class Seen(_Body):
    """The `revision` of the result that a person looked at. If it has changed since, the reply is 409."""

    seen: Name | None = None


class Undo(Seen):
    """Who takes a decision back. A user's own name is recorded in place of any `by`."""

    by: Text | None = None


class Answer(Seen):
    """A person's answer to a question."""

    question_id: Key
    value: Any
    by: Text | None = None


class Decision(Seen):
    """A reviewer's note and name, and any draft that they have typed."""

    note: Text | None = None
    by: Text | None = None
    edit: Any = None


class Approval(Decision):
    """An approval, perhaps of an edited draft."""

    attempt: Annotated[int, NUMBER] | None = None
    overrule: bool | list[str] | None = None


class Push(_Body):
    """A nested workflow for a plan."""

    name: Key
    steps: Annotated[list[Annotated[str, Field(min_length=1)]], Field(min_length=1)]
    context: Any = None


class Terms(options.Terms):
    """A batch's budget and deadline. Over HTTP, a time must name its zone."""

    model_config = ConfigDict(defer_build=False)

    deadline: Seconds | AwareDatetime | None = Field(
        default=None, description="A time, or seconds from now."
    )


class SubmitBatch(Terms, options.BatchOptions):
    """A batch's job, its rows and its options."""

    model_config = ConfigDict(defer_build=False)

    job: JobName = "generate"
    rows: list[Any]
    stages: dict[str, dict[str, Any]] | None = Field(
        default=None, description="In place of a job: a pipeline's stages, as in a job file."
    )


class Reprocess(Terms):
    """Which rows get another round, and under what policy."""

    status: list[Status] | None = None
    below: Share | None = None
    policy: Policy | None = None
    model: Key | None = None
    session_ids: Annotated[list[Name], Field(max_length=MAX_PAGE)] | None = None
    keep_paused: bool = False


class RetryFailed(_Body):
    """Which failed sessions to try again. By default, all that are outside batches."""

    job: Name | None = None
    tenant: Name | None = None


class Redeliver(_Body):
    """Which results to send again. By default, all that are behind or undelivered."""

    since: AwareDatetime | None = None
    job: Name | None = None
    batch: Key | None = None
    tenant: Name | None = None


class Sent(BaseModel):
    """How many results will be sent again."""

    sent: int


class Reopened(BaseModel):
    """How many rows or sessions will run again."""

    reopened: int


class Budget(TenantBudget):
    """A tenant's budget."""

    model_config = ConfigDict(defer_build=False)


class Audit(_Body):
    """How many rows to draw."""

    sample: Annotated[int, Field(ge=1, le=MAX_SAMPLE), NUMBER] = 50


class NewUser(_Body):
    """A user to add."""

    name: str
    role: Role
    tenant: Name | None = None


class Token(BaseModel):
    """A new user's token. It cannot be read again."""

    token: str
