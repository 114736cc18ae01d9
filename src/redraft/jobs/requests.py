"""Validates what a caller asks for, before anything reaches Redis."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING, Any, Literal, TypeAlias, TypedDict, TypeVar

from redraft.core.change import Submission, Update
from redraft.core.errors import InvalidInput
from redraft.core.fleet import DEFAULT_QUEUE
from redraft.core.ids import PLANNED_KEY, derived_id, fingerprint, random_id, with_plain_numbers
from redraft.core.plan import Plan, as_workflows
from redraft.core.policy import Overrides, check_overrides
from redraft.core.record import Record
from redraft.core.result import Result, result_of
from redraft.core.status import Status
from redraft.core.validation import check_key, check_name, check_seconds, encode

if TYPE_CHECKING:
    from redraft.core.settings import Settings
    from redraft.jobs.job import Job

InputT = TypeVar("InputT")
DraftT = TypeVar("DraftT")
OnChange = Literal["conflict", "restart"]
MAX_PAGE = 1000


AnyJob: TypeAlias = "str | Job[Any, Any]"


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
    urgent: bool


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
    whole = f"[{stored},{planned[PLANNED_KEY]}]" if planned else with_plain_numbers(stored)
    return Submission(
        id=id_of(settings, job, options.get("key"), options.get("session_id"), tenant),
        job=name,
        input=stored,
        fingerprint=fingerprint(whole),
        tenant=tenant,
        queue=queue_of(job, options.get("queue")),
        key=options.get("key"),
        start=Update(
            overrides=check_overrides(options.get("policy")),
            checkpoints=planned,
            trusted=trusted,
            fits=None if isinstance(job, str) else True,
        ),
        delay=check_seconds(options.get("delay", 0), "delay"),
        restart=on_change == "restart",
        rerun=options.get("rerun", False),
        urgent=options.get("urgent", False),
        has_random_id=options.get("key") is None and options.get("session_id") is None,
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
    pattern = "[0-9]{1,17}(-[0-9]{1,17})?" if of_rows else "[0-9]{1,17}"
    if cursor is not None and not re.fullmatch(pattern, cursor):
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
