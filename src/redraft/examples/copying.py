"""Tells when a draft has taken from its example what belongs to the example's row.

A draft may share its example's build and its stock phrases, since that is what an example is for.
"""

from __future__ import annotations

from collections.abc import Iterable
from itertools import pairwise
from typing import Any

import regex

from redraft.checks.gates import prose
from redraft.checks.placeholders import LINK
from redraft.checks.prose import numbers_missing, words_of
from redraft.checks.similarity import are_too_alike, shingles_of
from redraft.core.text import as_object, as_text
from redraft.examples.rules import Example
from redraft.llm.replies import FEEDBACK, UnusableReply

_ALIKE, _SHORT = 0.8, 3
_WORD = r"[\p{L}\p{N}]+"
_NAME = r"\b(\p{Lu}[\p{L}\p{N}]{2,})\b"
_CODE = regex.compile(r"\b(\p{L}+\p{N}[\p{L}\p{N}]*|\p{Ll}+\p{Lu}\p{L}+)\b")
_IN_A_SENTENCE = regex.compile(rf"(?<=[\p{{L}}\p{{N}},] [\"'“„«(]?){_NAME}")
_AS_A_VALUE = regex.compile(rf"(?m)(?<=: [\"'“„«]?){_NAME}(?=(?: {_WORD}){{0,2}} ?(?:[^\w ]|$))")
_DATE = regex.compile(r"\b\d{4}-\d\d-\d\d\b|\b\d\d?[./]\d\d?[./]\d{4}\b")
_BETWEEN_LABELS = regex.compile(r"\n|[,;>/|›»]")
_GERMAN = {"der", "das", "und", "mit", "für", "ist", "ein", "eine", "aus", "nicht", "sie"}


def check_not_copied(draft: Any, own: str, examples: Iterable[Example]) -> None:
    """Raises `UnusableReply` if a draft copies an example. `own` is all that its own row says."""
    text = prose(as_object(draft))
    for example in examples:
        asked = "\n".join(each.content for each in example.asked)
        answer = prose(as_object(example.answer))
        if _is_a_copy(text, own, answer, asked):
            raise UnusableReply("copied", FEEDBACK["copied"], as_text(draft))
        # Links and dates count as wholes, since two rows share their parts by chance.
        wholes = [*LINK.findall(text), *_DATE.findall(text)]
        rest = _DATE.sub(" ", LINK.sub(" ", text))
        taken = [each for each in wholes if each in asked and each.lower() not in own.lower()]
        taken += _names_taken(rest, own, answer, asked)
        taken += _numbers_taken(rest, own, answer, asked)
        if taken:
            listed = ", ".join(f'"{each}"' for each in taken[:5])
            feedback = f"Use only what this request says. It does not have {listed}."
            raise UnusableReply("copied", feedback, as_text(draft))


def _is_a_copy(text: str, own: str, answer: str, asked: str) -> bool:
    if not are_too_alike(shingles_of(text), shingles_of(answer), _ALIKE):
        return False
    words, given, theirs = words_of(text), {*words_of(own)}, {*words_of(asked)}
    if {*words} <= given:  # a label from the prompt's list, or a quote of its material
        return False
    # Two sums can have one result, and two tickets the same labels.
    if all(len(words_of(each)) <= _SHORT for each in _BETWEEN_LABELS.split(text)):
        return {*words} - given <= theirs
    # Rows that differ in little, as the strings of an interface do, rightly get much the same text.
    new, particular = {*words} - {*words_of(answer)}, given - theirs
    return not (new & particular or 0 < len(particular) <= len(new))


def _names_taken(text: str, own: str, answer: str, asked: str) -> list[str]:
    """A capital at the start of a sentence makes no name, and in German none makes one."""
    whole = "\n".join([text, answer, asked])
    names = {*_CODE.findall(asked), *_AS_A_VALUE.findall(asked)}
    if len(_GERMAN.intersection(words_of(whole))) < 2:
        names.update(_IN_A_SENTENCE.findall(whole))
    written = {*regex.findall(_WORD, whole)}
    theirs = {*words_of(asked)} - {*words_of(own)}
    taken = []
    for word in dict.fromkeys(regex.findall(_WORD, text)):
        is_also_plain = word.istitle() and word.lower() in written
        if word in names and not is_also_plain and theirs.issuperset(words_of(word)):
            taken.append(word)
    return taken


def _numbers_taken(text: str, own: str, answer: str, asked: str) -> list[str]:
    """A single digit turns up by chance, so it counts only beside the same word."""
    words = words_of(text)
    if len(words) <= _SHORT:
        return []
    shared = {*pairwise(words)} & {*pairwise(words_of(f"{asked}\n{answer}"))}
    beside_the_same = {word for pair in shared for word in pair}
    made_up = numbers_missing(text, f"{own}\n{asked}")
    return [
        number
        for number in numbers_missing(text, own)
        if number not in made_up and (len(number) > 1 or number in beside_the_same)
    ]
