"""Turns the items of one submit into rows that can be stored, or into bad rows that say why not."""

from __future__ import annotations

import json
import re
import sys
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, Literal, NamedTuple

from pydantic_core import to_jsonable_python

from redraft.batches.models import BatchStatus
from redraft.batches.options import BatchOptions
from redraft.batches.store import Load
from redraft.checks.spec import (
    BUILT_IN_JOBS,
    EXTRA_CHECK_NAMES,
    EXTRA_CHECKS,
    check_named,
    with_text_as_data,
)
from redraft.core.change import NewInput
from redraft.core.errors import InvalidInput
from redraft.core.ids import fingerprint, row_id
from redraft.core.job_spec import JobSpec, plain_number
from redraft.core.text import as_text, column_name, loose_name
from redraft.core.validation import check_key, clip, encode
from redraft.files.rows import Row, Table
from redraft.files.templates import Template
from redraft.reruns.submit import UNREADABLE, Reruns
from redraft.storage.sessions import Sessions

_MOST_COLUMNS = 1000
LIKE_A_KEY = re.compile(r"sku|key|uuid|asin|ean|gtin|isbn|\w+_id")
_OTHER_ENCODING = " If the file is in another encoding, name that with --encoding."
_TYPES_UNKNOWN = (
    "No worker has said which of this job's fields are text, so the cells are sent without their "
    "number formats. Name the job's app with --app, or start a worker first."
)

# Real words that are one letter away from the name of a check.
_REAL_WORDS = {"excluded", "rubrik", "rubrica", "regen"}


class StageNews(NamedTuple):
    """What a submit has found out about the stages of a pipeline's row."""

    settled_at: str | None
    """The version of the stored row, if that needs no run."""
    is_changed: bool
    earlier_work: str
    """As JSON: the row to take drafts from for each of some stages, and under "" for all."""
    hashes: Sequence[tuple[int, str]] = ()
    """Those by which other batches may find some of its stages, each with that stage's id."""


class ReadRow(NamedTuple):
    """One row of a submit. Its `id` is the one that its key or its content suggests."""

    id: str
    position: int
    origin: str
    key: str
    input: NewInput
    error: str
    good_id: str | None = None
    """For a bad row with a key, the id of the row that it stands in for."""
    unformatted: ReadRow | None = None
    """The row with its cells as release 1.0 read them, if that makes a difference to the job."""
    hashes: tuple[int, ...] = ()
    earlier_work: str | None = None
    """The id of a stored row whose drafts it can start from. See earlier_work.py."""
    leaves: Literal["for_good", "replaced"] | None = None
    """It is a stored row that the input no longer has, or has under another id."""
    is_copied: bool = False
    """It has just taken over its earlier work."""
    stages: StageNews | None = None

    def stored(self) -> str:
        """The row as it is staged."""
        plain = self._replace(input=(self.input.json, self.input.fingerprint), unformatted=None)  # type: ignore[arg-type]
        return json.dumps(plain, ensure_ascii=False)

    @classmethod
    def read(cls, stored: str, load: Load) -> ReadRow:
        """The reverse of `stored`."""
        id, position, origin, key, (text, content), *rest, stages = json.loads(stored)
        input = NewInput(text, content, load.trusted, template=load.template)
        return cls(id, position, origin, key, input, *rest)._replace(
            stages=stages and StageNews(*stages)
        )


