"""A ready-made progress check, in which a model guesses which steps of a plan are already done."""

from __future__ import annotations

import json
import math
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any

from pydantic import BaseModel, StrictInt
from pydantic_core import to_jsonable_python

from redraft.core.errors import InvalidInput
from redraft.llm.replies import UnusableReply

if TYPE_CHECKING:
    from redraft.engine.context import Context

_INSTRUCTIONS = (
    "You are given JSON with a numbered plan and findings about work that already exists. List "
    "only the steps that the findings show to be fully done, each with its number and the "
    "evidence. When in doubt, leave a step out."
)


class _Done(BaseModel):
    number: StrictInt
    evidence: str


class _Guess(BaseModel):
    done: list[_Done]


def guess_progress(
    max_share: float = 0.3, *, model: str | None = None
) -> Callable[[Any, list[str], Context], Awaitable[dict[int, str]]]:
    """A progress check that shows a model the inspector's findings: `job.progress(guess_progress())`.

    It skips at most `max_share` of the plan, and nothing if the reply is unclear.
    """
    if not 0 <= max_share <= 1:
        raise InvalidInput(f"max_share must be from 0 to 1, not {max_share}.")

    async def guess(input: Any, steps: list[str], ctx: Context) -> dict[int, str]:
        most = math.floor(round(max_share * len(steps), 9))
        if not most or not ctx.findings:
            return {}
        brief = {"plan": dict(enumerate(steps, 1)), "findings": to_jsonable_python(ctx.findings)}
        prompt = json.dumps(brief, ensure_ascii=False, indent=1)
        try:
            reply = await ctx.chat(
                prompt, system=_INSTRUCTIONS, output=_Guess, model=model, history=False
            )
        except UnusableReply:
            return {}
        done = {item.number - 1: f"a model's guess: {item.evidence}" for item in reply.done}
        if not all(0 <= position < len(steps) for position in done):
            return {}
        return dict(sorted(done.items())[:most])

    return guess
