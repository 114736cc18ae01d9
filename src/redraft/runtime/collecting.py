"""Looks at a provider batch: finds it after a crash, cancels it, or hands out its results."""

from __future__ import annotations

import asyncio
from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING

from redraft.llm.errors import classify_error, providers_words
from redraft.llm.replies import UnusableReply
from redraft.llm.request import Reply
from redraft.runtime.tending import OF_THE_ACCOUNT, PROVIDER_SECONDS, Tending, request_of, terms_of
from redraft.session.dispatch import SECOND_LOOK, Sent
from redraft.session.status import Reason
from redraft.store.outboxes import DeferredCall

if TYPE_CHECKING:
    from redraft.llm.provider_batches import Handle, ProviderBatches, Results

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


class _OtherKey(Exception):
    """This worker's key is not the one that a batch was sent with."""


async def collect(tending: Tending, sent: Sent) -> None:
    """Do whatever is due for one provider batch."""
    turn, now = tending.turn, tending.now
    is_due = now >= sent.next_look or ((turn.resumed or turn.cancelled) and sent.problem)
    is_late = now >= tending.terms.give_up_at and not sent.detached
    must_end = (
        tending.is_live and turn.now < sent.next_look and not (sent.cancelled_at or sent.problem)
    )
    if not (is_due or is_late or must_end or turn.left):
        return
    ids = await tending.outboxes.ids_in(sent.name)
    if is_late:
        await tending.each(ids, sent, detach=True)
        await tending.save(tending.state.with_sent(sent := sent.replace(detached=True)))
    is_wanted = await tending.outboxes.any_wanted(ids)
    cancels = (tending.is_live or not is_wanted) and not sent.cancelled_at
    if not (is_due or (cancels and (sent.handle or sent.problem))):
        return
    try:
        async with asyncio.timeout(PROVIDER_SECONDS):
            await _look(tending, sent, ids, cancels=cancels)
    except Exception as error:
        is_wanted = is_wanted and not turn.cancelled
        await _out_of_reach(tending, tending.state.sent[sent.name], ids, error, is_wanted=is_wanted)


async def _look(tending: Tending, sent: Sent, ids: Sequence[str], *, cancels: bool) -> None:
    if not (
        unsettled := await tending.outboxes.calls(ids[-1:]) or await tending.outboxes.calls(ids)
    ):
        return await tending.save(tending.state.without(sent))
    [call] = await tending.outboxes.calls([unsettled[0].id], whole=True)
    api = await tending.api_for(call)
    if sent.handle is None:
        return await _find(tending, api, sent, ids, call)
    handle = await api.status(sent.handle)
    if handle["status"] == "ended":
        return await _hand_out(
            tending, api, sent.replace(handle=handle), ids, await api.results(handle)
        )
    if cancels:
        # Stored first, so that its results are never taken for those of another's cancel.
        await tending.save(tending.state.with_sent(sent.replace(cancel_asked=True)))
        if handle["status"] == "in_progress":
            handle = await api.cancel(handle)
        sent = sent.replace(cancel_asked=True, cancelled_at=tending.now)
    await tending.save(tending.state.with_sent(sent := sent.looked_at(tending.now, handle=handle)))
    return tending.tell(sent)


async def _find(
    tending: Tending, api: ProviderBatches, sent: Sent, ids: Sequence[str], call: DeferredCall
) -> None:
    """Look for a batch whose upload got no answer. It can be told only by the ids in its results."""
    others = {*sent.not_ours, *(each.shown.id for each in tending.state.sent.values())}
    undecided: list[Handle] = []
    for listed in await api.made_since(sent.wall_clock, sent.group, sent.calls):
        if listed["id"] in others:
            continue
        if (handle := await api.status(listed))["status"] != "ended":
            undecided.append(handle)
            continue
        results = await _results_if_readable(api, handle)
        if results and any(id.startswith(sent.name) for id in results.by_id):
            return await _hand_out(tending, api, sent.replace(handle=handle), ids, results)
        sent = sent.replace(not_ours=(*sent.not_ours, handle["id"]))
    if undecided:
        return await tending.save(tending.state.with_sent(sent.looked_at(tending.now)))
    request = request_of(call)
    if (await api.encode("id", request, tending.gateway.quirks(sent.model))).group != sent.group:
        raise _OtherKey("It was being sent with another key.")
    if not sent.missed:
        sent = sent.replace(missed=True, next_look=tending.now + SECOND_LOOK, problem=None)
        return await tending.save(tending.state.with_sent(sent))
    await tending.each(ids, sent, again=True)
    return await tending.save(tending.state.without(sent))


async def _results_if_readable(api: ProviderBatches, handle: Handle) -> Results | None:
    """Another tool may have deleted its batch's files, or have written them in another form."""
    try:
        return await api.results(handle)
    except Exception as error:
        known = classify_error(error)
        if isinstance(error, ValueError | LookupError) or (
            known and known.kind in ("denied", "rejected")
        ):
            return None
        raise


