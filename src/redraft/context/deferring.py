"""A call's way through a provider's batch, as its session sees it.

Beside the call's checkpoint stands one more. It names the call while that is away, then holds what
came back, and is cleared when the reply has its own checkpoint.
"""

from __future__ import annotations

import json

from redraft.context.invocation import Invocation
from redraft.context.journal import DEFERRED
from redraft.llm.deferred import Returned, Terms, stored_request
from redraft.llm.delivery import refusal
from redraft.llm.gateway import Gateway
from redraft.llm.request import Request
from redraft.session.identity import random_id
from redraft.session.setbacks import AtProvider, NamedFailure
from redraft.session.status import Reason
from redraft.store.leases import Deferral


async def delivery_of(invocation: Invocation, request: Request) -> str:
    """How this call is to be made. Raises `NamedFailure` if a model of its session cannot do that.

    A post step is not kept waiting, and a test's scripted model always answers at once.
    """
    session, services = invocation.session, invocation.services
    policy, settings = session.policy, services.settings
    if policy.delivery == "now" or session.record.status.final:
        return "now"
    if not isinstance(services.models, Gateway):
        return "now"
    judge = session.job.recipe(settings).judge_under(policy)
    judges = [each.judge_model or judge for each in session.scorers if each.judge_model is not None]
    fallback = policy.fallback if policy.delivery == "flex" else ()
    for model in dict.fromkeys(filter(None, [request.model, *policy.models, *judges, *fallback])):
        if why := await refusal(settings, services.prices, model, policy.delivery):
            raise NamedFailure(Reason.BAD_MODEL, why)
        if policy.delivery == "batch":
            await services.models.batches(Request(model, (), 1, 1, main_model=request.main_model))
    return policy.delivery


def returned_for(invocation: Invocation, key: str) -> Returned | None:
    """What came back for a call, if it was deferred. Raises `AtProvider` while it is still away."""
    journal = invocation.session.journal
    if key + DEFERRED not in journal:
        return None
    if isinstance(stored := journal[key + DEFERRED], str):
        raise AtProvider
    return None if stored is None else Returned.model_validate(stored)


def cleared(invocation: Invocation, key: str) -> dict[str, str] | None:
    """Forgets what came back, so that a reply which is blamed for an error is asked for anew."""
    is_there = key + DEFERRED in invocation.session.journal
    return {key + DEFERRED: "null"} if is_there else None


async def defer(
    invocation: Invocation, key: str, request: Request, terms: Terms, bounds: tuple[int, int]
) -> None:
    """Leave the call for a provider's batch, and raise `AtProvider`. Returns if it must be made now.

    `bounds` are the most input tokens that it can have, and the fewest output tokens that will do.
    """
    journal, id = invocation.session.journal, random_id(8)
    marks = {key + DEFERRED: json.dumps(id)}
    deferral = Deferral(
        request=stored_request(request),
        terms=json.dumps(terms),
        kind=f"{request.model} {invocation.caller} {invocation.name.partition('@')[0]}",
        key=key + DEFERRED,
        journal=marks | journal.call_entry(key),
    )
    input, least = bounds
    if await invocation.session.meter.defer(id, request, input, terms.limit, least, deferral):
        journal.note(marks)
        raise AtProvider
