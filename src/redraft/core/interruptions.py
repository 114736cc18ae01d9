"""Interruptions: the ways in which a run can end without a scored draft, and what each leads to."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from redraft.core.change import Change, Finish, Pause, Queue, Timer, Wait, WaitInQueue
from redraft.core.decide import Decision, carry_out, decide, timer_within
from redraft.core.policy import Backoff, Policy
from redraft.core.progress import GaveUp, Progress, Question
from redraft.core.status import Reason, Status
from redraft.core.validation import MAX_SECONDS

_LONGEST_OUTAGE_WAIT = 300.0
_OUTAGE_BACKOFF = Backoff(initial=0.5, jitter=0.2)
"""Not the policy's backoff: that may be 0, which would hammer a service that is down."""
_CALLS_KEEP_CHANGING = (
    "The job makes other calls each time that it is replayed, so it never reads what a provider's "
    "batch has returned. Parallel calls are known by their prompts: put the time or a random pick "
    "in a ctx.step."
)


class Fail(Exception):
    """Raise this in a job to fail its session now, with no retry."""

    reason = Reason.JOB_FAILED


class RetryLater(Exception):
    """Raise this in a job to wait and run again, spending no attempt and counting no error.

    Without `after` (seconds), the wait doubles from half a second up to a minute.
    """

    reason = Reason.RETRY_LATER

    def __init__(self, message: str | float = "", after: float | None = None) -> None:
        if not isinstance(message, str):  # RetryLater(30) can only mean seconds
            after = message
            message = ""
        if after is not None and not 0 <= after <= MAX_SECONDS:
            raise ValueError(f"RetryLater needs a number of seconds from 0 up, not {after}.")
        super().__init__(message)
        self.after = after


class NamedFailure(Fail):
    """A failure that redraft has a `Reason` for, such as a rejected request. It is not retried."""

    def __init__(self, reason: Reason, message: str) -> None:
        super().__init__(message)
        self.reason = reason


class Outage(RetryLater):
    """A provider is down, is limiting our rate, or refuses the account for some `fault`."""

    reason = Reason.OUTAGE

    def __init__(
        self, message: str, after: float | None = None, fault: Reason | None = None
    ) -> None:
        super().__init__(message, after)
        self.fault = fault
        self.lasted = 0.0
        """The seconds for which it has gone on, once it is clear that it is no blip."""


class CallFailed(Outage):
    """An outage whose wait, `after`, has been worked out from the model's state, and does not double."""


class Suspend(BaseException):
    """Unwinds a job's code. It is not an `Exception`, so that a broad `except` lets it through."""


class Asked(Suspend):
    """The job needs a person's answer, which will fill the checkpoint `key`."""

    def __init__(self, question: Question, key: str) -> None:
        self.question, self.key = question, key


class GiveWay(Suspend):
    """Go back to the queue, or wait in `wait_queue`, at no cost to any counter."""

    def __init__(
        self, reason: Reason | None = None, wait_queue: str | None = None, message: str = ""
    ) -> None:
        super().__init__(message)
        self.reason, self.wait_queue = reason, wait_queue


class ModelDown(GiveWay):
    """Wait in the queue of a model that is down. Unlike other wait queues, it counts towards `max_age`."""


class AtProvider(Suspend):
    """A call has gone into a provider's batch, whose result will fill its checkpoint."""

    def __init__(self, *, has_diverged: bool = False) -> None:
        self.has_diverged = has_diverged
        """The replay has made new calls, and read none of the replies that came back."""


class OverBudget(Suspend):
    """The session's own budget cannot pay for the next call or, with `gave_up`, it is not worth it."""

    def __init__(self, message: str = "", gave_up: GaveUp | None = None) -> None:
        super().__init__(message)
        self.gave_up = gave_up


class Fenced(Suspend):
    """This run no longer holds the session's lease."""


class Expired(Suspend):
    """The session has run out of time for good."""

    def __init__(self, reason: Reason) -> None:
        self.reason = reason


def after_interruption(
    interruption: BaseException,
    text: str,
    policy: Policy,
    progress: Progress,
    *,
    now: float,
    random_share: float,
    blamed: Sequence[str] = (),
) -> Change:
    """The change that follows an interruption, which `text` describes with secrets removed.

    `blamed` are the checkpoints that may have caused it. A mere wait keeps them.
    """
    change = _consequence(interruption, text, policy, progress, now, random_share)
    if isinstance(interruption, RetryLater | GiveWay | AtProvider):
        return change
    return replace(change, forget=blamed)


def _consequence(
    interruption: BaseException,
    text: str,
    policy: Policy,
    progress: Progress,
    now: float,
    random_share: float,
) -> Change:
    match interruption:
        case Asked(question=question, key=key):
            timer = None
            if question.deadline:
                timer = Timer(max(0, question.deadline.timestamp() - now))
            progress = progress.replace(question=question, answer_key=key, errors=0, waits=0)
            return Change(Pause(Reason.QUESTION, timer), progress=progress)
        case ModelDown(reason=reason, wait_queue=str(wait_queue)):
            timer = timer_within(_LONGEST_OUTAGE_WAIT, max(0.0, policy.max_age - progress.age))
            progress = progress.replace(
                age=progress.age + timer.seconds, aged_until=now + timer.seconds
            )
            return Change(WaitInQueue(reason, wait_queue, timer), progress=progress, error=text)
        case GiveWay(reason=reason, wait_queue=wait_queue):
            to = WaitInQueue(reason, wait_queue) if wait_queue else Queue()
            return Change(to, progress=progress, error=text)
        case AtProvider(has_diverged=True) if progress.waits:  # a deploy can explain it once
            failed = Finish(Status.FAILED, Reason.JOB_FAILED)
            return Change(failed, progress=progress, error=_CALLS_KEEP_CHANGING)
        case AtProvider(has_diverged=has_diverged):
            progress = progress.replace(waits=1 if has_diverged else 0)
            return Change(Wait(Reason.AT_PROVIDER, None), progress=progress)
        case OverBudget(gave_up=gave_up):
            progress = progress.replace(gave_up=gave_up)
            decision = decide(policy, progress, out_of_budget=not gave_up)
            return carry_out(decision, policy, progress, text)
        case Expired(reason=reason):
            return Change(Finish(Status.EXPIRED, reason), progress=progress)
        case Fail(reason=reason):
            progress = progress.replace(failed_calls=None)
            return Change(Finish(Status.FAILED, reason), progress=progress, error=text)
        case CallFailed(reason=reason, after=after):
            delay = (after or 0) * (1 + random_share / 10)
            return carry_out(Decision(Status.WAITING, reason, delay), policy, progress, text)
        case RetryLater(reason=reason, after=after):
            progress = progress.replace(waits=progress.waits + 1)
            delay = _OUTAGE_BACKOFF.delay(progress.waits, random_share)
            if after is not None:
                # Sessions that one 429 turned away must not all return in the same instant.
                spread = min(after, _LONGEST_OUTAGE_WAIT) * (1 + random_share / 10)
                delay = max(spread, delay) if reason is Reason.OUTAGE else after
            return carry_out(Decision(Status.WAITING, reason, delay), policy, progress, text)
    progress = progress.replace(errors=progress.errors + 1)
    if progress.errors >= policy.max_errors:
        return Change(Finish(Status.FAILED, Reason.MAX_ERRORS), progress=progress, error=text)
    delay = policy.backoff.delay(progress.errors, random_share)
    return carry_out(Decision(Status.WAITING, Reason.ERROR, delay), policy, progress, text)
