"""Reads the rows of JSON Lines or of a JSON file, without holding the file in memory."""

from __future__ import annotations

import json
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from decimal import Decimal
from itertools import chain, count
from typing import Any, NamedTuple, TextIO

from redraft.core.errors import InvalidInput
from redraft.core.validation import MAX_DEPTH
from redraft.files.rows import LONGEST_ROW, TOO_LONG, Row

_HEAD = 1 << 16
_DEEPER = {"start_map": 1, "start_array": 1, "end_map": -1, "end_array": -1}
_SIZE_OF_A_VALUE = 2
_MOST_KEYS = 1000

FAULT = "fault"
"""The kind of an event that spoils the row it is in. Its value says how."""
_BLOCK = 1 << 14
_STRING = r'"(?:[^"\\]++|\\.)*+"'
_WHOLE_TOKENS = re.compile(rf'(?:[^"]*+{_STRING}|[^"]*[,\s\]}}])*+', re.DOTALL)
# ijson would refuse the whole file for one of these. Python writes the first three.
_ODD = re.compile(r"NaN|Infinity|[\ud800-\udfff\x1a\ufeff]|\\u[dD][89a-fA-F]")
_TOKEN = re.compile(rf'{_STRING}|NaN|-?Infinity|[^"NI-]+|.', re.DOTALL)
_WORDS = {"NaN": "null", "Infinity": "1e999", "-Infinity": "-1e999"}


def json_rows(
    file: TextIO,
    name: str,
    notes: list[str],
    has_columns: Callable[[Collection[str]], bool],
    *,
    lines: bool,
) -> Iterator[Row]:
    """The rows of JSON Lines, of an array, or of the one list of objects inside an object.

    A name says little: arrays are saved as .jsonl and lines as .json, so the content decides.
    `lines` says that the name is one for JSON Lines.
    """
    head = file.read(_HEAD).lstrip("\ufeff \t\r\n")
    first, *rest = re.split(r"[\r\n]+", head.strip(), maxsplit=1)
    is_whole = _line_row(first, 1).error is None
    if (rest and is_whole) or (lines and first.strip() != "{" and not first.startswith("[")):
        return _line_rows(file)
    if not first:
        return iter(())
    events = json_events(file, name)
    if first.startswith("["):
        return _array_rows(events, name)
    outline = _outline(events)
    if _is_by_columns(outline):
        notes.append(f"{name} is read as a table by columns. To make it one row, put it in [ ].")
        return _column_rows(_row(json_events(file, name), 1), name)
    if key := _key_of_rows(outline, name, has_columns):
        notes.append(
            f"The rows of {name} are those under {key!r}. To make it one row, put it in [ ]."
        )
        return _rows_under(key, json_events(file, name))
    if not rest and len(head) < _HEAD:
        return _line_rows(file)
    return _rows(json_events(file, name))


def _rows_under(key: str, events: Iterator[JsonEvent]) -> Iterator[Row]:
    """The rows of the list under one key of the outermost object."""
    depth = 0
    for kind, value, _ in events:
        if depth == 1 and kind == "map_key" and value == key:
            break
        depth += _DEEPER.get(kind, 0)
    next(events)  # the start of the list
    return _rows(events)


def _repeated(name: str) -> str:
    return f"{name}: this field is there twice."


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields: dict[str, Any] = dict(pairs)
    if len(fields) < len(pairs):
        raise ValueError(_repeated(Counter(name for name, _ in pairs).most_common(1)[0][0]))
    return fields


# Python writes a missing number as NaN.
_LINE = json.JSONDecoder(
    object_pairs_hook=_object, parse_constant=lambda word: None if word == "NaN" else float(word)
)


def _line_rows(file: TextIO) -> Iterator[Row]:
    file.seek(0)
    for number in count(1):
        line = file.readline(LONGEST_ROW + 1)
        if not line:
            return
        if len(line) > LONGEST_ROW:
            while line and line[-1] not in "\r\n":
                line = file.readline(LONGEST_ROW)
            yield Row(None, origin=f"line {number}", error=TOO_LONG)
        elif line.strip("\ufeff \t\r\n\x1a"):
            yield _line_row(line.lstrip("\ufeff"), number)


