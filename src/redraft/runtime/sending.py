"""Sends the calls in an outbox as provider batches, once their round has gathered."""

from __future__ import annotations

import asyncio
import math
import time
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

from redraft.llm.deferred import QUEUE_IS_FULL
from redraft.llm.errors import classify_error
from redraft.runtime.tending import OF_THE_ACCOUNT, PROVIDER_SECONDS, Tending, request_of
from redraft.session.dispatch import MOST_CALLS, Sent
from redraft.session.identity import random_id
from redraft.session.setbacks import Fenced, NamedFailure
from redraft.session.status import Reason
from redraft.store.outboxes import DeferredCall, Entry

if TYPE_CHECKING:
    from pydantic_ai.models.batch import EncodedBatchRequest

    from redraft.llm.provider_batches import ProviderBatches

_MOST_ENTRIES = 10 * MOST_CALLS
_GATHERING_SECONDS, _NO_ROOM_SECONDS = 0.3, 60.0
_BETWEEN_YIELDS = 50


async def send(tending: Tending) -> float:
    """Send what is ready and has room. Gives the seconds until there may be more to send."""
    outboxes, owner, terms = tending.outboxes, tending.turn.owner, tending.terms
    if tending.turn.left or tending.is_live:
        await _clear(tending)
    oldest, newest, _ = await outboxes.outbox(owner, 0)
    if not newest or terms.paused or tending.has_paused:
        return math.inf
    if tending.is_live or not terms.is_gathered(oldest, newest, tending.now):
        return _GATHERING_SECONDS
    by_model: defaultdict[str, list[Entry]] = defaultdict(list)
    for entry in (await outboxes.outbox(owner, _MOST_ENTRIES)).entries:
        by_model[entry.model].append(entry)
    waits = []
    for model, entries in by_model.items():
        if not tending.has_paused and (ids := _with_room(tending, model, entries)):
            await _send(tending, model, await outboxes.calls(ids, whole=True))
            waits.append(0.0)
        elif refusal := tending.state.refusals.get(model):
            waits.append(max(0, refusal.until - tending.now) or _NO_ROOM_SECONDS)
    return min(waits, default=math.inf)


async def _clear(tending: Tending) -> None:
    """Drop the calls that nobody waits for or, near the deadline, hand all of them back."""
    entries = (await tending.outboxes.outbox(tending.turn.owner, _MOST_ENTRIES)).entries
    calls = await tending.outboxes.calls([each.id for each in entries])
    await asyncio.gather(
        *(tending.settle(each, None) for each in calls if tending.is_live or not each.wanted)
    )


def _with_room(tending: Tending, model: str, entries: Sequence[Entry]) -> list[str]:
    room, ids = tending.state.room(model, tending.now), list[str]()
    goes_alone = room > 0 and not tending.state.tokens_out(model)
    for entry in entries[:MOST_CALLS]:
        room -= entry.tokens
        if room < 0 and (ids or not goes_alone):
            break
        ids.append(entry.id)
    return ids


async def _send(tending: Tending, model: str, calls: Sequence[DeferredCall]) -> None:
    await asyncio.gather(*(tending.settle(each, None) for each in calls if not each.wanted))
    if not (calls := [each for each in calls if each.wanted]):
        return None
    try:
        api = await tending.api_for(calls[0])
    except NamedFailure as failure:
        return await _cannot_send(tending, calls, *tending.explain(failure))
    name, by_id, encoded = random_id(8), {}, []
    for count, call in enumerate(calls):
        by_id[id := f"{name}-{call.id}"] = call
        if request := await _encoded(tending, api, id, call):
            encoded.append(request)
        if count % _BETWEEN_YIELDS == 0:
            await asyncio.sleep(0)
    if not encoded:
        return None
    requests = api.first_batch(encoded)
    calls = [by_id[each.custom_id] for each in requests]
    sent = Sent(
        name=name,
        model=model,
        group=requests[0].group,
        calls=len(calls),
        tokens=sum(Entry.read(each.entry).tokens for each in calls),
        since=tending.now,
        wall_clock=time.time(),
    )
    await tending.save(tending.state.with_sent(sent), name=name, calls=calls)
    return await _upload(tending, api, sent, calls, requests)


async def _encoded(
    tending: Tending, api: ProviderBatches, id: str, call: DeferredCall
) -> EncodedBatchRequest | None:
    request = request_of(call)
    while True:
        quirks = tending.gateway.quirks(request.model)
        try:
            return await api.encode(id, request, quirks)
        except Exception as error:
            if not tending.gateway.learn(error, request, quirks):
                why = f"The call cannot go in a batch. {tending.explain(error, request)[1]}"
                await tending.settle(call, None, failure=Reason.BAD_REQUEST, text=why)
                return None


async def _upload(
    tending: Tending,
    api: ProviderBatches,
    sent: Sent,
    calls: Sequence[DeferredCall],
    requests: Sequence[EncodedBatchRequest],
) -> None:
    try:
        async with asyncio.timeout(PROVIDER_SECONDS):
            handle = await api.create(requests)
    except Exception as error:
        return await _failed(tending, api, sent, calls, error)
    sent = sent.looked_at(tending.now, handle=handle)
    try:
        await tending.save(tending.state.with_sent(sent))
    except Fenced:
        # Another worker has the turn, and finds this batch unless it has sent the calls again.
        if not await tending.outboxes.ids_in(sent.name):
            with suppress(Exception):
                await api.cancel(handle)
        raise
    return tending.tell(sent)


async def _failed(
    tending: Tending,
    api: ProviderBatches,
    sent: Sent,
    calls: Sequence[DeferredCall],
    error: Exception,
) -> None:
    (reason, why), known = tending.explain(error), classify_error(error)
    ids = [each.id for each in calls]
    is_full = known is not None and (
        known.cause == "rate_limit"
        or (known.cause == "too_long" and len(calls) > 1)
        or bool(QUEUE_IS_FULL.search(why))
    )
    if is_full:
        await tending.found_no_room(api, sent, ids, why)
    elif reason:
        await tending.failed_whole(sent, ids, error)
    else:  # the provider may have made it before the error, so it is looked for
        state = tending.state.refused(sent, why, tending.now, is_full=False)
        await tending.save(state.with_sent(sent.replace(next_look=tending.now + 1)))


async def _cannot_send(
    tending: Tending, calls: Sequence[DeferredCall], reason: Reason | None, why: str
) -> None:
    """This worker has no client for the model. That pauses a batch, and fails single sessions."""
    if tending.terms.is_batch and reason in OF_THE_ACCOUNT:
        await tending.save(tending.state, pause=(reason, why))
    else:
        await asyncio.gather(
            *(tending.settle(each, None, failure=reason, text=why) for each in calls)
        )
