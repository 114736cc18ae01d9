"""Where a session stands, and why."""

from enum import StrEnum
from typing import Any


class Status(StrEnum):
    """A session's status. The last six are final."""

    QUEUED = "queued"
    RUNNING = "running"
    WAITING = "waiting"
    PAUSED = "paused"
    PASSED = "passed"
    EXHAUSTED = "exhausted"
    FAILED = "failed"
    REJECTED = "rejected"
    CANCELLED = "cancelled"
    EXPIRED = "expired"

    @property
    def final(self) -> bool:
        """Whether a session with this status has ended."""
        return self not in OPEN


OPEN = frozenset({Status.QUEUED, Status.RUNNING, Status.WAITING, Status.PAUSED})
INTERRUPTED = (Status.FAILED, Status.EXPIRED, Status.CANCELLED)
"""A row that ended in one of these ways has had no verdict on its drafts."""
DECIDABLE = frozenset({Status.PASSED, Status.EXHAUSTED, Status.REJECTED})
"""The final statuses that are verdicts on a draft, so that a person can overturn them."""


class Reason(StrEnum):
    """Why a session or batch has its status. docs/reference.md explains each."""

    THRESHOLD = "threshold"
    APPROVED = "approved"
    MAX_ATTEMPTS = "max_attempts"
    PLATEAU = "plateau"
    RULE = "rule"
    BUDGET = "budget"
    NOT_WORTH_IT = "not_worth_it"
    DEADLINE = "deadline"
    MOVED_ON = "moved_on"
    BACKOFF = "backoff"
    ERROR = "error"
    OUTAGE = "outage"
    RETRY_LATER = "retry_later"
    RATE_LIMIT = "rate_limit"
    AT_PROVIDER = "at_provider"
    CRASH = "crash"
    UNKNOWN_JOB = "unknown_job"
    NEWER_FORMAT = "newer_format"
    REVIEW = "review"
    QUESTION = "question"
    CALLER = "caller"
    MAX_STEPS = "max_steps"
    INVALID_INPUT = "invalid_input"
    MAX_ERRORS = "max_errors"
    MAX_CRASHES = "max_crashes"
    JOB_FAILED = "job_failed"
    BAD_KEY = "bad_key"
    QUOTA = "quota"
    BAD_MODEL = "bad_model"
    NO_PRICE = "no_price"
    OUTPUT_LIMIT = "output_limit"
    BAD_REQUEST = "bad_request"
    TOO_LARGE = "too_large"
    CORRUPT = "corrupt"
    REVOKED = "revoked"
    STALE = "stale"
    MAX_AGE = "max_age"
    UNANSWERED = "unanswered"
    BREAKER = "breaker"

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return read_reason, (self.value,)


REASON_FORMATS: dict[Reason, int] = dict.fromkeys(
    (Reason.OUTPUT_LIMIT, Reason.NOT_WORTH_IT, Reason.AT_PROVIDER, Reason.RULE), 2
)
"""The reasons that format 1 does not have, each with the format that added it."""


def read_reason(stored: str) -> Reason:
    """A stored reason. One that only a newer release knows keeps its word, and equals no member."""
    try:
        return Reason(stored)
    except ValueError:
        unknown = str.__new__(Reason, stored)
        unknown._name_, unknown._value_ = stored.upper(), stored
        return unknown
