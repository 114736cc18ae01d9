"""The one place where a model's reply becomes an outcome: usable text, or a flaw that is named."""

from __future__ import annotations

import re
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from redraft.core.attempt import Flaw
from redraft.core.text import is_empty
from redraft.core.validation import clip, well_formed
from redraft.llm.request import Reply, Request

_FINISHED = {
    *("stop", "stop_sequence", "stop_word", "eos", "eos_token"),
    *("eot", "end", "end_turn", "end_of_turn"),
    *("complete", "completed", "finish", "finished", "normal", "success"),
    *("tool_call", "tool_calls", "tool_use", "function_call"),
}
"""The endings of a whole reply. Any other is `broken_off`, unless it is one of these:"""
_ENDINGS: dict[Flaw, re.Pattern[str]] = {
    "cut_off": re.compile("length|max_(output_)?tokens|context_window"),
    "refused": re.compile("refusal"),
    "filtered": re.compile("filter|safety|guardrail|recitation|block|prohibited|sensitive|spii"),
}
ANSWER_ONLY = "Give only the answer."
"""How feedback ends. Told that an answer fell short, a small model would discuss that instead."""
FEEDBACK: dict[Flaw, str] = {
    "empty": "The reply was empty.",
    "cut_off": "The reply was cut off at its limit of {limit} tokens. Write a shorter one.",
    "broken_off": "The server broke off the reply before its end.",
    "filtered": "The provider's content filter stopped the reply.",
    "refused": "The model refused to answer.",
    "malformed": "The reply did not fit its schema.",
    "recited": "Do not repeat the instructions or talk about them.",
    "chatter": "The reply had a remark about the task in it. Leave that out.",
    "no_material": "The reply asked for more material. Work with what is given.",
    "looped": "The reply repeated one phrase over and over. Say each thing once.",
    "unfilled": "The reply left a placeholder in the text.",
    "untranslated": "The reply left the source untranslated. Translate all of it.",
    "copied": "The reply was a copy of another answer. Write one for this request.",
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
    ("<|start|>assistant<|channel|>analysis<|message|>", "<|channel|>final<|message|>"),
    ("<|channel>thought", "<channel|>"),
)
# A chat template may write the opening tag itself. A tag in quotes or between words is only spoken of.
_LONE_CLOSING = re.compile(
    r"""(?<![ "'`])</(?:seed:)?think(?:ing)?>|</think>(?=[ \t]*(?:\n|\Z))|(?<![ "'`])<channel\|>"""
)
# gpt-oss, when the server has dropped its special tokens: "analysisWe need...assistantfinalText".
_BARE_CHANNELS = re.compile(
    r"\A\s*(?:(?:assistant)?analysis(?:.*assistant ?final|(?=[A-Z][a-z]* ).*)|assistant ?final"
    r"|(?:<\|start\|>assistant)?<\|channel\|>final<\|message\|>)",
    re.DOTALL,
)
# The end of a turn, or the start of the next one, in the common chat templates.
_END_TOKEN = re.compile(
    r"<\|(?:return|end|im_end|im_start|eot|eot_id|eom_id|start_header_id|endoftext|end_of_text"
    r"|end_of_turn|END_OF_TURN_TOKEN|user)\|>"
    r"|<(?:end_of_turn|start_of_turn|eos|turn\||\|turn|/s|｜end▁of▁sentence｜|｜User｜)>"
)
_SPOKEN_OF = re.compile(r"""(["'`])\1.?| (?: [a-z]|[.,].?)""", re.DOTALL)
"""What stands on both sides of a token that is in quotes, or is a word of its sentence."""
_LONGEST_RAW = 16_000
_ANY_MARK = re.compile("|".join(["<", *(re.escape(opening) for opening, _ in _REASONING_MARKS)]))

# No tokenizer makes fewer tokens than there are words, or than one for five letters of a script
# that has no spaces.
_UNSPACED = "\u0e00-\u109f\u1780-\u17ff\u3040-\u9fff"
_TOKEN_AT_LEAST = re.compile(rf"[{_UNSPACED}]{{1,5}}|[^\s!-/:-@\[-`{{-~{_UNSPACED}]{{1,24}}")
_SMALLEST_CONTEXT = 500
"""A lower count is one of the tokens that were not cached, or is made up."""


class UnusableReply(ValueError):
    """A reply cannot be used. The message is the feedback, and `text` is what there was."""

    def __init__(self, flaw: Flaw, feedback: str, text: str | None = None) -> None:
        super().__init__(feedback)
        self.flaw, self.text = flaw, text


