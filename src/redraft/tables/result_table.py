"""A batch's results as a table: the input's columns, the result's, and each field of the drafts."""

from __future__ import annotations

import json
import tempfile
from collections.abc import Iterable, Iterator
from typing import Any

from redraft.session.batch import BatchStatus
from redraft.session.columns import column_name
from redraft.session.inbox import why_not_passed
from redraft.session.progress import last_decision
from redraft.session.result import Result
from redraft.session.text import as_object, as_text
from redraft.tables.export_cells import RESULT_COLUMNS

OWN_COLUMNS = (*RESULT_COLUMNS, "feedback")
_OF_PEOPLE = ("decision", "reviewer", "note")
_OF_DRAFTS = ("outdated", "outdated_output", "unscored_draft", "unusable_draft")
_MOST_FIELDS = 200


def result_table(
    results: Iterable[Result], batch: BatchStatus, *, flat: bool = True
) -> Iterator[list[Any]]:
    """The header, and then a list of cells for each result. If `flat`, each is a number or text.

    Any row may bring a new field, so the rows wait in a file until the header is known.
    """
    columns = batch.columns or {"": "input"}
    fields: dict[str, None] = {}
    used: set[str] = set()
    with tempfile.TemporaryFile("w+", encoding="utf-8") as rows:
        for result in results:
            given = (
                result.input
                if batch.columns and isinstance(result.input, dict)
                else {"": result.input}
            )
            cells = [*(given.get(column) for column in columns), *_own_cells(result)]
            rare = _of_people(result) | {name: getattr(result, name) for name in _OF_DRAFTS}
            drafts = {
                name: cell for name, cell in rare.items() if cell is not None and cell is not False
            }
            parts = _fields_of(result.output)
            fields |= dict.fromkeys(parts if len(fields) < _MOST_FIELDS else ())
            used |= {*drafts, *(_OF_PEOPLE if "decision" in drafts else ())}
            rows.write(json.dumps([cells, parts, drafts]) + "\n")
        names, extras = (
            [*fields][:_MOST_FIELDS],
            [name for name in (*_OF_PEOPLE, *_OF_DRAFTS) if name in used],
        )
        yield _header([*columns.values()], [*OWN_COLUMNS, *names, *extras])
        rows.seek(0)
        for cells, parts, drafts in map(json.loads, rows):
            cells += [_as_lines(parts.get(name)) if flat else parts.get(name) for name in names]
            cells += map(drafts.get, extras)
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
        result.reason and result.reason.value,
        result.score,
        len(result.attempts),
        None if result.usage.unpriced_calls else result.usage.cost,
        result.error,
        result.session_id,
        why_not_passed(result),
    ]


def _of_people(result: Result) -> dict[str, Any]:
    last = last_decision(result)
    cells = (result.decision or last.kind, last.by, last.note) if last else ()
    return dict(zip(_OF_PEOPLE, cells, strict=False))


def _fields_of(output: Any) -> dict[str, Any]:
    """The fields of a draft that is an object, or the text of one."""
    draft = as_object(output) if isinstance(output, str) and output.startswith("{") else output
    return draft if isinstance(draft, dict) else {}


def _as_lines(value: Any) -> Any:
    """A list of lines as one text, and any other value as it is."""
    is_lines = isinstance(value, list) and all(
        isinstance(each, str) and "\n" not in each for each in value
    )
    return "\n".join(value) if is_lines else value
