"""Deferred calls and their provider batches: the scripts in lua/."""

from __future__ import annotations

import asyncio
from collections.abc import Sequence
from typing import Any, NamedTuple

from redraft.core.attempt import NANO, Usage
from redraft.core.interruptions import Fenced
from redraft.core.status import Reason
from redraft.delivery.rules import Dispatch, Owner
from redraft.storage.redis.scripts import as_dict, milliseconds
from redraft.storage.store import Store

_CALLS_AT_ONCE = 200


class OutboxLease(NamedTuple):
    """One worker's right to poll one owner, and what it found."""

    owner: str
    token: str
    now: float
    state: Dispatch
    terms: Owner
    left: bool
    """A session has stopped waiting for its call."""
    resumed: bool
    cancelled: bool
    """The batch has been cancelled, though a rerun may have opened its rows again since."""


class Entry(NamedTuple):
    """A call's place in an outbox."""

    id: str
    tokens: int
    model: str

    @classmethod
    def read(cls, stored: str) -> Entry:
        """From a member of the outbox."""
        id, tokens, model = stored.split(" ", 2)
        return cls(id, int(tokens), model)


class Outbox(NamedTuple):
    """An owner's calls that have not been sent, with when the first and the last were added."""

    oldest: float
    newest: float
    entries: list[Entry]


class DeferredCall(NamedTuple):
    """A call that is in an outbox or at a provider, with its reservation."""

    id: str
    wanted: bool
    entry: str
    tokens: int
    cost: float
    request: str = ""
    terms: str = ""
    output: int = 0
    """The output limit that its reservation allows."""
    failures: int = 0


class OutboxStore:
    """What a worker does with the calls that sessions have deferred."""

    def __init__(self, store: Store) -> None:
        self._run = store.scripts.run
        self._span = milliseconds(store.settings.lease_seconds)

    async def claim(
        self, queues: Sequence[str], token: str, limit: int
    ) -> tuple[list[OutboxLease], float | None]:
        """Take a turn at the owners that are due. Also gives the seconds until any next is."""
        soonest, now, found = await self._run(
            "delivery/claim", queues=queues, token=token, lease=self._span, limit=limit
        )
        turns = []
        for owner, stored, batch, backlog in found:
            fields, terms = as_dict(stored), Owner.of(as_dict(batch), has_backlog=bool(backlog))
            state = Dispatch.model_validate_json(fields.get("state", "{}"))
            news = (name in fields for name in ("left", "resumed", "cancelled"))
            turns.append(OutboxLease(owner, token, now / 1000, state, terms, *news))
        return turns, soonest / 1000 if soonest >= 0 else None

    async def renew(self, turn: OutboxLease) -> None:
        """Extend a turn, unless it has been lost."""
        await self._run("delivery/renew", owner=turn.owner, token=turn.token, lease=self._span)

    async def save(
        self,
        turn: OutboxLease,
        state: Dispatch,
        *,
        name: str | None = None,
        calls: Sequence[DeferredCall] = (),
        ended: Sequence[str] = (),
        pause: tuple[Reason, str] | None = None,
    ) -> None:
        """Store the owner's state, and move `calls` into the provider batch `name`. Raises `Fenced`."""
        reply = await self._run(
            "delivery/save",
            owner=turn.owner,
            token=turn.token,
            state=state.model_dump_json(exclude_defaults=True),
            has_sent=bool(state.sent),
            name=name,
            calls=[each.entry for each in calls],
            ended=ended,
            pause=pause and pause[0].value,
            why=pause and pause[1],
        )
        if reply != "ok":
            raise Fenced

    async def release(self, turn: OutboxLease, rest: float) -> None:
        """End a turn. The next is due after `rest` seconds."""
        await self._run(
            "delivery/release",
            owner=turn.owner,
            token=turn.token,
            rest=milliseconds(rest),
        )

    async def outbox(self, owner: str, limit: int) -> Outbox:
        """The first of the calls that an owner has yet to send."""
        oldest, newest, entries = await self._run("delivery/read", owner=owner, limit=limit)
        return Outbox(float(oldest) / 1000, float(newest) / 1000, [*map(Entry.read, entries)])

    async def ids_in(self, name: str) -> list[str]:
        """The calls of a provider batch, in the order in which they were sent."""
        return list(await self._run("delivery/read", name=name))

    async def calls(self, ids: Sequence[str], *, whole: bool = False) -> list[DeferredCall]:
        """Those of these calls that are not settled. Only `whole` ones have their requests."""
        found: list[DeferredCall] = []
        start = 0
        while part := ids[start : start + _CALLS_AT_ONCE]:
            read, calls = await self._run("delivery/read_calls", ids=part, whole=whole)
            found += map(_call, calls)
            start += read
        return found

    async def any_wanted(self, ids: Sequence[str]) -> bool:
        """Whether a session still waits for one of these calls."""
        for start in range(0, len(ids), _CALLS_AT_ONCE):
            if any(each.wanted for each in await self.calls(ids[start : start + _CALLS_AT_ONCE])):
                return True
        return False

    def settle(
        self,
        owner: str,
        id: str,
        sent_in: str | None,
        result: str | None = None,
        used: Usage | None = None,
        **how: bool,
    ) -> asyncio.Future[Any]:
        """End a call with its result and its charge. lua/settle.lua says what `how` can be."""
        charge = used and {
            "calls": used.calls,
            "input_tokens": used.input_tokens,
            "output_tokens": used.output_tokens,
            "cost": round(used.cost * NANO),
            "overruns": used.overruns or None,
            "unpriced_calls": used.unpriced_calls or None,
        }
        return self._run(
            "delivery/settle",
            owner=owner,
            id=id,
            sent_in=sent_in,
            result=result,
            **charge or {},
            **how,
        )


def _call(stored: list[Any]) -> DeferredCall:
    id, wanted, entry, tokens, cost, *more = stored
    call = DeferredCall(id, bool(wanted), entry, int(tokens), int(cost) / NANO)
    if not more:
        return call
    request, terms, output, failures = more
    return call._replace(
        request=request, terms=terms, output=int(output), failures=int(failures or 0)
    )