async def _out_of_reach(
    tending: Tending, sent: Sent, ids: Sequence[str], error: Exception, *, is_wanted: bool
) -> None:
    reason, why = tending.explain(error)
    is_the_key = reason in (Reason.BAD_KEY, Reason.BAD_MODEL) or type(error).__name__ in (
        "UserError",
        _OtherKey.__name__,
    )
    if is_the_key and not is_wanted:
        await tending.each(ids, sent, unknown=True)
        await tending.save(tending.state.without(sent))
        return tending.tell(sent, "was written off")
    if is_the_key:
        said = providers_words(why).rstrip(".") + "."
        why = _OUT_OF_REACH.format(id=sent.shown.id or "", model=sent.model, why=said)
    sent = sent.looked_at(tending.now, problem=why)
    pause = (Reason.BAD_KEY, why) if is_the_key else None
    await tending.save(tending.state.with_sent(sent), pause=pause)
    return tending.tell(sent)


async def _hand_out(
    tending: Tending, api: ProviderBatches, sent: Sent, ids: Sequence[str], results: Results
) -> None:
    if why := results.queue_was_full:
        why = f"The provider's queue for '{sent.model}' is full ({why}) The calls wait for room."
        await tending.found_no_room(api, sent, ids, why)
        return tending.tell(sent, "found the queue full")
    if results.failure:
        await tending.failed_whole(sent, ids, results.failure)
        return tending.tell(sent, "has failed")
    handout = _Handout(tending, api, sent, results)
    for start in range(0, len(ids), _CALLS_AT_ONCE):
        calls = await tending.outboxes.calls(ids[start : start + _CALLS_AT_ONCE], whole=True)
        await asyncio.gather(*map(handout.end, calls))
    state = tending.state.without(sent).accepted(sent.model)
    if handout.pause and not tending.terms.is_batch:  # single sessions try on, with growing waits
        state = tending.state.refused(sent, handout.pause[1], tending.now, is_full=False)
        handout.pause = None
    await tending.save(state, pause=handout.pause)
    counts = ", ".join(f"{n:,} {fate}" for fate, n in handout.fates.items())
    return tending.tell(sent, f"has ended: {counts}")


class _Handout:
    """Gives each call of an ended batch its result and its bill, or sends it again."""

    def __init__(
        self, tending: Tending, api: ProviderBatches, sent: Sent, results: Results
    ) -> None:
        self.fates: Counter[str] = Counter()
        self.pause: tuple[Reason, str] | None = None
        self._tending, self._api, self._sent, self._results = tending, api, sent, results
        self._quirks = tending.gateway.quirks(sent.model)
        self._has_replies = any(each.status == "succeeded" for each in results.by_id.values())

    async def end(self, call: DeferredCall) -> None:
        sent, results = self._sent, self._results
        result = results.by_id.get(f"{sent.name}-{call.id}")
        fate = result.status if result else results.others
        self.fates[fate] += 1
        if result and fate in ("succeeded", "errored"):
            try:
                reply = self._api.reply(result, request_of(call), self._quirks)
            except Exception as error:
                return await self._failed(call, error, was_run=fate == "succeeded")
            return await self._answered(call, reply)
        if fate == "expired":
            return await self._again(call, "The provider's batch ended before it ran the call.")
        if fate == "canceled" and not sent.cancel_asked:
            why = _CANCELLED_THERE.format(id=sent.shown.id, model=sent.model)
            if not self._tending.terms.is_batch:
                why = why.partition(" What")[0]
                return await self._settle(call, failure=Reason.REVOKED, text=why)
            self.pause = self.pause or (Reason.CALLER, why)
        return await self._again(call, None)

    async def _answered(self, call: DeferredCall, reply: Reply) -> None:
        billed = reply.usage
        used = await self._tending.services.prices.usage(self._sent.model, billed)
        if used.tokens > call.tokens or round(used.cost, 9) > call.cost > 0:
            used = used.model_copy(update={"overruns": 1})
        await self._tending.settle(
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
        tending, request = self._tending, request_of(call)
        (reason, why), known = tending.explain(error, request), classify_error(error, request)
        if known and isinstance(unusable := known.setback, UnusableReply):
            return await self._settle(
                call, unknown=True, flaw=unusable.flaw, text=unusable.text or ""
            )
        if was_run:
            return await self._settle(call, unknown=True, flaw="broken_off")
        # A 403 or 404 for one call, which gives no reason, is that call's if others were answered.
        if known and known.kind == "denied" and self._has_replies:
            return await self._settle(call, failure=Reason.BAD_REQUEST, text=providers_words(why))
        if reason in OF_THE_ACCOUNT and not tending.is_attended:
            self.pause = reason, why
            return await self._again(call, None)
        if reason and not tending.gateway.learn(error, request, self._quirks):
            return await self._settle(call, failure=reason, text=why)
        return await self._again(call, why.partition(" redraft ")[0])

    async def _again(self, call: DeferredCall, failure: str | None) -> None:
        if failure and call.failures + 1 >= terms_of(call).most_failures:
            why = f"The call failed in {call.failures + 1} batches. The last time: {failure}"
            return await self._settle(call, failure=Reason.MAX_ERRORS, text=why)
        await self._tending.outboxes.settle(
            self._tending.turn.owner, call.id, self._sent.name, again=True, failed=bool(failure)
        )
        return None

    async def _settle(self, call: DeferredCall, *, unknown: bool = False, **result: object) -> None:
        await self._tending.settle(call, self._sent, None, unknown=unknown, **result)
