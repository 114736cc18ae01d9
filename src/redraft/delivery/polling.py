"""One worker's turn at one owner's deferred calls.

It collects the provider batches that are out, and sends the outbox once its round has gathered.
"""

from __future__ import annotations

import asyncio
import json
import logging
import math
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from redraft.core.attempt import Usage
from redraft.core.fleet import PRIVATE_QUEUE
from redraft.core.ids import random_id
from redraft.core.interruptions import Fenced, NamedFailure, Outage
from redraft.core.status import Reason
from redraft.core.validation import clip
from redraft.delivery.rules import MOST_CALLS, SECOND_LOOK, Dispatch, Sent
from redraft.delivery.store import DeferredCall, Entry, OutboxLease, OutboxStore
from redraft.engine.services import Services
from redraft.llm.delivery import (
    QUEUE_IS_FULL,
    CallTerms,
    Returned,
    could_be_too_large,
    read_request,
)
from redraft.llm.errors import classify_error, providers_words
from redraft.llm.gateway import Gateway
from redraft.llm.replies import UnusableReply
from redraft.llm.request import Reply, Request

if TYPE_CHECKING:
    from pydantic_ai.models.batch import EncodedBatchRequest

    from redraft.llm.provider_batches import Handle, ProviderBatches, Results

log = logging.getLogger("redraft.worker")

Observer = Callable[[Sent, str, str | None], None]
"""Is told of a provider batch and its owner at each look, and at the last of how it ended."""

OF_THE_ACCOUNT = (Reason.BAD_KEY, Reason.QUOTA, Reason.BAD_MODEL)
PROVIDER_SECONDS = 900
"""The longest wait for one answer of a batch API. An upload can be hundreds of megabytes."""
_LONGEST_REST, _LONGEST_BATCH = 300.0, 48 * 3600
_TRIES_IN_AN_EMPTY_QUEUE, _MOST_FAILED_BATCHES = 4, 6
_TOO_LARGE = (
    "The call is too large for the provider's batch queue, even when that is empty. Shorten the input, "
    "or send it with --delivery now. The provider said: {}"
)

_MOST_ENTRIES = 10 * MOST_CALLS
_GATHERING_SECONDS, _NO_ROOM_SECONDS = 0.3, 60.0
_BETWEEN_YIELDS = 50

_CALLS_AT_ONCE = 200
_OUT_OF_REACH = (
    "The batch {id} of '{model}' cannot be reached with the present key and address: {why} "
    "Its results are not lost. Put back a key of the account that sent it and go on, or cancel its "
    "sessions to write it off."
)
_CANCELLED_THERE = (
    "The batch {id} of '{model}' was cancelled at the provider. What it had finished is kept, and "
    "the rest is sent again when you go on."
)


