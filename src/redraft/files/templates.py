"""A prompt and checks that are given once, and how each row fills in their `{column}` placeholders.

Cell text is put in as it is, and never evaluated.
"""

from __future__ import annotations

import os
import pickle
import re
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from difflib import get_close_matches
from typing import Any

from pydantic_core import to_jsonable_python

from redraft.checks.spec import EXTRA_CHECKS, TERMS
from redraft.core.errors import InvalidInput
from redraft.core.ids import digest
from redraft.core.images import PROMPT_IMAGES, references
from redraft.core.text import (
    as_list,
    as_object,
    as_text,
    column_name,
    counted,
    is_empty,
    loose_name,
    source_column,
)
from redraft.files.grid import missing_columns
from redraft.files.rows import Row, Table

_PART = re.compile(r"\{\{|\}\}|\{([^{}]++)\}")
# Other braces are filled only if they hold a column's name, so a JSON example needs no escaping.
_PLAIN_NAME = re.compile(r"""(?=[^\w]*+\w)[^"':\n]++""")
_ESCAPED = re.compile(r"\{\{(\S(?:[^{}]*\S)?)\}\}")
_NAME = r"(\w[\w .-]{0,80}?)"
_OTHER_SYNTAX = re.compile(
    rf"\{{\{{\s*(?:(?:row|item)\.)?{_NAME}\s*+(?:\|[^{{}}]*)?\}}\}}"  # Jinja
    rf"|(?<!\{{)\{{{_NAME}(?:![rs])?:(?:.?[<>^])?[\d,._+]*[a-z%]?\}}"  # a format specification
    rf"""|\{{\w+\[["']{_NAME}["']\]\}}|\{{(\w+)\[["'][^{{}}]*\}}|\{{["']{_NAME}["']\}}"""
    rf"|%\({_NAME}\)[sdf]|｛{_NAME}｝"
    r"|(?<!\{)\{(\w++)(?![^{}]*\})"  # a brace that is not closed
)
# These are common in plain text, so they count only where a template has no placeholder at all.
_LOOSE_SYNTAX = re.compile(rf"\[\[?{_NAME}\]|<{_NAME}>|\$(\w+)|(?<![\w{{])(\w+)\}}")

# Free text may have braces of its own, so only those that name a column are filled.
_FREE_TEXT = ("rubric", "requirements", "system")
_TEXTS = ("numbers_from", "keeps", "language", "regex")
_LISTS = (*TERMS, "choices")

_HELD_IN_MEMORY = 1 << 22


