"""Where a session stands, and why."""

from enum import StrEnum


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
    STAGES = "stages"
    CRASH = "crash"
    UNKNOWN_JOB = "unknown_job"
    UNFIT_INPUT = "unfit_input"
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
    TARGET = "target"
