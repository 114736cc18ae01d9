"""What a round remembers of its earlier feedback, so that a retry does not repeat an old fault."""

import re
from collections.abc import Iterable

from redraft.session.limits import clip

MOST_CHARACTERS = 2000
_LONGEST_LINE = 400
_MEASURE = re.compile(r"; that was \d+\.$")


def remembered(faults: Iterable[str], *feedback: str | None) -> tuple[str, ...]:
    """The faults with each line of more feedback. When there is no room, the oldest go."""
    newest: list[str] = []
    room = MOST_CHARACTERS
    for line in reversed([*faults, *(line for text in feedback for line in _lines(text))]):
        if line not in newest:
            if (room := room - len(line) - 1) < 0:
                break
            newest.append(line)
    return tuple(reversed(newest))


def not_in(feedback: Iterable[str | None], faults: Iterable[str]) -> list[str]:
    """The faults that this feedback does not already name."""
    said = {line for text in feedback for line in _lines(text)}
    return [fault for fault in faults if fault not in said]


def _lines(feedback: str | None) -> list[str]:
    """A count that was measured on one draft says nothing of the next, so it is left out."""
    lines = (_MEASURE.sub(".", line.strip()) for line in (feedback or "").splitlines())
    return [clip(line, _LONGEST_LINE) for line in lines if line]
