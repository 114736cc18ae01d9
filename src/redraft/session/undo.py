"""What a session was before a person's last decision, kept so that they can take it back."""

from __future__ import annotations

from redraft.session.edition import Standing
from redraft.session.frozen import Frozen
from redraft.session.plan import Plan
from redraft.session.progress import Progress
from redraft.session.status import Status


class Undo(Frozen):
    """The parts of a session that a decision changes or wipes. Drafts are JSON."""

    was: Standing
    progress: Progress
    plan: Plan | None = None
    best: str | None = None
    drafts: tuple[str, ...] = ()
    calls: int = 0
    """Once a retry has paid for another call, taking it back would throw that away."""
    led_to: Status
    left: str
    """A hash of the session as the decision left it. Once that has changed, it is too late."""
