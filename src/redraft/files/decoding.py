"""Opens the text files that users save: tables in any encoding, and TOML."""

from __future__ import annotations

import codecs
import io
import tomllib
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from redraft.core.errors import InvalidInput
from redraft.core.text import unix_lines
from redraft.core.validation import clip

_ENCODINGS = (
    *("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"),
    *("cp1250", "cp1251", "cp1252", "cp1253", "cp1254", "cp1255", "cp1256", "cp874"),
    *("cp932", "cp949", "gb18030", "big5"),
)
_MOST_LINES, _LONGEST_LINE = 200, 16_384
_LEAST_CONFIDENCE = 0.01
# How near to the best reading another may come. Windows-1252 is the commonest, so it needs less lead.
_NEAR, _NEAR_THE_COMMONEST = 0.6, 0.9


def open_text(path: Path, encoding: str | None, name: str, notes: list[str]) -> io.TextIOWrapper:
    """Open a file as text, with a note if its encoding was found to be other than UTF-8.

    Bytes that do not decode come through as lone surrogates, and fail only their own row.
    """
    found = encoding or _detected(path, name)
    if not encoding and not codecs.lookup(found).name.startswith("utf-8"):
        notes.append(
            f"{name} is read as {found}. If it is in another encoding, name that with --encoding."
        )
    try:
        return path.open(encoding=found, errors="surrogateescape", newline="")
    except LookupError:
        raise InvalidInput(f"There is no encoding named {encoding!r}.") from None


def _detected(path: Path, name: str) -> str:
    """The encoding that chardet finds. Raises `InvalidInput` if it is unsure."""
    # chardet scores only the start of its data, so lines that read alike everywhere stay out.
    with path.open("rb") as file:
        lines = iter(partial(file.readline, _LONGEST_LINE), b"")
        telling = (line for line in lines if not line.isascii() or b"\0" in line)
        data = b"".join(islice(telling, _MOST_LINES))
    if not data:
        return "utf-8"
    import chardet

    found = chardet.detect_all(
        data, ignore_threshold=True, max_bytes=len(data), include_encodings=_ENCODINGS
    )
    best = found[0]["encoding"] or "utf-8"
    confidence = found[0]["confidence"]
    text = data.decode(best, "replace")
    near = _NEAR_THE_COMMONEST if text == data.decode("cp1252", "replace") else _NEAR
    rivals = [
        each["encoding"]
        for each in found[1:]
        if each["encoding"] and each["confidence"] > near * confidence
    ]
    rivals = [each for each in rivals if data.decode(each, "replace") != text]
    if rivals or confidence < _LEAST_CONFIDENCE:
        raise InvalidInput(_doubt(name, data, [best, *rivals[:2]]))
    return best


def _doubt(name: str, data: bytes, encodings: list[str]) -> str:
    """A message with a line that tells the encodings apart, as each of them reads it."""
    lines = data.splitlines()
    differing = (
        line for line in lines if len({line.decode(each, "replace") for each in encodings}) > 1
    )
    line = next(differing, lines[0])
    start = next((at for at, byte in enumerate(line) if byte > 127), 0)
    part = line[max(0, start - 30) :]
    readings = "; ".join(
        f"as {each} it reads {clip(part.decode(each, 'replace'), 80)!r}" for each in encodings
    )
    return (
        f"The encoding of {name} is not clear. Of one line, {readings}. "
        "Name the right one with --encoding, or save the file as UTF-8."
    )


def read_toml(path: Path) -> dict[str, Any]:
    """A TOML file's tables and keys. Raises `InvalidInput`, which names the file and the cause."""
    try:
        return parse_toml(path.read_bytes(), str(path))
    except OSError as error:
        raise InvalidInput(f"Cannot read {path}: {error.strerror}.") from None


def parse_toml(content: bytes, name: str) -> dict[str, Any]:
    """The same, from the file's content."""
    try:
        return tomllib.loads(unix_lines(content.decode("utf-8-sig")))
    except UnicodeError:
        raise InvalidInput(f"Cannot read {name}: a TOML file must be saved as UTF-8.") from None
    except (ValueError, RecursionError) as error:
        raise InvalidInput(
            f'Cannot read {name}: {error}. A line is name = "text", in straight quotes.'
        ) from None
