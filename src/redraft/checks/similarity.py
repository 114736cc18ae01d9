"""How alike two texts are, and the MinHash buckets in which texts that are alike meet."""

from __future__ import annotations

import zlib
from collections.abc import Set
from functools import cache
from itertools import pairwise

from redraft.checks.prose import words_of
from redraft.core.job_spec import hash_number

BANDS = 24
_RECALL, _WIDEST_BAND = 0.999, 16


def shingles_of(text: str) -> frozenset[int]:
    """A hash of each word, and of each pair of neighbouring words."""
    words = words_of(text) or [text.strip()]
    parts = [*words, *map(" ".join, pairwise(words))]
    return frozenset(zlib.crc32(each.encode(errors="replace")) for each in parts)


def similarity(one: Set[int], other: Set[int]) -> float:
    """The Jaccard similarity of two texts' shingles."""
    return len(one & other) / len(one | other)


def are_too_alike(one: Set[int], other: Set[int], limit: float) -> bool:
    """The same words in the same order are too alike under any limit."""
    return one == other or similarity(one, other) > limit


def buckets_of(shingles: Set[int], limit: float, scope: str) -> list[int]:
    """One for each band of the signature. Texts at the limit share one of them 999 times in 1,000."""
    from rensa import RMinHash

    width = _band_width(limit)
    minhash = RMinHash(BANDS * width, 1)
    minhash.update([str(each) for each in shingles])
    signature = minhash.digest()
    starts = range(0, len(signature), width)
    return [hash_number(scope, str(at), str(signature[at : at + width])) for at in starts]


@cache
def hashing_id() -> str:
    """Changes if an upgrade of the library changes its hashes, so that a rerun files the texts anew."""
    return str(buckets_of(shingles_of("a text to probe it with"), 0.8, "")[0])


def _band_width(limit: float) -> int:
    widths = range(1, _WIDEST_BAND + 1)
    return max((n for n in widths if 1 - (1 - limit**n) ** BANDS >= _RECALL), default=1)
