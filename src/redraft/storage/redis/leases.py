"""What a worker does to the sessions that it runs. Each write needs the lease's token."""

from __future__ import annotations

import asyncio
import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from redraft.core.change import Change, Update
from redraft.core.history import Snapshot
from redraft.core.record import Record
from redraft.storage.redis.changes import change_arguments, update_arguments
from redraft.storage.redis.fleet import pump_errors
from redraft.storage.redis.scripts import ScriptRunner, as_dict, milliseconds

RECENT_DRAFTS = 5
"""A run loads only this many earlier drafts, so that it costs the same at any attempt."""


def record_of(id: str, reply: Sequence[Any]) -> Record:
    """A record from what lua/lib/records.lua gives."""
    now, fields, attempts, drafts = reply
    return Record.of(id, now / 1000, Snapshot(as_dict(fields), attempts, drafts))


class Lease(NamedTuple):
    """One run's right to write to one session."""

    id: str
    token: str
    """The worker's id, a colon, and a number that the worker uses once."""


class Claim(NamedTuple):
    """What a run starts from: the session and its checkpoints."""

    record: Record
    checkpoints: dict[str, str]


class DueWork(NamedTuple):
    """What one round of the due index found: seconds to the next entry, lost leases and due schedules."""

    next_due: float | None
    fenced: list[str]
    schedules: list[str]
    errors: dict[str, str]
    """What newly failed in this round, with Redis's error."""
    now: float
    batches: dict[str, dict[str, str]]
    """The stored fields of each batch that should be fed."""
    has_unsaved: bool
    """The database has yet to get something."""


class ReserveRequest(NamedTuple):
    """A call that asks to be admitted. Money is in billionths, paces in milliseconds."""

    reservation: str
    model: str
    input: int
    output: int
    least_output: int
    fixed_cost: int
    output_price: float
    priced: bool
    max_tokens: int | None
    max_cost: int | None
    request_pace: float | None
    token_pace: float | None
    in_flight: int | None
    force: bool = False
    has_fallback: bool = False
    out_of_turn: bool = False
    stay: bool = False
    optional: bool = False
    kind: str | None = None
    """Calls of one kind have replies of a like length. Without it, the output limit is not fitted."""


class Deferral(NamedTuple):
    """What lua/session/defer.lua stores of a call, besides its reservation."""

    request: str
    terms: str
    key: str
    checkpoints: Mapping[str, str]
    about: str
    prompt: str | None
    spare: str | None = None


class Charge(NamedTuple):
    """What settles a reservation. With `unknown`, the whole reservation counts as spent."""

    reservation: str
    model: str
    calls: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    cost: int = 0
    unknown: bool = False
    token_pace: float | None = None
    began: int = 0
    withdrawn: bool = False
    """The call was never sent."""
    beyond_reservation: bool = False
    overruns: int | None = None
    unpriced_calls: int | None = None
    kind: str | None = None
    """That of the call, if later limits are to be fitted to this reply."""
    about: str | None = None
    prompt: str | None = None
    """For the history, as JSON: who made the call for which attempt, and its messages."""


class Leases:
    """The scripts that a worker runs."""

    def __init__(self, scripts: ScriptRunner) -> None:
        self._run = scripts.run
        self._span = milliseconds(scripts.settings.lease_seconds)
        self._requests = itertools.count(1)

    async def claim(self, lease: Lease, seq: int) -> Claim | str:
        """Take the lease. Gives the session, or one word on why there is nothing to run."""
        reply = await self._run(
            "session/claim",
            id=lease.id,
            seq=seq,
            token=lease.token,
            lease=self._span,
            drafts=RECENT_DRAFTS,
        )
        if isinstance(reply, str):
            return reply
        return Claim(record_of(lease.id, reply[0]), as_dict(reply[1]))

    async def renew(self, leases: Sequence[Lease]) -> list[str]:
        """Extend leases, and give the tokens of those that were lost."""
        parts = [
            self._run(
                "fleet/renew", lease=self._span, leases=[*itertools.chain(*leases[i : i + 1000])]
            )
            for i in range(0, len(leases), 1000)
        ]
        return [token for lost in await asyncio.gather(*parts) for token in lost]

    def checkpoint(
        self,
        lease: Lease,
        *updates: Update,
        checkpoints: Mapping[str, str] | None = None,
        events: Sequence[str] = (),
        charge: Charge | None = None,
    ) -> asyncio.Future[Any]:
        """Save work in the middle of a run. The future resolves to "ok" or "fenced".

        Checkpoints come either in `checkpoints` or in the updates.
        """
        arguments = update_arguments(*updates)
        if checkpoints:
            arguments["checkpoints"] = checkpoints
        if charge:
            arguments |= charge._asdict()
        return self._run(
            "session/checkpoint",
            id=lease.id,
            token=lease.token,
            request=next(self._requests) if events else None,
            events=events,
            **arguments,
        )

    async def reserve(self, lease: Lease, asked: ReserveRequest) -> list[Any]:
        """Ask for a reservation. lua/session/reserve.lua lists the replies."""
        reply = self._run("session/reserve", id=lease.id, token=lease.token, **asked._asdict())
        return list(await reply)

    async def defer(self, lease: Lease, asked: ReserveRequest, deferral: Deferral) -> list[Any]:
        """Ask for a reservation that outlives the lease. lua/session/defer.lua lists the replies."""
        arguments = asked._asdict() | deferral._asdict()
        return list(await self._run("session/defer", id=lease.id, token=lease.token, **arguments))

    async def commit(
        self,
        lease: Lease,
        change: Change,
        *updates: Update,
        charge: Charge | None = None,
        posts: int | None = None,
        unfinished: bool = False,
        lingers: bool = False,
    ) -> bool:
        """End a run with its change, any more updates and any last charge. False if the lease was lost.

        `posts` is `Job.posts`. An `unfinished` run keeps its place in the queue and its count of
        crashes. One that `lingers` has left a plain function running in its thread.
        """
        reply = await self._run(
            "session/commit",
            id=lease.id,
            token=lease.token,
            posts=posts,
            lingers=lingers,
            unfinished=unfinished,
            **change_arguments(change, *updates),
            **(charge._asdict() if charge else {}),
        )
        return bool(reply == "ok")

    async def run_due(self, worker: str) -> DueWork:
        """Do whatever has come due."""
        soonest, fenced, schedules, errors, now, batches, unsaved = await self._run(
            "fleet/run_due", worker=worker, lease=self._span
        )
        to_feed = {id: as_dict(fields) for id, fields in batches}
        return DueWork(
            soonest / 1000 if soonest >= 0 else None,
            fenced,
            schedules,
            pump_errors(errors),
            now / 1000,
            to_feed,
            bool(unsaved),
        )
