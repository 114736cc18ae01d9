"""What a rule asks the store to do to a session, all of it in one step."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, ClassVar, Literal

from redraft.core.attempt import Attempt
from redraft.core.calls import ModelCall
from redraft.core.history import Previous, Rescore, Standing, Undo
from redraft.core.job_spec import MadeWith
from redraft.core.plan import Plan
from redraft.core.policy import Policy
from redraft.core.post_steps import Delivery, PostFailures
from redraft.core.progress import Progress
from redraft.core.stages import RowStages
from redraft.core.status import Reason, Status

Isolation = Literal["shared", "solo"]
"""How a crash suspect ran: beside sessions that are no suspects, or with nothing else at all."""

NO_DRAFT = ""
"""As a change's `best`, this drops the present best draft."""


@dataclass(frozen=True, slots=True)
class Timer:
    """A time from now. When it is over the session wakes or, with `expires`, ends for that reason."""

    seconds: float
    expires: Reason | None = None


@dataclass(frozen=True, slots=True)
class Queue:
    """Run again as soon as a worker is free."""

    status: ClassVar[Status] = Status.QUEUED
    reason: ClassVar[None] = None


@dataclass(frozen=True, slots=True)
class Wait:
    """Run again when the timer is over, or at once if there is none.

    With the reason `at_provider`, run again when the session's deferred calls have come back.
    """

    status: ClassVar[Status] = Status.WAITING
    reason: Reason | None
    timer: Timer | None


@dataclass(frozen=True, slots=True)
class WaitInQueue:
    """Run again when it is this session's turn at a shared resource, such as a budget."""

    status: ClassVar[Status] = Status.WAITING
    reason: Reason | None
    wait_queue: str
    timer: Timer | None = None


@dataclass(frozen=True, slots=True)
class Pause:
    """Stay put until a person or a caller acts, or until the timer is over."""

    status: ClassVar[Status] = Status.PAUSED
    reason: Reason
    timer: Timer | None = None


@dataclass(frozen=True, slots=True)
class Finish:
    """End with a verdict. The job's post steps follow, and then the wipe."""

    status: Status
    reason: Reason
    as_before: bool = False
    """It had this very result before, so it is not counted again, and no post step runs."""

    def __post_init__(self) -> None:
        if not self.status.final:
            raise ValueError(f"'{self.status}' is not a final status.")


@dataclass(frozen=True, slots=True)
class EndPostSteps:
    """Rest with the status that it has: wiped if that is final, and else paused as it was."""

    status: Status
    reason: ClassVar[None] = None


Destination = Queue | Wait | WaitInQueue | Pause | Finish | EndPostSteps
"""Where a change sends a session. Each kind has only the details that make sense for it."""


def back_at(was: Standing, *, as_before: bool = True) -> Finish | Pause:
    """The destination that puts a session where it stood when it was last at rest."""
    assert was.reason is not None
    return Finish(was.status, was.reason, as_before) if was.status.final else Pause(was.reason)


@dataclass(frozen=True, slots=True)
class NewAttempt:
    """An attempt to record, with its draft as JSON."""

    attempt: Attempt
    draft: str


@dataclass(frozen=True, slots=True)
class LadderOutcome:
    """An attempt to count among those that a batch or a job, its `scope`, learns from."""

    scope: str
    situation: tuple[str | int, ...]
    tally: tuple[float, ...]


@dataclass(frozen=True, slots=True)
class NewInput:
    """A row's input as JSON, with its fingerprint."""

    json: str
    fingerprint: str
    trusted: bool = False
    """A worker may open the paths and URLs in it."""
    images: Mapping[str, str] = field(default_factory=dict)
    """The hash that each image has now, of those that the stored row has opened."""
    template: str = ""
    """A hash of the templates that its prompts were filled in from."""


