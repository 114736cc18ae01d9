"""A row of input, and a table that rows come from."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any

JSON_LINES = (".jsonl", ".ndjson")
LONGEST_ROW = 1 << 24
"""The most characters that a row of a text file can have. A longer one is passed over unread."""
TOO_LONG = f"it is longer than the limit of {LONGEST_ROW:,} characters."


@dataclass(frozen=True, slots=True)
class Row:
    """One input with where it came from. A row with an `error` is recorded as failed."""

    input: Any
    key: str | None = None
    origin: str | None = None
    error: str | None = None
    identity: Any = None
    """The input with its defaults as release 1.0 filled them in, if that differs.

    The fingerprint is taken of this, so that filling them in better pays for no finished row again.
    """
    values: Mapping[str, str] | None = None
    """The values behind the cells that a sheet shows otherwise, for the fields that are not text."""
    faults: Mapping[str, str] | None = None
    """What is wrong with each cell that cannot be used. It fails the row only if the job reads it."""
    unformatted: Row | None = None
    """The row with its cells as release 1.0 read them, if they differ."""

    def fault_in(self, is_used: Callable[[str], bool]) -> str | None:
        """What is wrong with the first of the used cells that has a fault."""
        faults = (self.faults or {}).items()
        return next((why for field, why in faults if is_used(field)), None)


class Table(ABC):
    """Rows that come from a file or a frame."""

    name: str
    """The batch's default name: the file's absolute path, or a hash of what came by a pipe."""
    path: str | None
    columns: dict[str, str]
    """Each field with its header as written. Complete once the rows have been read."""
    all_text: bool = False
    """Its cells are text, as a spreadsheet's are. It is known once a row has been read."""
    templated: frozenset[str] = frozenset()
    """The fields that a template reads or writes."""
    notes: Sequence[str] = ()
    """What was guessed or skipped in reading it. Complete once the rows have been read."""
    template: str = ""
    """A hash of the templates of its prompts."""
    job_file: str | None = None
    """The path of the job file that fills it in."""
    stages: Sequence[Any] = ()
    """If that file is a pipeline, its stages. Workers fill in their templates."""
    comparison: Any = None
    """If those stages are the candidates of a comparison, its `Setup`."""
    repeated: Mapping[str, str] = MappingProxyType({})
    """Each field that more than one column is named for, with the error for a job that reads it."""

    @abstractmethod
    def __iter__(self) -> Iterator[Row]: ...
