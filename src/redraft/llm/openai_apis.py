"""A plain call and its reply in each of OpenAI's two APIs, for the direct client."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from redraft.llm.billing import billed_in, with_charges
from redraft.llm.errors import ErrorReply, first_choice, has_only_an_ending, used_up_for
from redraft.llm.quirks import Quirks, strict_turns
from redraft.llm.request import Message, Reply, Request

REASONING_MODEL = re.compile(r"o\d|gpt-(?![34]|oss)|codex|computer-use")
_REASONS_IN_A_TURN = re.compile(r"o[134]|gpt-5(?:\.[123])?(?:$|-(?!chat))")
_REASONS_ACROSS_TURNS = re.compile(r"gpt-5\.[456]|gpt-6(?:\.[12])?-(?:sol|luna|astra)")
_ENDINGS = {
    "completed": "stop",
    "max_output_tokens": "length",
    "reasoning_deadline_exceeded": "length",
}


@dataclass(frozen=True)
class ChatCompletions:
    """The API that most servers have. They differ in their name for the output limit."""

    limit_field: str
    path = "chat/completions"
    settings = frozenset({"temperature", "top_p", "seed", "presence_penalty", "frequency_penalty"})

    def knows(self, name: str) -> bool:
        """Whether it is sure what the SDK would send to this model."""
        return "o1-mini" not in name

    def body(self, name: str, request: Request, quirks: Quirks) -> dict[str, Any]:
        """What to send."""
        turns = strict_turns(request.messages, system_role=quirks.system_role)
        limit_field = "max_completion_tokens" if quirks.new_limit_field else self.limit_field
        body = {
            "model": name,
            "messages": [{"role": turn.role, "content": self._content(turn)} for turn in turns],
            limit_field: request.max_tokens,
            "stream": False,
            **request.settings,
        }
        if quirks.takes_schema_of(request):
            shape = {"name": "reply", "schema": request.schema, "strict": True}
            body["response_format"] = {"type": "json_schema", "json_schema": shape}
        return body

    def reply(self, body: Any, headers: Mapping[str, str]) -> Reply:
        """What came back. One of another shape raises `LookupError`, `TypeError` or `AttributeError`."""
        choice = first_choice(body, headers)
        message = {} if has_only_an_ending(choice) else choice["message"]
        text = message.get("content") or ""
        if isinstance(text, list):  # of parts, as from Mistral
            parts = [each for each in text if isinstance(each, str) or each.get("type") == "text"]
            text = "".join(each if isinstance(each, str) else each["text"] for each in parts)
        if not isinstance(text, str):
            raise TypeError
        ending = str(choice.get("finish_reason") or "")
        if message.get("refusal"):
            text, ending = str(message["refusal"]), "refusal"
        reasoned = bool(message.get("reasoning") or message.get("reasoning_content"))
        return _reply(text, ending, body, headers, reasoned=reasoned)

    def _content(self, turn: Message) -> str | list[dict[str, Any]]:
        if not turn.images:
            return turn.content
        parts: list[dict[str, Any]] = [
            {"type": "image_url", "image_url": {"url": url}} for url in turn.images
        ]
        if turn.content:
            parts.append({"type": "text", "text": turn.content})
        return parts


class Responses:
    """The API that the prefix `openai:` stands for. Its methods are those of `ChatCompletions`."""

    path = "responses"
    settings = frozenset({"temperature", "top_p"})

    def knows(self, name: str) -> bool:
        """Not a reasoning model that is newer than this code."""
        if "o1-mini" in name:
            return False
        if REASONING_MODEL.match(name):
            return bool(_REASONS_IN_A_TURN.match(name) or _REASONS_ACROSS_TURNS.match(name))
        return True

    def body(self, name: str, request: Request, quirks: Quirks) -> dict[str, Any]:
        """Without `store`, OpenAI would keep each reply for a month."""
        turns = strict_turns(request.messages, system_role=quirks.system_role)
        body = {
            "model": name,
            "input": [{"role": turn.role, "content": self._content(turn)} for turn in turns],
            "max_output_tokens": request.max_tokens,
            "stream": False,
            "store": False,
            **request.settings,
        }
        if REASONING_MODEL.match(name):
            body["include"] = ["reasoning.encrypted_content"]
        if _REASONS_ACROSS_TURNS.match(name):
            body["reasoning"] = {"context": "all_turns"}
        if quirks.takes_schema_of(request):
            shape = {"name": "reply", "schema": request.schema, "strict": True}
            body["text"] = {"format": {"type": "json_schema", **shape}}
        return body

    def reply(self, body: Any, headers: Mapping[str, str]) -> Reply:
        """Messages that have reasoning between them become paragraphs."""
        if body.get("error"):
            raise ErrorReply(200, body, headers)
        ending = (body.get("incomplete_details") or {}).get("reason") or body.get("status") or ""
        ending = _ENDINGS.get(ending, str(ending))
        texts, refusal, reasoned = [], None, False
        for kind, items in groupby(body["output"], lambda item: item["type"]):
            if kind == "reasoning":
                reasoned = True
            if kind != "message":
                continue
            parts = [part for item in items for part in item["content"]]
            texts.append("".join(part.get("text") or "" for part in parts))
            refusal = next((part["refusal"] for part in parts if part.get("refusal")), refusal)
        if refusal:
            texts, ending = [refusal], "refusal"
        return _reply("\n\n".join(filter(None, texts)), ending, body, headers, reasoned=reasoned)

    def _content(self, turn: Message) -> str | list[dict[str, Any]]:
        if not turn.images:
            return turn.content
        parts = [{"type": "input_image", "image_url": url, "detail": "auto"} for url in turn.images]
        if turn.content:
            parts.append({"type": "input_text", "text": turn.content})
        return parts


def _reply(
    text: str, ending: str, body: Any, headers: Mapping[str, str], *, reasoned: bool
) -> Reply:
    billed = with_charges(billed_in(body.get("usage")), body.get("service_tier"), headers)
    return Reply(
        text=text,
        finish_reason=ending,
        reasoned=reasoned,
        billed=billed,
        used_up_for=used_up_for(headers, billed.input, billed.output),
    )
