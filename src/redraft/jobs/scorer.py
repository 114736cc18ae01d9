"""A scorer as the pass runs it."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from redraft.session.score import Score

if TYPE_CHECKING:
    from redraft.context.context import Context


@dataclass(frozen=True, slots=True)
class Scorer:
    name: str
    function: Callable[[Any, Any, Context], Awaitable[Any]]
    weight: float = 1
    gate: bool = False
    free: bool = False
    """It costs nothing to run again, so it is not checkpointed."""

    async def score(self, input: Any, draft: Any, ctx: Context) -> Score:
        value = await self.function(input, draft, ctx)
        try:
            return value if isinstance(value, Score) else Score(value)
        except ValueError as error:
            raise ValueError(f"The scorer '{self.name}' gave no usable score. {error}") from None
