"""Tells a draft that repeats its instructions, or talks about them, from one that follows them."""

from __future__ import annotations

import re

from redraft.builtin.guards import wording
from redraft.builtin.guards.task import Task, sentences_of
from redraft.builtin.terms import occurs, words_of
from redraft.llm.replies import ANSWER_ONLY, FEEDBACK
from redraft.session.checks import TEXT_ONLY

# What redraft itself tells a model: sentences that never vary, and the starts of its rules.
_OUR_SENTENCES = [ANSWER_ONLY, TEXT_ONLY, *FEEDBACK.values()]
_OUR_WORDS = re.compile(
    "|".join(re.escape(each.lower().partition("{")[0].rstrip(".")) for each in _OUR_SENTENCES)
    + r"|write a (?:shorter one|better version)\.|; that was \d+\.|it will be judged by this"
    + "|these fields are done, and"
)
_OUR_RULE = re.compile(
    r"""(?:[^:"]{1,100}: )?((?:Use the word "|Do not use "|Write at (?:most|least) \d"""
    r"|Give a list of exactly|Use no numbers|The text must match).*)"
)
_LONGEST = 50_000


def is_recital(text: str, task: Task) -> bool:
    """Whether the draft repeats redraft's own words, or holds only by repeating the prompt's."""
    if _has_our_words(text, task):
        return True
    return len(text) < _LONGEST and not task.translation and _holds_by_reciting(text, task)


def is_recited_field(text: str, task: Task) -> bool:
    """Whether a field repeats redraft's own words, or is the prompt's first instruction."""
    if _has_our_words(text, task):
        return True
    return len(text) < _LONGEST and _spaced(text) in _instructions(task, first_only=True)


def _has_our_words(text: str, task: Task) -> bool:
    plain = _plain(text)
    rules = [_plain(found[1]) for found in map(_OUR_RULE.match, task.rules) if found]
    said = [*_OUR_WORDS.findall(plain), *(rule for rule in rules if rule in plain)]
    return any(words not in _plain(task.text) for words in said)


def _holds_by_reciting(text: str, task: Task) -> bool:
    """Whether the draft is nothing, or lacks what it must have, once its recitals are taken out.

    A draft that was told to repeat its prompt, and then answers it, is therefore left alone.
    """
    instructions, sentences = _instructions(task), sentences_of(text)
    own = [
        each
        for each in sentences
        if _spaced(_without_label(each)) not in instructions and not _is_about_its_words(each)
    ]
    rest = " ".join(own)
    words, asked = words_of(rest), words_of(task.prompt[:_LONGEST])
    if len(asked) > 2 and asked in (words, words_of(_without_label(text))):
        return True
    if len(own) < len(sentences):
        held = [term for term in task.checks.contains if occurs(term, text, whole=False)]
        if not words or not all(occurs(term, rest, whole=False) for term in held):
            return True
    return _is_a_list_of_the_terms(own, task)


def _is_a_list_of_the_terms(sentences: list[str], task: Task) -> bool:
    """A bare list of the required words is not the sentence that was asked for."""
    if len(task.checks.contains) < 2:
        return False
    text = " ".join(sentences)
    stems = tuple(word for term in task.checks.contains for word in words_of(term))
    others = [word for word in words_of(text) if not word.startswith(stems)]
    if not all(wording.opens("joining", word) for word in others):
        return False
    has_article = any(wording.opens("article", word) for word in others)
    is_listed = "," in text or len(sentences) > 1 or (len(stems) > 2 and not has_article)
    return is_listed and task.asks_for("prose")


def _instructions(task: Task, *, first_only: bool = False) -> set[str]:
    """Those sentences of the prompt that say what to do, and are not material to work on."""
    first = sentences_of(task.prompt[:2000])[:1]
    found = [each for each in first if wording.opens("first_instruction", each)]
    if not first_only:
        found += [each for each in task.sentences if wording.opens("instruction", each)]
    return {_spaced(each) for each in found if len(words_of(each)) > 2}


def _is_about_its_words(sentence: str) -> bool:
    return bool(wording.opens("report", sentence) and wording.find("wording", sentence))


def _without_label(sentence: str) -> str:
    label = wording.opens("prompt_label", sentence)
    return sentence[label.end() :] if label else sentence


def _spaced(text: str) -> str:
    return " ".join(words_of(text))


def _plain(text: str) -> str:
    return text.lower().replace("“", '"').replace("”", '"').rstrip(".")
