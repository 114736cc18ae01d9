"""An uploaded file: how it reads, and how it is to be run."""

from __future__ import annotations

import re
from typing import Any, Literal

from pydantic import Field

from redraft.core.validation import Frozen, Replaceable

MOST_ROWS = 100_000


class Setup(Replaceable):
    """All that a command would be given, besides the file's content."""

    filename: str
    reading: dict[str, str] = Field(default_factory=dict)
    """Any of `sheet`, `delimiter` and `encoding`."""
    job: str | None = None
    """The text of its job file. None until one has been written."""
    name: str = ""
    key: str = ""
    tenant: str = ""
    budget: float | None = None
    missing: Literal["retire", "retire_all", "keep"] = "retire"
    """What becomes of the batch's rows that this file lacks. Only `retire_all` lets most of them go."""


class Preview(Frozen):
    """A file as it was read, or the `problem` that it could not be read for."""

    columns: dict[str, str] = Field(default_factory=dict)
    first_rows: list[dict[str, Any]] = Field(default_factory=list)
    rows: int = 0
    notes: list[str] = Field(default_factory=list)
    problem: str | None = None

    @property
    def nameable_headers(self) -> list[str]:
        """Those that a placeholder can stand for: not a blank one, or one with braces."""
        unfit = re.compile(r"[{}]|^(column \d+)?$")
        return [header for header in self.columns.values() if not unfit.search(header)]


class Upload(Frozen):
    """A stored upload, without its content."""

    id: str
    batch_id: str | None
    setup: Setup
    preview: Preview | None
    """None once its content has gone, with a purged row or for a newer file."""
