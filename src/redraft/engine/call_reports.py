"""Reports how each of a pass's model calls ended: to the budgets, and to the fleet's pace."""

from __future__ import annotations

import asyncio
import random
from collections.abc import Awaitable, Callable
from time import monotonic
from typing import NamedTuple

from redraft.core.attempt import Usage, no_usage
from redraft.core.ids import digest
from redraft.core.interruptions import NamedFailure, Outage, Stumble
from redraft.core.policy import Policy
from redraft.core.progress import Stumbles
from redraft.core.record import Record
from redraft.core.status import Reason
from redraft.engine.checkpoints import Journal
from redraft.engine.services import Services
from redraft.limits import pace as rules
from redraft.limits.blame import (
    ANSWERED,
    SHORT_DOUBT,
    SILENT,
    Failure,
    failing_for,
    has_stood_out_long,
    is_hopeless,
    needs_canary,
    stumbled,
    turned_away,
)
from redraft.limits.meter import Hold, Meter
from redraft.limits.pace import LONGEST_WAIT, Mark, Pace, Traffic, probe_delay
from redraft.limits.paces import PaceStore
from redraft.llm.errors import NOT_RETRIED, Kind, ProviderError, providers_words
from redraft.llm.gateway import Gateway
from redraft.llm.request import Reply

AskCanary = Callable[[bool], Awaitable[str | None]]
"""Sends a canary to a call's model, given whether that call has timed out."""

_SHORT_WAIT, _LONGEST_COSTLY_WAIT = 0.5, 20
_LASTING_FAULT = 40.0
"""A fault of the account that begins after the model has answered may be over within this time."""


class _Call(NamedTuple):
    """A call under way."""

    name: str = ""
    sent_at: float = 0
    canary: AskCanary | None = None