class Polling:
    """The owner's state during one turn. Each write of it needs the turn's token."""

    def __init__(
        self, services: Services, gateway: Gateway, turn: OutboxLease, observer: Observer
    ) -> None:
        self.services, self.gateway, self.turn = services, gateway, turn
        self.outboxes = services.store.of(OutboxStore)
        self.state = turn.state
        self.terms = turn.terms
        self.has_paused = False
        self._observer, self._began = observer, time.monotonic()

    @property
    def now(self) -> float:
        """Redis's clock, carried forward from the claim."""
        return self.turn.now + time.monotonic() - self._began

    @property
    def is_live(self) -> bool:
        """Whether the deadline is too near for a provider's batch."""
        return self.now >= self.terms.live_at

    @property
    def is_attended(self) -> bool:
        """Whether it is the one session of `app.run`, whose caller is waiting."""
        return self.turn.owner.startswith(f"queue:{PRIVATE_QUEUE}")

    def rest(self, until_sending: float) -> float:
        """The seconds until the next turn."""
        times = [each.next_look for each in self.state.sent.values()]
        times += [at for at in (self.terms.live_at, self.terms.give_up_at) if at > self.turn.now]
        return max(0, min(until_sending, _LONGEST_REST, *(at - self.now for at in times)))

    async def save(
        self,
        state: Dispatch,
        *,
        name: str | None = None,
        calls: Sequence[DeferredCall] = (),
        pause: tuple[Reason, str] | None = None,
    ) -> None:
        """Store the state, as `OutboxStore.save` does. Raises `Fenced`."""
        ended = [*self.state.sent.keys() - state.sent.keys()]
        await self.outboxes.save(self.turn, state, name=name, calls=calls, ended=ended, pause=pause)
        self.state = state
        if pause:
            self.has_paused = True

    def report(self, sent: Sent, ending: str | None = None) -> None:
        """Let the log and Flower know how a provider batch stands."""
        if ending:
            log.info("The batch %s of '%s' %s.", sent.shown.id or "", sent.model, ending)
        self._observer(sent, self.turn.owner, ending)

    async def api_for(self, call: DeferredCall) -> ProviderBatches:
        """The batch API of a whole call's model."""
        return await self.gateway.batches(request_of(call))

    def settle(
        self,
        call: DeferredCall,
        sent: Sent | None,
        used: Usage | None = None,
        *,
        unknown: bool = False,
        **result: Any,
    ) -> asyncio.Future[Any]:
        """End a call. `result` are fields of `Returned`. With none, its session asks afresh."""
        stored = None
        if result:
            stored = Returned(terms=terms_of(call), granted=call.output, **result).stored()
        name = sent.name if sent else None
        return self.outboxes.settle(self.turn.owner, call.id, name, stored, used, unknown=unknown)

    async def settle_all(self, ids: Sequence[str], sent: Sent, **how: bool) -> None:
        """Settle calls of a provider batch in one way, as for `OutboxStore.settle`."""
        owner = self.turn.owner
        await asyncio.gather(
            *(self.outboxes.settle(owner, id, sent.name, None, None, **how) for id in ids)
        )

    async def found_no_room(
        self, api: ProviderBatches, sent: Sent, ids: Sequence[str], why: str
    ) -> None:
        """Let calls wait for room in the provider's queue, unless one is too large for the whole of it."""
        state = self.state.refused(sent, why, self.now, is_full=True)
        is_suspect = len(ids) == 1 and could_be_too_large(why, sent.tokens)
        if is_suspect and not await api.any_running(time.time() - _LONGEST_BATCH):
            calls = await self.outboxes.calls(ids, whole=True)
            if any(each.failures + 1 >= _TRIES_IN_AN_EMPTY_QUEUE for each in calls):
                return await self._fail(sent, ids, Reason.BAD_REQUEST, _TOO_LARGE.format(why))
            await self.settle_all(ids, sent, again=True, failed=True)
        else:
            await self.settle_all(ids, sent, again=True)
        return await self.save(state)

    async def failed_whole(self, sent: Sent, ids: Sequence[str], error: Exception) -> None:
        """Deal with a batch that the provider would not run, and for which it blames no call.

        A call fails only if it fails alone, and the error or the other calls show that it is the cause.
        """
        reason, why = self.explain(error)
        known = classify_error(error)
        if reason not in OF_THE_ACCOUNT:
            why = f"The provider would not run a batch for '{sent.model}' ({providers_words(why)})."
        state = self.state.failed_whole(sent, why, self.now)
        refusal = state.refusals[sent.model]
        is_plain = known is not None and known.kind is None
        is_the_cause = len(ids) == 1 and (
            is_plain or (refusal.has_run_others and refusal.times >= 3)
        )
        stop = Reason.CALLER if refusal.times >= _MOST_FAILED_BATCHES else None
        if reason in OF_THE_ACCOUNT:
            stop = reason
        elif is_the_cause:
            return await self._fail(sent, ids, Reason.BAD_REQUEST, why)
        if stop and self.is_attended:
            return await self._fail(sent, ids, reason or Reason.MAX_ERRORS, why)
        await self.settle_all(ids, sent, again=True)
        if stop and self.terms.is_batch:
            return await self.save(self.state.without(sent).afresh(sent.model), pause=(stop, why))
        return await self.save(state)

    async def _fail(self, sent: Sent, ids: Sequence[str], reason: Reason, why: str) -> None:
        calls = await self.outboxes.calls(ids, whole=True)
        await asyncio.gather(*(self.settle(each, sent, failure=reason, text=why) for each in calls))
        await self.save(self.state.without(sent).afresh(sent.model))

    def explain(
        self, error: Exception, request: Request | None = None
    ) -> tuple[Reason | None, str]:
        """The fault, or None if the error may pass by itself, and words that are safe to store."""
        known = classify_error(error, request)
        interruption = known.interruption if known else error
        reason = interruption.reason if isinstance(interruption, NamedFailure) else None
        if isinstance(interruption, Outage):
            reason = interruption.fault
        said = str(interruption) if known or reason else f"{type(error).__name__}: {error}"
        return reason, clip(self.services.settings.redact(said), 1000)


