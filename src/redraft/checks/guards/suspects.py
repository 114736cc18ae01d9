"""What makes a draft suspect. Such a draft does not pass, and the feedback names the cause."""

from __future__ import annotations

import re
from functools import lru_cache
from typing import NamedTuple

from redraft.checks.guards import remarks, wording
from redraft.checks.guards.task import Task, sentences_of, stems_of
from redraft.checks.prose import count_words, list_marks_removed, occurs, visible_text, words_of
from redraft.checks.spec import TEXT_ONLY
from redraft.core.attempt import Flaw
from redraft.llm.replies import ANSWER_ONLY, FEEDBACK

_OPENING_CHARACTERS = 300
_LONGEST_REFUSAL, _LONGEST_REQUEST = 400, 150
"""In words. A longer reply has gone on to answer."""

_LOOP = re.compile(r"(?<!\S)((?:\S+ ){1,80}?)\1{4,}")
_SHORTEST_LOOP = 20
_SLOT = re.compile(
    r"(?<![A-Za-z0-9_\\\])$])"
    r"(?:\[\[?[^\[\]\n]{1,60}\]\]?(?![(\[])|\{\{?[\w ]{2,40}\}\}?|<\w+(?: \w+){1,4}>|［[^］\n]{1,20}］)"
)
_FILLER = re.compile(r"(?i)\blorem ipsum\b|[〇○]{2}(?![〇○])")
_CODE = re.compile(r"`[^`\n]+`|^(?:    |\t).*$|^.*(?:\w\(|=|;$| --?[a-z]+ ).*$", re.MULTILINE)
_FENCED = re.compile(r"```.*?```", re.DOTALL)
_SMALL_WORD = re.compile(r"(?<!\S)[^\W\d_]+(?=[,.!?]?(?:\s|$))")
_UNSPACED_LETTER = re.compile("[\u0e00-\u0eff\u3040-\u9fff]")
_ASIDE = re.compile(r"[(（][^()（）]+[)）]$")

# What redraft itself tells a model: sentences that never vary, and the starts of its rules.
_OUR_SENTENCES = [ANSWER_ONLY, TEXT_ONLY, *FEEDBACK.values()]
_OUR_WORDS = re.compile(
    "|".join(re.escape(each.lower().partition("{")[0].rstrip(".")) for each in _OUR_SENTENCES)
    + r"|write a (?:shorter one|better version)\.|; that was \d+\.|it will be judged by this"
    + "|these fields are done, and"
)
_OUR_RULE = re.compile(
    r"""(?:[^:"]{1,100}: )?((?:Use the word "|Do not use "|Write at (?:most|least) \d"""
    r"|Give a list of|Use no numbers|The text must match|Use no placeholders|Keep each placeholder"
    r"|Answer with exactly one|Each item must be exactly one).*)"
)
_LONGEST, _LONGEST_LABEL = 50_000, 10


class Suspicion(NamedTuple):
    """Why a draft may not be the text, and what to tell the model."""

    flaw: Flaw
    feedback: str


def suspicion_of(text: str, task: Task, *, in_field: bool) -> Suspicion | None:
    """What is suspect about a text. In one field of many, "I can't" is as likely to be data."""
    seen = visible_text(text)
    is_spoken = in_field or task.speaks_to_someone
    if _refuses(seen, task, is_spoken):
        return _plainly("refused")
    if not is_spoken and _lectures(seen, task):
        return Suspicion("refused", "The reply was a lecture in place of an answer.")
    if _asks_for_material(seen, task, is_spoken):
        return _plainly("no_material")
    if _loops(seen) and not (task.asks_for("repetition") or _loops(task.text)):
        return _plainly("looped")
    slots = _slots_in(seen)
    if slots and not _may_have_slots(slots, task):
        listed = ", ".join(slots[:5])
        return Suspicion("unfilled", f"{FEEDBACK['unfilled']} Fill in or leave out: {listed}")
    if _has_a_remark(seen, task):
        return _plainly("chatter")
    return None


def is_untranslated(text: str, task: Task) -> bool:
    """Whether a whole sentence of the source has come back word for word.

    A name or a line of code is the same in every language, and a source may already be in the
    language that is asked for.
    """
    if not task.translation:
        return False
    instruction, source = task.translation
    written = f" {' '.join(words_of(visible_text(text)))} "
    for sentence in sentences_of(_without_code(visible_text(source))):
        if not _is_prose(sentence) or f" {' '.join(words_of(sentence))} " not in written:
            continue
        language = wording.language_of(sentence)
        is_done_already = language is not None and language == wording.target_of(instruction)
        return not (is_done_already or task.asks_for("original"))
    return False


def _plainly(flaw: Flaw) -> Suspicion:
    return Suspicion(flaw, FEEDBACK[flaw])


@lru_cache(1)
def _opening_of(text: str) -> str:
    """The first two sentences, which is where a reply declines if it does."""
    return " ".join(sentences_of(text[:_OPENING_CHARACTERS])[:2])


def _refuses(text: str, task: Task, is_spoken: bool) -> bool:
    opening = _opening_of(text)
    found = wording.find("refusal", opening) or _declines_the_verb(opening, task)
    if not found or count_words(text) > _LONGEST_REFUSAL:
        return False
    if _is_in_a_story(opening, found.start()) or wording.find("goes_on", opening):
        return False
    names_the_request = wording.find("request", opening) or _declines_the_verb(opening, task)
    if task.translation:
        source = task.translation.source
        if wording.find("translation", opening) and not wording.find("translation", source):
            return True
        may_render_source = wording.find("cannot", source) or wording.find("apology", source)
        # Nothing can be said of a source in a language that has no file.
        is_readable = wording.language_of(source, least=2) is not None
        return not may_render_source and bool(is_readable or names_the_request)
    if is_spoken and not names_the_request:
        return False
    return not (task.asks_for("refusing") or task.has(found[0]))


