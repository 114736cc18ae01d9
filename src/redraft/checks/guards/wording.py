"""The phrases that the guards know, read from one file for each language in languages/.

A reply need not be in its prompt's language, so a lookup tries the phrases of all languages.
languages/en.toml says what each kind of phrase is.
"""

from __future__ import annotations

import re
import tomllib
from collections.abc import Iterator
from functools import cache
from importlib.resources import files

# Chinese, Japanese, Korean and Thai join their words, so a phrase may begin or end anywhere there.
_LETTER = r"[^\W_\u0e00-\u0eff\u3040-\ud7ff]"
_EDGE = rf"(?:(?<!{_LETTER})|(?!{_LETTER}))"
_ASCII_EDGE = r"(?<![a-z0-9](?=[a-z0-9 ]))"
_LATIN = "latin"
"""Stands for the languages in Latin letters. ASCII text is in one of those, which is quicker to search."""
_MARKS = r"[\s*_#>(\[¡¿（]*"
_OTHER_KIND = re.compile(r"\{([a-z_]+)\}")
_SAME_LENGTH = str.maketrans("’ʼİёЁ\u00a0\u202f\u3000", "''iее   ")


def find(kind: str, text: str) -> re.Match[str] | None:
    """The first phrase of a kind, anywhere in the text."""
    if text.isascii():
        return _pattern(kind, _ASCII_EDGE, _LATIN).search(text.lower())
    return _pattern(kind, _EDGE).search(folded(text))


def find_all(kind: str, text: str) -> Iterator[re.Match[str]]:
    """Each phrase of a kind in the text."""
    return _pattern(kind, _EDGE).finditer(folded(text))


def opens(kind: str, text: str) -> re.Match[str] | None:
    """The phrase of a kind that the text begins with, after any marks of emphasis."""
    return _pattern(kind, _MARKS, _LATIN if text.isascii() else None).match(folded(text))


def language_of(text: str, *, least: int = 1) -> str | None:
    """The language whose commonest words the text has most of, if it has at `least` that many."""
    plain = folded(text)
    counts = {code: len(_pattern("common", _EDGE, code).findall(plain)) for code in _languages()}
    best = max(counts, key=counts.__getitem__)
    return best if counts[best] >= least else None


def target_of(instruction: str) -> str | None:
    """The language that an instruction asks to translate into, if it is one with a file."""
    plain = folded(instruction)
    for code in _languages():
        into = _phrases("into").replace("<language>", _phrases("names", code))
        if re.search(_EDGE + into, plain):
            return code
    return None


def folded(text: str) -> str:
    """The text as the files spell it. Its length stays, so a match's positions hold for both."""
    if text.isascii():
        return text.lower()
    return text.translate(_SAME_LENGTH).lower()


@cache
def _pattern(kind: str, start: str, code: str | None = None) -> re.Pattern[str]:
    phrases = _phrases(kind, code).replace("<language>", _phrases("names"))
    return re.compile(start + phrases + _EDGE)


@cache
def _phrases(kind: str, code: str | None = None) -> str:
    """One pattern for the phrases of a kind, in one language or in all."""
    if code is None or code == _LATIN:
        codes = [each for each, known in _languages().items() if kind in known]
        if code:
            codes = [each for each in codes if re.search("[a-z]{3}", _phrases("common", each))]
        return _any_of([_phrases(kind, each)[len("(?:") : -1] for each in codes])
    own = _any_of(_languages()[code].get(kind, []))
    return _OTHER_KIND.sub(lambda other: _phrases(other[1], code), own)


def _any_of(patterns: list[str]) -> str:
    return f"(?:{'|'.join(patterns) or '(?!)'})"


@cache
def _languages() -> dict[str, dict[str, list[str]]]:
    folder = files(__package__) / "languages"
    return {
        file.name.removesuffix(".toml"): tomllib.loads(file.read_text("utf-8"))
        for file in sorted(folder.iterdir(), key=lambda file: file.name)
        if file.name.endswith(".toml")
    }
