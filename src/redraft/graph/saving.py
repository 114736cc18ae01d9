"""Commits a pass, and puts its end into words."""

from __future__ import annotations

from typing import TYPE_CHECKING

from redraft.graph.state import Pass, WorkerServices
from redraft.session.change import Change, Queue, Update, Wait
from redraft.session.checkpoint_keys import MESSAGES_KEY
from redraft.session.fleet import PRIVATE_QUEUE
from redraft.session.limits import TooLarge, clip, encode
from redraft.session.setbacks import Fail, NamedFailure, Outage, RetryLater, Suspend
from redraft.session.status import Reason

if TYPE_CHECKING:
    from redraft.context.state import SessionState
    from redraft.settings import Settings

_SHOWN_MESSAGES = 50
_MOST_WAITS = 4
"""For a call of the job's own that was not reserved, of which no more is known."""


async def save(
    run: Pass, services: WorkerServices, change: Change, *, unfinished: bool = False
) -> bool:
    """Commit the pass. False if the lease was lost, in which case nothing was written."""
    run.deadline, posts, updates = None, None, []
    services.quarantine.release(run)
    if run.loaded:
        posts, updates = run.session.job.has_post_steps, [run.session.recipe_update()]
        if run.session.messages and not change.to.status.final:
            updates.append(Update(journal={MESSAGES_KEY: _shown(run.session)}))
        if run.session.journal.unsaved and not (change.attempt or change.ends_attempt):
            updates.append(Update(journal=run.session.journal.unsaved))
    leases = services.store.leases
    return await leases.commit(run.lease, change, *updates, posts=posts, unfinished=unfinished)


def _shown(session: SessionState) -> str:
    """The latest conversation, for the console. Jobs may have put anything in it."""
    turns = [
        turn if isinstance(turn, dict) else {"role": turn.role, "content": turn.content}
        for turn in session.messages[-_SHOWN_MESSAGES:]
        if isinstance(turn, dict) or hasattr(turn, "role")
    ]
    shown = [{name: clip(str(turn.get(name))) for name in ("role", "content")} for turn in turns]
    return encode(shown, "The conversation", 2**31)


def named(setback: BaseException) -> BaseException:
    """The setback as the rules take it. A value over a limit will be over it again, so it fails."""
    return (
        NamedFailure(Reason.TOO_LARGE, str(setback)) if isinstance(setback, TooLarge) else setback
    )


async def stop_for_a_fault(
    services: WorkerServices, session: SessionState, setback: BaseException, text: str
) -> BaseException:
    """Stop for a lasting fault of the account where waiting would not do, and give the setback.

    A run in its caller's own process has read its key once, and someone is waiting for it. A fleet
    waits for the cure, but pauses a batch before its rows reach `max_age`.
    """
    if not (isinstance(setback, Outage) and setback.fault):
        return setback
    if not (setback.lasted or session.progress.waits >= _MOST_WAITS):
        return setback
    batches, batch = services.store.batches, session.record.batch
    queue = (await batches.status(batch)).queue if batch else session.record.queue
    is_late = max(setback.lasted, session.progress.age) > session.policy.max_age / 2
    if not (str(queue).startswith(PRIVATE_QUEUE) or (batch and is_late)):
        return setback
    if not batch:
        return NamedFailure(setback.fault, text)
    await batches.pause(batch, setback.fault, text)
    return setback


def describe(setback: BaseException, settings: Settings) -> str:
    """A setback in words that are safe to store: of bounded length, and with no secret."""
    try:
        text = str(setback)
    except Exception:
        text = ""
    if not isinstance(setback, Fail | RetryLater | Suspend):
        text = f"{type(setback).__name__}: {text}" if text else type(setback).__name__
    return clip(settings.redact(text)) if text else ""


def summary(run: Pass, change: Change, raised: str | None) -> str:
    """A pass's end in one line, such as "attempt 2: score 0.40, retry in 4 s"."""
    to, attempt = change.to, change.attempt.attempt if change.attempt else None
    if not run.loaded:
        subject = ""
    elif run.session.record.status.final:
        subject = "post steps: "
    elif run.session.record.rescore:
        subject = "scored again: "
    else:
        subject = f"attempt {run.session.progress.total + 1}: "
    parts = [f"score {attempt.score:.2f}"] if attempt else []
    if attempt and attempt.choice:
        parts[0] += f" on {attempt.choice.model}"
    parts += [raised] if raised else []
    if isinstance(to, Wait) and to.reason is not Reason.AT_PROVIDER:
        seconds = to.timer.seconds if to.timer else 0
        next_step = f"retry in {round(seconds, 1):g} s" if seconds else "retry now"
    else:
        next_step = "next step" if change.plan and isinstance(to, Queue) else to.status
    why = to.reason not in (None, Reason.THRESHOLD, Reason.BACKOFF, Reason.ERROR)
    return subject + ", ".join([*parts, f"{next_step} ({to.reason})" if why else next_step])
