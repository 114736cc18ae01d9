"""JSON values as text, text that someone typed as values, and headers as field names."""

import json
import re
import unicodedata
from functools import lru_cache
from typing import Any

_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_BLANK = re.compile(r"[\s\u00ad\u200b-\u200f\u2060\u2800\u3164\ufeff]*")


def printable(text: str) -> str:
    """Text for a terminal, with any control characters spelt out."""
    return _CONTROL.sub(lambda found: f"\\u{ord(found[0]):04x}", text)


def as_text(value: Any, *, indent: int | None = None, none: str = "") -> str:
    """Text as it is, and any other value as JSON. None becomes `none`."""
    if isinstance(value, str):
        return value
    return none if value is None else json.dumps(value, ensure_ascii=False, indent=indent)


def as_list(cell: Any) -> Any:
    """The list in a cell, which is JSON or comma-separated. Anything but text is left as it is."""
    if not isinstance(cell, str):
        return cell
    if cell.lstrip().startswith("["):
        try:
            return json.loads(cell)
        except (ValueError, RecursionError):
            pass
    return [item.strip() for item in cell.split(",") if item.strip()]


def as_object(cell: Any) -> Any:
    """The JSON value in a cell, or the cell itself if it holds none."""
    try:
        return json.loads(cell) if isinstance(cell, str) else cell
    except (ValueError, RecursionError):
        return cell


def is_empty(draft: Any) -> bool:
    """Whether a draft is nothing, or only white space. An empty list can be a true answer."""
    return draft is None or (isinstance(draft, str) and bool(_BLANK.fullmatch(draft)))


def unix_lines(text: str) -> str:
    """The text with line feeds for the line endings that browsers and spreadsheets write."""
    return text.replace("\r\n", "\n").replace("\r", "\n")


def counted(count: int, thing: str) -> str:
    """Such as "1 row" or "2,000 rows"."""
    ending = "" if count == 1 else "s"
    return f"{count:,} {thing}{ending}"


@lru_cache(4096)
def column_name(header: str) -> str:
    """The same name however it was typed: 'Max Words ', 'max-words' and 'MAX_WORDS' agree."""
    return re.sub(r"[\s_-]+", "_", unicodedata.normalize("NFKC", header).strip().lower())


@lru_cache(4096)
def loose_name(header: str) -> str:
    """For matching a column to a field, where 'maxWords' agrees with those too."""
    return column_name(header).replace("_", "")


def source_column(placeholder: str) -> str:
    """The column that a placeholder such as `spec.colour` or `tags[0]` reaches into."""
    return re.split(r"[.\[]", placeholder)[0]
