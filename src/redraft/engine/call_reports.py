"""Reports how each of a run's model calls ended: to the budgets, and to the fleet's pace."""

from __future__ import annotations

import asyncio
import random
from collections.abc import Awaitable, Callable
from time import monotonic
from typing import NamedTuple

from redraft.core.attempt import Usage, no_usage
from redraft.core.ids import digest
from redraft.core.interruptions import CallFailed, NamedFailure, Outage
from redraft.core.policy import Policy
from redraft.core.progress import FailedCalls
from redraft.core.record import Record
from redraft.core.status import Reason
from redraft.engine.checkpoints import Checkpoints
from redraft.engine.services import Services
from redraft.limits import pace as rules
from redraft.limits.blame import (
    ANSWERED,
    SHORT_DOUBT,
    SILENT,
    Failure,
    after_failure,
    failing_for,
    has_stood_out_long,
    is_hopeless,
    needs_canary,
    turned_away,
)
from redraft.limits.meter import Meter, Reservation
from redraft.limits.pace import LONGEST_WAIT, CallCount, Pace, Traffic, probe_delay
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
    """The calls of one run, from when they are sent. A call is named by its checkpoint's key."""

    def __init__(
        self,
        services: Services,
        meter: Meter,
        checkpoints: Checkpoints,
        policy: Policy,
        record: Record,
    ) -> None:
        self.failed_calls = record.progress.failed_calls
        """The session's, with those of this run."""
        self._services, self._meter, self._checkpoints = services, meter, checkpoints
        self._record, self._timeout = record, policy.time_limit
        self._open: dict[Reservation, _Call] = {}

    def sent(self, reservation: Reservation, call: str, canary: AskCanary | None = None) -> None:
        """Note that a call is under way. If the run times out, that is how it knows of it."""
        self._open[reservation] = _Call(call, monotonic(), canary)

    def ended(self, reservation: Reservation) -> None:
        """Note that a call is no longer under way, though nothing is known of how it went."""
        self._open.pop(reservation, None)

    def last_failed_on(self, call: str) -> str | None:
        """The model on which this call has been timing out, if it has."""
        failed_calls = self._failed_calls_of(call)
        return failed_calls.model if failed_calls and failed_calls.error == SILENT else None

    async def wait_to_be_alone(self, reservation: Reservation, call: str) -> None:
        """Put off a call's last try while others are in flight, because they may be why it fails."""
        failed_calls = self._failed_calls_of(call)
        if failed_calls and reservation.crowd > 1 and reservation.began < failed_calls.alone_until:
            await self.withdrawn(reservation)
            why = f"A call to '{reservation.model}' keeps failing. It waits to be tried with no other in flight."
            raise CallFailed(
                why, random.uniform(0.2, 1) * (1 + (reservation.began - failed_calls.at) / 2)
            )

    async def answered(self, reservation: Reservation, reply: Reply | None = None) -> None:
        """Report an answer. Its charge is left to the caller, who saves it with the reply."""
        call = self._open.pop(reservation, _Call())
        crowd_to_blame = 0
        if failed_calls := self._failed_calls_of(call.name):
            self.failed_calls = None
            crowd_to_blame = failed_calls.crowd if failed_calls.alone_until else 0
        promptness = "prompt"
        used_up_for = reply.used_up_for if reply else None
        if reply and reply.seconds:
            latency = self._services.experience.latency[reservation.model]
            promptness = latency.judge(reply.seconds, reply.usage.output, self._timeout)
        if promptness == "queued":
            crowd_to_blame = reservation.crowd

        def revised(pace: Pace, traffic: Traffic) -> Pace:
            if reservation.review:
                pace = rules.answered(
                    pace, traffic, began=reservation.began, prompt=promptness == "prompt"
                )
            if crowd_to_blame:
                pace = rules.crowded(pace, traffic, began=reservation.began, crowd=crowd_to_blame)
            return rules.used_up(pace, traffic, wait=used_up_for) if used_up_for else pace

        if reservation.review or crowd_to_blame or used_up_for:
            await self._services.store.of(PaceStore).revise(reservation.model, revised)

    async def dropped(
        self,
        reservation: Reservation,
        *,
        maybe_billed: bool,
        withdrawn: bool = False,
        used: Usage | None = None,
    ) -> None:
        """Settle a call that gave no reply."""
        self.ended(reservation)
        charge = self._meter.charge(
            reservation, used or no_usage(), unknown=maybe_billed, withdrawn=withdrawn
        )
        await self._checkpoints.save(charge=charge)

    async def withdrawn(self, reservation: Reservation) -> None:
        """Settle a call that was never sent."""
        await self.dropped(reservation, maybe_billed=False, withdrawn=True)
        await self._services.store.of(PaceStore).revise(reservation.model, rules.recounted)

    async def failed(self, reservation: Reservation, error: ProviderError) -> Exception | None:
        """Report a provider's error. Gives the interruption, or None if the call should reserve again."""
        call = self._open.get(reservation, _Call())
        interruption = error.interruption
        kind = error.kind
        if billed := error.billed:
            used = await self._services.prices.usage(reservation.model, billed, calls=0)
            await self.dropped(reservation, maybe_billed=False, used=used)
        else:
            await self.dropped(reservation, maybe_billed=error.maybe_billed)
        if kind == "rejected" and not (call.canary and await self._has_answered(reservation.model)):
            kind = None
        if kind is None:
            if reservation.review:  # any answer at all shows that the server is back
                await self.answered(reservation)
            return interruption
        why = self._services.settings.redact(str(interruption))
        failure = _failure(reservation, call, kind, error.digest)
        if not isinstance(interruption, Outage):
            # The model has begun to reject calls, and maybe all of them.
            why = why.replace(NOT_RETRIED, "redraft waits, because it may be rejecting every call.")
            outcome = await self._after_failure(
                failure, Outage(why, fault=Reason.BAD_KEY), call.canary
            )
            return outcome if isinstance(outcome, CallFailed) else interruption
        if kind == "refused":
            return await self._refused(
                reservation, failure._replace(error="refused"), why, interruption.after
            )
        is_plain = interruption.fault and kind == "unavailable"
        outage = Outage(why, interruption.after, interruption.fault)
        return await self._after_failure(failure, outage, None if is_plain else call.canary)

    async def timed_out(self) -> Exception | None:
        """Report the calls that the run's timeout cut short. Gives their interruption, if any."""
        outage = Outage(
            f"The model did not answer within the timeout of {self._timeout:g} s. "
            "redraft tries again. If the model is only slow, raise the policy's timeout."
        )
        calls = sorted(self._open.items(), key=lambda item: item[1].sent_at)
        if not calls:
            return None
        for reservation, _ in calls:
            await self.dropped(reservation, maybe_billed=True)
        reservation, call = calls[0]
        # Earlier calls may have taken the time. If they have checkpoints, the next run gets further.
        was_short = monotonic() - call.sent_at < self._timeout / 2
        if was_short and self._meter.used.calls and self._checkpoints.has_grown:
            return outage
        failure = _failure(reservation, call, "timeout", SILENT)
        return await self._after_failure(failure, outage, call.canary)

    def _failed_calls_of(self, call: str) -> FailedCalls | None:
        is_the_same = self.failed_calls and self.failed_calls.call == digest(call, 8)
        return self.failed_calls if is_the_same else None

    async def _has_answered(self, model: str) -> bool:
        _, traffic = await self._services.store.of(PaceStore).read(model)
        return bool(traffic.answered_at)

    async def _refused(
        self, reservation: Reservation, failure: Failure, why: str, wait: float | None
    ) -> Exception | None:
        sent = CallCount(reservation.began + reservation.delay, reservation.number)
        found = list[FailedCalls]()
        models = self._services.models
        ramp = models.ramp(reservation.model) if isinstance(models, Gateway) else None
        in_a_run = bool(ramp and ramp.is_overrun)

        def revised(pace: Pace, traffic: Traffic) -> Pace:
            after = rules.refused(
                pace, traffic, sent, began=reservation.began, wait=wait, why=why, in_a_run=in_a_run
            )
            found.append(
                turned_away(
                    self.failed_calls,
                    failure,
                    traffic,
                    is_row=bool(self._record.batch),
                    probing=pace.probing,
                    for_long=after.down,
                )
            )
            return rules.ignored(pace, sent) if found[-1].suspect else after

        pace = await self._services.store.of(PaceStore).revise(reservation.model, revised)
        self.failed_calls = failed_calls = found[-1]
        if ramp and pace.closed_until > reservation.began:
            ramp.stop()
        if failed_calls.suspect:
            if is_hopeless(failed_calls, "refused"):
                return _given_up(failed_calls, "refused", why)
            own_wait = min(2 ** min(failed_calls.strikes, failed_calls.refusals) / 2, 60)
            return CallFailed(why, max(min(wait or 0, LONGEST_WAIT), own_wait))
        if pace.closed_until <= reservation.began:  # the wait is short, and this call's alone
            await asyncio.sleep(_SHORT_WAIT if wait is None else wait)
        return None

    async def _after_failure(
        self, failure: Failure, outage: Outage, ask_canary: AskCanary | None
    ) -> Exception:
        paces, why = self._services.store.of(PaceStore), str(outage)
        pace, seen = await paces.read(failure.model)
        canary, failed_before = None, self._record.failed_before
        if ask_canary and needs_canary(
            self.failed_calls, failure, pace, seen, failed_before=failed_before
        ):
            canary = await ask_canary(failure.kind == "timeout")
        self.failed_calls = failed_calls = after_failure(
            self.failed_calls, failure, seen, down=pace.down, canary=canary
        )
        lasted = failing_for(failed_calls, pace, seen)

        def revised(pace: Pace, traffic: Traffic) -> Pace:
            was_overtaken = seen.answered_from > failure.began
            is_queued = failure.kind == "timeout" and not (was_overtaken or failed_calls.proofs)
            if failure.kind == "crowded" or is_queued:
                pace = rules.crowded(pace, traffic, began=failure.began, crowd=failure.crowd)
            if canary == ANSWERED or (failed_calls.suspect and not pace.probing):
                return pace
            session = self._record.id
            return rules.failed(
                pace, traffic, began=failure.began, session=session, wait=outage.after, why=why
            )

        pace = await paces.revise(failure.model, revised)
        is_own_call = not (ask_canary or outage.fault)
        if is_hopeless(failed_calls, failure.kind) or (
            is_own_call and has_stood_out_long(failed_calls)
        ):
            return _given_up(failed_calls, failure.kind, why)
        wait = max(probe_delay(failed_calls.count, lasted), min(outage.after or 0, LONGEST_WAIT))
        if failure.kind == "lost" and not failed_calls.suspect:  # each try may be billed
            wait = max(wait, min(lasted, _LONGEST_COSTLY_WAIT))
        failed_call = CallFailed(why, probe_delay(1, 0) if pace.down else wait, outage.fault)
        patience = _LASTING_FAULT if seen.answered_at else SHORT_DOUBT
        if lasted >= patience and not failed_calls.suspect:
            failed_call.lasted = lasted
        return failed_call


def _failure(reservation: Reservation, call: _Call, kind: Kind, error: str) -> Failure:
    name = digest(call.name, 8)
    return Failure(name, reservation.model, kind, reservation.began, reservation.crowd, error)


def _given_up(failed_calls: FailedCalls, kind: Kind, why: str) -> NamedFailure:
    reason = Reason.BAD_REQUEST if kind in ("denied", "crowded") else Reason.MAX_ERRORS
    if kind == "timeout":
        return NamedFailure(
            reason,
            f"The call to '{failed_calls.model}' timed out {failed_calls.timeouts} times, "
            "so it is not sent again. "
            "Raise the policy's timeout or change the input, and run it again.",
        )
    evidence = "on its own"
    if failed_calls.proofs or failed_calls.refusals:
        evidence = "while others were answered"
    return NamedFailure(
        reason,
        f"The call to '{failed_calls.model}' failed {failed_calls.count} times {evidence}, so the input "
        f"is the likely cause, and it is not sent again. The last time: {providers_words(why)}",
    )
