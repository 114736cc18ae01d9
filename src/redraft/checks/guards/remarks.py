"""Finds and removes what a model says to its requester around the text, and the text's wrapping.

A phrase alone proves nothing: "Here is the sound of summer" is good copy. A remark also has to be
about the task, and must not be something that the prompt asks for or that its source says.
"""

from __future__ import annotations

import re
from difflib import SequenceMatcher
from functools import lru_cache

from redraft.checks.guards import wording
from redraft.checks.guards.task import Task, lines_of, sentences_of, stems_of
from redraft.checks.prose import words_of
from redraft.checks.spec import TEXT_ONLY
from redraft.llm.replies import ANSWER_ONLY

_QUOTED = r'"[^"]{1,200}"|“[^“”]{1,200}”|«[^«»]{1,200}»|「[^「」]{1,200}」'
# A full stop in quotes, in "P.S." or before a small letter ends no sentence.
_STOP = r"(?:[!?]+|(?<!\b\w)\.+(?! [a-z:]))[*_)]*(?:\s+|$)|[。！？]\s*|$"
_SENTENCE = re.compile(rf"(?:{_QUOTED}|.)+?(?:{_STOP})")
_UP_TO_COLON = re.compile(rf"(?:{_QUOTED}|.)+?(?::[*_]*\s+|：[*_]*)")
_PUNCTUATION = re.compile(r"""[^\w"“„«「'<\[(¡¿`]*""")
_LABEL = re.compile(r"[*_#\s]*([^\n:：.!?]{2,40}?)[*_ ]*(?::[*_]*(?:\s+|$)|：[*_]*\s*)")
_PRESENTED = re.compile(rf"([^\n:：]{{1,200}})[:：][*_\s]*(?:{_QUOTED})\.?")
_COLONS = (":", "：")
_BRACKETS = ("(", "（")
_LONGEST_LINE = 1000
_FEW_SENTENCES = 4

_BLANK_START = re.compile(r"\A(?:\s*\n| (?! ))")  # the indentation of code stays
_RULE_ABOVE = re.compile(r"\A\s*---[ \t\r]*\n")
_RULE_BELOW = re.compile(r"\n---\s*\Z")
_FENCE = re.compile(r"(```+|~~~+)[ \t]*([\w+#.-]*)[ \t\r]*\n(.*?)\s*\1", re.DOTALL)
_CLOSING_QUOTES = {
    '"': '"',
    "'": "'",
    "“": "”",
    "‘": "’",
    "„": "“”",
    "«": "»",
    "»": "«",
    "「": "」",
}
_EMPHASISED = re.compile(r"(\*{1,2})([^*]+)\1")
_APOSTROPHE = re.compile(r"(?<=\w)['’](?=\w)")
_MATERIAL_START = re.compile(r"""[:：](?=\s*["'“‘„«»「])|\n""")
_MOST_REMARKS = 3


@lru_cache(1)  # it is asked twice of most drafts
def preface_of(text: str, task: Task) -> str:
    """The start of the text's first line that speaks to the requester. Empty if none does."""
    line, _, below = text.partition("\n")
    line = line[:_LONGEST_LINE]
    assent = _assent_in(line)
    first, *others = _SENTENCE.findall(line[len(assent) :]) or [""]
    up_to_colon = _UP_TO_COLON.match(first)
    if up_to_colon and not ends_in_colon(first):
        first, others = up_to_colon[0], []
    if _announces(first, task, agreed=bool(assent), below=below):
        preface = assent + first
        for sentence in others:
            if not (wording.find("report", sentence) or wording.opens("announce", sentence)):
                break
            preface += sentence
    elif assent and _is_only_assent(assent, line, task):
        preface = assent
    else:
        return ""
    return "" if _is_the_tasks_own_preface(preface, text, task) else preface


def is_announced_with_assent(preface: str) -> bool:
    """Whether a preface is as plain as "Sure! Here is your title:", wherever it stands."""
    return (
        ends_in_colon(preface) and bool(_assent_in(preface)) and bool(wording.find("work", preface))
    )


def label_of(text: str, task: Task) -> str:
    """A label before a translation, such as "German:", unless the source has one too."""
    label = _LABEL.match(text)
    if not label or not task.translation:
        return ""
    instruction, source = task.translation
    if _LABEL.match(source) and _colons_in(text) <= _colons_in(source):
        return ""
    words = words_of(label[1])
    is_named = set(words) <= set(words_of(instruction))
    is_known = wording.find("translation", label[1]) or wording.opens("names", label[1])
    if is_named or (is_known and len(words) <= 6):
        return label[0]
    return ""


def is_sign_off(ending: str, text: str, task: Task) -> bool:
    """Whether the text's last line or sentence offers more help, or reports on the work."""
    if len(ending) > _LONGEST_LINE:
        return False
    if ending.strip() in (TEXT_ONLY, ANSWER_ONLY):
        return True
    if task.translation and _is_translators_note(ending, text, task):
        return True
    first = sentences_of(ending)[0]
    note = wording.opens("note", first)
    said = first[note.end() :] if note else first
    is_report = bool(wording.opens("report", said))
    if not is_report and not wording.opens("offer", said):
        return False
    if _is_the_tasks_own_ending(first, text, task) or wording.find("ours", ending):
        return False
    if wording.find("draft", said) or (is_report and wording.find("wording", said)):
        return True
    # "Let me know if you need anything else" may well be meant for whoever reads the text.
    if task.speaks_to_someone or wording.opens("greeting", text):
        return False
    return not is_report or bool(wording.find("as_asked", said))


