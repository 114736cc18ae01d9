"""Makes plain calls to OpenAI-compatible servers without an SDK.

pydantic-ai and the OpenAI SDK take seconds to import, and several times this module's CPU for a
call. It sends what they would send, and leaves to them every call that they would do more to.
"""

from __future__ import annotations

import json
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any
from urllib.parse import urlsplit
from urllib.request import getproxies, proxy_bypass

from redraft.core.validation import clip
from redraft.llm.billing import billed_in, with_charges
from redraft.llm.connections import Connections, no_reply
from redraft.llm.errors import ErrorReply, first_choice, has_only_an_ending, used_up_for
from redraft.llm.quirks import Quirks, strict_turns
from redraft.llm.request import Message, Reply, Request
from redraft.llm.routes import Route

_JSON = json.JSONEncoder(ensure_ascii=False)
_SETTINGS = {"temperature", "top_p", "seed", "presence_penalty", "frequency_penalty"}
_REASONS = re.compile(r"o\d|gpt-(?![34]|oss)|codex|computer-use")
_SDK_VARIABLES = ("OPENAI_ORG_ID", "OPENAI_PROJECT_ID", "OPENAI_CUSTOM_HEADERS")
_KEYWORDS = {"type", "enum", "minimum", "maximum", "minItems", "maxItems"}
# pydantic-ai defuses a chat template's control tokens, with which a row could forge a turn.
_CONTROL_TOKEN = re.compile(
    r"<(?:[|｜]|[a-z_]{1,32}\|>|(?:start|end)_of_turn|seed:|\[[a-z]+▁|(?:reserved|extra_id|SPECIAL)_\d)"
    r"|\[(?:\||e~|/?(?:INST|SYSTEM_PROMPT|AVAILABLE_TOOLS|TOOL_))|\]~"
)


class GarbledReply(Exception):
    """A server answered with something other than a chat completion."""


class DirectClient:
    """One model on an OpenAI-compatible server. Raises `NamedFailure` if its key is missing."""

    def __init__(self, route: Route, connections: Connections) -> None:
        key = route.api_key() or "api-key-not-set"
        base_url = str(route.base_url)
        self._name, self._connections = route.name, connections
        self._url = f"{base_url.rstrip('/')}/chat/completions"
        self._headers = {
            "Authorization": f"Bearer {key}",
            "Content-Type": "application/json",
            "Accept": "application/json",
            "User-Agent": "redraft",
        }
        has_sdk_headers = not route.is_endpoint and any(map(os.environ.get, _SDK_VARIABLES))
        self._is_plain = (
            _is_plain_url(base_url) and not has_sdk_headers and "o1-mini" not in route.name
        )
        # pydantic-ai knows what a `vendor/model` and OpenAI's reasoning models take, and drops the rest.
        self._takes_schemas = "/" not in route.name
        self._settings = (
            _SETTINGS if self._takes_schemas and not _REASONS.match(route.name) else set()
        )

    def takes(self, request: Request, quirks: Quirks) -> bool:
        """Whether this call is plain enough."""
        return (
            self._is_plain
            and request.on_text is None
            and request.of_agent is None
            and request.settings.keys() <= self._settings
            and (
                not quirks.takes_schema_of(request)
                or (self._takes_schemas and _is_strict(request.schema))
            )
            and not any(_CONTROL_TOKEN.search(each.content) for each in request.messages)
        )

    async def complete(self, request: Request, quirks: Quirks) -> Reply:
        """Make one call. Raises `ErrorReply`, `NoReply` or `GarbledReply`."""
        sent = _JSON.encode(self._body(request, quirks)).encode(errors="replace")
        with no_reply():
            response = await self._connections.send(
                "POST", self._url, self._headers, sent, timeout=request.timeout
            )
            body: Any = (await response.read()).decode(errors="replace")
        with suppress(ValueError):
            body = json.loads(body.removeprefix("\ufeff"))
        headers = {name.lower(): value for name, value in response.headers.items()}
        if response.status >= 300:
            raise ErrorReply(response.status, body, headers)
        try:
            return _reply(body, headers)
        except (LookupError, TypeError, AttributeError):
            if isinstance(body, dict) and body.get("error"):
                raise ErrorReply(response.status, body, headers) from None
            message = f"The server's answer is not a chat completion: {clip(repr(body), 200)}"
            raise GarbledReply(message) from None

    def _body(self, request: Request, quirks: Quirks) -> dict[str, Any]:
        turns = strict_turns(request.messages, system_role=quirks.system_role)
        body = {
            "model": self._name,
            "messages": [{"role": turn.role, "content": _content(turn)} for turn in turns],
            "max_completion_tokens" if quirks.new_limit_field else "max_tokens": request.max_tokens,
            "stream": False,
            **request.settings,
        }
        if quirks.takes_schema_of(request):
            shape = {"name": "reply", "schema": request.schema, "strict": True}
            body["response_format"] = {"type": "json_schema", "json_schema": shape}
        return body


def _content(turn: Message) -> str | list[dict[str, Any]]:
    if not turn.images:
        return turn.content
    parts = [{"type": "image_url", "image_url": {"url": url}} for url in turn.images]
    return [*parts, *([{"type": "text", "text": turn.content}] if turn.content else [])]


def _is_plain_url(url: str) -> bool:
    """Whether it has no login and no query, and is reached without a proxy."""
    parts, proxies = urlsplit(url), getproxies()
    if "@" in parts.netloc or parts.query:
        return False
    return not (proxies.get(parts.scheme) or proxies.get("all")) or bool(proxy_bypass(parts.netloc))


def _is_strict(schema: Any) -> bool:
    """Whether OpenAI's strict mode takes this schema as it stands."""
    if not isinstance(schema, Mapping):
        return False
    others = schema.keys() - _KEYWORDS
    if schema.get("type") == "object":
        return (
            others == {"properties", "required", "additionalProperties"}
            and schema["additionalProperties"] is False
            and schema["required"] == [*schema["properties"]] != []
            and all(map(_is_strict, schema["properties"].values()))
        )
    if schema.get("type") == "array":
        return others == {"items"} and _is_strict(schema["items"])
    return isinstance(schema.get("type"), str) and not others


def _reply(body: Any, headers: Mapping[str, str]) -> Reply:
    choice = first_choice(body, headers)
    message = {} if has_only_an_ending(choice) else choice["message"]
    billed = billed_in(body.get("usage"))
    text = message.get("content") or ""
    refusal = message.get("refusal")
    reasoned = bool(message.get("reasoning") or message.get("reasoning_content"))
    if isinstance(text, list):  # of parts, as from Mistral
        parts = [{"type": "text", "text": each} if isinstance(each, str) else each for each in text]
        text = "".join(part["text"] for part in parts if part.get("type") == "text")
    if not isinstance(text, str):
        raise TypeError
    billed = with_charges(billed, body.get("service_tier"), headers)
    return Reply(
        text=str(refusal or text),
        input_tokens=billed.input,
        output_tokens=billed.output,
        cached_tokens=billed.cache_read,
        finish_reason="refusal" if refusal else str(choice.get("finish_reason") or ""),
        reasoned=reasoned,
        billed=billed,
        used_up_for=used_up_for(headers, billed.input, billed.output),
    )
