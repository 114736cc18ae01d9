"""How the last attempt's feedback reaches the next one. What is added has a fixed size."""

from __future__ import annotations

from typing import TYPE_CHECKING

from redraft.llm.request import Message
from redraft.session.limits import clip
from redraft.session.text import as_text

if TYPE_CHECKING:
    from redraft.context.state import SessionState

_CHAT_DRAFTS = 3
# Told that an earlier answer fell short, a small model discusses that instead of answering.
_ANSWER_ONLY = "Give only the answer."
_NOT_GOOD_ENOUGH = "Write a better version."


def with_feedback(session: SessionState, prompt: str | None) -> list[Message]:
    """The turns that stand for `prompt` in a generator's first call."""
    progress, style = session.progress, session.policy.feedback
    asked = [] if prompt is None else [Message("user", prompt)]
    if style == "none":
        return asked
    # A model that repeats itself is not shown its draft again.
    if style == "chat" and progress.attempts and not progress.repeated:
        recent = session.record.attempts(min(progress.attempts, _CHAT_DRAFTS))
        for attempt in recent:
            advice = progress.feedback if attempt is recent[-1] else attempt.feedback
            asked.append(Message("assistant", clip(as_text(attempt.draft) or "(nothing usable)")))
            asked.append(Message("user", f"{advice or _NOT_GOOD_ENOUGH}\n{_ANSWER_ONLY}"))
        return asked
    if not progress.feedback:
        return asked
    hint = f"{progress.feedback}\n{_ANSWER_ONLY}"
    return [Message("user", hint if prompt is None else f"{prompt}\n\n{hint}")]