class RowReader:
    """Reads one submit's items in turn."""

    def __init__(self, load: Load, source: Any, options: BatchOptions, max_bytes: int) -> None:
        self._batch, self._job, self._trusted = load.id, load.job, load.trusted
        self._max_bytes = max_bytes
        self._table = source if isinstance(source, Table) else None
        self._key = options.key and column_name(options.key)
        self._warnings = InputWarnings(self._table.templated if self._table else ())
        self._columns: dict[str, bool] = {}
        self._count = 0
        self._notes: dict[str, None] = {}
        self.spec: JobSpec | None = None
        """Says which of a table's cells the job reads, and as what."""
        self.earlier_key: str | None = None
        """The column that an earlier submit named. It serves for rows that have no `id`."""
        self.earlier_batches: Sequence[BatchStatus] = ()
        """For a new batch: the key of one of these serves too, if it has the same columns."""
        self.chosen_key: str | None = None
        """The key of either, if the rows go by it."""
        self.reads_twice = False
        """The batch was migrated, so it may have `UnformattedRows`."""

    @property
    def notes(self) -> list[str]:
        """What is odd about the rows so far, but does not stop them."""
        return [*(self._table.notes if self._table else ()), *self._notes, *self._warnings.notes]

    @property
    def headers(self) -> dict[str, str]:
        """Each field so far, with the header that it had in the file."""
        if self._table and self._table.columns:
            return self._table.columns
        return {column: column for column in self._columns}

    def telling_columns(self, earlier: Collection[str]) -> list[set[str]]:
        """Under a template: the columns that an `earlier` input had too, and those of them that it names."""
        if not (self._table and "prompt" in self._table.templated):
            return []
        shared = self.headers.keys() & earlier
        return [shared, {name for name in shared if column_name(name) in self._table.templated}]

    def read(self, item: Any) -> ReadRow:
        """The next row. Raises `InvalidInput` for a mistake that would spoil every row."""
        row = item if isinstance(item, Row) else Row(item)
        self._count += 1
        origin = row.origin or f"row {self._count}"
        if self._count == 1 and self._key == "id" and isinstance(row.input, dict):
            self._choose_key(row.input)
        for field, error in self._table.repeated.items() if self._table else ():
            if field == self._key or (self.spec and loose_name(field) in (self.spec.reads or ())):
                raise InvalidInput(error)
        if self._job in BUILT_IN_JOBS and isinstance(row.input, dict):
            self._warnings.check(row.input, origin)
        spec, unformatted = self.spec, row.unformatted
        if spec and (row.faults or unformatted):
            row = self._as_the_job_reads(row, spec)
        read = self._encoded(self._marked(row), origin)
        if not (spec and unformatted and self.reads_twice):
            return read
        before = self._encoded(self._marked(unformatted), origin)
        inputs = (json.loads(each.input.json) for each in (read, before))
        parts = {(spec.source_of(each), spec.checks_of(each)) for each in inputs}
        differs = len(parts) > 1 or read.id != before.id
        if differs and not (read.error or before.error):
            return read._replace(unformatted=before)
        return read

    def _choose_key(self, first_row: Mapping[str, Any]) -> None:
        """Without its key a changed row counts as a new one, so a forgotten key is worth a word."""
        columns = {column_name(str(each)): each for each in first_row}
        if "id" in columns:
            return
        alike = (
            each for each in self.earlier_batches if self.headers.keys() <= each.columns.keys()
        )
        key = self.earlier_key or next((each.key for each in alike), None)
        if key and column_name(key) in columns:
            self._key, self.chosen_key = column_name(key), key
        elif self._table and (likely := next(filter(LIKE_A_KEY.fullmatch, columns), None)):
            note = f"There is no column 'id', so rows go by their content. If '{likely}' "
            self._notes[f"{note}identifies them, add --key {likely} from the first run on."] = None

    def _as_the_job_reads(self, row: Row, spec: JobSpec) -> Row:
        """A field that is not text gets its cell's value, and a cell with a fault fails the row."""
        reads, not_text = spec.reads, spec.not_text
        fault = row.fault_in(
            lambda name: reads is None or loose_name(name) in reads or name == self._key
        )
        if not_text is None and row.values:
            self._notes[_TYPES_UNKNOWN] = None
        values = {
            name: value
            for name, value in (row.values or {}).items()
            if not_text is None or loose_name(name) in not_text
        }
        identity = row.identity and row.identity | values
        return replace(row, input=row.input | values, identity=identity, error=row.error or fault)

    def _marked(self, row: Row) -> Row:
        if self._job in BUILT_IN_JOBS and self._table and self._table.all_text:
            return replace(
                row, input=with_text_as_data(row.input), identity=row.identity or row.input
            )
        return row

    def _encoded(self, row: Row, origin: str) -> ReadRow:
        input, key, error = "null", None, row.error
        try:
            input = encode(row.input, "The row", self._max_bytes)
            key = row.key or self._key_of(
                row.input if isinstance(row.input, dict) else json.loads(input)
            )
            key = key and check_key(key)
        except InvalidInput as problem:
            key = None
            if not error:
                error = str(problem)
                is_from_a_file = self._table and self._table.path
                if is_from_a_file and isinstance(problem.__context__, UnicodeError):
                    error += _OTHER_ENCODING
        # Empty cells do not count, so that a new, empty column runs nothing again.
        identity = row.input if row.identity is None else row.identity
        content = fingerprint(input)
        if (
            not error
            and isinstance(identity, dict)
            and (identity != row.input or "" in identity.values())
        ):
            content = fingerprint(encode(_without_gaps(identity), "The row", sys.maxsize))
        # A bad row has an id of its own, so that it does not take the place of a good result.
        good_id = None
        if error:
            id = row_id(self._batch, self._job, "bad", content)
            error = clip(f"{origin}: {error}")
            if key:
                good_id = row_id(self._batch, self._job, "key", key)
        elif key:
            id = row_id(self._batch, self._job, "key", key)
        else:
            id = row_id(self._batch, self._job, "content", content)
        stored = NewInput(input, content, self._trusted)
        return ReadRow(id, self._count - 1, origin, key or "", stored, error or "", good_id)

    def _key_of(self, fields: Any) -> str | None:
        if not isinstance(fields, dict):
            return None
        key = None
        for column, value in fields.items():
            is_key = self._columns.get(column)
            if is_key is None:
                is_key = column_name(str(column)) == self._key
                if len(self._columns) < _MOST_COLUMNS:
                    self._columns[column] = is_key
            if is_key and value is not None:
                if isinstance(value, dict | list):
                    raise InvalidInput(f"{column}: a key must be text or a number.")
                key = str(value).strip()
        return key or None