def request_of(call: DeferredCall) -> Request:
    """A whole call's request."""
    return read_request(call.request, call.output)


def terms_of(call: DeferredCall) -> CallTerms:
    """What a whole call was asked with."""
    return CallTerms(*json.loads(call.terms))


async def send(polling: Polling) -> float:
    """Send what is ready and has room. Gives the seconds until there may be more to send."""
    outboxes, owner, terms = polling.outboxes, polling.turn.owner, polling.terms
    if polling.turn.left or polling.is_live:
        await _clear(polling)
    oldest, newest, _ = await outboxes.outbox(owner, 0)
    if not newest or terms.paused or polling.has_paused:
        return math.inf
    if polling.is_live or not terms.is_gathered(oldest, newest, polling.now):
        return _GATHERING_SECONDS
    by_model: defaultdict[str, list[Entry]] = defaultdict(list)
    for entry in (await outboxes.outbox(owner, _MOST_ENTRIES)).entries:
        by_model[entry.model].append(entry)
    waits = []
    for model, entries in by_model.items():
        if not polling.has_paused and (ids := _with_room(polling, model, entries)):
            await _send(polling, model, await outboxes.calls(ids, whole=True))
            waits.append(0.0)
        elif refusal := polling.state.refusals.get(model):
            waits.append(max(0, refusal.until - polling.now) or _NO_ROOM_SECONDS)
    return min(waits, default=math.inf)


async def _clear(polling: Polling) -> None:
    """Drop the calls that nobody waits for or, near the deadline, hand all of them back."""
    entries = (await polling.outboxes.outbox(polling.turn.owner, _MOST_ENTRIES)).entries
    calls = await polling.outboxes.calls([each.id for each in entries])
    await asyncio.gather(
        *(polling.settle(each, None) for each in calls if polling.is_live or not each.wanted)
    )


def _with_room(polling: Polling, model: str, entries: Sequence[Entry]) -> list[str]:
    room, ids = polling.state.room(model, polling.now), list[str]()
    goes_alone = room > 0 and not polling.state.tokens_out(model)
    for entry in entries[:MOST_CALLS]:
        room -= entry.tokens
        if room < 0 and (ids or not goes_alone):
            break
        ids.append(entry.id)
    return ids


async def _send(polling: Polling, model: str, calls: Sequence[DeferredCall]) -> None:
    await asyncio.gather(*(polling.settle(each, None) for each in calls if not each.wanted))
    calls = [each for each in calls if each.wanted]
    if not calls:
        return None
    try:
        api = await polling.api_for(calls[0])
    except NamedFailure as failure:
        return await _cannot_send(polling, calls, *polling.explain(failure))
    name, by_id, encoded = random_id(8), {}, []
    for count, call in enumerate(calls):
        id = f"{name}-{call.id}"
        by_id[id] = call
        if request := await _encoded(polling, api, id, call):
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
        since=polling.now,
        wall_clock=time.time(),
    )
    await polling.save(polling.state.with_sent(sent), name=name, calls=calls)
    return await _upload(polling, api, sent, calls, requests)


async def _encoded(
    polling: Polling, api: ProviderBatches, id: str, call: DeferredCall
) -> EncodedBatchRequest | None:
    request = request_of(call)
    while True:
        quirks = polling.gateway.quirks(request.model)
        try:
            return await api.encode(id, request, quirks)
        except Exception as error:
            if not polling.gateway.learn(error, request, quirks):
                why = f"The call cannot go in a batch. {polling.explain(error, request)[1]}"
                await polling.settle(call, None, failure=Reason.BAD_REQUEST, text=why)
                return None


