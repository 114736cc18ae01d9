"""An entry of the history, and a line of what was spent."""

from __future__ import annotations

from datetime import datetime
from typing import Any, Literal

from pydantic import Field, computed_field

from redraft.core.attempt import Usage
from redraft.core.calls import Turn
from redraft.core.status import Reason, Status
from redraft.core.validation import Frozen

Kind = Literal["call", "draft", "score", "decision", "result", "replaced", "copied", "action"]
Grouping = Literal["tenant", "job", "batch", "model", "month", "day"]


class HistoryEntry(Frozen):
    """One thing that happened to a session. The reference says which fields each `kind` has."""

    id: str
    """Give it as `after` to get what follows it."""
    kind: Kind
    at: datetime
    session_id: str
    """Empty, like `job`, for an action that was on no session."""
    job: str
    key: str | None = None
    batch: str | None = None
    """The id of its batch."""
    tenant: str | None = None
    by: str | None = None
    """The person who decided or acted."""
    action: str | None = None
    """A decision's is approve, edit, retry, reject, answer or undo. An operator's is such as pause."""
    note: str | None = None
    question: str | None = None
    answer: Any = None
    overruled: tuple[str, ...] = ()
    attempt: int | None = None
    name: str | None = None
    """The job, scorer or step that made a call."""
    model: str | None = None
    prompt: list[Turn] | None = None
    usage: Usage | None = None
    """What a call used. No other kind has it, so a sum over entries counts each call once."""
    input: Any = None
    text: Any = None
    """The draft that was written, decided on or replaced."""
    score: float | None = None
    scores: dict[str, float] = Field(default_factory=dict)
    feedback: str | None = None
    status: Status | None = None
    reason: Reason | None = None
    digest: str | None = Field(None, exclude=True, repr=False)
    """That of a draft's attempt."""
    copy_of: str | None = None
    """The session whose work a row took over."""

    @computed_field  # type: ignore[prop-decorator]
    @property
    def cost(self) -> float | None:
        """A call's cost in US dollars."""
        return self.usage.cost if self.usage else None


class SpendLine(Frozen):
    """The model calls that share the fields which they were grouped by. The other fields are None."""

    tenant: str | None = None
    job: str | None = None
    batch: str | None = None
    """Its name or, once it has been purged, its id."""
    model: str | None = None
    month: str | None = None
    """Such as 2026-03, in UTC."""
    day: str | None = None
    calls: int
    input_tokens: int
    output_tokens: int
    cost: float
    """In US dollars. It has nothing for the `unpriced_calls`, whose model has no price."""
    unpriced_calls: int
    lost_calls: int
    """Calls that may have been billed, but whose usage never came."""
    lost_tokens: int
    lost_cost: float
    """What was reserved for those."""

    @computed_field  # type: ignore[prop-decorator]
    @property
    def tokens(self) -> int:
        """Input and output tokens together."""
        return self.input_tokens + self.output_tokens
