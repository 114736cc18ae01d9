"""Removes what a model says to its user around an answer, such as "Sure! Here is...:"."""

from __future__ import annotations

import regex

_FLAGS = regex.IGNORECASE | regex.V1
_EAGER = (
    r"(?:sure(?: thing)?|certainly|of course|absolutely|okay|ok|alright|great|no problem|got it"
    r"|(?:my )?apologies[^.!\n]{0,40}|I apologi[sz]e[^.!\n]{0,40})[!,.]+[\s\p{So}]*"
)
_WILLING = (
    r"(?:I(?:'d| would|'m| am)(?: be)? (?:happy|glad|delighted) to (?:help|assist|write)"
    r"|I can (?:help|write))[^.!:\n]{0,80}[.!]\s*"
)
_HERE = r"(?:here(?:'s| is| are)|below (?:is|are))\b"
# What a model calls its own work. Copy that begins "Here is the story of" means another thing.
_ITS_WORK = (
    r"\b(?:description|version|text|draft|answer|response|sentence|summary|rewrite|translation"
    r"|listing|copy|paragraph|slogan|attempt|revision|title|JSON|output)s?\b"
)
_NAMES_ITS_WORK = (
    rf"{_HERE} (?:an?|the|your|my|one|some)\b[^:.!?\n]{{0,80}}?{_ITS_WORK}"
    r"(?:[^:\n]{0,160}:(?!\w)|[^.!\n]{0,160}[.!](?=[ \t]*(?:\n|\Z)))"
)
_PREFACE = regex.compile(
    rf"[*_#]*+ ?(?:{_EAGER})?(?:{_WILLING})?(?:{_NAMES_ITS_WORK}|here (?:you go|it is)[:!.])[*_]*",
    _FLAGS,
)
_EAGER_PREFACE = regex.compile(
    rf"(?:{_EAGER}(?:{_WILLING})?|{_WILLING}){_HERE}(?:[^:\n]{{0,200}}:(?!\w)|[^.!\n]{{0,200}}[.!](?=\s))"
    rf"|(?:{_EAGER})?{_WILLING}"
    rf"|{_HERE} (?:an?|your)\b[^:.!?\n]{{0,120}}:(?=[ \t]*\n\n)"
    r"|(?:sure(?: thing)?|certainly|of course|absolutely)(?:!|[.,](?=[ \t]*\n))",
    _FLAGS,
)
_ABOUT_THE_DRAFT = (
    r"(?:I )?hope (?:this|that)(?: \w+)? (?:helps|works for you|meets|is what)"
    r"|(?:please |just )?let me know if (?:you|there|this)[^.!?\n]{0,80}"
    r"\b(?:changes?|adjust|tweak|revis|modif|edits?\b|version|shorter|longer)"
    r"|(?:would you like|do you want|want) me to|(?<=\()(?:\d+ (?:words|characters)\)|word count)"
)
# These could close an advertisement too, so they must have a paragraph to themselves.
_OFFER = (
    r"(?:I )?hope you (?:like|enjoy|love) (?:it|this)|(?:please |just )?let me know if"
    r"|(?:would you like|want) (?:another|a (?:shorter|longer|different)) (?:one|version)"
    r"|is there anything else I|anything else\?|(?:word|character) count:? *\d"
    r"|feel free to (?:adjust|modify|tweak|customi[sz]e|edit|adapt|ask)"
)
_SIGN_OFF = regex.compile(
    rf"""(?:(?:(?<=[.!?"”)*])[ \t]++|\n++)[(*_]*(?:{_ABOUT_THE_DRAFT})|\n\n++[(*_]*(?:{_OFFER}))"""
    r"[^.!?\n]*+[.!?)*_\s\p{So}\ufe0f]*+\Z",
    _FLAGS,
)
_RULED_LINE = regex.compile(r"\A[-*_]{3,}[ \t]*\n|\n[-*_]{3,}\Z")
_BLANK_START = regex.compile(r"\A(?:\s*\n| (?! ))")
_QUOTED = regex.compile(r'["“]([^"“”]+)["”]')
_CONVERSATION = regex.compile(
    r"\b(?:e-?mail|letter|reply to|respond to|(?:a|the) reply|message|dialog\w*|chat|conversation"
    r"|customer|ticket|translat\w+|proofread|transcri\w+)\b",
    _FLAGS,
)
_ENDING_CHARACTERS, _MOST_SIGN_OFFS = 600, 3


def speaks_for_someone(task: str) -> bool:
    """Whether the task is for words that one person says to another, such as a reply or a letter."""
    return bool(_CONVERSATION.search(task))


def without_chatter(draft: str, task: str) -> str:
    """The draft without a preface or a sign-off that is meant for whoever asked for it.

    A reply or a letter may rightly open with "Of course!" or close with an offer of more help, and
    a task may ask for such words. They stay then. So does the indentation of code.
    """
    text = _BLANK_START.sub("", draft).rstrip()
    plain = text.replace("’", "'")
    preface = _PREFACE.match(plain)
    if not preface and (eager := _EAGER_PREFACE.match(plain)):
        stands_apart = eager[0].endswith(":") and plain[eager.end() :].lstrip(" ").startswith(
            "\n\n"
        )
        is_an_answer = "?" in task and not regex.search(_HERE, eager[0], _FLAGS)
        preface = eager if stands_apart or not (speaks_for_someone(task) or is_an_answer) else None
    start, end = preface.end() if preface and not _asked_for(preface[0], task) else 0, len(text)
    for _ in range(_MOST_SIGN_OFFS):
        sign_off = _SIGN_OFF.search(plain, max(start, end - _ENDING_CHARACTERS), end)
        if not sign_off or _asked_for(sign_off[0], task) or speaks_for_someone(task):
            break
        end = sign_off.start()
    if (start, end) == (0, len(text)):
        return text
    text = _RULED_LINE.sub("", text[start:end].strip()).strip()
    quoted = _QUOTED.fullmatch(text) if start and "quot" not in task.lower() else None
    return quoted[1] if quoted else text


def _asked_for(words: str, task: str) -> bool:
    return words.strip(" \n.!?:").lower() in task.replace("’", "'").lower()
