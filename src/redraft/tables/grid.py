"""A grid of text cells: what CSV files and workbooks both become before a header is found."""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import NamedTuple


class Cell(NamedTuple):
    """A cell that means more than the text which its file stores for it."""

    shown: str
    value: str
    """What a field that is not text gets: 0.25 where the sheet shows 25%."""
    fault: str | None = None
    """Why it cannot be used, as the end of a sentence about it."""


class GridRow(NamedTuple):
    """One row of cells. `origin` says where it stands in its file, such as "line 7"."""

    origin: str
    cells: list[str]
    """As they are stored, with no format and no merging."""
    error: str | None = None
    richer: Mapping[int, Cell] = {}
    """By their positions, the cells that mean more than that."""


def commonest(widths: Iterable[int]) -> int:
    """The width that occurs most often. Of two that are equally common, the greater."""
    return max(Counter(widths).items(), key=lambda each: each[::-1])[0]
