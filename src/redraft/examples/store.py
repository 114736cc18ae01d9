"""The examples that a worker has at hand for each batch, and for each job's single sessions."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from redraft.core.errors import Conflict
from redraft.core.policy import MAX_EXAMPLES
from redraft.core.record import Record, readable
from redraft.core.status import Status
from redraft.examples import queries
from redraft.examples.queries import Peers
from redraft.examples.rules import Example, answer_of
from redraft.llm.request import Message
from redraft.storage.store import Store

_MOST_POOLS, _LONGEST = 64, 20_000
_DECISION_SECONDS = 2.0
"""A running batch notices a person's decision within this time."""
_QUICK, _REST = 0.25, 10
"""After a slow search that found nothing new, the next waits this many times as long as it took."""


@dataclass
class _Pool:
    examples: list[Example] = field(default_factory=list)
    """The best first."""
    read_at: float = 0
    """On Redis's clock."""
    passed: int | None = None
    """How many rows had passed by then."""
    rests_until: float = 0
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)


class ExampleStore:
    """An example stays for as long as it may, because a provider's cache serves only a stable set."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._pools: dict[Peers, _Pool] = {}

    async def best(self, record: Record, version: str, count: int) -> list[Example]:
        """Up to `count` examples for a session: people's edits, their approvals, and then passed rows."""
        template, entered = record.stored.fields.get("template"), time.monotonic()
        peers = Peers(record.job, version, record.tenant, record.batch, record.stage, template)
        if peers not in self._pools and len(self._pools) >= _MOST_POOLS:
            del self._pools[next(iter(self._pools))]
        pool = self._pools.setdefault(peers, _Pool())
        started, passed = await self._news(record)
        if passed == 0:
            return []
        await self._drop_outdated(pool)
        async with pool.lock:
            has_news = pool.passed != passed if record.batch else pool.read_at < record.now
            may_grow = len(pool.examples) < count and has_news
            is_due = may_grow or pool.read_at < record.now - _DECISION_SECONDS
            if pool.read_at < started or (is_due and time.monotonic() >= pool.rests_until):
                now = record.now + time.monotonic() - entered
                await self._search(pool, peers, count)
                pool.read_at, pool.passed = now, passed
        return [each for each in pool.examples if each.id != record.id][:count]

    async def not_withdrawn(self, examples: Sequence[Example]) -> list[Example]:
        """Those whose rows have been neither purged nor rejected."""
        records = await self._read([each.id for each in examples])
        kept = {each.id for each in records if each.status is not Status.REJECTED}
        return [each for each in examples if each.id in kept]

    async def _news(self, record: Record) -> tuple[float, int | None]:
        """When the session or its batch was last started, and how many of a batch's rows have passed."""
        if not record.batch:
            created = record.created_at.timestamp() if record.created_at else 0
            return created, None
        counter = f"stage:{record.stage}:passed" if record.stage else "passed"
        started, passed = await self._store.scripts.run(
            "examples/read_news", batch=record.batch, counter=counter
        )
        return int(started or 0) / 1000, int(passed or 0)

    async def _drop_outdated(self, pool: _Pool) -> None:
        """This comes before each use, so that a purge, a rejection or an edit holds at once."""
        known = [*pool.examples]
        records = await self._read([each.id for each in known])
        answers = {each.id: _answer_of(each) for each in records}
        gone = [each for each in known if answers.get(each.id) != each.answer]
        if gone:
            async with pool.lock:
                pool.examples = [each for each in pool.examples if each not in gone]
                pool.read_at = 0

    async def _search(self, pool: _Pool, peers: Peers, count: int) -> None:
        sql, began = self._store.sql, time.monotonic()
        known = {each.id: each for each in pool.examples}
        count = max(count, len(known))
        decided = await sql.read_fresh(queries.decided, peers)
        found = await self._load([*decided, *known], known, count)
        if len(found) < count:
            known = {each.id: each for each in found}
            found = await self._load([*known, *await sql.read(queries.passed, peers)], known, count)
        took = time.monotonic() - began
        if found == pool.examples and took > _QUICK:
            pool.rests_until = time.monotonic() + _REST * took
        pool.examples = found

    async def _load(self, ids: list[str], known: dict[str, Example], count: int) -> list[Example]:
        found: list[Example] = []
        for id in dict.fromkeys(ids):
            if len(found) == count:
                break
            example = known.get(id) or await self._example(id)
            if example:
                found.append(example)
        return found

    async def _example(self, id: str) -> Example | None:
        records = await self._read([id])
        answer = _answer_of(records[0]) if records else None
        if not (answer and records[0].attempt_count):
            return None
        job, ended = records[0].job, records[0].attempt(1).finished_at
        turns = await self._store.sql.read(queries.first_request, id, job, ended)
        size = len(answer) + sum(len(each["content"]) for each in turns)
        longest = min(_LONGEST, self._store.settings.max_bytes // (4 * MAX_EXAMPLES))
        # Without its images, an answer would teach the model to make up what it cannot see.
        if not turns or size > longest or any("images" in each for each in turns):
            return None
        asked = tuple(Message(each["role"], each["content"]) for each in turns)
        return Example(id=id, asked=asked, answer=answer)

    async def _read(self, ids: Sequence[str]) -> list[Record]:
        return [*readable(await self._store.sessions.read_many(ids, previous=False))]


def _answer_of(record: Record) -> str | None:
    with suppress(Conflict, ValueError, IndexError):  # it may be damaged
        return answer_of(record)
    return None
