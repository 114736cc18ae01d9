"""Opens a text file in the encoding that it was saved in."""

from __future__ import annotations

import codecs
import io
from functools import partial
from pathlib import Path

from redraft.errors import InvalidInput

# In a short file, the other one-byte encodings cannot be told from Windows-1252.
_ENCODINGS = (
    *("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"),
    *("cp932", "cp949", "gb18030", "big5"),
)
_BLOCK = 4096


def open_text(path: Path, encoding: str | None, name: str, notes: list[str]) -> io.TextIOWrapper:
    """Open a file as text, with a note if its encoding was found to be other than UTF-8.

    Bytes that do not decode come through as lone surrogates, and fail only their own row.
    """
    found = encoding or _detected(path)
    if not encoding and not codecs.lookup(found).name.startswith("utf-8"):
        notes.append(
            f"{name} is read as {found}. If it is in another encoding, name that with --encoding."
        )
    try:
        return path.open(encoding=found, errors="surrogateescape", newline="")
    except LookupError:
        raise InvalidInput(f"There is no encoding named {encoding!r}.") from None


def _detected(path: Path) -> str:
    """What chardet makes of the first part that is more than plain ASCII, however late that comes."""
    with path.open("rb") as file:
        for block in iter(partial(file.read, _BLOCK), b""):
            if not block.isascii() or b"\0" in block:
                import chardet

                sample = block + file.read(_BLOCK)
                return chardet.detect(sample, include_encodings=_ENCODINGS)["encoding"] or "utf-8"
    return "utf-8"
