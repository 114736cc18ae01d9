"""What becomes of a result's post steps when they fail: how long they are tried, and when they are behind."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Literal

from pydantic import Field

from redraft.core.policy import Backoff
from redraft.core.validation import Replaceable

PostEvent = Literal["undo", "review", "result"]
"""What a post step can hear of. One that hears of two at once is told the first."""

Delivery = Literal["pending", "behind", "delivered", "undelivered"]

BACKOFF = Backoff(initial=0.5, max=180, jitter=0.2)
GIVE_UP_SECONDS = 3 * 24 * 3600
_BEHIND_SECONDS = 5


class PostFailures(Replaceable):
    """The failures of one delivery's post steps, by the name of the step."""

    since: float | None = None
    """When the first try that failed began."""
    tries: dict[str, int] = Field(default_factory=dict)
    errors: Mapping[str, str] = Field(default_factory=dict)
    """The last error of each step that has not succeeded since."""
    gave_up: tuple[str, ...] = ()

    def is_out_of_time(self, now: float) -> bool:
        """Whether a step that fails now has been tried for long enough."""
        return self.since is not None and now - self.since >= GIVE_UP_SECONDS

    def delivery(self, next_try: float) -> Delivery:
        """`behind` once the failures are more than a blip, so that no caller waits for them."""
        if self.since is not None and next_try - self.since > _BEHIND_SECONDS:
            return "behind"
        return "pending"