def _line_row(text: str, line: int) -> Row:
    try:
        return Row(_LINE.decode(text.rstrip()), origin=f"line {line}")
    except json.JSONDecodeError as error:
        problem = f"not valid JSON: {error.msg.removesuffix(' at')} at column {error.colno}."
    except RecursionError:
        problem = "it is nested too deeply."
    except ValueError as error:
        problem = str(error)
    return Row(
        text.strip()[:10_000].encode(errors="replace").decode(),
        origin=f"line {line}",
        error=problem,
    )


def _array_rows(events: Iterator[JsonEvent], name: str) -> Iterator[Row]:
    next(events)
    yield from _rows(events)
    for event in events:
        raise InvalidInput(f"{name}, line {event.line}: there is more after the closing ']'.")


def _rows(events: Iterator[JsonEvent]) -> Iterator[Row]:
    """A row for each value, up to the end of the array that they are in."""
    for first in events:
        if first.kind == "end_array":
            return
        yield _row(chain([first], events), first.line)


def _row(events: Iterator[JsonEvent], line: int) -> Row:
    """The next value. Once it has a fault, the rest of it is skipped."""
    top: list[Any] = []
    holders: list[Any] = [top]
    key, error, depth, size = "", None, 0, 0
    for kind, value, _ in events:
        depth += _DEEPER.get(kind, 0)
        size += len(value) if isinstance(value, str) else _SIZE_OF_A_VALUE
        if kind == FAULT:
            error = error or value
            continue
        if error:
            pass  # only its end is looked for
        elif size > LONGEST_ROW:
            error = TOO_LONG
        elif depth > MAX_DEPTH:
            error = "it is nested too deeply."
        elif kind == "map_key":
            key = value
            error = _repeated(value) if value in holders[-1] else None
        elif kind.startswith("end"):
            holders.pop()
        else:
            if kind == "start_map":
                value = {}
            elif kind == "start_array":
                value = []
            elif isinstance(value, Decimal):
                value = float(value)
            if isinstance(holders[-1], dict):
                holders[-1][key] = value
            else:
                holders[-1].append(value)
            if kind.startswith("start"):
                holders.append(value)
        if depth == 0:
            break
    return Row(top[0] if top and size <= LONGEST_ROW else None, origin=f"line {line}", error=error)


def _outline(events: Iterator[JsonEvent]) -> dict[str, list[Any]]:
    """For each key of a file that is one object: the kind of its value, and of that value's first
    part or its first key.
    """
    outline: dict[str, list[Any]] = {}
    shape: list[Any] = []
    depth = 0
    for kind, value, _ in events:
        if kind == "map_key" and depth == 1 and len(outline) < _MOST_KEYS:
            shape = outline[value] = []
        elif len(shape) < 2 and kind != FAULT:
            shape.append(value if kind == "map_key" else kind)
        depth += _DEEPER.get(kind, 0)
        if depth == 0 and kind != FAULT:
            break
    return {} if next(events, None) else outline


def _is_by_columns(outline: dict[str, list[Any]]) -> bool:
    """Whether each key holds a list of cells or, as pandas writes it, cells by their row's number."""
    shapes = [*outline.values()]
    if not shapes or any(key.isdecimal() for key in outline):
        return False
    if all(each[0] == "start_array" for each in shapes):
        firsts = {each[1] for each in shapes}
        return "start_map" not in firsts and firsts != {"end_array"}
    return all(
        each == shapes[0] and each[0] == "start_map" and each[1].isdecimal() for each in shapes
    )


