"""Which stored checkpoint belongs to which call, when a deploy has changed the calls' order."""

from __future__ import annotations

import itertools
from collections.abc import Container, Mapping
from typing import NamedTuple


class Call(NamedTuple):
    """What a call of `ctx` is known by: hashes of its arguments, and of its place in the code."""

    arguments: str
    site: str


def slot_for(
    call: Call, position: int, stored: Mapping[int, Call | None], taken: Container[int]
) -> int:
    """The number of the checkpoint that a call gets: one that it made before, or else a free one.

    `position` counts this pass's calls of its kind, and `taken` are their checkpoints. A stored
    checkpoint has None if release 1.0 made it, and then its position is all that is known.

    The same arguments mean the same call, wherever it now stands. So does the same place in
    unchanged code, because a prompt may hold the time or a random pick.
    """
    if position not in taken and position in stored and stored[position] in (None, call):
        return position
    # Of equal matches the earliest wins, so that calls which are alike keep their order.
    matches = [
        (made.arguments != call.arguments, made.site != call.site, slot)
        for slot, made in stored.items()
        if made
        and slot not in taken
        and (made.arguments == call.arguments or made.site == call.site)
    ]
    if matches:
        return min(matches)[-1]
    return next(
        slot for slot in itertools.count(position) if slot not in stored and slot not in taken
    )
