"""Validates what a caller asks for, before anything reaches Redis."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING, Any, Literal, Protocol, TypedDict, TypeVar

from pydantic import TypeAdapter

from redraft.errors import InvalidInput
from redraft.session.change import Submission, Update
from redraft.session.checkpoint_keys import PLANNED_KEY
from redraft.session.fleet import DEFAULT_QUEUE
from redraft.session.identity import derived_id, fingerprint, random_id
from redraft.session.limits import check_key, check_name, check_seconds, encode
from redraft.session.plan import Plan, as_workflows
from redraft.session.policy import Overrides, check_overrides
from redraft.session.recipe import Recipe
from redraft.session.record import Record
from redraft.session.result import Result, result_of
from redraft.session.status import Status

if TYPE_CHECKING:
    from redraft.settings import Settings

InputT = TypeVar("InputT")
DraftT = TypeVar("DraftT")
OnChange = Literal["conflict", "restart"]
MAX_PAGE = 1000


class KnownJob(Protocol[InputT, DraftT]):
    """What a client uses of a `Job`. With one at hand, inputs and results are typed."""

    name: str
    queue: str
    completion_rule: Any

    @property
    def input_type(self) -> TypeAdapter[InputT]:
        """The type of the job's input."""

    def plain_input(self, input: InputT) -> Any:
        """The input, validated, as JSON values."""

    def typed_result(self, result: Result) -> Result[DraftT]:
        """The result with its output in the job's own type."""

    def recipe(self, settings: Settings) -> Recipe:
        """What, besides its input, decides a session's result."""

    @property
    def makes_checks(self) -> bool:
        """Whether only running a function of the job's shows its checks."""

    def typed_input(self, stored: Any, *, row: bool) -> InputT:
        """A stored input in the job's own type."""

    def rescorer(
        self, record: Record, input: Any, judge_model: str | None, *, everything: bool
    ) -> Any:
        """What scores a row's stored drafts again: a `Rescorer` of jobs/rescoring.py."""


AnyJob = str | KnownJob[Any, Any]


class SubmitOptions(TypedDict, total=False):
    """The keyword arguments of `submit`."""

    key: str | None
    policy: Overrides | None
    delay: float
    queue: str | None
    session_id: str | None
    on_change: OnChange
    rerun: bool
    plan: Any
    tenant: str | None


def name_of(job: AnyJob) -> str:
    """The name of a job that is given by name or as an object."""
    return check_name(getattr(job, "name", job), "job name")  # type: ignore[arg-type]


def typed_result(job: AnyJob, record: Record) -> Result:
    """A record's result, with its output in the job's own type if the job is at hand."""
    result = result_of(record)
    return result if isinstance(job, str) else job.typed_result(result)


def queue_of(job: AnyJob, queue: str | None) -> str:
    """The queue that was asked for, else the job's own, else the default."""
    return check_name(queue or getattr(job, "queue", DEFAULT_QUEUE), "queue name")


def id_of(
    settings: Settings,
    job: AnyJob,
    key: str | None,
    session_id: str | None,
    tenant: str | None = None,
) -> str:
    """A session's id: the caller's own, one derived from the job, key and tenant, or a random one."""
    owner = [] if tenant is None else [check_name(tenant, "tenant name")]
    if key is not None:
        check_key(key)
    if session_id is not None:
        return check_name(session_id, "session id")
    return random_id() if key is None else derived_id(settings.namespace, name_of(job), key, *owner)


def submission(
    settings: Settings, job: AnyJob, input: Any, options: SubmitOptions, *, trusted: bool = False
) -> Submission:
    """A submit's arguments, validated and encoded."""
    on_change = options.get("on_change", "conflict")
    if on_change not in ("conflict", "restart"):
        raise InvalidInput(f"on_change must be 'conflict' or 'restart', not {on_change!r}.")
    name = name_of(job)
    if not isinstance(job, str):
        checked = job.plain_input(input)
        # JSON is stored as it was given, so that a submit by name has the same fingerprint.
        input = input if isinstance(input, dict) else checked
    stored = encode(input, "The input", settings.max_bytes)
    plan = options.get("plan")
    planned = {} if plan is None else {PLANNED_KEY: _stored_plan(plan, settings)}
    tenant = options.get("tenant")
    return Submission(
        id=id_of(settings, job, options.get("key"), options.get("session_id"), tenant),
        job=name,
        input=stored,
        fingerprint=fingerprint(f"[{stored},{planned[PLANNED_KEY]}]" if planned else stored),
        tenant=tenant,
        queue=queue_of(job, options.get("queue")),
        key=options.get("key"),
        start=Update(
            overrides=check_overrides(options.get("policy")),
            journal=planned,
            trusted=trusted,
        ),
        delay=check_seconds(options.get("delay", 0), "delay"),
        restart=on_change == "restart",
        rerun=options.get("rerun", False),
    )


def _stored_plan(plan: Any, settings: Settings) -> str:
    workflows = as_workflows(plan)
    if not Plan.of(workflows).steps:
        raise InvalidInput("The plan has no steps.")
    return encode([each.model_dump() for each in workflows], "The plan", settings.max_bytes)


def check_limit(limit: int) -> int:
    """The size of a page, if it is within bounds."""
    if not 1 <= limit <= MAX_PAGE:
        raise InvalidInput(f"The limit must be from 1 to {MAX_PAGE}, not {limit}.")
    return limit


def check_cursor(cursor: str | None, *, of_rows: bool = False) -> str | None:
    """The cursor, if it looks like one that a page gave."""
    if cursor is not None and not re.fullmatch("[0-9]{1,15}" + "(-[0-9]{1,15})?" * of_rows, cursor):
        raise InvalidInput("The cursor is not one that an earlier page gave.")
    return cursor


def check_status(status: Status | str) -> Status:
    """The status with this name, or an error that lists them."""
    try:
        return Status(status)
    except ValueError:
        raise InvalidInput(
            f"The status must be one of {', '.join(Status)}, not {status!r}."
        ) from None
