"""What is given once for all rows, a prompt and checks, and how each row fills it in."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from redraft.errors import InvalidInput
from redraft.session.checks import EXTRA_CHECKS, TERMS
from redraft.session.columns import column_name, loose_name
from redraft.session.pictures import PROMPT_IMAGES, references
from redraft.session.text import as_list, as_object
from redraft.tables.rows import Row
from redraft.tables.template import Template

# Free text may have braces of its own, so only those that name a column are filled.
_FREE_TEXT = ("rubric", "requirements", "system")


class Defaults:
    """A prompt template, and fields for every row that leaves them empty.

    The path of a picture is taken from the `folder` that the rows are in.
    """

    def __init__(self, prompt: str | None, fields: Mapping[str, Any], folder: str = "") -> None:
        self._folder = folder
        self._prompt = None if prompt is None else Template(prompt)
        self._given, self._fields = fields, _templates(fields)
        found = [
            *_each_template(self._fields),
            *([("prompt", self._prompt)] if self._prompt else []),
        ]
        self._templates = found
        self.required = {
            c for name, each in found if name not in (*_FREE_TEXT, "regex") for c in each.columns
        }
        """The placeholders that every row must be able to fill."""
        self.used = {c for _, each in found for c in each.possible_columns} | (
            {"prompt"} if self._prompt else set()
        )
        """The columns that are read or written here, and so are no checks."""
        self.has_placeholders = bool(self._prompt and self._prompt.possible_columns)
        self._columns_seen: set[str] = set()

    def applied(self, row: Row) -> Row:
        """The row with its prompt and its defaults, or with an error if it cannot have them."""
        if not self._prompt and not self._fields:
            return row
        if not isinstance(row.input, dict):
            return replace(row, error="a template or a default needs the row to be an object.")
        self._check_syntax(row.input)
        own = {loose_name(name) for name, cell in row.input.items() if cell not in (None, "")}
        fields = dict(row.input)
        try:
            for name, value in self._fields.items():
                if loose_name(name) not in own:
                    fields[name] = _filled(name, value, row.input)
                elif name == EXTRA_CHECKS and isinstance(mine := as_object(fields.get(name)), dict):
                    fields[name] = _filled(name, value, row.input) | mine
            if PROMPT_IMAGES in self._fields:
                fields[PROMPT_IMAGES] = [*map(self._located, references(fields[PROMPT_IMAGES]))]
                wanted = () if loose_name(PROMPT_IMAGES) in own else self._fields[PROMPT_IMAGES]
                blank = [each for each in wanted if each.columns and each.is_blank(row.input)]
                if blank or not fields[PROMPT_IMAGES]:
                    names = ", ".join(sorted({c for each in blank or wanted for c in each.columns}))
                    return replace(row, error=f"{names}: empty, so there is no picture to show.")
            if self._prompt:
                fields["prompt"] = self._prompt.fill(row.input)
                if self._prompt.is_blank(row.input):  # a row of totals or of units, most likely
                    names = ", ".join(sorted(self._prompt.blanks_in(row.input)))
                    return replace(row, error=f"{names}: empty, so there is nothing to ask about.")
        except KeyError as error:
            return replace(row, error=f"{error.args[0]}: the template needs this field.")
        first = {
            name: self._in_format_1(name, row.input)
            for name in (*TERMS, *_FREE_TEXT)
            if name in self._fields and loose_name(name) not in own
        }
        differs = any(fields[name] != value for name, value in first.items())
        return replace(row, input=fields, identity=fields | first if differs else None)

    def blanks_in(self, row: Row) -> dict[str, bool]:
        """For each column that the prompt uses, whether it is empty in this row."""
        if self._prompt is None or not isinstance(row.input, dict):
            return {}
        try:
            return self._prompt.blanks_in(row.input)
        except KeyError:  # `applied` says which it lacks
            return {}

    def _located(self, picture: str) -> str:
        """A worker runs in another folder, so a path is made absolute."""
        if picture.startswith("data:") or "://" in picture:
            return picture
        return os.path.abspath(os.path.join(self._folder, os.path.expanduser(picture)))

    def _in_format_1(self, name: str, row: Mapping[str, Any]) -> Any:
        """Release 1.0 split a filled term at its commas, and filled no free text."""
        if name in _FREE_TEXT or not self._given[name]:
            return self._given[name]
        filled = ((each.fill(row).strip(), each.columns) for each in self._fields[name])
        return [term for text, named in filled for term in (as_list(text) if named else [text])]

    def _check_syntax(self, row: Mapping[str, Any]) -> None:
        if self._columns_seen.issuperset(row):
            return
        self._columns_seen.update(row)
        known = {*map(column_name, row)}
        any_fills = any(each.possible_columns & known for _, each in self._templates)
        for name, template in self._templates:
            if name != "regex":
                what, is_prompt = f"The {'term' if name in TERMS else name}", name == "prompt"
                # A prompt with no placeholder at all is a slip, whatever the checks have.
                fills = bool(template.possible_columns & known) if is_prompt else any_fills
                template.check_syntax(row, what, varies=is_prompt, may_escape=fills)
                continue
            for column in template.columns & known:
                if len(column) > 2 and not column.isdecimal():  # not \p{L} or x{3}
                    raise InvalidInput(
                        f"The regex has {{{column}}}, but a regex is not filled from columns. "
                        "Use `contains`, or give each row a regex of its own."
                    )


def _templates(checks: Mapping[str, Any]) -> dict[str, Any]:
    """The checks, with a `Template` in place of each text that may name a column."""
    made = dict(checks)
    for name, value in checks.items():
        if name in TERMS and value:
            made[name] = [Template(str(term)) for term in as_list(value)]
        elif name == PROMPT_IMAGES:  # a bare word is a column's name
            named = [value] if isinstance(value, str) else value
            made[name] = [Template(re.sub(r"^[\w -]+$", r"{\g<0>}", each)) for each in named]
        elif name in (*_FREE_TEXT, "numbers_from", "regex") and isinstance(value, str):
            made[name] = Template(value)
        elif name in _FREE_TEXT and isinstance(value, list):
            made[name] = [Template(each) if isinstance(each, str) else each for each in value]
        elif name == EXTRA_CHECKS and isinstance(value, Mapping):
            made[name] = _templates(value)
        elif name == "fields" and isinstance(value, Mapping):
            made[name] = {
                field: _templates(each) if isinstance(each, Mapping) else each
                for field, each in value.items()
            }
    return made


def _each_template(value: Any, name: str = "") -> Iterator[tuple[str, Template]]:
    if isinstance(value, Template):
        yield name, value
    elif isinstance(value, dict | list):
        for key, each in (
            value.items() if isinstance(value, dict) else ((name, each) for each in value)
        ):
            yield from _each_template(each, key)


def _filled(name: str, value: Any, row: Mapping[str, Any]) -> Any:
    if isinstance(value, Template):
        if name == "regex":
            return value.text
        return value.fill_known(row) if name in _FREE_TEXT else value.fill(row)
    if isinstance(value, dict):
        return {key: _filled(key, each, row) for key, each in value.items()}
    if (
        isinstance(value, list)
        and name in (*TERMS, PROMPT_IMAGES)
        and all(isinstance(t, Template) for t in value)
    ):
        return [term for template in value for term in template.terms(row)]
    return [_filled(name, each, row) for each in value] if isinstance(value, list) else value