def presents_a_quote(text: str, task: Task) -> bool:
    """Whether the text is in quotes behind the task's own words: `A slogan for rain: "Stay dry"`."""
    presented = _PRESENTED.fullmatch(text)
    if not presented or task.translation or task.asks_for("quotes"):
        return False
    lead = presented[1]
    is_no_speaker = len(words_of(lead)) > 2 or bool(wording.find("work", lead))
    return is_no_speaker and task.is_restated_by(lead)


def explains_a_translation(text: str, task: Task) -> bool:
    """Whether a translation comes inside a sentence about it: `The translation of "Hi" is "Hola"`."""
    source = task.translation.source if task.translation else ""
    said = source.strip('"“”.')
    if not said or said not in text or task.asks_for("original"):
        return False
    quotes_it = any(said in each for each in re.findall(_QUOTED, text))
    has_more = len(words_of(text)) > len(words_of(source)) + 1
    return _speaks_of_translating(text, source) or (quotes_it and has_more)


def ends_in_colon(sentence: str) -> bool:
    """Whether a sentence leads into what follows it."""
    return sentence.rstrip(" \t\r*_").endswith(_COLONS)


def _assent_in(line: str) -> str:
    end = 0
    while found := wording.opens("assent", line[end:]):
        after = _PUNCTUATION.match(line, end + found.end())
        if not after or (after.end() < len(line) and not _is_a_break(after[0], found[0])):
            break  # "Sure to please" goes on
        end = after.end()
    return line[:end]


def _is_a_break(gap: str, phrase: str) -> bool:
    """Punctuation is one. So is a space, in a script that has none between its words."""
    return bool(gap.strip()) or (bool(gap) and "ぁ" <= phrase[-1] <= "鿿")


def _announces(sentence: str, task: Task, *, agreed: bool, below: str) -> bool:
    """Whether a sentence hands the work over, as "Here is a poem about rain:" does."""
    if not wording.opens("announce", sentence):
        return False
    if task.speaks_to_someone:  # "Here is your tracking number:" is meant for the reader
        return bool(wording.find("draft", sentence) or wording.opens("greeting", below))
    if agreed and not task.is_question:
        return True
    names_work = bool(wording.find("work", sentence))
    restates = task.is_restated_by(sentence)
    if restates and (names_work or agreed):
        return True
    if wording.find("ours", sentence):
        return False
    if restates:
        return ends_in_colon(sentence)
    # A longer line about some "version" or "text" may be about one that the reader knows.
    is_short = len(words_of(sentence)) <= 6
    shares_a_word = bool(stems_of(sentence) & stems_of(" ".join(task.sentences)))
    is_about_it = agreed or is_short or shares_a_word or bool(wording.find("draft", sentence))
    return names_work and is_about_it and (agreed or ends_in_colon(sentence))


def _is_only_assent(assent: str, line: str, task: Task) -> bool:
    if task.speaks_to_someone or task.is_question:
        return False
    filler = wording.opens("filler", assent)
    if filler and not _assent_in(assent[filler.end() :].lstrip(" ,.!，、。！")):
        return False
    return assent == line or not assent.rstrip().endswith((",", "，", "、"))


def _is_the_tasks_own_preface(preface: str, text: str, task: Task) -> bool:
    if task.asks_for("preface") or task.has(preface):
        return True
    if task.translation:
        source = task.translation.source
        if _speaks_of_translating(preface, source):
            return False
        is_alike = _assent_in(source) or wording.opens("announce", source)
        has_its_colon = ends_in_colon(preface) and 0 < _colons_in(text) <= _colons_in(source)
        if (is_alike and not _has_more_sentences(text, source)) or has_its_colon:
            return True
        return len(lines_of(text)) <= len(lines_of(source))
    # A text that is proofread comes back with small changes.
    plain = wording.folded(preface).strip()
    return any(
        SequenceMatcher(None, plain, wording.folded(line.strip())).ratio() > 0.9
        for line in re.split(r"\n|: ", task.prompt)[1:]
        if abs(len(line) - len(plain)) < 20
    )


def _is_the_tasks_own_ending(sentence: str, text: str, task: Task) -> bool:
    if task.asks_for("sign_off") or task.has(sentence):
        return True
    if task.translation:
        source = task.translation.source
        has_more_lines = len(lines_of(text)) > len(lines_of(source))
        is_alike = any(_has_a_sign_off(each) for each in sentences_of(source)[-2:])
        # In a long text, sentences are joined and split too often to go by their number.
        is_short = len(sentences_of(source)) <= _FEW_SENTENCES
        has_no_more = len(sentences_of(text)) <= len(sentences_of(source))
        return not has_more_lines or (has_no_more and (is_alike or is_short))
    # A text that is rewritten keeps its own offer, in other words.
    stems = stems_of(sentence)
    return any(
        _has_a_sign_off(each) and 3 * len(stems & stems_of(each)) >= len(stems)
        for each in task.sentences
    )


