"""A job file in place of a job. It stands for `generate`, with its prompt, checks and policy."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

from pydantic import BaseModel

from redraft.errors import InvalidInput
from redraft.jobs.job_file import read_job_file
from redraft.session.policy import Overrides, check_overrides, overlaid
from redraft.tables.rows import Table

if TYPE_CHECKING:
    from redraft.jobs.job import Job


def for_rows(
    path: Any, rows: Any, policy: Overrides | None
) -> tuple[Job[Any, Any], Table, Overrides]:
    """The job, the rows and the policy to submit. `rows` is a file's path, a frame or some dicts."""
    from redraft.builtin.jobs import BUILT_IN

    if isinstance(rows, Table | Mapping | bytes) or not isinstance(rows, Iterable | os.PathLike):
        raise InvalidInput(
            "With a job file, give the rows as a file's path, a frame or a list of dicts."
        )
    file = read_job_file(path)
    return BUILT_IN["generate"], file.rows(rows), overlaid(file.policy, check_overrides(policy))


def for_input(path: Any, input: Any, policy: Overrides | None) -> tuple[str, Any, Overrides]:
    """The same for one input, which is a dict or a model."""
    file = read_job_file(path)
    if isinstance(input, BaseModel):
        input = input.model_dump(mode="json")
    row = file.row(dict(input) if hasattr(input, "keys") else input)  # a frame's row too
    if row.error:
        raise InvalidInput(f"The input does not fit {path}: {row.error}")
    return "generate", row.input, overlaid(file.policy, check_overrides(policy))
