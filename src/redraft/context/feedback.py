"""How the feedback on earlier attempts reaches the next one. What is added has a fixed size."""

from __future__ import annotations

from typing import TYPE_CHECKING

from redraft.llm.request import Message
from redraft.session.faults import not_in
from redraft.session.limits import clip
from redraft.session.text import as_text

if TYPE_CHECKING:
    from redraft.context.state import SessionState

_CHAT_DRAFTS = 3
_KEPT_CHARACTERS = 2000
# Told that an earlier answer fell short, a small model discusses that instead of answering.
_ANSWER_ONLY = "Give only the answer."
_NOT_GOOD_ENOUGH = "Write a better version."


def feedback_style(session: SessionState) -> str:
    """How this attempt is sent the feedback: as the policy says, or as was chosen for it."""
    if session.policy.feedback != "learned":
        return session.policy.feedback
    return (session.chosen and session.chosen.choice.feedback) or "hint"


def with_feedback(session: SessionState, prompt: str | None) -> list[Message]:
    """The turns that stand for `prompt` in a generator's first call."""
    progress, style = session.progress, feedback_style(session)
    asked = [] if prompt is None else [Message("user", prompt)]
    if style == "none":  # a reviewer who writes a note means it to be read
        note = progress.note and f"{progress.note}\n{_ANSWER_ONLY}"
        return [Message("user", "\n\n".join(filter(None, [prompt, note])))] if note else asked
    # A model that repeats itself is not shown its draft again.
    if style == "chat" and progress.attempts and not progress.repeated:
        *earlier, last = session.record.attempts(min(progress.attempts, _CHAT_DRAFTS))
        advice = [f"{each.feedback or _NOT_GOOD_ENOUGH}\n{_ANSWER_ONLY}" for each in earlier]
        advice.append(_hint(session, [each.feedback for each in earlier]))
        for attempt, text in zip([*earlier, last], advice, strict=True):
            asked.append(Message("assistant", clip(as_text(attempt.draft) or "(nothing usable)")))
            asked.append(Message("user", text))
        return asked
    if not progress.feedback and not progress.faults:
        return asked
    hint = _hint(session, [])
    return [Message("user", hint if prompt is None else f"{prompt}\n\n{hint}")]


def _hint(session: SessionState, shown: list[str | None]) -> str:
    """The last feedback, after the faults of earlier attempts that are not `shown` already."""
    progress, kept = session.progress, session.kept_fields
    lines = not_in([*shown, progress.feedback], progress.faults)
    lines.append(progress.feedback or _NOT_GOOD_ENOUGH)
    if kept:
        lines.append(
            f"These fields are done, and stay as they are: {clip(as_text(kept), _KEPT_CHARACTERS)}"
        )
    return "\n".join([*lines, _ANSWER_ONLY])