class Template:
    """Text with placeholders. `columns` are those that it names, such as `name` or `spec.colour`."""

    def __init__(self, text: str) -> None:
        self.text = text
        named = [part[1] for part in _PART.finditer(text) if part[1]]
        self.columns = {column_name(each) for each in named if _PLAIN_NAME.fullmatch(each)}
        self.possible_columns = {*map(column_name, named)}
        """Those and the others, such as `Size (EU): men`, which count where a row has them."""
        self._escapes = "{{" in text

    def blanks_in(self, row: Mapping[str, Any]) -> dict[str, bool]:
        """For each column that it names, whether that is empty in this row."""
        cells = _by_name(row)
        named = self.columns | (self.possible_columns & cells.keys())
        return {name: is_empty(_shown(_cell(cells, name))) for name in named}

    def is_blank(self, row: Mapping[str, Any]) -> bool:
        """Whether every column that it names is empty in this row."""
        blanks = self.blanks_in(row)
        return bool(blanks) and all(blanks.values())

    def fill(self, row: Mapping[str, Any]) -> str:
        """The text for one row. Raises `KeyError` with the name of a column that the row lacks."""
        cells = _by_name(row)

        def part(match: re.Match[str]) -> str:
            if not match[1]:
                return match[0][0] if self._escapes else match[0]
            name = column_name(match[1])
            if name in self.columns or name in cells:
                return _shown(_cell(cells, name))
            return match[0]

        return _PART.sub(part, self.text)

    def fill_known(self, row: Mapping[str, Any]) -> str:
        """The text with the columns that the row has filled in, and all other braces as they are."""
        cells = _by_name(row)

        def part(match: re.Match[str]) -> str:
            escaped, named = match.groups()
            if escaped and column_name(escaped) in cells:
                return f"{{{escaped}}}"
            try:
                return _shown(_cell(cells, column_name(named))) if named else match[0]
            except KeyError:
                return match[0]

        return re.sub(f"{_ESCAPED.pattern}|{_PART.pattern}", part, self.text)

    def terms(self, row: Mapping[str, Any]) -> list[str]:
        """The template as one term, or as several if all of it stands for a cell with a list."""
        whole, cells = _PART.fullmatch(self.text.strip()), _by_name(row)
        if whole and whole[1] and (self.columns or column_name(whole[1]) in cells):
            cell = as_object(_cell(cells, column_name(whole[1])))
            if isinstance(cell, list):
                return [term for each in cell if (term := _shown(each).strip())]
        term = self.fill(row).strip()
        return [term] if term or not self.possible_columns else []

    @property
    def only_column(self) -> str | None:
        """The column that it names, if it is one placeholder and nothing else."""
        whole = _PART.fullmatch(self.text.strip())
        return column_name(whole[1]) if whole and whole[1] and self.columns else None

    def value(self, row: Mapping[str, Any]) -> Any:
        """The cell itself, if all of the template stands for one, and else the filled text."""
        return _cell(_by_name(row), self.only_column) if self.only_column else self.fill(row)

    def check_syntax(
        self, columns: Iterable[str], what: str, *, varies: bool = False, may_escape: bool = False
    ) -> None:
        """Refuse what looks like a placeholder for one of `columns`, but would not be filled.

        `varies` says that the text is meant to differ from row to row, as a prompt is. With
        `may_escape`, its writer is known to use single braces, so `{{name}}` is no mistake.
        """
        known = {*map(column_name, columns)}
        patterns = [_OTHER_SYNTAX]
        if varies and not (self.columns or self.possible_columns & known):
            patterns.append(_LOOSE_SYNTAX)
        for match in (each for pattern in patterns for each in pattern.finditer(self.text)):
            name, escaped = next(filter(None, match.groups())), _ESCAPED.fullmatch(match[0])
            is_literal = may_escape and escaped and escaped[1] == name
            if is_literal or column_name(match[0][1:-1]) in known & self.possible_columns:
                continue
            if known & {column_name(name), column_name(name.partition(".")[0])}:
                raise InvalidInput(
                    f"{what} has {match[0]}, which looks like a column but would not be filled. "
                    f"Write {{{name}}}, or rename the column if it is meant as plain text."
                )
        punctuated = [each for each in known if not _PLAIN_NAME.fullmatch(each)]
        for name in self.possible_columns - self.columns - known:
            for meant in get_close_matches(name, punctuated, n=1, cutoff=0.8):
                raise InvalidInput(
                    f"{what} has {{{name}}}, which looks like a column but would not be filled. "
                    f"The column's name is {meant!r}."
                )


