"""Holds a draft against the passed rows of its batch.

A run files its text in the index before it commits, so that two workers cannot pass two alike. The
index only says which rows to look at. Whether one of them has passed with such a text is read from
the row itself, so nothing has to be taken out when a row fails, is rejected or leaves.
"""

from __future__ import annotations

import random
from collections.abc import Iterable, Sequence
from typing import Any

from redraft.checks.scorer import UNIQUE, Scorer, Uniqueness
from redraft.checks.similarity import are_too_alike, buckets_of, shingles_of
from redraft.core.errors import Unavailable
from redraft.core.ids import digest
from redraft.core.interruptions import Outage, RetryLater
from redraft.core.record import Record, readable
from redraft.core.result import output_and_score
from redraft.core.score import Mark, Score
from redraft.core.status import Status
from redraft.core.validation import clip
from redraft.storage.store import Store
from redraft.unique.queries import Entry, Filed, file_text

_QUOTED = 300


def is_held_unique(record: Record) -> bool:
    """Whether the check has scored any of a row's drafts."""
    return any(f'{UNIQUE}":' in attempt for attempt in record.stored.attempts)


async def unique_mark(store: Store, record: Record, gate: Scorer, draft: Any) -> Mark:
    """The gate's mark for a draft of a session that is running. One outside a batch has no others."""
    assert gate.unique
    try:
        twin = await _twin(store, record, gate.name, gate.unique, draft) if record.batch else None
    except Unavailable as error:
        raise Outage(str(error)) from None
    if twin is None:
        return Mark(gate.name, Score(1))
    return Mark(gate.name, gate.unique.against(clip(twin, _QUOTED)))


async def remember(store: Store, record: Record, gates: Iterable[Scorer]) -> None:
    """File a text that a person has passed, whatever else is like it."""
    for gate in gates:
        if gate.unique and record.batch:
            entry = _entry(record, gate.name, gate.unique, output_and_score(record)[0])
            await store.sql.write(file_text, entry, (), insist=True)


async def _twin(
    store: Store, record: Record, name: str, rule: Uniqueness, draft: Any
) -> str | None:
    entry = _entry(record, name, rule, draft)
    alike: Sequence[Filed] = ()
    while alike := await store.sql.write(file_text, entry, [e.id for e in alike], insist=False):
        others = await store.sessions.read_many(
            [*{each.session_id for each in alike}], previous=False
        )
        for other in filter(_has_passed, readable(others)):
            text = rule.text_of(output_and_score(other)[0])
            if are_too_alike(entry.shingles, shingles_of(text), rule.limit):
                return text
        # To wait here for the other's verdict could deadlock, since it may be waiting for this one's.
        if {each.token for each in alike} & {_token_of(each) for each in others} - {""}:
            why = "Another row is being scored with much the same text."
            raise RetryLater(why, random.uniform(0.1, 0.5))
    return None


def _has_passed(record: Record) -> bool:
    """A person's text also counts while a rerun scores it again."""
    is_approved = record.rescore and record.decision in ("approve", "edit")
    return not record.retired and bool(record.status is Status.PASSED or is_approved)


def _entry(record: Record, name: str, rule: Uniqueness, draft: Any) -> Entry:
    scope = digest(f"{record.batch}/{record.stage}/{name}", 8)
    shingles = shingles_of(rule.text_of(draft))
    buckets = buckets_of(shingles, rule.limit, scope)
    return Entry(record.id, scope, _token_of(record), shingles, buckets, rule.limit)


def _token_of(record: Record) -> str:
    return record.stored.fields.get("token", "")
