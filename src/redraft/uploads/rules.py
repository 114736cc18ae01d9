"""What an upload may be: a table of a bounded size, and a job file that names nothing on the server."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from redraft.checks.spec import CHECK_COLUMNS
from redraft.core.errors import InvalidInput
from redraft.core.images import PROMPT_IMAGES
from redraft.core.text import as_text, loose_name
from redraft.core.validation import clip, well_formed
from redraft.files.read import SentFile, read_rows
from redraft.jobs.job_file import JobFile, job_file_of
from redraft.uploads.models import MOST_ROWS, Preview

_ROWS_SHOWN, _LONGEST_CELL, _MOST_NOTES = 5, 300, 5
_MOST_CHARACTERS = 200_000_000


def preview_of(file: SentFile, reading: Mapping[str, Any]) -> Preview:
    """Read the whole file once. A workbook is packed, so its size says little of its text."""
    first_rows: list[dict[str, Any]] = []
    bad: list[str] = []
    rows = characters = 0
    try:
        if file.content.startswith(b"PAR1") or file.name.lower().endswith(".parquet"):
            raise InvalidInput(
                "A Parquet file cannot be uploaded. Save it as CSV or as a workbook."
            )
        table = read_rows(file, **reading)
        for row in table:
            rows += 1
            characters += len(as_text(row.input))
            if rows > MOST_ROWS or characters > _MOST_CHARACTERS:
                raise InvalidInput(
                    f"An upload may have {MOST_ROWS:,} rows and {_MOST_CHARACTERS:,} characters, "
                    f"and {file.name} has more. Split it."
                )
            if row.error and len(bad) < _MOST_NOTES:
                bad.append(well_formed(f"{row.origin} cannot be used: {row.error}"))
            elif isinstance(row.input, dict) and len(first_rows) < _ROWS_SHOWN and not row.error:
                first_rows.append({_shown(name): _shown(cell) for name, cell in row.input.items()})
    except InvalidInput as error:
        return Preview(problem=well_formed(str(error)))
    columns = {_shown(name): _shown(header) for name, header in table.columns.items()}
    notes = [*table.notes, *bad]
    for name, header in columns.items():
        if loose_name(name) in map(loose_name, CHECK_COLUMNS):
            notes.append(
                f"The column '{header}' is a check: each row's text is held to its cell. "
                "If it is only data, rename it."
            )
    return Preview(columns=columns, first_rows=first_rows, rows=rows, notes=notes)


def _shown(cell: Any) -> str:
    return well_formed(clip(as_text(cell), _LONGEST_CELL))


def allowed_job(keys: Mapping[str, Any], models: Sequence[str]) -> JobFile:
    """The job file with these keys. Raises `InvalidInput` if it names a file, code, or another model."""
    file = job_file_of(keys, None)
    for stage in file.stages:
        if stage.job != "generate":
            raise InvalidInput(
                f"The stage '{stage.name}' names the job '{stage.job}', but an upload can only use prompts."
            )
    if file.images or any(PROMPT_IMAGES in each.fields for each in file.stages):
        raise InvalidInput(
            "An upload cannot name images, since those are paths or URLs on the server."
        )
    for _, policy in file.policies("generate"):
        for model in (*policy.get("models", ()), *policy.get("fallback", ())):
            if model not in models:
                offered = ", ".join(models) or "none"
                raise InvalidInput(
                    f"The model {model!r} is not offered here. These are: {offered}."
                )
    return file
