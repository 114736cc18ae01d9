"""Tells whether a text is in a language. The detector is py3langid, whose model comes in its package."""

from __future__ import annotations

import re
import threading
from functools import cache, lru_cache
from typing import Any, NamedTuple

_SHORTEST_BYTES = 20
_LEAST_ODDS = 0.15
"""A text is in another language only if the wanted one is this much less likely. Near ones get mixed up."""
_NO_LANGUAGE = "zxx"
_TAG = re.compile(r"([a-z]{2,3})(?:[-_]\w+)*", re.IGNORECASE)
_KNOWN_AS = {"nb": "no", "nn": "no", "fil": "tl", "cmn": "zh", "greek": "el", "farsi": "fa"}
_loading = threading.Lock()


class Language(NamedTuple):
    """The detector's code for a language, and what a prompt calls it."""

    code: str
    name: str


@lru_cache(256)
def language_named(given: str) -> Language:
    """The language with this code, tag or English name, such as "de", "pt-BR" or "German"."""
    from iso639 import Lang, is_language

    tag = _TAG.fullmatch(given)
    plain = (tag[1] if tag else given).lower()
    for spelling in (_KNOWN_AS.get(plain, plain), given.title()):
        if is_language(spelling):
            found = Lang(spelling)
            code = found.pt1 or found.pt3
            code = _KNOWN_AS.get(code, code)
            if code in _detector().labels:
                return Language(code, _with_tag(code, given))
    raise ValueError(f"'{given}' is no language that can be told. Give a code, such as de or pt-BR")


def other_language(text: str, wanted: Language) -> str | None:
    """The name of the language that a text is clearly in, unless that is the wanted one."""
    if len(" ".join(re.findall(r"[^\d\s!-@]+", text)).encode(errors="replace")) < _SHORTEST_BYTES:
        return None
    chances = dict(_detector().rank(text))
    # Those with longer codes are mostly dialects, which it takes many a short text for.
    rivals = [code for code in chances if len(code) == 2 or code == _NO_LANGUAGE]
    likeliest = max(rivals, key=chances.__getitem__)
    if likeliest == _NO_LANGUAGE or chances[wanted.code] >= _LEAST_ODDS * chances[likeliest]:
        return None
    return None if _KNOWN_AS.get(likeliest) == wanted.code else _name_of(likeliest)


def _with_tag(code: str, given: str) -> str:
    name = _name_of(code)
    return name if given.lower() in (code, name.lower()) else f"{name} ({given})"


def _name_of(code: str) -> str:
    from iso639 import Lang

    return str(Lang(code).name).partition(" (")[0].removeprefix("Modern ")


def _detector() -> Any:
    with _loading:  # it takes a second and 100 MB, so threads must not each load their own
        return _loaded()


@cache
def _loaded() -> Any:
    from py3langid.langid import MODEL_FILE, LanguageIdentifier

    return LanguageIdentifier.from_model_file(MODEL_FILE, norm_probs=True)
