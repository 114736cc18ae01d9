"""How the feedback on earlier attempts reaches the next one. What is added has a fixed size."""

from __future__ import annotations

from typing import TYPE_CHECKING

from redraft.core.progress import not_in
from redraft.core.score import Tier
from redraft.core.text import as_text
from redraft.core.validation import clip
from redraft.llm.replies import ANSWER_ONLY
from redraft.llm.request import Message

if TYPE_CHECKING:
    from redraft.engine.state import SessionState

_CHAT_DRAFTS = 3
_KEPT_CHARACTERS = 2000
_TELLING_CHARACTERS = 100
_NOT_GOOD_ENOUGH = "Write a better version."


def feedback_style(session: SessionState) -> str:
    """How this attempt is sent the feedback: as the policy says, or as was chosen for it."""
    if session.policy.feedback != "learned":
        return session.policy.feedback
    if session.chosen and session.chosen.choice.feedback:
        return session.chosen.choice.feedback
    return "hint"


def told(session: SessionState, feedback: str | None) -> str | None:
    """The part of some feedback that a model may see.

    Without `tell_checks` the checks are an answer key. A line that states one stays out, and so
    does whatever a judge has said, since it has seen the key.
    """
    if session.policy.tell_checks or not feedback:
        return feedback
    secrets = [each for each in session.scoring.scorers if each.secret]
    hidden = [line for each in secrets if each.gate for line in each.secret.splitlines()]
    if any(not each.gate for each in secrets):
        earlier = session.record.attempts(session.progress.attempts)
        judged = (each.feedback for each in earlier if each.tier is Tier.SOUND)
        hidden += [line for text in judged for line in (text or "").splitlines()]
    # A line is known by its start, since feedback is clipped.
    starts = [line.strip()[:_TELLING_CHARACTERS] for line in hidden if line.strip()]
    lines = [line for line in feedback.splitlines() if not any(each in line for each in starts)]
    return "\n".join(lines) or _NOT_GOOD_ENOUGH


def with_feedback(session: SessionState, prompt: str | None) -> list[Message]:
    """The turns that stand for `prompt` in a generator's first call."""
    progress, style = session.progress, feedback_style(session)
    asked = [] if prompt is None else [Message("user", prompt)]
    if style == "none":  # a reviewer who writes a note means it to be read
        return [_with_advice(prompt, progress.note)] if progress.note else asked
    # A model that repeats itself is not shown its draft again.
    if style == "chat" and progress.attempts and not progress.repeated:
        *earlier, last = session.record.attempts(min(progress.attempts, _CHAT_DRAFTS))
        advice = [told(session, each.feedback) or _NOT_GOOD_ENOUGH for each in earlier]
        advice.append(_hint(session, [each.feedback for each in earlier]))
        for attempt, text in zip([*earlier, last], advice, strict=True):
            asked.append(Message("assistant", clip(as_text(attempt.draft) or "(nothing usable)")))
            asked.append(_with_advice(None, text))
        return asked
    if not progress.feedback and not progress.faults:
        return asked
    return [_with_advice(prompt, _hint(session, []))]


def _with_advice(prompt: str | None, advice: str) -> Message:
    said = f"{advice}\n{ANSWER_ONLY}"
    return Message("user", f"{prompt}\n\n{said}" if prompt else said)


def _hint(session: SessionState, shown: list[str | None]) -> str:
    """The last feedback, after the faults of earlier attempts that are not `shown` already."""
    progress, kept = session.progress, session.kept_fields
    lines = not_in([*shown, progress.feedback], progress.faults)
    lines.append(progress.feedback or _NOT_GOOD_ENOUGH)
    hint = told(session, "\n".join(lines)) or _NOT_GOOD_ENOUGH
    if kept:
        done = clip(as_text(kept), _KEPT_CHARACTERS)
        hint += f"\nThese fields are done, and stay as they are: {done}"
    return hint
