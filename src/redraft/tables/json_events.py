"""A JSON text as ijson's events, each with its line, read a part at a time."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple, TextIO

from redraft.errors import InvalidInput
from redraft.tables.rows import LONGEST_ROW, TOO_LONG

FAULT = "fault"
"""The kind of an event that spoils the row it is in. Its value says how."""
_BLOCK = 1 << 14
_STRING = r'"(?:[^"\\]++|\\.)*+"'
_WHOLE_TOKENS = re.compile(rf'(?:[^"]*+{_STRING}|[^"]*[,\s\]}}])*+', re.DOTALL)
# ijson would refuse the whole file for one of these. Python writes the first three.
_ODD = re.compile(r"NaN|Infinity|[\ud800-\udfff\x1a\ufeff]|\\u[dD][89a-fA-F]")
_TOKEN = re.compile(rf'{_STRING}|NaN|-?Infinity|[^"NI-]+|.', re.DOTALL)
_WORDS = {"NaN": "null", "Infinity": "1e999", "-Infinity": "-1e999"}


class Event(NamedTuple):
    """One of ijson's basic events, or a `FAULT`."""

    kind: str
    value: Any
    line: int


def json_events(file: TextIO, name: str) -> Iterator[Event]:
    """The events of every value in the file. Raises `InvalidInput` where it stops being JSON."""
    import ijson  # no other kind of file needs it

    file.seek(0)
    found, line = ijson.sendable_list(), 1
    parser = ijson.basic_parse_coro(found, multiple_values=True)
    try:
        for text, fault in _parts(file):
            if fault:
                yield Event(FAULT, fault, line)
            parser.send(text.encode() or b" ")
            yield from (Event(kind, value, line) for kind, value in found)
            found.clear()
            line += text.endswith(("\n", "\r"))
        parser.close()
        yield from (Event(kind, value, line) for kind, value in found)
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
        yield from _mended(text)
        if len(rest) > LONGEST_ROW:
            is_escaping = (len(rest) - len(rest.rstrip("\\"))) % 2
            rest = rest[: rest.find('"') + 1] + "\\" * is_escaping
            yield "", TOO_LONG
    yield from _mended(rest)


def _mended(text: str) -> Iterator[tuple[str, str | None]]:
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
