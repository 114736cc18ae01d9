"""Tells a person's edit of a cell from what a spreadsheet does to it by opening and saving it."""

from __future__ import annotations

import math
import re
from typing import Any

from redraft.errors import InvalidInput
from redraft.session.fields import Field
from redraft.session.text import unix_lines
from redraft.tables.export_cells import XLSX_CELL, inert

_DATE_OR_TIME = re.compile(
    r"(?=.*9)([9 .,:/T-]|[AP]M|(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]{0,6}){1,30}",
    re.IGNORECASE,
)
_TOO_LONG = "[This is too long for a cell. Read it in the console, or with redraft show.]"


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
    in_short = re.fullmatch(r"-?\d\.?\d*E[+-]\d+", cell) and math.isclose(
        float(cell), number, rel_tol=1e-2
    )
    return cell in forms or bool(in_short)


def _number(text: str) -> float | None:
    """What a sheet takes a text for, such as "1,234", "50%", "$5" or an accountant's "(5)"."""
    digits = re.sub(r"^\((.*)\)$", r"-\1", text).strip("$€£% ").replace(",", "")
    try:
        return float(digits) / (100 if text.endswith("%") else 1)
    except ValueError:
        return None
