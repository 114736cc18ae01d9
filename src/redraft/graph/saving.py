"""Commits a pass, and puts its end into words."""

from __future__ import annotations

from typing import TYPE_CHECKING

from redraft.graph.planning import stored_plan
from redraft.graph.state import Pass, Worker
from redraft.session.change import Change
from redraft.session.limits import TooLarge, clip, encode
from redraft.session.record import MESSAGES_KEY
from redraft.session.setbacks import Fail, Refused, RetryLater, Suspend
from redraft.session.status import Reason, Status

if TYPE_CHECKING:
    from redraft.context.work import Work
    from redraft.settings import Settings

_SHOWN_MESSAGES = 50


async def save(run: Pass, worker: Worker, change: Change, *, unfinished: bool = False) -> bool:
    """False if the lease was lost, in which case nothing was written."""
    run.deadline, posts = None, None
    worker.quarantine.release(run)
    if work := getattr(run, "work", None):
        posts = work.job.has_post_steps
        _complete(work, change)
    return await worker.store.leases.commit(run.lease, change, posts=posts, unfinished=unfinished)


def _complete(work: Work, change: Change) -> None:
    change.fields = {**change.fields, **work.first_pass_fields()}
    if change.plan:
        try:
            stored_plan(work, change.plan)
        except ValueError as error:
            change.status, change.reason, change.error = Status.FAILED, Reason.TOO_LARGE, str(error)
            change.plan = change.best = None
    if work.messages and not change.status.final:
        change.journal = {**change.journal, MESSAGES_KEY: _shown(work)}


def _shown(work: Work) -> str:
    """The latest conversation, for the console. Jobs may have put anything in it."""
    turns = [
        turn if isinstance(turn, dict) else {"role": turn.role, "content": turn.content}
        for turn in work.messages[-_SHOWN_MESSAGES:]
        if isinstance(turn, dict) or hasattr(turn, "role")
    ]
    shown = [{name: clip(str(turn.get(name))) for name in ("role", "content")} for turn in turns]
    return encode(shown, "The conversation", 2**31)


def named(setback: BaseException) -> BaseException:
    """A value over a limit will be over it again, so it fails the session at once."""
    return Refused(Reason.TOO_LARGE, str(setback)) if isinstance(setback, TooLarge) else setback


def describe(setback: BaseException, settings: Settings) -> str:
    try:
        text = str(setback)
    except Exception:
        text = ""
    if not isinstance(setback, Fail | RetryLater | Suspend):
        text = f"{type(setback).__name__}: {text}" if text else type(setback).__name__
    return clip(settings.redact(text)) if text else ""


def summary(run: Pass, change: Change, raised: str | None) -> str:
    """For example "attempt 2: score 0.40, retry in 4 s"."""
    work = getattr(run, "work", None)
    if work and work.record.status.final:
        subject = "post steps: "
    else:
        number = change.attempt.number if change.attempt else work and work.progress.total + 1
        subject = f"attempt {number}: " if number else ""
    parts = [f"score {change.attempt.score:.2f}"] if change.attempt else []
    parts += [raised] if raised else []
    why = change.reason not in (None, Reason.THRESHOLD, Reason.BACKOFF, Reason.ERROR)
    if change.status is Status.WAITING and not change.line:
        next_step = f"retry in {round(change.delay, 1):g} s" if change.delay else "retry now"
    else:
        next_step = "next step" if change.plan and change.status is Status.QUEUED else change.status
    return subject + ", ".join([*parts, f"{next_step} ({change.reason})" if why else next_step])
