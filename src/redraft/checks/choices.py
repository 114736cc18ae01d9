"""Finds the choice that a reply means."""

from __future__ import annotations

import unicodedata
from collections.abc import Sequence
from typing import Any

_AROUND = " \t\r\n\"'“”„‘’«»*`"
_FULL_STOPS = ".。"


def chosen(value: Any, choices: Sequence[str]) -> Any:
    """The choice as it was given, or else the value as it is. Each item of a list is one."""
    if isinstance(value, list):
        return [chosen(each, choices) for each in value]
    if not isinstance(value, str):
        return value
    for spelling in (str.strip, _bare, folded):
        meant = [each for each in choices if spelling(each) == spelling(value)]
        if meant:
            return meant[0] if len({*meant}) == 1 else value
    return value


def _bare(text: str) -> str:
    return " ".join(text.strip(_AROUND).rstrip(_FULL_STOPS + _AROUND).split())


def folded(text: str) -> str:
    """The text in one case, without quotes, extra space or a closing full stop."""
    return unicodedata.normalize("NFKC", _bare(text)).casefold()
