"""A canary: the smallest possible call, which shows whether a model answers anyone at all.

A batch's last rows, or a lone session, have no other calls to be compared with.
"""

from __future__ import annotations

import asyncio
from typing import TYPE_CHECKING

from redraft.llm.errors import classify_error
from redraft.llm.ramp import Withdrawn
from redraft.llm.request import Message, Request
from redraft.session.attempt import no_usage
from redraft.session.setbacks import GiveWay, OverBudget
from redraft.session.stumbles import ANSWERED, SILENT

if TYPE_CHECKING:
    from redraft.context.invocation import Invocation

_PROMPT, _INPUT_TOKENS, _OUTPUT_TOKENS = Message("user", "Say OK."), 80, 16
_SECONDS = 10.0
"""How long it may take, and how long its failure stands for the next."""


async def ask_canary(invocation: Invocation, failed: Request, has_timed_out: bool) -> str | None:
    """What a canary meets at the model of a call that has just failed. None if that says nothing.

    The calls of a process that fail together share one.
    """
    session, latest = invocation.session, invocation.services.experience.canaries[failed.model]
    asked_at = session.now
    session.restart_timeout()
    seconds = _SECONDS if has_timed_out else min(_SECONDS, session.policy.time_limit / 2)
    async with latest.lock:
        if latest.stands_until < asked_at:
            request = Request(
                failed.model, [_PROMPT], _OUTPUT_TOKENS, seconds, main_model=failed.main_model
            )
            latest.met = await _met(invocation, request)
            latest.stands_until = session.now + (0 if latest.met == ANSWERED else _SECONDS)
        return latest.met


async def _met(invocation: Invocation, request: Request) -> str | None:
    session, services = invocation.session, invocation.services
    try:
        hold = await session.meter.reserve(
            request.model, _INPUT_TOKENS, _OUTPUT_TOKENS, out_of_turn=True
        )
    except (GiveWay, OverBudget):
        return None
    try:
        reply = await asyncio.wait_for(services.models.complete(request), request.timeout)
    except Withdrawn:
        await session.calls.withdrawn(hold)
        return None
    except Exception as error:
        known = classify_error(error)
        maybe_billed = known.maybe_billed if known else True
        await session.journal.save(bill=session.meter.bill(hold, no_usage(), unknown=maybe_billed))
        if known and known.cause == "rate_limit":
            return None
        if known and known.kind in ("crash", "lost", "denied", "rejected") and not known.timed_out:
            return known.digest
        return SILENT
    usage = await services.prices.usage(request.model, reply.usage)
    await session.journal.save(bill=session.meter.bill(hold, usage, unknown=not usage.tokens))
    await session.calls.answered(hold)
    return ANSWERED
