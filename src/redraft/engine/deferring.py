"""A call's way through a provider's batch, as its session sees it.

Beside the call's checkpoint stands one more. It names the call while that is away, then holds what
came back, and is cleared when the reply has its own checkpoint.
"""

from __future__ import annotations

import json
from typing import Any

from redraft.core.ids import DEFERRED, SPARE, digest, random_id
from redraft.core.interruptions import AtProvider, NamedFailure
from redraft.core.status import Reason
from redraft.engine.checkpoints import ASKED, DOUBTED
from redraft.engine.invocation import Invocation
from redraft.llm.delivery import CallTerms, Returned, refusal, stored_request
from redraft.llm.gateway import Gateway
from redraft.llm.replies import ModelOutput
from redraft.llm.request import Request
from redraft.storage.redis.leases import Deferral


async def delivery_of(invocation: Invocation, request: Request) -> str:
    """How this call is to be made. Raises `NamedFailure` if a model of its session cannot do that.

    A test's scripted model always answers at once.
    """
    session, services = invocation.session, invocation.services
    policy, settings = session.policy, services.settings
    if policy.delivery == "now" or not (session.can_wait and isinstance(services.models, Gateway)):
        return "now"
    judge = session.job.spec(settings).judge_under(policy)
    judges = [
        each.judge_model or judge
        for each in session.scoring.scorers
        if each.judge_model is not None
    ]
    fallback = policy.fallback if policy.delivery == "flex" else ()
    for model in dict.fromkeys(filter(None, [request.model, *policy.models, *judges, *fallback])):
        if why := await refusal(settings, services.prices, model, policy.delivery):
            raise NamedFailure(Reason.BAD_MODEL, why)
        if policy.delivery == "batch":
            await services.models.batches(Request(model, (), 1, 1, main_model=request.main_model))
    return policy.delivery


def returned_for(invocation: Invocation, key: str, request: Request) -> Returned | None:
    """What came back for a call, if it was deferred. Raises `AtProvider` while it is still away.

    A prompt may hold the time, so the request need not be the very same. It must be once a rerun
    has changed the rules, and its model must not have left the ladder.
    """
    session = invocation.session
    stored = session.checkpoints.read_deferred(key)
    if stored is None:
        spare = _spare_reply(invocation, key, request)
        is_a_reply = "terms" in spare and "failure" not in spare
        return Returned.model_validate(spare) if is_a_reply else None
    if isinstance(stored, str):  # the call's id, and then what was asked
        returned = None
        asked = stored.partition(" ")[2]
    else:
        returned = Returned.model_validate(stored)
        asked = returned.terms.asked
    asked, _, rung = asked.partition(" ")
    is_doubted = key + DOUBTED in session.checkpoints and session.checkpoints[key + DOUBTED]
    if (is_doubted and asked != _digest(request)) or (rung and rung not in session.policy.models):
        return None
    if returned is None:
        raise AtProvider
    return returned


def read_before(invocation: Invocation, key: str, request: Request) -> ModelOutput | None:
    """The reply to the same request that the row had read, before a rerun took it elsewhere and back."""
    spare = _spare_reply(invocation, key, request)
    return ModelOutput.read(spare["read"]) if "read" in spare else None


def cleared(invocation: Invocation, key: str, request: Request) -> dict[str, str] | None:
    """Forgets what came back, so that a reply which is blamed for an error is asked for anew."""
    names = [key + DEFERRED] if key + DEFERRED in invocation.session.checkpoints else []
    if spare := _spare(invocation, key, request):
        names.append(spare)
    if not names:
        return None
    return dict.fromkeys(names, "null") | {key + ASKED: json.dumps(_digest(request))}


async def defer(
    invocation: Invocation,
    key: str,
    request: Request,
    limits: tuple[int, int, int],
    input: int,
    prompt: str | None,
) -> None:
    """Leave the call for a provider's batch, and raise `AtProvider`. Returns if it must be made now.

    `limits` are on its output: the one that is wanted, the least that will do, and the highest to
    which it may be raised. `input` is the most tokens that its input can have.
    """
    session, id, (limit, least, ceiling) = invocation.session, random_id(8), limits
    rung = request.model if request.model in session.policy.models else ""
    asked = f"{_digest(request)} {rung}"
    marks = {key + DEFERRED: json.dumps(f"{id} {asked}")}
    if key + DOUBTED in session.checkpoints:
        marks[key + DOUBTED] = "false"
    spare = _spare(invocation, key, request)
    deferral = Deferral(
        request=stored_request(request),
        terms=json.dumps(
            CallTerms(limit, ceiling, session.policy.max_errors, request.model, asked)
        ),
        key=key + DEFERRED,
        checkpoints=marks | session.checkpoints.call_entries(key),
        about=invocation.about(request),
        prompt=prompt,
        spare=spare if spare and isinstance(session.checkpoints[spare], str) else None,
    )
    if await session.meter.defer(id, request, input, limit, least, invocation.kind, deferral):
        session.checkpoints.note_deferred(marks)
        raise AtProvider


def _spare(invocation: Invocation, key: str, request: Request) -> str | None:
    """The key of the same call from before a rerun, if the row has kept one."""
    checkpoints = invocation.session.checkpoints
    if not checkpoints.ending_in(SPARE):
        return None
    spare = f"{_digest(request)}/{key}{SPARE}"
    return spare if spare in checkpoints else None


def _spare_reply(invocation: Invocation, key: str, request: Request) -> dict[str, Any]:
    """What came back for that call. Empty if there is none, or it is still away."""
    spare = _spare(invocation, key, request)
    stored = invocation.session.checkpoints[spare] if spare else None
    return stored if isinstance(stored, dict) else {}


def _digest(request: Request) -> str:
    asked: list[object] = [request.model, repr(request.messages), request.schema]
    if request.settings:
        asked.append(repr(sorted(request.settings.items())))
    return digest(json.dumps(asked), 8)