async def _upload(
    polling: Polling,
    api: ProviderBatches,
    sent: Sent,
    calls: Sequence[DeferredCall],
    requests: Sequence[EncodedBatchRequest],
) -> None:
    try:
        async with asyncio.timeout(PROVIDER_SECONDS):
            handle = await api.create(requests)
    except Exception as error:
        return await _failed(polling, api, sent, calls, error)
    sent = sent.looked_at(polling.now, handle=handle)
    try:
        await polling.save(polling.state.with_sent(sent))
    except Fenced:
        # Another worker has the turn, and finds this batch unless it has sent the calls again.
        if not await polling.outboxes.ids_in(sent.name):
            with suppress(Exception):
                await api.cancel(handle)
        raise
    return polling.report(sent)


async def _failed(
    polling: Polling,
    api: ProviderBatches,
    sent: Sent,
    calls: Sequence[DeferredCall],
    error: Exception,
) -> None:
    reason, why = polling.explain(error)
    known = classify_error(error)
    ids = [each.id for each in calls]
    is_full = known is not None and (
        known.cause == "rate_limit"
        or (known.cause == "too_long" and len(calls) > 1)
        or bool(QUEUE_IS_FULL.search(why))
    )
    if is_full:
        await polling.found_no_room(api, sent, ids, why)
    elif reason:
        await polling.failed_whole(sent, ids, error)
    else:  # the provider may have made it before the error, so it is looked for
        state = polling.state.refused(sent, why, polling.now, is_full=False)
        await polling.save(state.with_sent(sent.replace(next_look=polling.now + 1)))


async def _cannot_send(
    polling: Polling, calls: Sequence[DeferredCall], reason: Reason | None, why: str
) -> None:
    """This worker has no client for the model. That pauses a batch, and fails single sessions."""
    if polling.terms.is_batch and reason in OF_THE_ACCOUNT:
        await polling.save(polling.state, pause=(reason, why))
    else:
        await asyncio.gather(
            *(polling.settle(each, None, failure=reason, text=why) for each in calls)
        )


class _OtherKey(Exception):
    """This worker's key is not the one that a batch was sent with."""


async def collect(polling: Polling, sent: Sent) -> None:
    """Do whatever is due for one provider batch."""
    turn, now = polling.turn, polling.now
    is_due = now >= sent.next_look or ((turn.resumed or turn.cancelled) and sent.problem)
    is_late = now >= polling.terms.give_up_at and not sent.detached
    must_end = (
        polling.is_live and turn.now < sent.next_look and not (sent.cancelled_at or sent.problem)
    )
    if not (is_due or is_late or must_end or turn.left):
        return
    ids = await polling.outboxes.ids_in(sent.name)
    if is_late:
        await polling.settle_all(ids, sent, detach=True)
        sent = sent.replace(detached=True)
        await polling.save(polling.state.with_sent(sent))
    is_wanted = await polling.outboxes.any_wanted(ids)
    cancels = (polling.is_live or not is_wanted) and not sent.cancelled_at
    if not (is_due or (cancels and (sent.handle or sent.problem))):
        return
    try:
        async with asyncio.timeout(PROVIDER_SECONDS):
            await _look(polling, sent, ids, cancels=cancels)
    except Exception as error:
        is_wanted = is_wanted and not turn.cancelled
        await _out_of_reach(polling, polling.state.sent[sent.name], ids, error, is_wanted=is_wanted)


