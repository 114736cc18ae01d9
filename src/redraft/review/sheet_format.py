"""The inbox as a table for a reviewer, and its rows as they come back from a spreadsheet."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from redraft.checks.fields import Field, Fields
from redraft.checks.spec import EXTRA_CHECKS
from redraft.core.errors import InvalidInput
from redraft.core.result import Result
from redraft.core.text import as_text, column_name, unix_lines
from redraft.core.validation import clip
from redraft.files.export import TABLES, SheetStyle, check_target, write_table
from redraft.files.export_cells import XLSX_CELL, inert
from redraft.files.read import read_rows
from redraft.files.result_table import as_cell
from redraft.files.rows import Row
from redraft.review.inbox import after_retry, draft_under_review, why_it_waits

_SHEET = "review"
_OWN = ("why", "new_draft", "decision", "note", "score", "key", "job", "session_id", "revision")
_CHOICES = ("approve", "retry", "reject", "overrule")

_DATE_OR_TIME = re.compile(
    r"(?=.*9)([9 .,:/T-]|[AP]M|(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]{0,6}){1,30}",
    re.IGNORECASE,
)
_TOO_LONG = "[This is too long for a cell. Read it in the console, or with redraft show.]"


class SheetRow(NamedTuple):
    """One row of a sheet that has come back, with its cells by column."""

    origin: str
    cells: Mapping[str, str]
    error: str | None = None
    faults: Mapping[str, str] = {}
    """Why each of some columns cannot be read."""

    def text(self, column: str) -> str:
        """A cell, without the white space around it."""
        return self.cells.get(column, "").strip()


def fields_of(result: Result, schema: Mapping[str, Any]) -> Fields:
    """What a reviewer fills in: the answer to the question, or else the draft."""
    if result.question:
        return Fields(result.question.json_schema)
    return Fields(schema, draft_under_review(result))


def write_sheet(rows: Sequence[tuple[Result, Fields]], path: Path) -> None:
    """Write a row for each session: its input, its draft by field, and empty cells to decide in."""
    check_target(path, None, TABLES)
    drafts = [dict(zip(_columns(fields), fields, strict=True)) for _, fields in rows]
    edited = [*dict.fromkeys(name for each in drafts for name in each)] or ["output"]
    inputs = [_input_cells(result, {*_OWN, "output", *edited}) for result, _ in rows]
    own = [name for name in _OWN if name != "new_draft" or any(_new_draft(r) for r, _ in rows)]
    header = [*dict.fromkeys(name for each in inputs for name in each), *edited, *own]

    def table() -> Iterator[list[Any]]:
        yield header
        for (result, _), given, draft in zip(rows, inputs, drafts, strict=True):
            cells = given | {name: field.text for name, field in draft.items()} | _own_cells(result)
            yield [fitting(as_cell(cells.get(name))) for name in header]

    wide = [header.index(name) for name in (*edited, "why", "new_draft", "note") if name in header]
    write_table(table(), path, SheetStyle(_SHEET, wide, {header.index("decision"): _CHOICES}))


def read_sheet(
    path: Any, sheet: str | None = None, delimiter: str | None = None, encoding: str | None = None
) -> tuple[list[SheetRow], list[str]]:
    """The rows of a sheet, however it was saved, and the notes on reading it.

    A workbook may have gained other sheets.
    """
    table = read_rows(
        path,
        require=("session_id", "revision", "decision"),
        sheet=sheet,
        usual_sheet=_SHEET,
        delimiter=delimiter,
        encoding=encoding,
    )
    return [_sheet_row(row, table.repeated) for row in table], [*table.notes]


def _sheet_row(row: Row, repeated: Mapping[str, str]) -> SheetRow:
    if not isinstance(row.input, dict):
        return SheetRow(row.origin or "", {}, row.error or "it is no row of a sheet.")
    # A format that a sheet has put on a cell is no edit of it.
    given = {**row.input, **(row.values or {})}
    cells = {column_name(name): as_text(cell) for name, cell in given.items()}
    return SheetRow(row.origin or "", cells, row.error, {**repeated, **(row.faults or {})})


def typed_texts(row: SheetRow, fields: Fields) -> list[str]:
    """Each field's text. What a spreadsheet does to a cell by itself is not taken for an edit."""
    for name in (*_columns(fields), "note"):
        if name in row.faults:
            raise InvalidInput(row.faults[name])
    return [
        as_meant(row.cells[name], field) if name in row.cells else field.text
        for name, field in zip(_columns(fields), fields, strict=True)
    ]