def _column_rows(whole: Row, name: str) -> Iterator[Row]:
    if whole.error:
        raise InvalidInput(
            f"{name} is a table by columns, and {whole.error} Save it as JSON Lines."
        )
    columns = {
        column: cells if isinstance(cells, dict) else dict(enumerate(cells))
        for column, cells in whole.input.items()
    }
    first, *others = columns
    for column in others:
        if columns[column].keys() != columns[first].keys():
            raise InvalidInput(
                f"{name} looks like a table by columns, but {first!r} has {len(columns[first]):,} "
                f"cells and {column!r} has {len(columns[column]):,}, or others. "
                "If it is one row, put it in [ ]."
            )
    for number, label in enumerate(columns[first], 1):
        yield Row(
            {column: cells[label] for column, cells in columns.items()}, origin=f"row {number}"
        )


def _key_of_rows(
    outline: dict[str, list[Any]], name: str, has_columns: Callable[[Collection[str]], bool]
) -> str | None:
    """Where the rows are, in a file that is one object. None if that object is a row itself."""
    shapes = [*outline.values()]
    is_alike = bool(shapes) and all(each == shapes[0] and each[0] == "start_map" for each in shapes)
    if is_alike and (len(shapes) > 1 or next(iter(outline)).isdecimal()):
        raise InvalidInput(
            f"{name} is one object of objects, and not a list of rows. From pandas, write it with "
            "to_json(orient='records'). If it is one row, put it in [ ]."
        )
    lists = [key for key, each in outline.items() if each == ["start_array", "start_map"]]
    if not lists or has_columns(outline):
        return None
    if len(lists) > 1:
        raise InvalidInput(
            f"{name} has more than one list that could be its rows ({', '.join(lists[:10])}). "
            "Save one of them as a file of its own."
        )
    return lists[0]


class JsonEvent(NamedTuple):
    """One of ijson's basic events, or a `FAULT`."""

    kind: str
    value: Any
    line: int


def json_events(file: TextIO, name: str) -> Iterator[JsonEvent]:
    """The events of every value in the file. Raises `InvalidInput` where it stops being JSON."""
    import ijson  # no other kind of file needs it

    file.seek(0)
    found, line = ijson.sendable_list(), 1
    parser = ijson.basic_parse_coro(found, multiple_values=True)
    try:
        for text, fault in _parts(file):
            if fault:
                yield JsonEvent(FAULT, fault, line)
            parser.send(text.encode() or b" ")
            yield from (JsonEvent(kind, value, line) for kind, value in found)
            found.clear()
            if text.endswith(("\n", "\r")):
                line += 1
        parser.close()
        yield from (JsonEvent(kind, value, line) for kind, value in found)
    except (ijson.JSONError, ValueError, ArithmeticError) as error:
        problem = str(error).splitlines()[0].rpartition("error: ")[2].rstrip(".")
        raise InvalidInput(f"{name}, line {line}: not valid JSON: {problem}.") from None


def _parts(file: TextIO) -> Iterator[tuple[str, str | None]]:
    """Parts of lines that end between two tokens, each with what is wrong with it."""
    rest = ""
    while more := file.readline(max(_BLOCK, len(rest))):
        rest += more
        whole = None if rest[-1] in "\r\n" else _WHOLE_TOKENS.match(rest)
        text, rest = (rest[: whole.end()], rest[whole.end() :]) if whole else (rest, "")
        yield from _repaired(text)
        if len(rest) > LONGEST_ROW:
            is_escaping = (len(rest) - len(rest.rstrip("\\"))) % 2
            rest = rest[: rest.find('"') + 1] + ("\\" if is_escaping else "")
            yield "", TOO_LONG
    yield from _repaired(rest)


def _repaired(text: str) -> Iterator[tuple[str, str | None]]:
    if not _ODD.search(text):
        yield text, None
        return
    for token in _TOKEN.findall(text):
        if token[0] != '"' or len(token) == 1:
            yield _WORDS.get(token) or token.strip("\x1a\ufeff"), None
            continue
        try:
            json.loads(token).encode()
        except UnicodeError:
            yield (
                '""',
                "it has bytes that are not text in this encoding. Name the right one with --encoding.",
            )
        else:
            yield token, None