class CallReports:
    """The calls of one pass, from when they are sent. A call is named by its checkpoint's key."""

    def __init__(
        self,
        services: Services,
        meter: Meter,
        journal: Journal,
        policy: Policy,
        record: Record,
    ) -> None:
        self.stumbles = record.progress.stumbles
        """The session's, with those of this pass."""
        self._services, self._meter, self._journal = services, meter, journal
        self._record, self._timeout = record, policy.time_limit
        self._open: dict[Hold, _Call] = {}

    def sent(self, hold: Hold, call: str, canary: AskCanary | None = None) -> None:
        """Note that a call is under way. If the pass times out, that is how it knows of it."""
        self._open[hold] = _Call(call, monotonic(), canary)

    def ended(self, hold: Hold) -> None:
        """Note that a call is no longer under way, though nothing is known of how it went."""
        self._open.pop(hold, None)

    def last_failed_on(self, call: str) -> str | None:
        """The model on which this call has been timing out, if it has."""
        stumbles = self._stumbles_of(call)
        return stumbles.model if stumbles and stumbles.error == SILENT else None

    async def wait_to_be_alone(self, hold: Hold, call: str) -> None:
        """Put off a call's last try while others are in flight, because they may be why it fails."""
        stumbles = self._stumbles_of(call)
        if stumbles and hold.crowd > 1 and hold.began < stumbles.alone_until:
            await self.withdrawn(hold)
            why = f"A call to '{hold.model}' keeps failing. It waits to be tried with no other in flight."
            raise Stumble(why, random.uniform(0.2, 1) * (1 + (hold.began - stumbles.at) / 2))

    async def answered(self, hold: Hold, reply: Reply | None = None) -> None:
        """Report an answer. Its bill is left to the caller, who saves it with the reply."""
        crowd_to_blame = 0
        if stumbles := self._stumbles_of(self._open.pop(hold, _Call()).name):
            self.stumbles = None
            crowd_to_blame = stumbles.crowd if stumbles.alone_until else 0
        promptness, used_up_for = "prompt", reply and reply.used_up_for
        if reply and reply.seconds:
            latency = self._services.experience.latency[hold.model]
            promptness = latency.judge(reply.seconds, reply.usage.output, self._timeout)

        if promptness == "queued":
            crowd_to_blame = hold.crowd

        def revised(pace: Pace, traffic: Traffic) -> Pace:
            if hold.review:
                pace = rules.answered(
                    pace, traffic, began=hold.began, prompt=promptness == "prompt"
                )
            if crowd_to_blame:
                pace = rules.crowded(pace, traffic, began=hold.began, crowd=crowd_to_blame)
            return rules.used_up(pace, traffic, wait=used_up_for) if used_up_for else pace

        if hold.review or crowd_to_blame or used_up_for:
            await self._services.store.of(PaceStore).revise(hold.model, revised)

    async def dropped(
        self, hold: Hold, *, maybe_billed: bool, withdrawn: bool = False, used: Usage | None = None
    ) -> None:
        """Settle a call that gave no reply."""
        self.ended(hold)
        await self._journal.save(
            bill=self._meter.bill(
                hold, used or no_usage(), unknown=maybe_billed, withdrawn=withdrawn
            )
        )

    async def withdrawn(self, hold: Hold) -> None:
        """Settle a call that was never sent."""
        await self.dropped(hold, maybe_billed=False, withdrawn=True)
        await self._services.store.of(PaceStore).revise(hold.model, rules.recounted)

    async def failed(self, hold: Hold, error: ProviderError) -> Exception | None:
        """Report a provider's error. Gives the setback, or None if the call should just get in line."""
        call, setback, kind = self._open.get(hold, _Call()), error.setback, error.kind
        if billed := error.billed:
            used = await self._services.prices.usage(hold.model, billed, calls=0)
            await self.dropped(hold, maybe_billed=False, used=used)
        else:
            await self.dropped(hold, maybe_billed=error.maybe_billed)
        if kind == "rejected" and not (call.canary and await self._has_answered(hold.model)):
            kind = None
        if kind is None:
            if hold.review:  # any answer at all shows that the server is back
                await self.answered(hold)
            return setback
        why = self._services.settings.redact(str(setback))
        failure = Failure(
            digest(call.name, 8), hold.model, kind, hold.began, hold.crowd, error.digest
        )
        if not isinstance(setback, Outage):  # it has begun to reject calls, and maybe all of them
            why = why.replace(NOT_RETRIED, "redraft waits, because it may be rejecting every call.")
            outcome = await self._stumbled(failure, Outage(why, fault=Reason.BAD_KEY), call.canary)
            return outcome if isinstance(outcome, Stumble) else setback
        if kind == "refused":
            return await self._refused(hold, failure._replace(error="refused"), why, setback.after)
        is_plain = setback.fault and kind == "unavailable"
        outage = Outage(why, setback.after, setback.fault)
        return await self._stumbled(failure, outage, None if is_plain else call.canary)

    async def timed_out(self) -> Exception | None:
        """Report the calls that the pass's timeout cut short. Gives the setback, or None if there were none."""
        outage = Outage(
            f"The model did not answer within the timeout of {self._timeout:g} s. "
            "redraft tries again. If the model is only slow, raise the policy's timeout."
        )
        holds = sorted(self._open.items(), key=lambda item: item[1].sent_at)
        for hold, _ in holds:
            await self.dropped(hold, maybe_billed=True)
        for hold, call in holds[:1]:
            # Earlier calls may have taken the time. If they have checkpoints, the next pass gets further.
            was_short = monotonic() - call.sent_at < self._timeout / 2
            if was_short and self._meter.used.calls and self._journal.has_grown:
                return outage
            name = digest(call.name, 8)
            failure = Failure(name, hold.model, "timeout", hold.began, hold.crowd, SILENT)
            return await self._stumbled(failure, outage, call.canary)
        return None

    def _stumbles_of(self, call: str) -> Stumbles | None:
        is_the_same = self.stumbles and self.stumbles.call == digest(call, 8)
        return self.stumbles if is_the_same else None

    async def _has_answered(self, model: str) -> bool:
        _, traffic = await self._services.store.of(PaceStore).read(model)
        return bool(traffic.answered_at)

    async def _refused(
        self, hold: Hold, failure: Failure, why: str, wait: float | None
    ) -> Exception | None:
        sent, found = Mark(hold.began + hold.delay, hold.number), list[Stumbles]()
        models = self._services.models
        ramp = models.ramp(hold.model) if isinstance(models, Gateway) else None
        in_a_run = bool(ramp and ramp.is_overrun)

        def revised(pace: Pace, traffic: Traffic) -> Pace:
            after = rules.refused(
                pace, traffic, sent, began=hold.began, wait=wait, why=why, in_a_run=in_a_run
            )
            found.append(
                turned_away(
                    self.stumbles,
                    failure,
                    traffic,
                    is_row=bool(self._record.batch),
                    probing=pace.probing,
                    for_long=after.down,
                )
            )
            return rules.ignored(pace, sent) if found[-1].suspect else after

        pace = await self._services.store.of(PaceStore).revise(hold.model, revised)
        self.stumbles = stumbles = found[-1]
        if ramp and pace.closed_until > hold.began:
            ramp.stop()
        if stumbles.suspect:
            if is_hopeless(stumbles, "refused"):
                return _given_up(stumbles, "refused", why)
            own_wait = min(2 ** min(stumbles.strikes, stumbles.refusals) / 2, 60)
            return Stumble(why, max(min(wait or 0, LONGEST_WAIT), own_wait))
        if pace.closed_until <= hold.began:  # the wait is short, and this call's alone
            await asyncio.sleep(_SHORT_WAIT if wait is None else wait)
        return None

    async def _stumbled(
        self, failure: Failure, outage: Outage, ask_canary: AskCanary | None
    ) -> Exception:
        paces, why = self._services.store.of(PaceStore), str(outage)
        pace, seen = await paces.read(failure.model)
        canary, failed_before = None, self._record.failed_before
        if ask_canary and needs_canary(
            self.stumbles, failure, pace, seen, failed_before=failed_before
        ):
            canary = await ask_canary(failure.kind == "timeout")
        self.stumbles = stumbles = stumbled(
            self.stumbles, failure, seen, down=pace.down, canary=canary
        )
        lasted = failing_for(stumbles, pace, seen)

        def revised(pace: Pace, traffic: Traffic) -> Pace:
            was_overtaken = seen.answered_from > failure.began
            is_queued = failure.kind == "timeout" and not (was_overtaken or stumbles.proofs)
            if failure.kind == "crowded" or is_queued:
                pace = rules.crowded(pace, traffic, began=failure.began, crowd=failure.crowd)
            if canary == ANSWERED or (stumbles.suspect and not pace.probing):
                return pace
            session = self._record.id
            return rules.failed(
                pace, traffic, began=failure.began, session=session, wait=outage.after, why=why
            )

        pace = await paces.revise(failure.model, revised)
        is_own_call = not (ask_canary or outage.fault)
        if is_hopeless(stumbles, failure.kind) or (is_own_call and has_stood_out_long(stumbles)):
            return _given_up(stumbles, failure.kind, why)
        wait = max(probe_delay(stumbles.count, lasted), min(outage.after or 0, LONGEST_WAIT))
        if failure.kind == "lost" and not stumbles.suspect:  # each try may be billed
            wait = max(wait, min(lasted, _LONGEST_COSTLY_WAIT))
        stumble = Stumble(why, probe_delay(1, 0) if pace.down else wait, outage.fault)
        patience = _LASTING_FAULT if seen.answered_at else SHORT_DOUBT
        if lasted >= patience and not stumbles.suspect:
            stumble.lasted = lasted
        return stumble


def _given_up(stumbles: Stumbles, kind: Kind, why: str) -> NamedFailure:
    reason = Reason.BAD_REQUEST if kind in ("denied", "crowded") else Reason.MAX_ERRORS
    if kind == "timeout":
        return NamedFailure(
            reason,
            f"The call to '{stumbles.model}' timed out {stumbles.timeouts} times, so it is not sent again. "
            "Raise the policy's timeout or change the input, and run it again.",
        )
    evidence = (
        "while others were answered" if stumbles.proofs or stumbles.refusals else "on its own"
    )
    return NamedFailure(
        reason,
        f"The call to '{stumbles.model}' failed {stumbles.count} times {evidence}, so the input "
        f"is the likely cause, and it is not sent again. The last time: {providers_words(why)}",
    )