def _has_a_sign_off(sentence: str) -> bool:
    return bool(wording.find("offer", sentence) or wording.find("report", sentence))


def _is_translators_note(ending: str, text: str, task: Task) -> bool:
    source = task.translation.source if task.translation else ""
    has_more_lines = len(lines_of(text)) > len(lines_of(source))
    has_more_sentences = len(sentences_of(text)) > len(sentences_of(source))
    if _speaks_of_translating(ending, source):
        return has_more_sentences or has_more_lines
    if len(sentences_of(source)) <= _FEW_SENTENCES and not has_more_sentences:
        return False
    if ending.lstrip("*_ ").startswith(_BRACKETS) and not any(map(source.count, _BRACKETS)):
        return has_more_lines or bool(wording.opens("note", ending))
    source_has_one = any(wording.opens("note", each) for each in sentences_of(source))
    return has_more_lines and bool(wording.opens("note", ending)) and not source_has_one


def _speaks_of_translating(remark: str, source: str) -> bool:
    return bool(wording.find("translation", remark)) and not wording.find("translation", source)


def _has_more_sentences(text: str, source: str) -> bool:
    written, given = (len(sentences_of(each)) + _colons_in(each) for each in (text, source))
    return written > given


def _colons_in(text: str) -> int:
    return sum(map(text.count, _COLONS))


def trimmed(reply: str, task: Task) -> str:
    """The reply without its preface, its sign-off, and the quotes or the fence around the rest."""
    text = _BLANK_START.sub("", reply).rstrip()
    for _ in range(2):  # the remarks may be inside the wrapping, or outside
        before = text
        text = _without_sign_offs(_without_prefaces(text, task), task)
        text = _without_quotes(_without_fence(text, task), task)
        if text == before:
            break
    return text


def _without_prefaces(text: str, task: Task) -> str:
    for _ in range(_MOST_REMARKS):
        preface = preface_of(text, task)
        stands_alone = preface == text.partition("\n")[0]
        if not (stands_alone or is_announced_with_assent(preface)):
            preface = label_of(text, task)
        if not preface:
            break
        text = _BLANK_START.sub("", _RULE_ABOVE.sub("", text[len(preface) :]))
    return text


def _without_sign_offs(text: str, task: Task) -> str:
    for _ in range(_MOST_REMARKS):
        above, _, last_line = text.rpartition("\n")
        is_a_record = ": " in last_line and ": " in above.rpartition("\n")[2]
        if not above.strip() or is_a_record:  # "Word count: 90000" may be one of a book's data
            break
        if not is_sign_off(last_line, text, task):
            break
        text = _RULE_BELOW.sub("", above).rstrip()
    return text


def _without_fence(text: str, task: Task) -> str:
    fenced = _FENCE.fullmatch(text)
    if not fenced:
        return text
    fence, language, body = fenced.groups()
    if fence in body or _is_required(fence, task) or fence in task.text:
        return text
    if task.asks_for("code_block"):
        return text
    # A fence is part of a text in Markdown, unless it is around the Markdown itself.
    if task.asks_for("markdown") and language.lower() not in ("markdown", "md"):
        return text
    return body


def _without_quotes(text: str, task: Task) -> str:
    emphasised = _EMPHASISED.fullmatch(text)
    if emphasised:
        bare = _without_quotes(emphasised[2], task)
        if bare != emphasised[2]:
            return bare
    is_left_open = text.startswith(('"', "“")) and not any(mark in text[1:] for mark in '"“”')
    if not (_is_quoted(text) or is_left_open):
        return text
    if _is_required(text[0], task) or task.asks_for("quotes"):
        return text
    materials = _MATERIAL_START.split(task.prompt)
    if task.translation and task.translation.source not in task.translation.instruction:
        materials.append(task.translation.source)
    if any(_is_quoted(each.strip()) for each in materials):
        return text
    if is_left_open:
        return text if text in task.text else text[1:].strip()
    return text[1:-1].strip()


def _is_quoted(text: str) -> bool:
    """Whether one pair of quotes is around it all, as it is not in `"Yes," she said, "go."`."""
    closing = _CLOSING_QUOTES.get(text[:1], "")
    if len(text) < 3 or text[-1] not in closing:
        return False
    inside = _APOSTROPHE.sub("", text[1:-1])
    depth = 0
    for before, mark in zip(f" {inside}", inside, strict=False):
        if mark == text[0] and (mark not in closing or before in " \n("):
            depth += 1
        elif mark in closing:
            depth -= 1
        if depth < 0:
            return False
    return depth == 0


def _is_required(mark: str, task: Task) -> bool:
    """Whether a check may be looking for this mark."""
    pattern = (task.checks.regex or "").replace(f"[^{mark}", "")
    return any(mark in each for each in [pattern, *task.checks.contains])
