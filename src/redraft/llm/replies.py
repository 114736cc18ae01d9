"""The one place where a model's reply becomes an outcome: usable text, or a flaw that is named."""

from __future__ import annotations

import re
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from redraft.llm.request import Reply, Request
from redraft.session.attempt import Flaw
from redraft.session.limits import well_formed

# Providers add words of their own, and most mean a normal end, such as "eos" or "end_turn".
_ENDINGS: dict[Flaw, re.Pattern[str]] = {
    "cut_off": re.compile("length|max_(output_)?tokens|context_window"),
    "refused": re.compile("refusal"),
    "filtered": re.compile("filter|safety|guardrail|recitation|block|prohibited|sensitive|spii"),
    "broken_off": re.compile(
        "error|abort|cancel|timeout|interrupt|incomplete|insufficient|malformed|failed"
    ),
}
EMPTY = "The reply was empty."
FEEDBACK: dict[Flaw, str] = {
    "empty": EMPTY,
    "cut_off": "The reply was cut off at its limit of {limit} tokens. Write a shorter one.",
    "broken_off": "The server broke off the reply before its end.",
    "filtered": "The provider's content filter stopped the reply.",
    "refused": "The model refused to answer.",
    "malformed": "The reply did not fit its schema.",
}
_THINK = ("<think>", "</think>")
_REASONING_MARKS = (
    _THINK,
    ("<THINK>", "</THINK>"),
    ("<thinking>", "</thinking>"),
    ("<thought>", "</thought>"),
    ("<reasoning>", "</reasoning>"),
    ("<seed:think>", "</seed:think>"),
    ("[THINK]", "[/THINK]"),
    ("◁think▷", "◁/think▷"),
    ("Thinking...\n", "...done thinking."),
    ("<|begin_of_thought|>", "<|end_of_thought|>"),
    ("<|channel|>analysis<|message|>", "<|channel|>final<|message|>"),
)
# A chat template may write the opening tag itself. A tag in quotes or between words is only spoken of.
_LONE_CLOSING = re.compile(r"""(?<![ "'`])</(?:seed:)?think(?:ing)?>|</think>(?=[ \t]*(?:\n|\Z))""")
_END_TOKENS = ("<|return|>", "<|im_end|>", "<|eot_id|>", "<|endoftext|>", "<end_of_turn>")
_ANY_MARK = re.compile("|".join(["<", *(re.escape(opening) for opening, _ in _REASONING_MARKS)]))


class UnusableReply(ValueError):
    """A reply cannot be used. The message is the feedback, and `text` is what there was."""

    def __init__(self, flaw: Flaw, feedback: str, text: str | None = None) -> None:
        super().__init__(feedback)
        self.flaw, self.text = flaw, text


@dataclass(frozen=True, slots=True)
class Outcome:
    """What a call came to: the text without any reasoning, and its flaw if it has one."""

    text: str
    flaw: Flaw | None = None
    model: str | None = None
    """The fallback that answered, if the model that was asked for did not."""

    def usable_text(self, max_tokens: int) -> str:
        """The text, or `UnusableReply` with the flaw in words."""
        if self.flaw:
            feedback = FEEDBACK.get(self.flaw, FEEDBACK["broken_off"]).format(limit=max_tokens)
            raise UnusableReply(self.flaw, feedback, self.text)
        return self.text

    def stored(self) -> dict[str, Any]:
        """As a checkpoint. Format 1 knows only `cut`, which keeps any flawed reply from passing."""
        later = {"flaw": self.flaw, "model": self.model}
        return {"text": self.text, "cut": bool(self.flaw)} | {
            name: value for name, value in later.items() if value
        }

    @classmethod
    def read(cls, stored: dict[str, Any]) -> Outcome:
        """The reverse of `stored`."""
        flaw: Flaw | None = stored.get("flaw") or ("cut_off" if stored["cut"] else None)
        return cls(stored["text"], flaw, stored.get("model"))


def outcome_of(reply: Reply, request: Request) -> Outcome:
    """What a reply amounts to, whichever provider, stream or local model it came from."""
    text = _without_reasoning(well_formed(reply.text), request)
    if reply.reasoned or len(text) < len(reply.text):
        text = text.strip()
    ending = "length" if reply.truncated else (reply.finish_reason or "").lower()
    says_anything = reply.tool_calls or text.strip(" \t\r\n\xa0\u200b\ufeff")
    return Outcome(text, _flaw_of(ending) or (None if says_anything else "empty"))


@lru_cache(64)
def _flaw_of(ending: str) -> Flaw | None:
    return next((flaw for flaw, words in _ENDINGS.items() if words.search(ending)), None)


def _without_reasoning(text: str, request: Request) -> str:
    """Reasoning opens a reply, and a model may never reach the mark that closes it.

    A mark that the request speaks of is the job's own format, and is left for the job to read.
    """

    if not _ANY_MARK.search(text):
        return text

    def is_named(*marks: str) -> bool:
        return any(mark in message.content for mark in marks for message in request.messages)

    for opening, closing in _REASONING_MARKS:
        if opening in text and ((opening, closing) == _THINK or not is_named(opening, closing)):
            text = _without_blocks(text, opening, closing)
    if (lone := [*_LONE_CLOSING.finditer(text)]) and not is_named(
        lone[-1][0], lone[-1][0].replace("/", "")
    ):
        text = text[lone[-1].end() :]
    for token in _END_TOKENS:
        text = text.removesuffix(token)
    return text


def _without_blocks(text: str, opening: str, closing: str) -> str:
    """Blocks at the start go, closed or not. Later on, only a closed <think> block is reasoning."""
    *blocks, last = text.split(closing)
    kept: list[str] = []
    for block in blocks:
        before, opened, _ = block.partition(opening)
        is_reasoning = opened and (opening == _THINK[0] or not (kept or before.strip()))
        if (part := before if is_reasoning else block + closing).strip() or kept:
            kept.append(part)
    return "".join(kept) + ("" if not kept and last.lstrip().startswith(opening) else last)