def _by_name(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {column_name(name): value for name, value in fields.items()}


def _cell(cells: Mapping[str, Any], name: str) -> Any:
    """A column with a dot in its own name wins over a field inside another column."""
    if name in cells:
        return cells[name]
    value: Any = cells
    for step in re.split(r"[.\[]", name.replace("]", "")):
        value = as_object(value)  # a spreadsheet holds an object as text
        if isinstance(value, list) and step.isdecimal() and int(step) < len(value):
            value = value[int(step)]
        elif isinstance(value, dict) and step in (inner := _by_name(value)):
            value = inner[step]
        else:
            raise KeyError(name)
    return value


def _shown(value: Any) -> str:
    if isinstance(value, bytes):
        return value.decode(errors="surrogateescape")  # what is no text fails its row
    if not isinstance(value, str):  # a frame has decimals, dates and times
        value = to_jsonable_python(value, bytes_mode="base64", fallback=str)
    if isinstance(value, list) and all(isinstance(item, str) for item in value):
        return ", ".join(value)
    return as_text(value)


class Defaults:
    """A prompt template, and fields for every row that leaves them empty.

    The path of an image is taken from the `folder` that the rows are in.
    """

    def __init__(self, prompt: str | None, fields: Mapping[str, Any], folder: str = "") -> None:
        self._folder = folder
        self._prompt = None if prompt is None else Template(prompt)
        self._given, self._fields = fields, _templates(fields)
        self._templates = [*_each_template(self._fields)]
        self.hash = digest(repr((prompt, fields.get("system"))), 4) if prompt else ""
        self.required: set[str] = set()
        """The placeholders that every row must be able to fill."""
        self.used: set[str] = set()
        """The columns that are read or written here, and so are no checks."""
        if self._prompt:
            self._templates.append(("prompt", self._prompt))
            self.used.add("prompt")
        for name, template in self._templates:
            self.used |= template.possible_columns
            if name not in (*_FREE_TEXT, "regex"):
                self.required |= template.columns
        self.has_placeholders = bool(self._prompt and self._prompt.possible_columns)
        self._columns_seen: set[str] = set()

    def applied(self, row: Row, cells: Mapping[str, Any] | None = None) -> Row:
        """The row with its prompt and its defaults, or with an error if it cannot have them.

        Placeholders stand for `cells`, by default the row's own.
        """
        if not self._prompt and not self._fields:
            return row
        if not isinstance(row.input, dict):
            return replace(row, error="a template or a default needs the row to be an object.")
        cells = row.input if cells is None else cells
        self.check_syntax(cells)
        own = {loose_name(name) for name, cell in row.input.items() if cell not in (None, "")}
        fields = dict(row.input)
        try:
            for name, value in self._fields.items():
                if loose_name(name) not in own:
                    fields[name] = _filled(name, value, cells)
                elif name == EXTRA_CHECKS and isinstance(mine := as_object(fields.get(name)), dict):
                    fields[name] = _filled(name, value, cells) | mine
            if PROMPT_IMAGES in self._fields:
                fields[PROMPT_IMAGES] = [*map(self._located, references(fields[PROMPT_IMAGES]))]
                wanted = () if loose_name(PROMPT_IMAGES) in own else self._fields[PROMPT_IMAGES]
                blank = [each for each in wanted if each.columns and each.is_blank(cells)]
                if blank or not fields[PROMPT_IMAGES]:
                    names = ", ".join(sorted({c for each in blank or wanted for c in each.columns}))
                    return replace(row, error=f"{names}: empty, so there is no picture to show.")
            if self._prompt:
                fields["prompt"] = self._prompt.fill(cells)
                if self._prompt.is_blank(cells):  # a row of totals or of units, most likely
                    names = ", ".join(sorted(self._prompt.blanks_in(cells)))
                    return replace(row, error=f"{names}: empty, so there is nothing to ask about.")
        except KeyError as error:
            return replace(row, error=f"{error.args[0]}: the template needs this field.")
        first = {
            name: self._in_format_1(name, cells)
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

    def _located(self, image: str) -> str:
        """A worker runs in another folder, so a path is made absolute."""
        if image.startswith("data:") or "://" in image:
            return image
        return os.path.abspath(os.path.join(self._folder, os.path.expanduser(image)))

    def _in_format_1(self, name: str, row: Mapping[str, Any]) -> Any:
        """Release 1.0 split a filled term at its commas, and filled no free text."""
        if name in _FREE_TEXT or not self._given[name]:
            return self._given[name]
        filled = ((each.fill(row).strip(), each.columns) for each in self._fields[name])
        return [term for text, named in filled for term in (as_list(text) if named else [text])]

    def check_syntax(self, row: Mapping[str, Any]) -> None:
        """Raises `InvalidInput` for what looks like a placeholder for one of the row's columns."""
        if self._columns_seen.issuperset(row):
            return
        self._columns_seen.update(row)
        known = {*map(column_name, row)}
        any_fills = any(each.possible_columns & known for _, each in self._templates)
        for name, template in self._templates:
            if name != "regex":
                what = f"The {'term' if name in TERMS else name}"
                is_prompt = name == "prompt"
                # A prompt with no placeholder at all is a mistake, whatever the checks have.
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
        if name in _LISTS and value:
            made[name] = [Template(str(term)) for term in as_list(value)]
        elif name == PROMPT_IMAGES:  # a bare word is a column's name
            named = [value] if isinstance(value, str) else value
            made[name] = [Template(re.sub(r"^[\w -]+$", r"{\g<0>}", each)) for each in named]
        elif name in (*_FREE_TEXT, *_TEXTS) and isinstance(value, str):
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
    elif isinstance(value, dict):
        for key, each in value.items():
            yield from _each_template(each, key)
    elif isinstance(value, list):
        for each in value:
            yield from _each_template(each, name)


def _filled(name: str, value: Any, row: Mapping[str, Any]) -> Any:
    if isinstance(value, Template):
        if name == "regex":
            return value.text
        return value.fill_known(row) if name in _FREE_TEXT else value.fill(row)
    if isinstance(value, dict):
        return {key: _filled(key, each, row) for key, each in value.items()}
    if not isinstance(value, list):
        return value
    if name in (*_LISTS, PROMPT_IMAGES) and all(isinstance(each, Template) for each in value):
        return [term for template in value for term in template.terms(row)]
    return [_filled(name, each, row) for each in value]


class TemplatedTable(Table):
    """What a file and a frame share. `called` is its name in a message."""

    def __init__(self, called: str, defaults: Defaults, require: Iterable[str]) -> None:
        self.columns = {}
        self._name, self._defaults, self.template = called, defaults, defaults.hash
        self._required = {*map(column_name, require)} | defaults.required
        self.templated = frozenset(map(source_column, defaults.used))
        self._used = {*map(loose_name, self._required | defaults.used | self.templated)}

    def _filled(self, row: Row) -> Row:
        if row.error:
            return row
        if fault := row.fault_in(self._uses):
            return replace(row, error=fault)
        filled = self._defaults.applied(row)
        if row.unformatted is None:
            return filled
        return replace(
            filled,
            values={k: v for k, v in (row.values or {}).items() if filled.input[k] == row.input[k]},
            unformatted=self._filled(row.unformatted),
        )

    def _uses(self, field: str) -> bool:
        return loose_name(field) in self._used

    def _check_columns(self) -> None:
        missing = missing_columns(self.columns, self._required)
        if missing and self.columns:
            hint = ""
            if "prompt" in missing:
                hint = " Or build the prompt from columns: --prompt 'Describe {name}'."
            raise InvalidInput(
                f"{self._name} has no column named {', '.join(map(repr, missing))}. "
                f"Its columns are: {', '.join(self.columns.values())[:300]}.{hint}"
            )

    def _checked_for_blanks(self, rows: Iterable[Row], notes: list[str]) -> Iterator[Row]:
        """The rows, held back until each of the prompt's columns has had a value."""
        blank, first = Counter[str](), dict[str, str | None]()
        total = 0

        def noted(row: Row) -> dict[str, bool]:
            nonlocal total
            total += 1
            cells = {} if row.error else self._defaults.blanks_in(row)
            for column, is_blank in cells.items():
                if is_blank:
                    blank[column] += 1
                    first.setdefault(column, row.origin)
            return cells

        rows, filled, last = iter(rows), set[str](), list[Row]()
        with tempfile.SpooledTemporaryFile(_HELD_IN_MEMORY) as held:
            for row in rows:
                filled.update(column for column, is_blank in noted(row).items() if not is_blank)
                if blank.keys() <= filled and (filled or not self._defaults.has_placeholders):
                    last = [row]
                    break
                pickle.dump(row, held)
            if empty := sorted(blank.keys() - filled):
                raise InvalidInput(
                    f"{self._name}: the prompt uses {', '.join(map(repr, empty))}, which is blank in every "
                    "row. Fill it in, or take it out of the prompt."
                )
            end = held.tell()
            held.seek(0)
            while held.tell() < end:
                yield pickle.load(held)
        yield from last
        for row in rows:
            noted(row)
            yield row
        for column, count in blank.items():
            notes.append(
                f"{self._name}: '{column}' is blank in {count:,} of {counted(total, 'row')} "
                f"(the first is {first[column]})."
            )
