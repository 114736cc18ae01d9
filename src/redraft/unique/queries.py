"""The index of the texts that have passed, or are about to. It has hashes of their words, and no text."""

from __future__ import annotations

import base64
import struct
import time
from collections import Counter
from collections.abc import Collection, Sequence
from typing import NamedTuple

from sqlalchemy import Connection, bindparam, delete, func, select

from redraft.checks.similarity import are_too_alike
from redraft.storage.sql.database import insert
from redraft.storage.sql.tables import deployment, unique_buckets, unique_texts

_BUCKET_SIZE = 16
"""Texts that share boilerplate crowd some buckets. A full one takes no more, which bounds each search."""
_LOCK = select(deployment.c.id).with_for_update()
_IN_BUCKETS = select(unique_buckets).where(
    unique_buckets.c.bucket.in_(bindparam("buckets", expanding=True))
)
_TEXTS = select(unique_texts).where(unique_texts.c.id.in_(bindparam("ids", expanding=True)))
_OUTDATED = select(unique_texts.c.id).where(
    unique_texts.c.session_id == bindparam("session_id"),
    unique_texts.c.scope == bindparam("scope"),
    unique_texts.c.token != bindparam("token"),
)
_LAST = select(func.max(unique_texts.c.id))


class Entry(NamedTuple):
    """A text to file. `token` is the lease of the run that files it."""

    session_id: str
    scope: str
    token: str
    shingles: frozenset[int]
    buckets: Sequence[int]
    limit: float


class Filed(NamedTuple):
    """A text in the index. Its row may since have failed, or been given another."""

    id: int
    session_id: str
    token: str


def file_text(db: Connection, entry: Entry, void: Collection[int], *, insist: bool) -> list[Filed]:
    """The other rows' texts that are too like this one. If there are none, or with `insist`, it is filed.

    Those with the ids in `void` are dropped first.
    """
    db.execute(_LOCK)  # of two alike texts at once, the second must see the first
    own = {name: getattr(entry, name) for name in ("session_id", "scope", "token")}
    if dropped := [*void, *db.scalars(_OUTDATED, own)]:
        db.execute(delete(unique_buckets).where(unique_buckets.c.text_id.in_(dropped)))
        db.execute(delete(unique_texts).where(unique_texts.c.id.in_(dropped)))
    neighbours = db.execute(_IN_BUCKETS, {"buckets": entry.buckets}).all()
    alike = []
    if neighbours and not insist:
        for each in db.execute(_TEXTS, {"ids": [*{each.text_id for each in neighbours}]}):
            is_other = each.session_id != entry.session_id
            if is_other and are_too_alike(entry.shingles, _unpacked(each.shingles), entry.limit):
                alike.append(Filed(each.id, each.session_id, each.token))
    if not alike:
        id = max(time.time_ns() // 1000, (db.scalar(_LAST) or 0) + 1)
        insert(db, unique_texts, [own | {"id": id, "shingles": _packed(entry.shingles)}])
        sizes = Counter(each.bucket for each in neighbours)
        with_room = [each for each in entry.buckets if sizes[each] < _BUCKET_SIZE]
        insert(db, unique_buckets, [{"bucket": each, "text_id": id} for each in with_room])
    return alike


def _packed(shingles: Collection[int]) -> str:
    return base64.b64encode(struct.pack(f"<{len(shingles)}I", *sorted(shingles))).decode()


def _unpacked(stored: str) -> set[int]:
    packed = base64.b64decode(stored)
    return {*struct.unpack(f"<{len(packed) // 4}I", packed)}
