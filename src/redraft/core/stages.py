"""How far a pipeline's row has come. Each of its stages is a session, and the row keeps a summary of them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any, Literal

from pydantic import Field

from redraft.core.attempt import Usage
from redraft.core.status import Reason, Status
from redraft.core.validation import Frozen

ITEM = "item"
"""The placeholder for the item of a list that a stage runs for."""
CANDIDATE = "#"
"""Starts the name of a stage that is one of a comparison's candidates. No other stage can have it."""
LIVE = (Status.WAITING, Status.PAUSED, Status.PASSED)
"""A line with one of these has passed or may yet, so it takes a place under a target."""
PRECEDENCE = (
    *(Status.WAITING, Status.QUEUED, Status.PAUSED),
    *(Status.FAILED, Status.EXPIRED, Status.CANCELLED, Status.REJECTED, Status.EXHAUSTED),
    Status.PASSED,
)
"""Of several statuses, the first of these is that of the whole."""


class StageResult(Frozen):
    """One stage of a pipeline's row. `client.get(session_id)` has all of it."""

    stage: str
    session_id: str
    status: Status
    reason: Reason | None = None
    score: float | None = None
    attempts: int = 0
    seconds: float = 0
    """The time that its attempts took."""
    usage: Usage = Field(default_factory=Usage)
    decision: Literal["approve", "edit", "reject"] | None = None


class Line(Frozen):
    """One line of an export: a whole row or, with `each`, one of its items.

    It is `queued` if a target holds it back.
    """

    status: Status
    reason: Reason | None = None
    stage: str | None = None
    """Where it has stopped, or is at work."""
    why: str | None = None
    path: str = ""
    """A hash of each item that leads to it, each after a slash."""
    item: Any = None
    labels: tuple[str, ...] = ()
    """Those of its stages that have begun. A label is the stage's name, and then a path."""


class RowStages(Frozen):
    """A row's lines, and its stages by their labels."""

    lines: tuple[Line, ...]
    stages: dict[str, StageResult]

    @property
    def decisive(self) -> Line:
        """The line whose status the row itself has."""
        return min(self.lines, key=lambda line: PRECEDENCE.index(line.status))

    @property
    def usage(self) -> Usage:
        """What all its stages have used."""
        return usage_of_all(self.stages.values())

    @property
    def other_lines(self) -> Mapping[Status, int]:
        """How many lines have each status, besides the one that the row itself counts as."""
        return Counter(line.status for line in self.lines) - Counter([self.decisive.status])


def usage_of_all(stages: Iterable[StageResult]) -> Usage:
    """What these stages have used."""
    return sum((each.usage for each in stages), Usage())


def item_column(columns: Iterable[str]) -> str:
    """The name under which a line's item stands beside these columns."""
    return f"redraft_{ITEM}" if ITEM in columns else ITEM
