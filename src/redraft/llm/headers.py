"""What a provider's response headers say about when to call again."""

from __future__ import annotations

import re
import time
from collections.abc import Mapping
from contextlib import suppress
from datetime import datetime
from email.utils import parsedate_to_datetime

from redraft.session.limits import MAX_SECONDS

_SECONDS_IN = {"ms": 0.001, "s": 1, "m": 60, "h": 3600}
_SPAN = re.compile(r"(\d+(?:\.\d+)?)(ms|s|m|h)")
_EPOCH = 10**9


def retry_after(headers: Mapping[str, str]) -> float | None:
    """The seconds that a provider asks us to wait. Names are in lower case."""
    precise = headers.get("retry-after-ms")
    return seconds_in(f"{precise}ms" if precise else headers.get("retry-after", ""))


def used_up_for(headers: Mapping[str, str], input: int = 0, output: int = 0) -> float | None:
    """The seconds until the rate limit has room again, if it has none for one more such call."""
    needs = {"input": input, "output": output, "tokens": input + output}
    waits = []
    for name, left in headers.items():
        if "ratelimit" in name and "remaining" in name and left.isdecimal():
            needed = next((tokens for kind, tokens in needs.items() if kind in name), 1)
            if int(left) < max(1, needed):
                waits.append(seconds_in(headers.get(name.replace("remaining", "reset"), "")))
    return max(filter(None, waits), default=None)


def seconds_in(text: str) -> float | None:
    """A wait as providers write it: "20", "6m0s", a date, or a time since 1970."""
    seconds = None
    if re.fullmatch(r"\d+(\.\d+)?", text := text.strip()):
        seconds = float(text)
        if seconds > _EPOCH:
            seconds = (seconds / 1000 if seconds > 1000 * _EPOCH else seconds) - time.time()
    elif text and not _SPAN.sub("", text):
        seconds = sum(float(amount) * _SECONDS_IN[unit] for amount, unit in _SPAN.findall(text))
    elif text:
        for parse in (datetime.fromisoformat, parsedate_to_datetime):
            with suppress(ValueError):
                seconds = parse(text).timestamp() - time.time()
    return None if seconds is None else min(max(0.0, seconds), MAX_SECONDS)
