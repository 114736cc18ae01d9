"""Finds terms and counts words, in any script."""

from __future__ import annotations

import unicodedata
from functools import lru_cache

import regex

_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}ー\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}"
# Not \w: that takes in "_", and _a word_ in Markdown is still that word.
_LETTER = rf"[[\p{{L}}\p{{M}}\p{{N}}]--[{_UNSPACED}]]"
_IS_LETTER = regex.compile(_LETTER, regex.V1)
_WORD = regex.compile(rf"[[{_UNSPACED}]--\p{{M}}]|{_LETTER}[^\s—–{_UNSPACED}]*", regex.V1)


def _folded(text: str) -> str:
    text = unicodedata.normalize("NFKC", unicodedata.normalize("NFKC", text).casefold())
    return text.replace("’", "'")


@lru_cache(1024)
def _pattern(term: str, whole: bool) -> regex.Pattern[str]:
    term = _folded(term).strip()
    start = f"(?<!{_LETTER})" if _IS_LETTER.match(term[0]) else ""
    end = f"(?!{_LETTER})" if whole and _IS_LETTER.match(term[-1]) else ""
    return regex.compile(start + r"\s+".join(map(regex.escape, term.split())) + end, regex.V1)


def occurs(term: str, text: str, *, whole: bool) -> bool:
    """Whether `term` is in `text`, from the start of a word or, with `whole`, as a whole word."""
    return _pattern(term, whole).search(_folded(text)) is not None


def count_words(text: str) -> int:
    """The number of words in `text`.

    In a script written without spaces, each character counts as a word.
    """
    return len(_WORD.findall(text))
