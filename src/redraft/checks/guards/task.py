"""What the user's part of a request asks for, and the material that it gives.

A guard stands back only for the thing that a phrase of the prompt asks for, or that its material
holds. No single word switches one off.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from functools import cached_property, lru_cache
from itertools import pairwise
from typing import NamedTuple

from redraft.checks.guards import wording
from redraft.checks.languages import language_named
from redraft.checks.prose import words_of
from redraft.checks.spec import TEXT_ONLY, CheckSpec
from redraft.llm.request import Message

_SENTENCE_END = re.compile(r"""[.!?]['"”’)]?\s|[。！？]""")
_CLAUSE_END = re.compile(r"[.!?;:\n。！？]|, (?=\w+ \w+ \w+)")
_COLON = re.compile(r":(?=\s|$)|：")
_QUOTED = re.compile(r'["“„«「]([^"“”«»「」]+)["”“»」]')
_END_CHARACTERS = 4000
"""Instructions stand before or after their material, so only the ends of a long prompt are read."""


class Translation(NamedTuple):
    """A task to translate: the words that ask for it, and the text to translate."""

    instruction: str
    source: str


class Task:
    """A request without the `rules` that redraft adds to it."""

    def __init__(self, asked: Sequence[Message], checks: CheckSpec, rules: Sequence[str]) -> None:
        self.checks, self.rules = checks, rules
        self._system = self._own_part(asked, "system")
        self.prompt = self._own_part(asked, "user")
        self.text = f"{self._system}\n\n{self.prompt}".strip()

    @cached_property
    def sentences(self) -> tuple[str, ...]:
        """The sentences at both of its ends."""
        return sentences_of(_ends(self.text))

    @cached_property
    def translation(self) -> Translation | None:
        """Its two parts, if the task is to translate."""
        for sentence in self.sentences:
            if not wording.opens("translate", sentence):
                continue
            colon = _COLON.search(sentence)
            instruction = sentence[: colon.end()] if colon else sentence
            return Translation(instruction, self._source_beside(instruction))
        if self.checks.keeps and self.checks.language:  # however the prompt puts it
            name = language_named(self.checks.language).name
            return Translation(f"Translate into {name}:", self.checks.keeps)
        return None

    @cached_property
    def speaks_to_someone(self) -> bool:
        """Whether it asks for a reply, a letter or other words that one person says to another."""
        return any(wording.opens("address", each) for each in sentences_of(self._instructions))

    @property
    def is_question(self) -> bool:
        """Whether "Of course!" could be its answer, and not only a promise of one."""
        questions = [each for each in self.sentences if each.endswith(("?", "？"))]
        # "Can you write a slogan for it?" is a request, and "Can you help me?" is a question.
        return any(
            not wording.opens("polite", each) or len(words_of(each)) < 5 for each in questions
        )

    @property
    def lacks_material(self) -> bool:
        """Whether it ends where its material should begin."""
        return self.prompt.rstrip(" \n\"'“”`").endswith((":", "："))

    @cached_property
    def verbs(self) -> set[str]:
        """The stems of the words that its instructions begin with, such as "summa"."""
        stems = set()
        for sentence in sentences_of(self._instructions):
            polite = wording.opens("polite", sentence)
            words = words_of(sentence[polite.end() :] if polite else sentence)
            stems.update(stems_of(" ".join(words[:1])))
        return stems

    def asks_for(self, kind: str) -> bool:
        """Whether it has a phrase of this kind that no "not" or "without" comes before."""
        for found in wording.find_all(kind, self._instructions):
            before = self._instructions[max(0, found.start() - 40) : found.start()]
            if not wording.find("negation", _CLAUSE_END.split(before)[-1]):
                return True
        return False

    def has(self, words: str) -> bool:
        """Whether it has these words in this order, whatever their case and punctuation."""
        return f" {' '.join(words_of(words))} " in self._words

    def is_restated_by(self, sentence: str) -> bool:
        """Whether much of a sentence is made of the task's own words."""
        stems = stems_of(sentence)
        shared = len(stems & stems_of(_ends(self.text)))
        return shared >= 3 or 0 < len(stems) <= 2 * shared

    @cached_property
    def _words(self) -> str:
        return f" {' '.join(words_of(self.text))} "

    @cached_property
    def _instructions(self) -> str:
        if self.translation and self.translation.source:
            return _ends(self.text.replace(self.translation.source, ""))
        return _ends(self.text)

    def _source_beside(self, instruction: str) -> str:
        if instruction not in self.prompt:  # it is the system message that asks
            return self.prompt
        before, _, after = self.prompt.partition(instruction)
        if instruction.endswith((":", "：")) and after.strip():
            return after.strip()
        # The rest of its line says more about the task, and may end in a label such as "Text:".
        rest_of_line, _, below = after.partition("\n")
        labelled = _COLON.split(rest_of_line, maxsplit=1)[1:]
        quoted = _QUOTED.findall(instruction)
        for source in ("\n".join([*labelled, below]), *quoted, before, rest_of_line):
            if source.strip():
                return source.strip()
        return ""

    def _own_part(self, asked: Sequence[Message], role: str) -> str:
        request = "\n\n".join(message.content for message in asked if message.role == role)
        ours = {*self.rules, TEXT_ONLY}
        return "\n".join(line for line in request.splitlines() if line not in ours).strip()


@lru_cache(8)  # several guards ask it of one draft
def sentences_of(text: str) -> tuple[str, ...]:
    """The text's sentences. The end of a line ends one too."""
    lines = _SENTENCE_END.sub(lambda end: end[0] + "\n", text).split("\n")
    return tuple(filter(None, map(str.strip, lines)))


def lines_of(text: str) -> list[str]:
    """The text's lines that have words."""
    return [line for line in text.splitlines() if any(map(str.isalnum, line))]


def stems_of(text: str) -> set[str]:
    """The starts of the longer words, and each pair of Chinese characters or katakana."""
    words = words_of(text)
    stems = {word[:5] for word in words if len(word) > 3}
    stems |= {word[:2] for word in words if len(word) > 1 and "가" <= word[0] <= "힣"}
    for first, second in pairwise(words):
        if "ァ" <= first <= "鿿" and "ァ" <= second <= "鿿":
            stems.add(first + second)
    return stems


def _ends(text: str) -> str:
    if len(text) <= 2 * _END_CHARACTERS:
        return text
    return f"{text[:_END_CHARACTERS]}\n{text[-_END_CHARACTERS:]}"
