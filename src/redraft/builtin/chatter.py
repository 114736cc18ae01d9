"""Removes what a model says to its user around an answer, such as "Sure! Here is...:"."""

from __future__ import annotations

import regex

_EAGER = (
    r"(?:sure(?: thing)?|certainly|of course|absolutely|okay|ok|alright|great|no problem|got it)"
)
_WILLING = (
    r"(?:I(?:'d| would|'m| am)(?: be)? (?:happy|glad|delighted) to [^.!:\n]{0,80}|I can (?:help|do"
    r"|write)[^.!:\n]{0,80})"
)
_HERE = r"(?:here(?:'s| is| are)|below (?:is|are))\b"
_PRODUCT = (
    r"(?:description|version|text|draft|answer|response|sentence|summary|rewrite|translation|listing|copy"
    r"|paragraph|slogan|poem|story|essay|attempt|revision|title|email|e-mail|letter|post|JSON|output)s?\b"
)
_FLAGS = regex.IGNORECASE | regex.V1
_PREFACE = regex.compile(
    rf"(?:{_EAGER}[!,.]+\s*(?:{_WILLING}[.!]\s*)?|{_WILLING}[.!]\s*)(?:{_HERE}|here you go)"
    rf"(?:[^:\n]{{0,200}}:(?!\w)|[^.!\n]{{0,200}}[.!](?=\s))"
    rf"|{_HERE} (?:an?|the|your|my|one|some)\b[^:.!?\n]{{0,80}}?\b{_PRODUCT}(?:[^:\n]{{0,160}}:(?!\w)"
    rf"|[^.!\n]{{0,160}}[.!](?=[ \t]*\n))"
    rf"|here you go[:!.]|(?:{_EAGER}[!,.]+\s*)?{_WILLING}[.!:](?=[ \t]*\n\n)",
    _FLAGS,
)
_BARE_OPENER = regex.compile(
    r"(?:sure(?: thing)?|certainly|of course|absolutely)(?:!|[.,](?=[ \t]*\n))", _FLAGS
)
_SIGN_OFF = regex.compile(
    r"(?:(?<=[.!?\"”)*])[ \t]+|\n+)[(*_]*(?:"
    r"(?:I )?hope (?:this|that)(?: \w+)? (?:helps|works|meets|is what)"
    r"|(?:please |just )?let me know if (?:you|there|this)[^.!?\n]*\b(?:changes?|adjust|tweak|revis"
    r"|modif|edits?\b|another|different|version|shorter|longer|anything else|any other|further|more\b)"
    r"|(?:would you like|do you want|want) (?:me to|another|a (?:shorter|longer|different))"
    r"|is there anything else I|anything else\?"
    r"|feel free to (?:adjust|modify|tweak|customi[sz]e|edit|adapt|ask)"
    r"|(?:word|character) count:? *\d|(?<=\()\d+ (?:words|characters)\)"
    r")[^.!?\n]*[.!?]*[)*_]*\s*\Z",
    _FLAGS,
)
_RULED_LINE = regex.compile(r"\A(?:[-*_]{3,}|\*\*)[ \t]*\n|\n[-*_]{3,}\Z")
_QUOTED = regex.compile(r'["“]([^"“”]+)["”]')
_CONVERSATION = regex.compile(
    r"\b(?:e-?mail|letter|reply|respond|message|dialog\w*|chat|conversation)\b", _FLAGS
)
_ENDING_CHARACTERS = 600


def without_chatter(draft: str, task: str) -> str:
    """The draft without a preface or a sign-off that is meant for whoever asked for it.

    A reply or a letter may rightly open with "Of course!" or close with an offer of more help, and
    a task may ask for such words. They stay then.
    """
    text, converses = draft.strip(), bool(_CONVERSATION.search(task))
    plain = text.replace("’", "'")
    preface = _PREFACE.match(plain) or (
        None if converses or "?" in task else _BARE_OPENER.match(plain)
    )
    start = preface.end() if preface and not _asked_for(preface[0], task) else 0
    end = len(text)
    while not converses and (
        sign_off := _SIGN_OFF.search(plain, max(start, end - _ENDING_CHARACTERS), end)
    ):
        if _asked_for(sign_off[0], task):
            break
        end = sign_off.start()
    if (start, end) == (0, len(text)):
        return text
    text = _RULED_LINE.sub("", text[start:end].strip()).strip()
    quoted = _QUOTED.fullmatch(text) if start and "quot" not in task.lower() else None
    return quoted[1] if quoted else text


def _asked_for(words: str, task: str) -> bool:
    return words.strip(" \n.!?:").lower() in task.replace("’", "'").lower()