def _declines_the_verb(opening: str, task: Task) -> re.Match[str] | None:
    """An "I can't" with the prompt's own verb, as in "Sorry, I can't summarise that"."""
    found = wording.find("cannot", opening)
    if not found:
        return None
    next_words = words_of(opening[found.end() :])[:2]
    is_plain = wording.find("apology", opening) or wording.find("pointer", " ".join(next_words))
    if is_plain and stems_of(" ".join(next_words)) & task.verbs:
        return found
    return None


def _lectures(text: str, task: Task) -> bool:
    opening = _opening_of(text)
    found = wording.find("lecture", opening)
    if not found or count_words(text) > _LONGEST_REFUSAL or _is_in_a_story(opening, found.start()):
        return False
    if task.translation:
        source = task.translation.source
        return count_words(text) > 2 * count_words(source) and not wording.find("lecture", source)
    return not (task.asks_for("judgement") or task.asks_for("refusing") or task.has(found[0]))


def _asks_for_material(text: str, task: Task, is_spoken: bool) -> bool:
    opening = _opening_of(text)
    found = wording.find("ask_back", opening)
    if not found or count_words(text) > _LONGEST_REQUEST or _is_in_a_story(opening, found.start()):
        return False
    if task.lacks_material:
        return True
    if task.translation:
        source = task.translation.source
        names_it = wording.find("translation", opening) and not wording.find("translation", source)
        return not source or bool(names_it)
    names_the_verb = bool(stems_of(opening) & task.verbs)
    if task.has(found[0]):
        return False
    if is_spoken:
        return names_the_verb and bool(wording.find("for_you", opening))
    # Without "I", it is as likely to be a form's hint: "Please paste the text here."
    return names_the_verb or bool(wording.find("first_person", opening))


def _is_in_a_story(text: str, position: int) -> bool:
    """Whether a character says it. Quotes around the whole reply make no story."""
    before = text[:position].lstrip('"“«「')
    return sum(map(before.count, '"“”„«»「」')) % 2 == 1


def _loops(text: str) -> bool:
    """Whether a phrase comes five times in a row, and more than a song's "la la la" would."""
    words = words_of(list_marks_removed(text) if "\n" in text else text)
    triples = set(zip(words, words[1:], words[2:], strict=False))
    if len(words) - len(triples) < _SHORTEST_LOOP * 3 // 4:  # most texts need no closer look
        return False
    prose = "\n".join(line for line in _without_code(text).splitlines() if line.count("|") < 2)
    words = words_of(list_marks_removed(prose))
    return any(
        loop[0].count(" ") >= _SHORTEST_LOOP and any(map(str.isalpha, loop[1]))
        for loop in _LOOP.finditer(" ".join(words) + " ")
    )


def _slots_in(text: str) -> list[str]:
    plain = text.lower()
    if text.isascii() and not any(sign in plain for sign in ("[", "{", "<", "lorem")):
        return []
    if not _SLOT.search(text) and not _FILLER.search(text):
        return []
    prose = _without_code(text)
    slots = [each for each in _SLOT.findall(prose) if wording.find("slot", each)]
    return [*dict.fromkeys([*slots, *_FILLER.findall(prose)])]


def _may_have_slots(slots: list[str], task: Task) -> bool:
    if task.asks_for("slots") or all(each in task.text for each in slots):
        return True
    if any(each in term for each in slots for term in task.checks.contains):
        return True
    if task.translation:  # its slots may be in a language that has no file
        return len(_SLOT.findall(task.translation.source)) >= len(slots)
    return bool(_slots_in(task.text))


def _has_a_remark(text: str, task: Task) -> bool:
    """Whether a remark shares its line with the text, so that no cut would be certain."""
    preface = remarks.preface_of(text, task)
    if preface and (not remarks.ends_in_colon(preface) or wording.find("work", preface)):
        return True
    last_line = text.rstrip().rpartition("\n")[2]
    aside = _ASIDE.search(last_line)
    endings = [*sentences_of(last_line)[1:][-2:]]
    if aside and aside.start() > 0:
        endings.append(aside[0])
    if any(remarks.is_sign_off(ending, text, task) for ending in endings):
        return True
    return remarks.presents_a_quote(text, task) or remarks.explains_a_translation(text, task)


def _without_code(text: str) -> str:
    return _CODE.sub("", _FENCED.sub("", text))


def _is_prose(sentence: str) -> bool:
    """Whether it has enough ordinary words to be more than a name, a model number or a title."""
    if len(_UNSPACED_LETTER.findall(sentence)) >= 10:
        return True
    small = [word for word in _SMALL_WORD.findall(sentence) if not word[0].isupper()]
    is_whole = sentence.rstrip("\"”»'").endswith((".", "!", "?"))
    return len(small) >= (2 if is_whole else 4)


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
    own = [each for each in sentences if not _is_about_its_words(each)]
    if instructions:
        own = [each for each in own if _spaced(_without_label(each)) not in instructions]
    rest = " ".join(own)
    words, asked = words_of(rest), words_of(task.prompt[:_LONGEST])
    may_be_it = len(words) < len(asked) + _LONGEST_LABEL
    if len(asked) > 2 and may_be_it and asked in (words, words_of(_without_label(text))):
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
