"""Reports how each of a pass's model calls ended: to the budgets, and to the fleet's pace."""

from __future__ import annotations

import asyncio
from time import monotonic

from redraft.context.journal import Journal
from redraft.context.meter import Hold, Meter
from redraft.context.services import Services
from redraft.llm.errors import ProviderError
from redraft.llm.request import Reply
from redraft.session import pace as rules
from redraft.session.attempt import Usage, no_usage
from redraft.session.identity import digest
from redraft.session.pace import LONGEST_WAIT, Mark, Pace, probe_delay
from redraft.session.policy import Policy
from redraft.session.setbacks import NamedFailure, Outage, Stumble
from redraft.session.status import Reason
from redraft.session.stumbles import Failure, Kind, Stumbles, is_hopeless, stumbled, turned_away
from redraft.store.paces import ModelState

_SHORT_WAIT = 0.5


class CallReports:
    """The calls of one pass, from when they are sent. A call is named by its checkpoint's key."""

    def __init__(
        self,
        services: Services,
        meter: Meter,
        journal: Journal,
        policy: Policy,
        session: str,
        stumbles: Stumbles | None,
    ) -> None:
        self.stumbles = stumbles
        """The session's, with those of this pass."""
        self._services, self._meter, self._journal = services, meter, journal
        self._session, self._timeout = session, policy.time_limit
        self._open: dict[Hold, tuple[str, float]] = {}

    def sent(self, hold: Hold, call: str) -> None:
        """Note that a call is under way. If the pass times out, that is how it knows of it."""
        self._open[hold] = call, monotonic()

    def ended(self, hold: Hold) -> None:
        """Note that a call is no longer under way, though nothing is known of how it went."""
        self._open.pop(hold, None)

    def last_failed_on(self, call: str) -> str | None:
        """The model on which this call has been timing out, if it has."""
        stumbles = self.stumbles
        return (
            stumbles.model
            if stumbles and stumbles.timeouts and stumbles.call == digest(call, 8)
            else None
        )

    async def answered(self, hold: Hold, reply: Reply | None = None) -> None:
        """Report an answer. Its bill is left to the caller, who saves it with the reply."""
        call, _ = self._open.pop(hold, ("", 0))
        if self.stumbles and self.stumbles.call == digest(call, 8):
            self.stumbles = None
        promptness, used_up_for = "prompt", reply and reply.used_up_for
        if reply and reply.seconds:
            latency = self._services.experience.latency[hold.model]
            promptness = latency.judge(reply.seconds, reply.usage.output, self._timeout)

        def revised(state: ModelState) -> Pace:
            pace, traffic, _ = state
            if hold.review:
                pace = rules.answered(
                    pace, traffic, began=hold.began, prompt=promptness == "prompt"
                )
            if promptness == "queued":
                pace = rules.crowded(pace, traffic, began=hold.began, crowd=hold.crowd)
            return rules.used_up(pace, traffic, wait=used_up_for) if used_up_for else pace

        if hold.review or promptness == "queued" or used_up_for:
            await self._services.store.paces.revise(hold.model, revised)

    async def dropped(
        self, hold: Hold, *, maybe_billed: bool, withdrawn: bool = False, used: Usage | None = None
    ) -> str:
        """Settle a call that gave no reply, and give its name."""
        call, _ = self._open.pop(hold, ("", 0))
        await self._journal.save(
            bill=self._meter.bill(
                hold, used or no_usage(), unknown=maybe_billed, withdrawn=withdrawn
            )
        )
        return call

    async def withdrawn(self, hold: Hold) -> None:
        """Settle a call that was never sent."""
        await self.dropped(hold, maybe_billed=False, withdrawn=True)
        await self._services.store.paces.revise(
            hold.model, lambda state: rules.recounted(state.pace, state.traffic)
        )

    async def failed(self, hold: Hold, error: ProviderError) -> Exception | None:
        """Report a provider's error. Gives the setback, or None if the call should just get in line."""
        setback, limited = error.setback, error.cause == "rate_limit"
        if billed := error.billed:
            used = await self._services.prices.usage(hold.model, billed, calls=0)
            call = await self.dropped(hold, maybe_billed=False, used=used)
        else:
            call = await self.dropped(hold, maybe_billed=error.maybe_billed)
        if not isinstance(setback, Outage):
            if hold.review:  # any answer at all shows that the server is back
                await self.answered(hold)
            return setback
        why = self._services.settings.redact(str(setback))
        if limited:
            return await self._refused(hold, call, why, setback.after)
        kind: Kind = (
            "unavailable"
            if not error.could_be_the_input
            else "lost"
            if error.maybe_billed
            else "crash"
        )
        failure = Failure(digest(call, 8), hold.model, kind, hold.began, hold.crowd)
        return await self._stumbled(failure, why, setback.after)

    async def timed_out(self) -> Exception | None:
        """Report the calls that the pass's timeout cut short. Gives the setback, or None if there were none."""
        why = (
            f"The model did not answer within the timeout of {self._timeout:g} s. "
            "redraft tries again. If the model is only slow, raise the policy's timeout."
        )
        holds = sorted(self._open.items(), key=lambda item: item[1][1])
        for hold, _ in holds:
            await self.dropped(hold, maybe_billed=True)
        for hold, (call, sent_at) in holds[:1]:
            # Earlier calls may have taken the time. If they have checkpoints, the next pass gets further.
            was_short = monotonic() - sent_at < self._timeout / 2
            if was_short and self._meter.used.calls and self._journal.has_grown:
                return Outage(why)
            return await self._stumbled(
                Failure(digest(call, 8), hold.model, "timeout", hold.began, hold.crowd), why, None
            )
        return None

    async def _refused(
        self, hold: Hold, call: str, why: str, wait: float | None
    ) -> Exception | None:
        failure = Failure(digest(call, 8), hold.model, "refused", hold.began, hold.crowd)
        sent, found = Mark(hold.began + hold.delay, hold.number), list[Stumbles]()

        def revised(state: ModelState) -> Pace:
            pace, traffic, neighbours = state
            after = rules.refused(pace, traffic, sent, began=hold.began, wait=wait, why=why)
            found.append(
                turned_away(
                    self.stumbles,
                    failure,
                    traffic,
                    neighbours,
                    probing=pace.probing,
                    for_long=after.down,
                )
            )
            return rules.ignored(pace, sent) if found[-1].suspect else after

        pace = await self._services.store.paces.revise(hold.model, revised, self._session)
        self.stumbles = stumbles = found[-1]
        if stumbles.suspect:
            if is_hopeless(stumbles, "refused"):
                return NamedFailure(Reason.MAX_ERRORS, _given_up(stumbles, "refused", why))
            return Stumble(why, max(min(wait or 0, LONGEST_WAIT), min(2**stumbles.strikes / 2, 60)))
        if pace.closed_until <= hold.began:  # the wait is short, and this call's alone
            await asyncio.sleep(_SHORT_WAIT if wait is None else wait)
        return None

    async def _stumbled(self, failure: Failure, why: str, wait: float | None) -> Exception:
        found: list[Stumbles] = []

        def revised(state: ModelState) -> Pace:
            pace, traffic, neighbours = state
            found.append(
                stumbles := stumbled(self.stumbles, failure, traffic, neighbours, down=pace.down)
            )
            was_overtaken = traffic.answered_from > failure.began
            if failure.kind == "timeout" and not (was_overtaken or stumbles.proofs):
                pace = rules.crowded(pace, traffic, began=failure.began, crowd=failure.crowd)
            if stumbles.suspect and not pace.probing:
                return pace
            return rules.failed(
                pace, traffic, began=failure.began, session=self._session, wait=wait, why=why
            )

        pace = await self._services.store.paces.revise(failure.model, revised, self._session)
        self.stumbles = stumbles = found[-1]
        if is_hopeless(stumbles, failure.kind):
            return NamedFailure(Reason.MAX_ERRORS, _given_up(stumbles, failure.kind, why))
        own_wait = max(
            probe_delay(stumbles.count, stumbles.at - stumbles.since), min(wait or 0, LONGEST_WAIT)
        )
        return Stumble(why, probe_delay(1, 0) if pace.down else own_wait)


def _given_up(stumbles: Stumbles, kind: Kind, why: str) -> str:
    if kind == "timeout":
        return (
            f"The call to '{stumbles.model}' timed out {stumbles.timeouts} times, so it is not sent again. "
            "Raise the policy's timeout or change the input, and run it again."
        )
    others = (
        "while others were" if stumbles.proofs or stumbles.refusals else "after other rows had been"
    )
    return (
        f"The call to '{stumbles.model}' failed {stumbles.count} times {others} answered, so the input "
        f"is the likely cause, and it is not sent again. The last time: {why.partition(' redraft ')[0]}"
    )
