"""A scorer as the pass runs it."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, Protocol

from redraft.session.score import Score


@dataclass(frozen=True, slots=True)
class Scorer:
    """A function that scores drafts, with its weight and whether it is a gate."""

    name: str
    function: Callable[[Any, Any, Any], Awaitable[Any]]
    weight: float = 1
    gate: bool = False
    free: bool = False
    """It costs nothing to run again, so it is not checkpointed."""

    async def score(self, input: Any, draft: Any, ctx: Any) -> Score:
        """Call the function, and make a `Score` of what it gives."""
        value = await self.function(input, draft, ctx)
        try:
            return value if isinstance(value, Score) else Score(value)
        except ValueError as error:
            raise ValueError(f"The scorer '{self.name}' gave no usable score. {error}") from None


class ReadyMade(Protocol):
    """What `Job.check` takes: a set of ready-made scorers, such as `Checks`."""

    def scorers(self) -> list[Scorer]:
        """The scorers to add to the job."""