def _without_gaps(row: dict[str, Any]) -> dict[str, Any]:
    return {column: cell for column, cell in row.items() if cell != ""}


class Where:
    """Picks the rows that have one of the wanted values in each of some columns."""

    def __init__(self, wanted: Mapping[str, Sequence[str]]) -> None:
        self._given, self._columns = wanted, set[str]()
        self._wanted = {
            column_name(name): {*map(_plain, values)} for name, values in wanted.items()
        }
        self._has_picked = False

    def picks(self, item: Any) -> bool:
        """Whether it is such a row. Case, and space around a value, make no difference."""
        input = item.input if isinstance(item, Row) else item
        if not isinstance(input, dict):
            input = to_jsonable_python(input, fallback=str, bytes_mode="base64")
        if not isinstance(input, dict):
            return False
        cells = {column_name(str(name)): cell for name, cell in input.items()}
        self._columns |= cells.keys() & self._wanted.keys()
        is_picked = all(_plain(cells.get(name)) in each for name, each in self._wanted.items())
        self._has_picked |= is_picked
        return is_picked

    def check_some_were_picked(self) -> None:
        """Raises `InvalidInput` for what is most likely a mistake."""
        for name in self._given:
            if column_name(name) not in self._columns:
                raise InvalidInput(f"--where names the column '{name}', which no row has.")
        if not self._has_picked:
            wanted = (f"{name}={' or '.join(values)}" for name, values in self._given.items())
            raise InvalidInput(f"No row has {' and '.join(wanted)}.")


def _plain(cell: Any) -> str:
    return plain_number(as_text(to_jsonable_python(cell, fallback=str)).strip()).casefold()


class InputWarnings:
    """Looks at each row of one submit. `notes` are for what is odd but need not stop it."""

    def __init__(self, templated: Collection[str]) -> None:
        self.notes: list[str] = []
        self._templated = {*map(loose_name, templated)}
        self._seen: set[str] = set()

    def check(self, row: Mapping[str, Any], origin: str) -> None:
        """Raises `InvalidInput` for a misspelt check, or a prompt with a column's placeholder."""
        for column in row.keys() - self._seen:
            self._seen.add(column)
            self._check_name(str(column), row[column])
        prompt = row.get("prompt")
        if isinstance(prompt, str) and "{" in prompt and "prompt" not in self._templated:
            others = {column_name(str(column)) for column in row} - {"id", "prompt"}
            if named := Template(prompt).columns & others:
                column = min(named)
                raise InvalidInput(
                    f"{origin}: the prompt has {{{column}}}, but a prompt in a row is not filled in. "
                    "Give the template with --prompt, or send it as it is with --prompt '{prompt}'."
                )

    def _check_name(self, column: str, cell: Any) -> None:
        name, check = loose_name(column), check_named(column)
        if check is None:
            return
        is_limit = check.endswith("_chars")
        if name == loose_name(check):
            if is_limit and isinstance(cell, str):
                self.notes.append(
                    f"The column '{column}' is read as data. For a limit in each row, add a column "
                    f"""'{EXTRA_CHECKS}' with cells such as {{"{check}": 70}}."""
                )
        elif name not in self._templated | _REAL_WORDS and (
            check not in EXTRA_CHECK_NAMES or (is_limit and type(cell) is int)
        ):
            raise InvalidInput(
                f"The column '{column}' looks like the check '{check}', misspelt, and would be "
                f"ignored. Name it '{check}' or, if it is only data, something less alike."
            )


class UnformattedRows:
    """Keeps the rows that release 1.0 finished from cells which it read without their formats.

    Today's reading gives such a row another input, so it would be paid for again.
    """

    def __init__(self) -> None:
        self._kept, self._first = 0, ""

    async def put_back(
        self, rows: Sequence[ReadRow], sessions: Sessions, reruns: Reruns
    ) -> list[ReadRow]:
        """The rows, with each that is stored in its earlier reading in that reading."""
        earlier = {row.unformatted.id: row.unformatted for row in rows if row.unformatted}
        kept = set()
        for record in await sessions.read_many([*earlier], drafts=True):
            with suppress(*UNREADABLE):
                if record.job_version is None and reruns.keeps_drafts(
                    record.readable(), earlier[record.id].input
                ):
                    kept.add(record.id)
        found = []
        for row in rows:
            if row.unformatted and row.unformatted.id in kept:
                found.append(row.unformatted)
                self._kept += 1
                self._first = self._first or row.origin
            else:
                found.append(row)
        return found

    @property
    def notes(self) -> list[str]:
        """What the submitter should know of them."""
        if not self._kept:
            return []
        return [
            f"Release 1.0 wrote {self._kept:,} of the rows (the first is {self._first}) from cells as the file "
            "stores them, such as 0.25 for 25%, and not as the sheet shows them. They are kept. "
            "To pay for them again, purge those rows, or the batch."
        ]
