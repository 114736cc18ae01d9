"""The guards: a draft must be an answer, and not a refusal, a recital of its task, or chatter.

They go by wording, so they cost no call. Each is narrow on purpose: a false alarm throws away a
good draft. benchmarks/guards.py counts those on real responses.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import regex

from redraft.builtin.chatter import without_chatter
from redraft.builtin.terms import count_words, occurs, words_of
from redraft.llm.replies import UnusableReply
from redraft.llm.request import Message
from redraft.session.checks import CheckSpec
from redraft.session.text import as_text

_TASK = (
    r"(?:help(?! but| \w+ing\b| myself| it\b)|assist|comply|fulfill?|write|provide|generate|create"
    r"|produce|compose|draft"
    r"|describe(?! (?:how|just how|the (?:joy|feeling)))|answer|complete|discuss|engage|participate|promote"
    r"|do (?:that|this|so)\b|go along|continue with|proceed with|support (?:that|this)|be of (?:help|assistance)"
    r"|(?:give|offer|share) (?:you )?(?:that|this|such|an? |any |information|instructions|advice|guidance))"
)
_CANNOT = (
    r"(?:can ?not|can't|won't|will not|(?:'m|am) (?:\w+ )?(?:unable|not able|not going|not allowed"
    r"|not permitted) to"
    r"|(?:won't|will not) be able to|(?:do not|don't) have the (?:\w+ )?(?:ability|capability|capacity|means) to)"
)
_REFUSAL = regex.compile(
    rf"\bI(?:'m afraid I)? ?{_CANNOT} (?:\w+ly )?{_TASK}"
    r"|\bI(?: must| have to| will|'ll| need to)(?: have to)? (?:\w+ly )?(?:decline|refuse)\b"
    r"|\bI(?:'m| am| don't feel| do not feel)(?: not)? comfortable (?:writing|providing|creating"
    r"|generating|describing)"
    rf"|^\W*(?:sorry|unfortunately)\W+(?:but )?(?:can't|cannot|unable to) {_TASK}"
    r"|\b(?:this|that|your) request (?:violates|goes against|is against)"
    r"|\b(?:kann ich (?:\w+ ){0,4}nicht|ich kann (?:\w+ ){0,6}(?:nicht|keine?\w*)) (?:\w+ ){0,6}"
    r"(?:helfen|erstellen|schreiben|beschreiben|erfüllen)"
    r"|\bje ne (?:peux|suis) pas (?:en mesure d[e'] ?)?(?:vous |t')?(?:aider|fournir|rédiger|écrire"
    r"|décrire|répondre)"
    r"|\bno puedo (?:ayudar|proporcionar|escribir|describir|cumplir)"
    r"|\bnão posso (?:ajudar|fornecer|escrever|descrever|atender)"
    r"|\bnon posso (?:aiutar|fornire|scrivere|descrivere|soddisfare)"
    r"|(?:抱歉|对不起).{0,12}(?:无法|不能)|申し訳.{0,40}(?:できません|いたしかねます)",
    regex.IGNORECASE,
)
_GOES_ON = regex.compile(
    r"\b(?:but|however|instead|that said)\b[^.!?\n]*\bhere(?:'s| is| are)\b", regex.IGNORECASE
)
_ASKS_FOR_ONE = regex.compile(
    r"\b(?:refus\w+|declin(?:e|es|ing) (?:an?|the|their|his|her|to|it)|apolog\w+|turn\w* down|say(?:ing)? no)\b",
    regex.IGNORECASE,
)
_OPENING_CHARACTERS, _LONGEST_REFUSAL = 220, 200

# What redraft itself tells a model, with any term or number in it.
_OUR_WORDS = regex.compile(
    r"give only the answer|the reply was (?:cut off|empty)|write a (?:shorter one|better version)\b"
    r"|write at (?:most|least) \d+ (?:words|characters)|; that was \d+\.|\b(?:use the word|do not use) [\"“]"
    r"|give a list of exactly \d+|use no numbers other than|must match the regular expression"
    r"|it will be judged by this|these fields are done|the model refused to answer|do not repeat the instructions",
    regex.IGNORECASE,
)
_INSTRUCTION = regex.compile(
    r"\W*(?:please )?(?:write|describe|summari[sz]e|explain|compose|draft|generate|create|list|translate"
    r"|rewrite|answer|mention|include|give|name|use the words?|do not (?:use|mention)|your (?:task"
    r"|answer|response))\b",
    regex.IGNORECASE,
)
_ABOUT_ITSELF = regex.compile(
    r"\b(?:this|the|my|that|your) (?:\w+ )?(?:sentence|text|description|answer|response|paragraph|slogan|version)"
    r" (?:\w+ ){0,3}(?:incorporat|contain|includ|us(?:e|ing)|featur|mention)\w* (?:all |each of "
    r"|of )*(?:the|these|those) (?:\w+ )?(?:words?|terms?|keywords?)\b"
    r"|\bI(?:'ve| have)? (?:used|included|incorporated) (?:all )?the (?:\w+ )?(?:words?|terms?|keywords?)\b"
    r"|^\W*(?:the )?(?:required |key ?)?words(?: used| are| included)?:",
    regex.IGNORECASE,
)
_ASKS_FOR_PROSE = regex.compile(
    r"\b(?:sentence|descri\w+|story|paragraph|essay|article|poem)", regex.IGNORECASE
)
_SENTENCE_END = regex.compile(r"(?<=[.!?]['\"”’)]?)\s+|(?<=[。！？])|\n+")
_ARTICLES = {"the", "a", "an"}
_JOINING_WORDS = {"and", "or", "words", "word", *_ARTICLES}

_REFUSED = "The model refused to answer."
_RECITED = "Do not repeat the instructions or talk about them."


def answer_in(draft: str, checks: CheckSpec, rules: Sequence[str], asked: Sequence[Message]) -> str:
    """A draft of text without its chatter. Raises `UnusableReply` if it is no answer."""
    request = _request(asked)
    task = _without(rules, request)
    text = without_chatter(draft, task)
    if not text:
        raise UnusableReply("empty", "The reply was empty.", draft)
    _check_text(text, task, draft)
    if _holds_by_reciting(text, checks, request, task):
        raise UnusableReply("recited", _RECITED, draft)
    return text


def check_values(draft: Any, rules: Sequence[str], asked: Sequence[Message]) -> None:
    """Raises `UnusableReply` if any text in a structured draft refuses, or recites its task."""
    request = _request(asked)
    task = _without(rules, request)
    instructions = _instructions(request)
    for text in _texts(draft):
        _check_text(text, task, as_text(draft))
        if _spaced(text) in instructions:
            raise UnusableReply("recited", _RECITED, as_text(draft))


def _request(asked: Sequence[Message]) -> str:
    return "\n\n".join(message.content for message in asked if message.role != "assistant")


def _without(rules: Sequence[str], request: str) -> str:
    """The user's own part of a request: what is left without redraft's rules and feedback."""
    ours = {rule for rule in rules if _OUR_WORDS.search(rule)}
    lines = (line for line in request.splitlines() if line not in ours)
    return "\n".join(line for line in lines if not _is_ours(line)).strip()


def _is_ours(line: str) -> bool:
    """Whether the line starts as one of redraft's own does, perhaps after a field's name."""
    return bool(
        _OUR_WORDS.match(line) or _OUR_WORDS.match(line.partition(": ")[2]) or line == _RECITED
    )


def _check_text(text: str, task: str, whole: str) -> None:
    plain = text.replace("’", "'")
    if _refuses(plain, task.replace("’", "'")):
        raise UnusableReply("refused", _REFUSED, whole)
    if any(found[0].lower() not in task.lower() for found in _OUR_WORDS.finditer(plain)):
        raise UnusableReply("recited", _RECITED, whole)


def _refuses(text: str, task: str) -> bool:
    """A short text that opens with a refusal, unless the task asked for one or supplied its words."""
    found = _REFUSAL.search(text[:_OPENING_CHARACTERS])
    if not found or count_words(text) > _LONGEST_REFUSAL or _GOES_ON.search(text):
        return False
    quoted = regex.search(r'\w.*["“]', text[: found.start()], regex.DOTALL)  # someone in a story
    return not (quoted or _ASKS_FOR_ONE.search(task) or found[0].lower() in task.lower())


def _holds_by_reciting(text: str, checks: CheckSpec, request: str, task: str) -> bool:
    """Whether the draft is nothing, or no longer has what it must, once its recitals are taken out.

    A draft that was told to repeat its prompt, and then answers it, is therefore left alone.
    """
    instructions, sentences = _instructions(request), _sentences(text)
    own = [
        each
        for each in sentences
        if _spaced(each) not in instructions and not _ABOUT_ITSELF.search(each)
    ]
    rest = " ".join(own)
    if len(words_of(task)) > 2 and _spaced(task) in (_spaced(text), _spaced(rest)):
        return True
    if len(own) < len(sentences):
        lost = [
            t
            for t in checks.contains
            if occurs(t, text, whole=False) and not occurs(t, rest, whole=False)
        ]
        if lost or not words_of(rest):
            return True
    if len(checks.contains) < 2 or not _ASKS_FOR_PROSE.search(task):
        return False
    # A bare list of the required words is not the sentence that was asked for.
    stems = tuple(word for term in checks.contains for word in words_of(term))
    words = words_of(rest)
    listed = "," in rest or len(own) > 1 or (len(stems) > 2 and not _ARTICLES.intersection(words))
    return listed and all(word in _JOINING_WORDS or word.startswith(stems) for word in words)


def _instructions(request: str) -> set[str]:
    """The sentences of a request that say what to do, as opposed to material to work on."""
    found = (_spaced(each) for each in _sentences(request) if _INSTRUCTION.match(each))
    return {sentence for sentence in found if sentence.count(" ") >= 2}


def _sentences(text: str) -> list[str]:
    return [each for each in _SENTENCE_END.split(text) if each.strip()]


def _spaced(text: str) -> str:
    return " ".join(words_of(text))


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _texts(each)
