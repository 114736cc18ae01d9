"""What a rule asks the store to do to a session, all of it in one step."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from redraft.session.attempt import Attempt
from redraft.session.plan import Plan
from redraft.session.progress import Progress
from redraft.session.status import Reason, Status


@dataclass(slots=True)
class Change:
    status: Status
    reason: Reason | None = None
    progress: Progress | None = None
    delay: float | None = None
    """Seconds until a waiting or paused session wakes."""
    expires: Reason | None = None
    """When the delay is over, expire the session for this reason instead of waking it."""
    line: str | None = None
    """Wait in this line for a shared resource, not for a time."""
    error: str | None = None
    attempt: Attempt | None = None
    draft: str | None = None
    """The attempt's draft, as JSON."""
    best: str | None = None
    """The new best draft as JSON, or "" to drop the present one."""
    plan: Plan | None = None
    journal: Mapping[str, str] = field(default_factory=dict)
    forget: Sequence[str] = ()
    ends_attempt: bool = False
    """Drop the checkpoints that belong to the present attempt."""
    fields: Mapping[str, str] = field(default_factory=dict)
    """Other fields of the record to set."""


@dataclass(slots=True)
class Submission:
    """A new session, validated and encoded."""

    id: str
    job: str
    input: str
    fingerprint: str
    queue: str
    key: str | None = None
    overrides: str | None = None
    delay: float = 0
    restart: bool = False
    rerun: bool = False
    journal: Mapping[str, str] = field(default_factory=dict)
    fields: Mapping[str, str] = field(default_factory=dict)