async def _look(polling: Polling, sent: Sent, ids: Sequence[str], *, cancels: bool) -> None:
    unsettled = await polling.outboxes.calls(ids[-1:]) or await polling.outboxes.calls(ids)
    if not unsettled:
        return await polling.save(polling.state.without(sent))
    [call] = await polling.outboxes.calls([unsettled[0].id], whole=True)
    api = await polling.api_for(call)
    if sent.handle is None:
        return await _find(polling, api, sent, ids, call)
    handle = await api.status(sent.handle)
    if handle["status"] == "ended":
        results = await api.results(handle)
        return await _hand_out(polling, api, sent.replace(handle=handle), ids, results)
    if cancels:
        # Stored first, so that its results are never taken for those of another's cancel.
        await polling.save(polling.state.with_sent(sent.replace(cancel_asked=True)))
        if handle["status"] == "in_progress":
            handle = await api.cancel(handle)
        sent = sent.replace(cancel_asked=True, cancelled_at=polling.now)
    sent = sent.looked_at(polling.now, handle=handle)
    await polling.save(polling.state.with_sent(sent))
    return polling.report(sent)


async def _find(
    polling: Polling, api: ProviderBatches, sent: Sent, ids: Sequence[str], call: DeferredCall
) -> None:
    """Look for a batch whose upload got no answer. It can be told only by the ids in its results."""
    others = {*sent.not_ours, *(each.shown.id for each in polling.state.sent.values())}
    any_is_running = False
    for listed in await api.made_since(sent.wall_clock, sent.group, sent.calls):
        if listed["id"] in others:
            continue
        handle = await api.status(listed)
        if handle["status"] != "ended":
            any_is_running = True
            continue
        results = await _results_if_readable(api, handle)
        if results and any(id.startswith(sent.name) for id in results.by_id):
            return await _hand_out(polling, api, sent.replace(handle=handle), ids, results)
        sent = sent.replace(not_ours=(*sent.not_ours, handle["id"]))
    if any_is_running:
        return await polling.save(polling.state.with_sent(sent.looked_at(polling.now)))
    request = request_of(call)
    if (await api.encode("id", request, polling.gateway.quirks(sent.model))).group != sent.group:
        raise _OtherKey("It was being sent with another key.")
    if not sent.missed:
        sent = sent.replace(missed=True, next_look=polling.now + SECOND_LOOK, problem=None)
        return await polling.save(polling.state.with_sent(sent))
    await polling.settle_all(ids, sent, again=True)
    return await polling.save(polling.state.without(sent))


async def _results_if_readable(api: ProviderBatches, handle: Handle) -> Results | None:
    """Another tool may have deleted its batch's files, or have written them in another form."""
    try:
        return await api.results(handle)
    except Exception as error:
        known = classify_error(error)
        is_refused = known and known.kind in ("denied", "rejected")
        if is_refused or isinstance(error, ValueError | LookupError):
            return None
        raise


async def _out_of_reach(
    polling: Polling, sent: Sent, ids: Sequence[str], error: Exception, *, is_wanted: bool
) -> None:
    reason, why = polling.explain(error)
    is_the_key = (
        reason in (Reason.BAD_KEY, Reason.BAD_MODEL)
        or isinstance(error, _OtherKey)
        or type(error).__name__ == "UserError"
    )
    if is_the_key and not is_wanted:
        await polling.settle_all(ids, sent, unknown=True)
        await polling.save(polling.state.without(sent))
        return polling.report(sent, "was written off")
    if is_the_key:
        said = providers_words(why).rstrip(".") + "."
        why = _OUT_OF_REACH.format(id=sent.shown.id or "", model=sent.model, why=said)
    sent = sent.looked_at(polling.now, problem=why)
    pause = (Reason.BAD_KEY, why) if is_the_key else None
    await polling.save(polling.state.with_sent(sent), pause=pause)
    return polling.report(sent)


async def _hand_out(
    polling: Polling, api: ProviderBatches, sent: Sent, ids: Sequence[str], results: Results
) -> None:
    if why := results.queue_was_full:
        why = f"The provider's queue for '{sent.model}' is full ({why}) The calls wait for room."
        await polling.found_no_room(api, sent, ids, why)
        return polling.report(sent, "found the queue full")
    if results.failure:
        await polling.failed_whole(sent, ids, results.failure)
        return polling.report(sent, "has failed")
    handout = _Handout(polling, api, sent, results)
    for start in range(0, len(ids), _CALLS_AT_ONCE):
        calls = await polling.outboxes.calls(ids[start : start + _CALLS_AT_ONCE], whole=True)
        await asyncio.gather(*map(handout.end, calls))
    state = polling.state.without(sent).accepted(sent.model)
    if handout.pause and not polling.terms.is_batch:  # single sessions try on, with growing waits
        state = polling.state.refused(sent, handout.pause[1], polling.now, is_full=False)
        handout.pause = None
    await polling.save(state, pause=handout.pause)
    counts = ", ".join(f"{n:,} {outcome}" for outcome, n in handout.outcomes.items())
    return polling.report(sent, f"has ended: {counts}")


