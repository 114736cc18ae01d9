"""Opens a text file in whichever encoding it was saved, and refuses to guess wildly."""

from __future__ import annotations

import codecs
import io
import re
from pathlib import Path

from redraft.errors import InvalidInput

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF8, "utf-8-sig"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_BLOCK = 1 << 17


def open_text(path: Path, encoding: str | None, name: str) -> io.TextIOWrapper:
    """Open a file as text.

    Bytes that do not decode come through as lone surrogates, and fail only their own row.
    """
    try:
        return path.open(
            encoding=encoding or _detect(path, name), errors="surrogateescape", newline=""
        )
    except LookupError:
        raise InvalidInput(f"There is no encoding named {encoding!r}.") from None


def _detect(path: Path, name: str) -> str:
    with path.open("rb") as file:
        head = file.read(4096)
        for mark, encoding in _MARKS:
            if head.startswith(mark):
                return encoding
        for offset, encoding in ((1, "utf-16-le"), (0, "utf-16-be")):
            if head[offset::2].count(0) > len(head) / 8 > head[1 - offset :: 2].count(0):
                return encoding
        if head.count(0) > len(head) / 20:
            raise InvalidInput(f"{name} is not a text file, an .xlsx workbook or Parquet.")
        # One odd byte can come at the very end, so the whole file decides.
        file.seek(0)
        valid, invalid, sample = 0, 0, b""
        decoder = codecs.getincrementaldecoder("utf-8")("surrogateescape")
        while block := file.read(_BLOCK):
            text = decoder.decode(block)
            bad = len(text) - len(text.encode(errors="ignore").decode())
            valid += len(text) - len(text.encode("ascii", errors="ignore")) - bad
            invalid += bad
            sample += block[: _BLOCK - len(sample)] if bad else b""
        invalid += len(decoder.decode(b"", final=True))
        sample = sample or head
    return "utf-8" if valid >= invalid else _legacy(sample, name)


def _legacy(sample: bytes, name: str) -> str:
    """Western text has a few accents among plain letters. Other scripts come as long runs."""
    in_runs = sum(map(len, re.findall(rb"[\x80-\xff]{4,}", sample)))
    high = sum(byte > 127 for byte in sample)
    try:
        western = not re.search(
            r"[a-z][³¹¥£¯¼¾¿ŽŠ][a-z]|[a-zA-Z][‚ƒ„†‡ˆ‰‹][a-z]", sample.decode("cp1252")
        )
    except UnicodeDecodeError:
        western = False
    if western and in_runs <= high / 4:
        return "cp1252"
    from charset_normalizer import from_bytes

    guess = from_bytes(sample).best()
    example = f", perhaps {guess.encoding}" if guess else ""
    raise InvalidInput(
        f"{name} is not UTF-8, UTF-16 or Windows-1252. Save it as UTF-8, "
        f"or name its encoding with --encoding{example}."
    )
