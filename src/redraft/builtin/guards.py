"""The guards: a draft must be an answer, and not a refusal, a recital of its task, or chatter.

They go by wording, so they cost no call. Each is narrow on purpose: a false alarm throws away a
good draft. benchmarks/guards.py counts those on real responses.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import regex

from redraft.builtin.chatter import without_chatter
from redraft.builtin.refusals import refuses
from redraft.builtin.terms import occurs, words_of
from redraft.llm.replies import EMPTY, UnusableReply
from redraft.llm.request import Message
from redraft.session.checks import CheckSpec
from redraft.session.text import as_text

# What redraft itself tells a model: sentences that never vary, and the starts of its rules.
_OUR_WORDS = regex.compile(
    r"give only the answer|the reply was (?:cut off at|empty\.)|write a (?:shorter one|better version)\."
    r"|; that was \d+\.|it will be judged by this|these fields are done, and|the model refused to answer"
    r"|do not repeat the instructions or",
    regex.IGNORECASE,
)
_OUR_RULE = regex.compile(
    r"""(?:[^:"]{1,100}: )?((?:Use the word "|Do not use "|Write at (?:most|least) \d|Give a list of exactly"""
    r"|Use no numbers|The text must match).*)"
)
_INSTRUCTION = regex.compile(
    r"\W*(?:please )?(?:write|describe|mention|include|use the words?|your (?:task|answer|response))\b",
    regex.IGNORECASE,
)
_FIRST_INSTRUCTION = regex.compile(
    r"\W*(?:please )?(?:summari[sz]e|explain|compose|draft|generate|create|list|translate"
    r"|rewrite|give|name)\b(?!:)",
    regex.IGNORECASE,
)
_LABEL = regex.compile(
    r"^\W*(?:prompt|task|question|request|instructions?|user):", regex.IGNORECASE
)
_LONGEST_RECITAL = 50_000
_ABOUT_ITSELF = regex.compile(
    r"\b(?:this|the|my|that|your) (?:\w+ )?(?:sentence|text|description|answer|response|paragraph|slogan|version)"
    r" (?:\w+ ){0,3}(?:incorporat|contain|includ|us(?:e|ing)|featur|mention)\w* (?:all |each of "
    r"|of )*(?:the|these|those) (?:\w+ )?(?:words?|terms?|keywords?)\b"
    r"|\bI(?: will|'ll| am going to|'m going to| can)? (?:now )?(?:write|wrote|create|compose) (?:\w+ ){1,3}"
    r"(?:(?:that|which) (?:will )?)?(?:incorporat|contain|includ|us(?:e|ing)|with)\w* "
    r"(?:all )?the (?:\w+ )?words?\b"
    r"|\bI(?:'ve| have)? (?:used|included|incorporated) (?:all )?the (?:\w+ )?(?:words?|terms?|keywords?)\b"
    r"|^\W*(?:the )?(?:required |key ?)?words(?: used| are| included)?:",
    regex.IGNORECASE,
)
_ASKS_FOR_PROSE = regex.compile(
    r"\b(?:sentence|descri\w+|story|paragraph|essay|article|poem)", regex.IGNORECASE
)
_SENTENCE_END = regex.compile(r"[.!?]['\"”’)]?\K\s+|[。！？]\K|\n+")
_ARTICLES = {"the", "a", "an"}
_JOINING_WORDS = {"and", "or", "words", "word", *_ARTICLES}

_REFUSED = "The model refused to answer."
_RECITED = "Do not repeat the instructions or talk about them."


class Guards:
    """The guards for one draft: its checks, their `rules` in words, and what the model was `asked`."""

    def __init__(self, checks: CheckSpec, rules: Sequence[str], asked: Sequence[Message]) -> None:
        self._terms = checks.contains
        self._rules = [found[1] for found in map(_OUR_RULE.match, rules) if found]
        request = "\n\n".join(message.content for message in asked if message.role != "assistant")
        own = (
            line
            for line in request.splitlines()
            if line not in rules and not _OUR_WORDS.search(line)
        )
        self._task = "\n".join(own).strip()
        """The user's own part of the request."""
        first = next((message.content for message in asked if message.role == "user"), "")
        self._opening = _sentences(first[:_LONGEST_RECITAL])[:1]

    def answer_in(self, draft: str) -> str:
        """A draft of text without its chatter. Raises `UnusableReply` if it is no answer."""
        text = without_chatter(draft, self._task)
        if not text:
            raise UnusableReply("empty", EMPTY, draft)
        self._check(text, draft, in_field=False)
        if len(text) < _LONGEST_RECITAL and self._holds_by_reciting(text):
            raise UnusableReply("recited", _RECITED, draft)
        return text

    def answer_in_fields(self, draft: Any) -> Any:
        """A structured draft without chatter. Raises `UnusableReply` if a text in it is no answer."""
        whole, opening = as_text(draft), self._instructions(self._opening)

        def checked(value: Any) -> Any:
            if isinstance(value, dict):
                return {name: checked(each) for name, each in value.items()}
            if not isinstance(value, str):
                return [*map(checked, value)] if isinstance(value, list) else value
            text = without_chatter(value, self._task)
            self._check(text, whole, in_field=True)
            if len(text) < _LONGEST_RECITAL and _spaced(text) in opening:
                raise UnusableReply("recited", _RECITED, whole)
            # What was extracted from the task's own material stays to the letter.
            return value if text == value.strip() or value in self._task else text

        return checked(draft)

    def _check(self, text: str, whole: str, *, in_field: bool) -> None:
        if refuses(text, self._task, in_field=in_field):
            raise UnusableReply("refused", _REFUSED, whole)
        plain, task = _plain(text), _plain(self._task)
        ours = _OUR_WORDS.findall(text) + self._rules
        if any(words in plain and words not in task for words in map(_plain, ours)):
            raise UnusableReply("recited", _RECITED, whole)

    def _holds_by_reciting(self, text: str) -> bool:
        """Whether the draft is nothing, or lacks what it must have, once its recitals are taken out.

        A draft that was told to repeat its prompt, and then answers it, is therefore left alone.
        """
        task = self._task[:_LONGEST_RECITAL]
        instructions, sentences = self._instructions(_sentences(task)), _sentences(text)
        own = [
            each
            for each in sentences
            if not (_is_one_of(instructions, each) or _is_about_itself(each))
        ]
        rest = " ".join(own)
        words, asked = words_of(rest), words_of(task)
        is_whole = len(own) == len(sentences) and not _LABEL.match(text)
        whole = words if is_whole else words_of(_LABEL.sub("", text))
        if len(asked) > 2 and asked in (whole, words):
            return True
        if len(own) < len(sentences):
            held = [term for term in self._terms if occurs(term, text, whole=False)]
            if not words or not all(occurs(term, rest, whole=False) for term in held):
                return True
        if len(self._terms) < 2 or not _ASKS_FOR_PROSE.search(task):
            return False
        # A bare list of the required words is not the sentence that was asked for.
        stems = tuple(word for term in self._terms for word in words_of(term))
        listed = "," in rest or len(own) > 1 or (len(stems) > 2 and not _ARTICLES & {*words})
        return listed and all(word in _JOINING_WORDS or word.startswith(stems) for word in words)

    def _instructions(self, sentences: Sequence[str]) -> set[str]:
        """Those sentences of the request that say what to do, and are not material to work on."""
        found = (
            _spaced(each)
            for each in sentences
            if _INSTRUCTION.match(each)
            or (each in self._opening and _FIRST_INSTRUCTION.match(each))
        )
        return {sentence for sentence in found if sentence.count(" ") >= 2}


def _is_one_of(instructions: set[str], sentence: str) -> bool:
    return bool(instructions) and _spaced(_LABEL.sub("", sentence)) in instructions


def _is_about_itself(sentence: str) -> bool:
    lower = sentence.lower()
    return ("word" in lower or "term" in lower) and bool(_ABOUT_ITSELF.search(sentence))


def _sentences(text: str) -> list[str]:
    return [each for each in _SENTENCE_END.split(text) if each.strip()]


def _spaced(text: str) -> str:
    return " ".join(words_of(text))


def _plain(text: str) -> str:
    return text.lower().replace("“", '"').replace("”", '"').rstrip(".")