@dataclass(frozen=True, slots=True)
class ModelOutput:
    """What a call came to: the text without any reasoning, and its flaw if it has one."""

    text: str
    flaw: Flaw | None = None
    model: str | None = None
    """The fallback that answered, if the model that was asked for did not."""
    raw: str | None = None
    """The reply as it came, if reasoning or an end token was removed from it."""

    def usable_text(self, max_tokens: int) -> str:
        """The text, or `UnusableReply` with the flaw in words."""
        if self.flaw:
            feedback = FEEDBACK.get(self.flaw, FEEDBACK["broken_off"]).format(limit=max_tokens)
            raise UnusableReply(self.flaw, feedback, self.text)
        return self.text

    def stored(self) -> dict[str, Any]:
        """As a checkpoint."""
        details = {"flaw": self.flaw, "model": self.model, "raw": self.raw}
        return {"text": self.text} | {name: value for name, value in details.items() if value}

    @classmethod
    def read(cls, stored: dict[str, Any]) -> ModelOutput:
        """The reverse of `stored`."""
        return cls(stored["text"], stored.get("flaw"), stored.get("model"), stored.get("raw"))


def outcome_of(reply: Reply, request: Request) -> ModelOutput:
    """What a reply amounts to, whichever provider, stream or local model it came from."""
    text = _before_end_token(_without_reasoning(well_formed(reply.text), request), request)
    raw = clip(reply.text, _LONGEST_RAW) if len(text) < len(reply.text) else None
    if reply.reasoned or raw:
        text = text.strip()
    ending = "length" if reply.truncated else (reply.finish_reason or "").lower()
    flaw = _flaw_of(ending)
    if not flaw and not reply.tool_calls and is_empty(text):
        flaw = "empty"
    return ModelOutput(text, flaw, raw=raw)


@lru_cache(64)
def _flaw_of(ending: str) -> Flaw | None:
    """An ending may be two words: pydantic-ai's, and the provider's own."""
    if _FINISHED.issuperset(ending.split()):
        return None
    return next((flaw for flaw, words in _ENDINGS.items() if words.search(ending)), "broken_off")


def _without_reasoning(text: str, request: Request) -> str:
    """Reasoning opens a reply, and a model may never reach the mark that closes it.

    A mark that the request speaks of is the job's own format, and is left for the job to read.
    """
    text = _BARE_CHANNELS.sub("", text)
    if not _ANY_MARK.search(text):
        return text
    for opening, closing in _REASONING_MARKS:
        if opening not in text:
            continue
        if (opening, closing) == _THINK or not _is_named(request, opening, closing):
            text = _without_blocks(text, opening, closing)
    lone = [*_LONE_CLOSING.finditer(text)]
    if lone and not _is_named(request, lone[-1][0], lone[-1][0].replace("/", "")):
        text = text[lone[-1].end() :]
    return text


def _before_end_token(text: str, request: Request) -> str:
    """A server with the wrong chat template lets an end token through, and the model goes on."""
    for token in _END_TOKEN.finditer(text):
        before, after = text[: token.start()], text[token.end() :]
        is_spoken_of = _SPOKEN_OF.fullmatch(before[-1:] + after[:2])
        is_html = token[0] == "</s>" and "<s>" in before
        if not (is_spoken_of or is_html or _is_named(request, token[0])):
            return before
    return text


def _is_named(request: Request, *marks: str) -> bool:
    return any(mark in message.content for mark in marks for message in request.messages)


def _without_blocks(text: str, opening: str, closing: str) -> str:
    """Blocks at the start go, closed or not. Later on, only a closed <think> block is reasoning."""
    *blocks, last = text.split(closing)
    kept: list[str] = []
    for block in blocks:
        before, opened, _ = block.partition(opening)
        is_reasoning = opened and (opening == _THINK[0] or not (kept or before.strip()))
        part = before if is_reasoning else block + closing
        if kept or part.strip():
            kept.append(part)
    if not kept and last.lstrip().startswith(opening):
        return ""
    return "".join(kept) + last


def cut_prompt(request: Request, reply: Reply) -> str | None:
    """What to tell a person, if the server read far less than it was sent.

    Ollama cuts a prompt that is longer than its context, and answers as if nothing had happened.
    """
    usage = reply.usage
    read = usage.input + usage.cache_read  # some servers count the cache apart
    if read < _SMALLEST_CONTEXT or request.settings.get("openai_previous_response_id"):
        return None
    text = "\n".join(each.content for each in request.messages)
    most = len(text.encode(errors="replace")) // 4
    if read >= 0.8 * most:  # most calls need no count of their words
        return None
    least = len(_TOKEN_AT_LEAST.findall(text))
    if read >= 0.8 * least:
        return None
    return (
        f"The server read only {usage.input:,} tokens of a prompt that has at least {min(least, most):,}, "
        "so its reply is not used. Shorten the input, or raise the server's context length: "
        "OLLAMA_CONTEXT_LENGTH or num_ctx in Ollama, --ctx-size in llama.cpp, --max-model-len in vLLM."
    )
