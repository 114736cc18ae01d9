"""Removes from a reply what is certainly not the text: remarks apart from it, and its wrapping.

Reasoning and end tokens are gone already: llm/replies.py removes those for every job.
"""

from __future__ import annotations

import re

from redraft.builtin.guards import remarks
from redraft.builtin.guards.task import Task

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
        preface = remarks.preface_of(text, task)
        stands_alone = preface == text.partition("\n")[0]
        if not (stands_alone or remarks.is_announced_with_assent(preface)):
            preface = remarks.label_of(text, task)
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
        if not remarks.is_sign_off(last_line, text, task):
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
    if emphasised and (bare := _without_quotes(emphasised[2], task)) != emphasised[2]:
        return bare
    is_left_open = text.startswith(('"', "“")) and not any(mark in text[1:] for mark in '"“”')
    if (
        not (_is_quoted(text) or is_left_open)
        or _is_required(text[0], task)
        or task.asks_for("quotes")
    ):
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
