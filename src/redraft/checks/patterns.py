"""Users' regular expressions, compiled and matched within limits on time and memory."""

from __future__ import annotations

import math
import re
import subprocess
from functools import lru_cache
from typing import Any

from redraft.child_process import start_python

PATTERN_SECONDS = 1.0
_SURELY_SMALL, _MEGABYTES, _COMPILE_SECONDS = 50_000, 64, 2
_TRIAL = f"""
import contextlib, resource, sys, regex
for limit, most in (("DATA", {_MEGABYTES} << 20), ("CPU", {_COMPILE_SECONDS}), ("CORE", 0)):
    with contextlib.suppress(ValueError):
        resource.setrlimit(getattr(resource, "RLIMIT_" + limit), (most, most))
with contextlib.suppress(regex.error, RecursionError):
    regex.compile(sys.stdin.buffer.read().decode(errors="surrogatepass"))
"""


class TooSlow(Exception):
    """A check has used up its time or its memory on one value."""


def check_pattern(pattern: str) -> str:
    """Raises `ValueError` unless the pattern is valid, and small enough to compile."""
    _compiled(pattern)
    return pattern


def check_pattern_size(pattern: str) -> None:
    """Raises `ValueError` if compiling the pattern would take too much memory or time."""
    if _size_at_most(pattern) > _SURELY_SMALL and not _survives_trial(pattern):
        raise ValueError(
            f"the regular expression takes more than {_MEGABYTES} MB or {_COMPILE_SECONDS} s to "
            "compile. Use smaller counts, or fewer repeats inside repeats"
        )


def search(pattern: str, text: str) -> bool:
    """Whether the pattern matches anywhere in the text. Raises `TooSlow`."""
    try:
        return bool(_compiled(pattern).search(text, timeout=PATTERN_SECONDS, concurrent=True))
    except (TimeoutError, MemoryError):
        raise TooSlow(f"matching {pattern!r} took too long") from None


@lru_cache(32)
def _compiled(pattern: str) -> Any:
    import regex  # a producer that sets no pattern need not load it

    check_pattern_size(pattern)
    try:
        return regex.compile(pattern, cache_pattern=False)
    except (regex.error, RecursionError, OverflowError) as error:
        raise ValueError(f"not a valid regular expression: {error}") from None


def _size_at_most(pattern: str) -> float:
    """The `regex` library writes out each repeat's least count. This takes them all as nested."""
    if len(pattern) > _SURELY_SMALL // 10:
        return math.inf
    counts = (re.sub(r"\D", "", each) for each in re.findall(r"(?<=\{)[^{},]*", pattern))
    doublings = min(pattern.count("+"), pattern.count(")"))
    repeats = math.prod(float(each or 0) + 1 for each in counts)
    return len(pattern) * repeats * 2.0 ** min(doublings, 99)


@lru_cache(256)
def _survives_trial(pattern: str) -> bool:
    """Compiling cannot be interrupted, so a pattern that may be large is tried in another process."""
    with start_python("-c", _TRIAL, stdin=subprocess.PIPE) as trial:
        trial.communicate(pattern.encode(errors="surrogatepass"))
    return trial.returncode == 0
