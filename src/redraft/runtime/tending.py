"""`Tending`: one turn at one owner's deferred calls, with what sending and collecting share."""

from __future__ import annotations

import asyncio
import json
import logging
import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from redraft.context.services import Services
from redraft.llm.deferred import Returned, Terms, could_be_too_large, read_request
from redraft.llm.errors import classify_error, providers_words
from redraft.llm.gateway import Gateway
from redraft.llm.request import Request
from redraft.session.attempt import Usage
from redraft.session.dispatch import Dispatch, Sent
from redraft.session.fleet import PRIVATE_QUEUE
from redraft.session.limits import clip
from redraft.session.setbacks import NamedFailure, Outage
from redraft.session.status import Reason
from redraft.store.outboxes import DeferredCall, Turn

if TYPE_CHECKING:
    from redraft.llm.provider_batches import ProviderBatches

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


class Tending:
    """The owner's state during one turn. Each write of it needs the turn's token."""

    def __init__(
        self, services: Services, gateway: Gateway, turn: Turn, observer: Observer
    ) -> None:
        self.services, self.gateway, self.turn = services, gateway, turn
        self.outboxes, self.state, self.terms = services.store.outboxes, turn.state, turn.terms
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

    async def save(self, state: Dispatch, **more: Any) -> None:
        """Store the state, with `more` as for `Outboxes.save`. Raises `Fenced`."""
        ended = [*self.state.sent.keys() - state.sent.keys()]
        await self.outboxes.save(self.turn, state, ended=ended, **more)
        self.state, self.has_paused = state, self.has_paused or bool(more.get("pause"))

    def tell(self, sent: Sent, ending: str | None = None) -> None:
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

    async def each(self, ids: Sequence[str], sent: Sent, **how: bool) -> None:
        """Settle every call of a provider batch in one way, as for `Outboxes.settle`."""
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
            await self.each(ids, sent, again=True, failed=True)
        else:
            await self.each(ids, sent, again=True)
        return await self.save(state)

    async def failed_whole(self, sent: Sent, ids: Sequence[str], error: Exception) -> None:
        """Deal with a batch that the provider would not run, and for which it blames no call.

        A call fails only if it fails alone, and the error or the other calls show that it is the cause.
        """
        (reason, why), known = self.explain(error), classify_error(error)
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
        await self.each(ids, sent, again=True)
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
        setback = known.setback if known else error
        reason = setback.reason if isinstance(setback, NamedFailure) else None
        if isinstance(setback, Outage):
            reason = setback.fault
        said = str(setback) if known or reason else f"{type(error).__name__}: {error}"
        return reason, clip(self.services.settings.redact(said), 1000)


def request_of(call: DeferredCall) -> Request:
    """A whole call's request."""
    return read_request(call.request, call.output)


def terms_of(call: DeferredCall) -> Terms:
    """What a whole call was asked with."""
    return Terms(*json.loads(call.terms))
