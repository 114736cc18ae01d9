"""A grid of text cells: what CSV files and workbooks both become before a header is found."""

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple


class GridRow(NamedTuple):
    """One row of cells. `origin` says where it stands in its file, such as "line 7"."""

    origin: str
    cells: list[str]
    error: str | None = None


def commonest(widths: Iterable[int]) -> int:
    """The width that occurs most often. Of two that are equally common, the greater."""
    return max(Counter(widths).items(), key=lambda each: each[::-1])[0]
