"""A row of input, and a table that rows come from."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, slots=True)
class Row:
    """One input with where it came from. A row with an `error` is recorded as failed."""

    input: Any
    key: str | None = None
    origin: str | None = None
    error: str | None = None
    identity: Any = None
    """The input as release 1.0 read it, if that differs.

    The fingerprint is taken of this, so that reading a file better pays for no finished row again.
    """


class Table(ABC):
    """Rows that come from a file."""

    name: str
    """The batch's default name: the file's absolute path, or a hash of what came by a pipe."""
    path: str | None
    columns: dict[str, str]
    """Each field with its header as written. Complete once the rows have been read."""
    all_text: bool = False
    """Its cells are text, as a spreadsheet's are. It is known once a row has been read."""
    templated: frozenset[str] = frozenset()
    """The fields that a template reads or writes."""

    @abstractmethod
    def __iter__(self) -> Iterator[Row]: ...
