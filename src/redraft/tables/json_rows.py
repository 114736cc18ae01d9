"""Reads JSON Lines, or one JSON array, without holding the file in memory."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from typing import Any, TextIO

from redraft.errors import InvalidInput
from redraft.tables.rows import Row

_BLOCK = 1 << 16
_LONGEST_ITEM = 64 << 20
_SPACE = re.compile(r"\s*")


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        names = [name for name, _ in pairs]
        raise _Repeated(next(name for name in fields if names.count(name) > 1))
    return fields


class _Repeated(ValueError):
    def __str__(self) -> str:
        return f"{self.args[0]}: this field is there twice."


_STRICT = json.JSONDecoder(object_pairs_hook=_object)
_LENIENT = json.JSONDecoder()


def _row(text: str, line: int) -> Row:
    try:
        return Row(_STRICT.decode(text.rstrip()), origin=f"line {line}")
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


def json_rows(file: TextIO, name: str, *, lines: bool) -> Iterator[Row]:
    """The rows of a JSON array, or of JSON Lines.

    A name says little: arrays are saved as .jsonl and lines as .json, so the content decides.
    """
    head = file.read(_BLOCK).lstrip("\ufeff \t\r\n")
    file.seek(0)
    first, *rest = re.split(r"[\r\n]+", head.strip(), maxsplit=1)
    if first.startswith("[") and not (rest and _row(first, 1).error is None):
        return _Stream(file, name).array()
    if first.strip() == "{" or (not lines and _row(first, 1).error and len(first) < _BLOCK / 2):
        return _Stream(file, name).values()
    numbered = ((line.lstrip("\ufeff"), number) for number, line in enumerate(file, 1))
    return (_row(line, number) for line, number in numbered if line.strip(" \t\r\n\x1a"))


class _Stream:
    """JSON values that may span lines."""

    def __init__(self, file: TextIO, name: str) -> None:
        self._file, self._name = file, name
        self._text, self._at, self._line = file.read(_BLOCK).lstrip("\ufeff"), 0, 1

    def array(self) -> Iterator[Row]:
        self._peek()
        self._move(self._at + 1)
        while self._peek() != "]":
            yield self._value()
            if self._peek() == ",":
                self._move(self._at + 1)
            elif self._peek() != "]":
                raise self._broken("expected ',' or ']'", self._at)
        self._move(self._at + 1)
        if self._peek():
            raise self._broken("there is more after the closing ']'", self._at)

    def values(self) -> Iterator[Row]:
        while self._peek():
            yield self._value()

    def _peek(self) -> str:
        while True:
            self._move(_SPACE.match(self._text, self._at).end())  # type: ignore[union-attr]
            if self._at < len(self._text) or not self._read_more():
                return self._text[self._at : self._at + 1]

    def _value(self) -> Row:
        while True:
            try:
                _, end = _LENIENT.raw_decode(self._text, self._at)
            except json.JSONDecodeError as error:
                problem, where = error.msg, error.pos - self._at
                if len(self._text) > _LONGEST_ITEM or not self._read_more():
                    raise self._broken(problem, self._at + where) from None
            except (RecursionError, ValueError):
                raise self._broken("a value is too deep or too long", self._at) from None
            else:
                # A number may go on in the next block.
                if len(self._text) - end > 32 or not self._read_more():
                    end = _LENIENT.raw_decode(self._text, self._at)[1]
                    row = _row(self._text[self._at : end], self._line)
                    self._move(end)
                    return row

    def _read_more(self) -> bool:
        more = self._file.read(max(_BLOCK, len(self._text) - self._at))
        if more:
            self._text, self._at = self._text[self._at :] + more, 0
        return bool(more)

    def _move(self, to: int) -> None:
        self._line += self._text.count("\n", self._at, to)
        self._at = to

    def _broken(self, problem: str, at: int) -> InvalidInput:
        line = self._line + self._text.count("\n", self._at, at)
        return InvalidInput(
            f"{self._name}, line {line}: not valid JSON: {problem.removesuffix(' at')}."
        )
