"""A batch's results as a table, a pandas frame or Parquet: the input's columns, and the result's."""

from __future__ import annotations

import json
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import IO, Any, Protocol

from redraft.core.errors import import_extra
from redraft.core.fleet import PIPELINE_JOB
from redraft.core.progress import last_decision
from redraft.core.result import Result, why_not_passed
from redraft.core.text import as_object, as_text, column_name
from redraft.files.export_cells import RESULT_COLUMNS

OWN_COLUMNS = (*RESULT_COLUMNS, "feedback")
_OF_PEOPLE = ("decision", "reviewer", "note")
_OF_DRAFTS = ("stage", "outdated", "outdated_output", "unscored_draft", "unusable_draft")
_OF_A_SAMPLE = ("sampled", "made_with")
_MOST_FIELDS = 200


class BatchInput(Protocol):
    """What an export needs to know of its batch, as `BatchStatus` has it."""

    @property
    def source(self) -> str | None:
        """The file that its rows came from."""

    @property
    def columns(self) -> dict[str, str]:
        """Each input field, with its header."""


def result_table(
    results: Iterable[Result], batch: BatchInput, *, flat: bool = True
) -> Iterator[list[Any]]:
    """The header, and then a list of cells for each result. If `flat`, each is a number or text.

    Any row may bring a new field, so the rows wait in a file until the header is known.
    """
    columns = batch.columns or {"": "input"}
    fields: dict[str, None] = {}
    used: set[str] = set()
    with tempfile.TemporaryFile("w+", encoding="utf-8") as rows:
        for result in results:
            given = result.input
            if not (batch.columns and isinstance(given, dict)):
                given = {"": given}
            cells = [*(given.get(column) for column in columns), *_own_cells(result)]
            split = _by_stage if result.job == PIPELINE_JOB else _fields_of
            parts = split(result.output)
            if len(fields) < _MOST_FIELDS:
                fields |= dict.fromkeys(parts)
            optional = _optional_cells(result)
            used.update(optional)
            rows.write(json.dumps([cells, parts, optional]) + "\n")
        if "decision" in used:
            used.update(_OF_PEOPLE)
        names = [*fields][:_MOST_FIELDS]
        extras = [name for name in (*_OF_PEOPLE, *_OF_DRAFTS) if name in used]
        if "sampled" in used:
            extras += _OF_A_SAMPLE
        yield _header([*columns.values()], [*OWN_COLUMNS, *names, *extras])
        rows.seek(0)
        for cells, parts, optional in map(json.loads, rows):
            cells += [_as_lines(parts.get(name)) if flat else parts.get(name) for name in names]
            cells += map(optional.get, extras)
            yield [*map(as_cell, cells)] if flat else cells


def as_cell(value: Any) -> Any:
    """A JSON value as a number, a text or None."""
    return as_text(value) if isinstance(value, dict | list | bool) else value


def _header(given: list[str], own: list[str]) -> list[str]:
    """A name that is taken already gets a prefix."""
    taken = {*map(column_name, given)}
    for name in own:
        while column_name(name) in taken:
            name = f"redraft_{name}"
        taken.add(column_name(name))
        given.append(name)
    return given


def _own_cells(result: Result) -> list[Any]:
    return [
        result.output,
        result.status.value,
        result.reason.value if result.reason else None,
        result.score,
        result.attempt_count,
        None if result.usage.unpriced_calls else result.usage.cost,
        result.error,
        result.session_id,
        why_not_passed(result),
    ]


def _optional_cells(result: Result) -> dict[str, Any]:
    """Its cells in the columns that a table has only if some row fills them."""
    cells = {name: getattr(result, name) for name in (*_OF_DRAFTS, *_OF_A_SAMPLE)}
    if last := last_decision(result):
        cells.update(decision=result.decision or last.kind, reviewer=last.by, note=last.note)
    return {name: cell for name, cell in cells.items() if cell is not None and cell is not False}


def _fields_of(output: Any) -> dict[str, Any]:
    """The fields of a draft that is an object, or the text of one."""
    draft = as_object(output) if isinstance(output, str) and output.startswith("{") else output
    return draft if isinstance(draft, dict) else {}


def _by_stage(output: Any) -> dict[str, Any]:
    """A pipeline's output, with a column such as "en.title" for each field of a stage that has fields."""
    columns: dict[str, Any] = {}
    for stage, draft in (output or {}).items():
        if "/" not in stage:  # else it is an item's, from before a change
            fields = {f"{stage}.{name}": value for name, value in _fields_of(draft).items()}
            columns |= fields or {stage: draft}
    return columns


def _as_lines(value: Any) -> Any:
    """A list of lines as one text, and any other value as it is."""
    is_lines = isinstance(value, list) and all(
        isinstance(each, str) and "\n" not in each for each in value
    )
    return "\n".join(value) if is_lines else value


def pandas_frame(results: Iterable[Result], batch: BatchInput) -> Any:
    """The results as a `DataFrame`."""
    pandas = import_extra("pandas", "data")

    def series(cells: Sequence[Any]) -> Any:
        # By itself, pandas makes floats of integers with a gap, and so changes a long id.
        has_gaps = {*map(type, cells)} == {int, type(None)}
        with suppress(OverflowError, TypeError):
            return pandas.Series(cells, dtype="Int64" if has_gaps else None)
        return pandas.Series(cells, dtype=object)

    return pandas.DataFrame(
        {name: series(cells) for name, cells in _columns(results, batch).items()}
    )


def write_parquet(results: Iterable[Result], batch: BatchInput, file: IO[bytes]) -> int:
    """Write the results, and give the row count. A column of mixed types is written as text."""
    arrow = import_extra("pyarrow", "data")
    parquet = import_extra("pyarrow.parquet", "data")

    def array(cells: Sequence[Any]) -> Any:
        with suppress(arrow.ArrowException, OverflowError, TypeError):
            made = arrow.array(cells)
            # Among floats, Arrow would make 1.0 of True.
            is_same = _truth_values(cells) == _truth_values(made.to_pylist())
            if is_same and made.null_count < len(made) and "struct<>" not in str(made.type):
                return made
        return arrow.array([None if cell is None else as_text(cell) for cell in cells], "string")

    table = arrow.table({name: array(cells) for name, cells in _columns(results, batch).items()})
    parquet.write_table(table, file)
    return len(table)


def _truth_values(value: Any) -> int:
    if isinstance(value, dict):
        value = [*value.values()]
    if isinstance(value, list):
        return sum(map(_truth_values, value))
    return int(isinstance(value, bool))


def _columns(results: Iterable[Result], batch: BatchInput) -> dict[str, list[Any]]:
    header, *rows = result_table(results, batch, flat=False)
    return {name: [row[place] for row in rows] for place, name in enumerate(header)}