def texts_as_they_stand(row: SheetRow, fields: Fields) -> list[str]:
    """Each field's cell, whatever the sheet may have done to it."""
    columns = zip(_columns(fields), fields, strict=True)
    return [row.cells.get(name, field.text) for name, field in columns]


def check_belongs(row: SheetRow, result: Result, fields: Fields) -> None:
    """Raises `InvalidInput` unless the row's key and input are those of its session."""
    advice = "If only some columns were sorted, take the sort back or start from a new sheet."
    if "key" in row.cells and not is_as_written(row.cells["key"], result.key or ""):
        raise InvalidInput(
            f"Its key is {row.text('key')!r}, but its session_id is that of {result.key!r}. {advice}"
        )
    for column, cell in _input_columns(row, result, fields).items():
        given = as_text(as_cell(cell))
        if column not in row.faults and not is_as_written(row.cells[column], given):
            raise InvalidInput(
                f"Its {column!r} is {clip(row.text(column), 60)!r}, but the draft was written for "
                f"{clip(given, 60)!r}. A sheet cannot change the input: do that in the input file. "
                f"{advice}"
            )


def check_has_columns(row: SheetRow, result: Result, fields: Fields) -> None:
    """Raises `InvalidInput` if a column for the reviewer's text seems to have been renamed."""
    own = [*_columns(fields), "note"]
    known = {*_OWN, *own, "output", *_input_columns(row, result, fields)}
    missing = [name for name in own if name not in row.cells]
    others = [name for name in row.cells if name not in known and row.text(name)]
    if missing and others and not (fields[0].path and row.text("output")):
        raise InvalidInput(
            f"The sheet has no column {missing[0]!r}, so what is in {others[0]!r} would be lost. "
            "Give the column its name back."
        )


def typed_new_draft(row: SheetRow, result: Result) -> Any:
    """What stands under `new_draft`, if a person has changed that."""
    cell, given = row.cells.get("new_draft", ""), _new_draft(result)
    if not cell.strip():
        return None
    text = as_meant(cell, Field((), "text", as_text(given)))
    return None if text == as_text(given) else text


def has_text_in(row: SheetRow, fields: Fields) -> bool:
    """Whether anything stands in the columns of these fields."""
    return any(map(row.text, ["output", *_columns(fields)]))


def _columns(fields: Fields) -> list[str]:
    """A column for each field. Its name depends on no other row, so it can be told again later."""
    names: list[str] = []
    for field in fields:
        name = column_name(field.name) if field.path else "output"
        is_taken = name in (*_OWN, "output", "") or name.startswith(("input", "output"))
        if field.path and is_taken:
            name = f"output_{name}"
        while name in names:
            name += "_2"
        names.append(name)
    return names


def _input_cells(result: Result, taken: set[str]) -> dict[str, Any]:
    given = result.input if isinstance(result.input, dict) else {"input": result.input}
    cells = {}
    for field, cell in given.items():
        if field == EXTRA_CHECKS:  # JSON, which `why` puts in words
            continue
        name = column_name(field)
        while name in taken or name in cells or not name:
            name = f"input_{name}"
        cells[name] = cell
    if result.plan and not result.plan.finished:
        cells["input_step"] = result.plan.current.text
    return cells


def _input_columns(row: SheetRow, result: Result, fields: Fields) -> dict[str, Any]:
    """The input's cells that the row still has. Another row's field may have taken a cell's name."""
    cells = _input_cells(result, {*_OWN, "output", *_columns(fields)})
    found = {}
    for name, cell in cells.items():
        while f"input_{name}" in row.cells and f"input_{name}" not in cells:
            name = f"input_{name}"
        if name in row.cells:
            found[name] = cell
    return found


def _own_cells(result: Result) -> dict[str, Any]:
    why = why_it_waits(result)
    if result.audit and not why:
        why = "A random sample, for an audit."
    if result.question:
        for field in Fields(result.question.json_schema):
            if field.hint:
                why = f"{why}\n{field.name or 'output'}: {field.hint}"
    return {
        "why": why,
        "new_draft": _new_draft(result),
        "score": result.score,
        "key": result.key,
        "job": f"stage {result.stage}" if result.stage else result.job,
        "session_id": result.session_id,
        "revision": result.revision,
    }