class _Handout:
    """Gives each call of an ended batch its result and its charge, or sends it again."""

    def __init__(
        self, polling: Polling, api: ProviderBatches, sent: Sent, results: Results
    ) -> None:
        self.outcomes: Counter[str] = Counter()
        self.pause: tuple[Reason, str] | None = None
        self._polling, self._api, self._sent, self._results = polling, api, sent, results
        self._quirks = polling.gateway.quirks(sent.model)
        self._has_replies = any(each.status == "succeeded" for each in results.by_id.values())

    async def end(self, call: DeferredCall) -> None:
        sent, results = self._sent, self._results
        result = results.by_id.get(f"{sent.name}-{call.id}")
        outcome = result.status if result else results.others
        self.outcomes[outcome] += 1
        if result and outcome in ("succeeded", "errored"):
            try:
                reply = self._api.reply(result, request_of(call), self._quirks)
            except Exception as error:
                return await self._failed(call, error, was_run=outcome == "succeeded")
            return await self._answered(call, reply)
        if outcome == "expired":
            return await self._again(call, "The provider's batch ended before it ran the call.")
        if outcome == "canceled" and not sent.cancel_asked:
            why = _CANCELLED_THERE.format(id=sent.shown.id, model=sent.model)
            if not self._polling.terms.is_batch:
                why = why.partition(" What")[0]
                return await self._settle(call, failure=Reason.REVOKED, text=why)
            self.pause = self.pause or (Reason.CALLER, why)
        return await self._again(call, None)

    async def _answered(self, call: DeferredCall, reply: Reply) -> None:
        billed = reply.usage
        used = await self._polling.services.prices.usage(self._sent.model, billed)
        if used.tokens > call.tokens or round(used.cost, 9) > call.cost > 0:
            used = used.model_copy(update={"overruns": 1})
        await self._polling.settle(
            call,
            self._sent,
            used,
            unknown=not used.tokens,
            text=reply.text,
            finish_reason=reply.finish_reason,
            reasoned=reply.reasoned,
            billed=billed,
        )

    async def _failed(self, call: DeferredCall, error: Exception, *, was_run: bool) -> None:
        polling, request = self._polling, request_of(call)
        reason, why = polling.explain(error, request)
        known = classify_error(error, request)
        if known and isinstance(unusable := known.interruption, UnusableReply):
            return await self._settle(
                call, unknown=True, flaw=unusable.flaw, text=unusable.text or ""
            )
        if was_run:
            return await self._settle(call, unknown=True, flaw="broken_off")
        # A 403 or 404 for one call, which gives no reason, is that call's if others were answered.
        if known and known.kind == "denied" and self._has_replies:
            return await self._settle(call, failure=Reason.BAD_REQUEST, text=providers_words(why))
        if reason in OF_THE_ACCOUNT and not polling.is_attended:
            self.pause = reason, why
            return await self._again(call, None)
        if reason and not polling.gateway.learn(error, request, self._quirks):
            return await self._settle(call, failure=reason, text=why)
        return await self._again(call, why.partition(" redraft ")[0])

    async def _again(self, call: DeferredCall, failure: str | None) -> None:
        if failure and call.failures + 1 >= terms_of(call).most_failures:
            why = f"The call failed in {call.failures + 1} batches. The last time: {failure}"
            return await self._settle(call, failure=Reason.MAX_ERRORS, text=why)
        await self._polling.settle_all([call.id], self._sent, again=True, failed=bool(failure))
        return None

    async def _settle(self, call: DeferredCall, *, unknown: bool = False, **result: object) -> None:
        await self._polling.settle(call, self._sent, None, unknown=unknown, **result)
