"""Limits on what a session may hold, the base of every model, and how values become stored JSON."""

import json
import re
from typing import Annotated, Any, Self

from pydantic import BaseModel, ConfigDict, Field
from pydantic_core import to_jsonable_python

from redraft.core.errors import InvalidInput
from redraft.core.images import embedded

MAX_BYTES = 2 * 1024 * 1024
MAX_DEPTH = 64
MAX_KEY_LENGTH = 1024
MAX_ATTEMPTS = 1000
MAX_SESSION_ATTEMPTS = 10_000
MAX_CANDIDATES = 32
MAX_PLAN_STEPS = 1000
MAX_SAMPLE = 1000
MAX_CHECKPOINTS = 10_000
CHECKPOINTS_FACTOR = 16
"""A session's checkpoints or its plan may hold this many times the limit for one value."""
MAX_TEXT = 8000
"""Feedback and error messages are cut to this many characters."""
MAX_SECONDS = 10 * 365 * 86400
RUN_FIRST_WAVE, MOST_AT_ONCE = 16, 256
"""The rows that `redraft run` and `app.map` have running at first, and at most."""
RUN_DRAIN_SECONDS = 5
"""How long they let calls in flight finish when they are stopped."""

NAME_PATTERN = r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,127}"
Name = Annotated[str, Field(pattern=f"^{NAME_PATTERN}$")]
Key = Annotated[str, Field(min_length=1, max_length=MAX_KEY_LENGTH)]
_ENVELOPE_BYTES, _ENVELOPE_DEPTH = 1024, 4
_NAME = re.compile(NAME_PATTERN)
_ENCODER = json.JSONEncoder(
    ensure_ascii=False,
    allow_nan=False,
    separators=(",", ":"),
    default=lambda value: embedded(value) or to_jsonable_python(value),
)


class TooLarge(InvalidInput):
    """A value is over one of the limits above."""


def check_name(name: str, what: str) -> str:
    """The name, if it is valid.

    Names go into Redis keys and Celery messages unescaped, so their alphabet is small.
    """
    if not isinstance(name, str) or not _NAME.fullmatch(name):
        raise InvalidInput(
            f"The {what} {clip(repr(name), 60)} is not valid: "
            "use 1 to 128 letters, digits, '_', '.' or '-'."
        )
    return name


def check_key(key: str, what: str = "key") -> str:
    """The key, if it is text of an allowed length."""
    if not isinstance(key, str) or not 0 < len(key) <= MAX_KEY_LENGTH:
        raise InvalidInput(f"The {what} must be text of 1 to {MAX_KEY_LENGTH} characters.")
    encode(key, f"The {what}")
    return key


def check_seconds(seconds: float, what: str) -> float:
    """The duration, if it is within bounds."""
    if not 0 <= seconds <= MAX_SECONDS:
        raise InvalidInput(f"The {what} must be from 0 seconds to 10 years, not {seconds}.")
    return seconds


def encode(value: Any, what: str, max_bytes: int = MAX_BYTES, *, wrapped: bool = False) -> str:
    """JSON that is known to load again, or an error that names `what`.

    A value that is `wrapped` in a record of ours gets a little room for that record.
    """
    try:
        text = _ENCODER.encode(value)
        size = len(text.encode())
    except RecursionError:
        raise TooLarge(f"{what} is nested more than {MAX_DEPTH} levels deep.") from None
    except UnicodeEncodeError:
        raise InvalidInput(f"{what} holds a lone surrogate, which is not Unicode text.") from None
    except (TypeError, ValueError) as error:
        raise InvalidInput(f"{what} cannot be stored as JSON: {error}.") from None
    most_bytes, most_depth = max_bytes, MAX_DEPTH
    if wrapped:
        most_bytes += _ENVELOPE_BYTES
        most_depth += _ENVELOPE_DEPTH
    if size > most_bytes:
        raise TooLarge(
            f"{what} is {size:,} bytes and the limit is {max_bytes:,}. "
            "Pass a reference to it, or raise REDRAFT_MAX_BYTES."
        )
    brackets = text.count("[") + text.count("{")
    if brackets > MAX_DEPTH and _too_deep(json.loads(text), most_depth):
        raise TooLarge(f"{what} is nested more than {MAX_DEPTH} levels deep.")
    return text


def _too_deep(value: Any, depth: int) -> bool:
    level = [value]
    for _ in range(depth):
        level = [
            child
            for parent in level
            if isinstance(parent, list | dict)
            for child in (parent.values() if isinstance(parent, dict) else parent)
        ]
    return any(isinstance(item, list | dict) for item in level)


def clip(text: str, length: int = MAX_TEXT) -> str:
    """`text`, shortened to `length` characters and safe to store."""
    if len(text) > length:
        text = text[: length - 1] + "…"
    return well_formed(text)


def well_formed(text: str) -> str:
    """`text` with no lone surrogate, which could not be stored or sent."""
    return text if text.isascii() else text.encode(errors="replace").decode()


class Frozen(BaseModel):
    """A model that cannot be changed."""

    # Building validators on first use keeps `from redraft import Client` quick.
    model_config = ConfigDict(frozen=True, defer_build=True, allow_inf_nan=False)


class Replaceable(Frozen):
    """One that the rules make changed copies of."""

    def replace(self, **changes: Any) -> Self:
        """A copy with these fields changed."""
        return self.model_copy(update=changes)