def _new_draft(result: Result) -> Any:
    new = after_retry(result)
    return new.draft if new and new.number != result.best_attempt else None


def fitting(cell: Any) -> Any:
    """The cell or, if no sheet can hold it, a notice that `as_meant` reads as no change."""
    is_long = isinstance(cell, str) and len(cell.encode("utf-16-le")) // 2 >= XLSX_CELL
    return _TOO_LONG if is_long else cell


def as_meant(cell: str, field: Field) -> str:
    """A field's text from its cell. Raises `InvalidInput` where the sheet may have spoilt it."""
    given = unix_lines(field.text)
    if cell.startswith("'") and (inert(cell[1:]) == cell or inert(given) != given):
        cell = cell[1:]  # the mark that kept it from being run as a formula
    lossy = given.encode("cp1252", "replace").decode("cp1252")
    if _same(cell, given) or _same(cell, lossy) or cell.strip() == _TOO_LONG:
        return field.text
    where = f"The field {field.name!r}" if field.path else "The draft"
    if _TOO_LONG in cell:
        raise InvalidInput(f"{where} is too long for a cell, so it cannot be edited in a sheet.")
    if re.fullmatch(r"#[A-Z/0!?]{3,}|Err:\d+", cell.strip()):
        raise InvalidInput(f"{where} has become {cell.strip()}: the sheet took it for a formula.")
    # An edit of a date keeps its form, and a sheet that takes text for one does not.
    forms = {re.sub(r"\d+", "9", each.strip()) for each in (cell, given)}
    if len(forms) > 1 and _number(given) is None and all(map(_DATE_OR_TIME.fullmatch, forms)):
        raise InvalidInput(
            f"{where} was {given!r} and is now {cell!r}, which a sheet may have done by itself. "
            "Review this row in a new .xlsx sheet, or in the console."
        )
    lost = {char for char, kept in zip(given, lossy, strict=True) if char != kept}
    if lost and lost.isdisjoint(cell) and cell.count("?") > given.count("?"):
        raise InvalidInput(
            f"{where} has a '?' where it had {min(lost)!r}, because the file was not saved as "
            "UTF-8. Put those characters back, and save it as .xlsx or as CSV UTF-8."
        )
    return cell


def is_as_written(cell: str, text: str) -> bool:
    """Whether a cell that nobody should edit is still `text`, or what a sheet makes of that."""
    try:
        return as_meant(cell, Field((), "text", text)) == text
    except InvalidInput:
        return True


def _same(cell: str, given: str) -> bool:
    """A sheet trims text, drops control characters, and writes numbers and TRUE in its own way."""
    cell, given = (
        re.sub(r"[\0-\t\v-\x1f]", "", each).replace("\xa0", " ").strip() for each in (cell, given)
    )
    return (
        cell == given
        or _is_rewritten_number(cell, given)
        or (cell in ("TRUE", "FALSE") and cell == given.upper())
    )


def _is_rewritten_number(cell: str, given: str) -> bool:
    """Whether a cell is the number in `given` as a sheet writes it. `7` as `007` is a person's doing."""
    if (number := _number(given)) is None:
        return False
    plain = f"{number:.15g}"
    forms = {plain, f"{float(plain):.0f}" if number.is_integer() else plain}
    if given.endswith("%"):
        forms.add(f"{100 * number:.2f}%")
    if given[0] in "$€£":
        forms.add(f"{given[0]}{number:.2f}")
    cell = cell.replace(",", ".")
    if cell in forms:
        return True
    is_scientific = bool(re.fullmatch(r"-?\d\.?\d*E[+-]\d+", cell))
    return is_scientific and math.isclose(float(cell), number, rel_tol=1e-2)


def _number(text: str) -> float | None:
    """What a sheet takes a text for, such as "1,234", "50%", "$5" or an accountant's "(5)"."""
    digits = re.sub(r"^\((.*)\)$", r"-\1", text).strip("$€£% ").replace(",", "")
    try:
        return float(digits) / (100 if text.endswith("%") else 1)
    except ValueError:
        return None