@dataclass(frozen=True, slots=True)
class PostState:
    """How a delivery stands after a run of its post steps. None leaves a part as it is."""

    delivery: Delivery
    failures: PostFailures
    done: Mapping[str, Any] | None = None
    """What each post step that has succeeded returned, so that none is sent again with the others."""
    outputs: Mapping[str, Any] | None = None
    """What the flow's other steps returned. It outlives the wipe, for any later delivery."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Update:
    """Parts of a session to write without moving it. None leaves a part as it is."""

    progress: Progress | None = None
    plan: Plan | None = None
    policy: Policy | None = None
    overrides: Mapping[str, Any] | None = None
    job_version: str | None = None
    stamp: str | None = None
    made: MadeWith | None = None
    input: NewInput | None = None
    rescore: Rescore | Literal[False] | None = None
    """False says that the scores are by the present rules again."""
    previous: Previous | None = None
    """A result to add to the history, from where a later rerun can put it back."""
    rechecked: bool = False
    """Each previous result must be scored again if it ever comes back."""
    forgets_scores: bool = False
    """Drop the scorers' checkpoints on the present attempt, which new rules have made void."""
    rescored: Sequence[Attempt] = ()
    """Attempts with new scores. Each takes the place of the stored one of its number."""
    looked_again: bool = False
    """The plan has been looked at since the session resumed."""
    isolation: Isolation | None = None
    outlived_crash: bool = False
    """It has come further than when its worker died, so its count of crashes starts again."""
    supplied: str | None = None
    """A draft from the caller, as JSON. It takes the place of the generator's checkpoint."""
    checkpoints: Mapping[str, str] = field(default_factory=dict)
    """Checkpoints to write, as JSON by key."""
    said: ModelCall | None = None
    """A call to add to those that `keep_calls` keeps."""
    images: Mapping[str, str] | None = None
    shown: Sequence[str] | None = None
    trusted: bool = False
    tainted: bool = False
    """It is given text that came over HTTP, from which its job may build a path."""
    fits: bool | None = None
    """Whether its input fits the job, as far as a producer or a worker has found."""
    waited: str | None = None
    """See `Record.was_replaced`."""
    stages: RowStages | Literal[False] | None = None
    """For a pipeline's row. False drops a summary that a rerun has outdated."""
    earlier_work: str | None = None
    """As in `StageNews`."""
    job_file: str | None = None
    """The name of the one that a single session is submitted with."""
    unchecked: bool | None = None
    """Its stages have yet to be held to the latest submit."""
    awake: bool | None = None
    """It must look at its stages, whether or not a target or a budget has room for another row."""


@dataclass(frozen=True)
class Change(Update):
    """An update that also moves the session: a run's commit, or a person's client action."""

    to: Destination
    _: KW_ONLY
    error: str | None = None
    attempt: NewAttempt | None = None
    outcome: LadderOutcome | None = None
    best: str | None = None
    """The new best draft as JSON, or `NO_DRAFT`."""
    forget: Sequence[str] = ()
    """Checkpoints to drop, by key."""
    ends_attempt: bool = False
    """Drop the present attempt's checkpoints. Recording an attempt does so too."""
    reopens: bool = False
    """A finished row starts a new round, and so takes its turn with the first attempts."""
    updated_at: float | None = None
    """The time to show as that of its last change, if not now."""
    undo: Undo | Literal[False] | None = None
    """What takes a person's decision back. False drops it."""
    drafts: Sequence[str] = ()
    """The latest attempts' drafts as JSON, to put back if the wipe has taken them."""
    audit: bool = False
    """List it in the inbox for an audit, whatever its status."""
    is_undo: bool = False
    undone_by: str | None = None
    post_steps: PostState | None = None


@dataclass(frozen=True, slots=True)
class Submission:
    """A new session, validated and encoded."""

    id: str
    job: str
    input: str
    fingerprint: str
    queue: str
    key: str | None = None
    tenant: str | None = None
    delay: float = 0
    restart: bool = False
    rerun: bool = False
    urgent: bool = False
    has_random_id: bool = False
    """So no stored session can have its id, and the database need not be asked."""
    renamed_from: str | None = None
    """An earlier name of its job file."""
    start: Update = field(default_factory=Update)
    """What it starts with: the caller's overrides, and perhaps a draft or a plan."""
