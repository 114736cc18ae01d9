"""Makes plain calls to servers that speak OpenAI's protocol, without an SDK.

pydantic-ai and the OpenAI SDK take seconds to import, and several times this module's CPU for a
call. It sends what they would send, and leaves to them every call that they would do more to.
"""

from __future__ import annotations

import json
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple
from urllib.parse import urlsplit
from urllib.request import getproxies, proxy_bypass

from redraft.core.validation import clip
from redraft.llm.connections import Connections, no_reply
from redraft.llm.errors import ErrorReply
from redraft.llm.openai_apis import REASONING_MODEL, ChatCompletions, Responses
from redraft.llm.quirks import Quirks
from redraft.llm.request import Reply, Request
from redraft.llm.routes import Route

_JSON = json.JSONEncoder(ensure_ascii=False)
_NO_KEY = "api-key-not-set"
_SDK_VARIABLES = (
    *("OPENAI_ORG_ID", "OPENAI_PROJECT_ID", "OPENAI_CUSTOM_HEADERS"),
    *("OPENROUTER_APP_TITLE", "OPENROUTER_APP_URL"),
)
_KEYWORDS = {"type", "enum", "minimum", "maximum", "minItems", "maxItems"}
# pydantic-ai defuses a chat template's control tokens, with which a row could forge a turn.
_CONTROL_TOKEN = re.compile(
    r"<(?:[|｜]|[a-z_]{1,32}\|>|(?:start|end)_of_turn|seed:|\[[a-z]+▁|(?:reserved|extra_id|SPECIAL)_\d)"
    r"|\[(?:\||e~|/?(?:INST|SYSTEM_PROMPT|AVAILABLE_TOOLS|TOOL_))|\]~"
)


class Provider(NamedTuple):
    """A provider as pydantic-ai calls it. tests/llm/test_clients.py compares the two."""

    api: ChatCompletions | Responses
    url: str | None
    key_variable: str
    url_variable: str = ""
    """It overrules `url`, and that server may need no key."""
    takes_schemas: bool = False


_OLD_CHAT, _NEW_CHAT = ChatCompletions("max_tokens"), ChatCompletions("max_completion_tokens")
_OPENAI = Provider(
    Responses(), "https://api.openai.com/v1", "OPENAI_API_KEY", "OPENAI_BASE_URL", True
)
PROVIDERS = {
    "openai": _OPENAI,
    "openai-responses": _OPENAI,
    "openai-chat": _OPENAI._replace(api=_NEW_CHAT),
    "openrouter": Provider(_OLD_CHAT, "https://openrouter.ai/api/v1", "OPENROUTER_API_KEY"),
    "deepseek": Provider(_OLD_CHAT, "https://api.deepseek.com", "DEEPSEEK_API_KEY"),
    "together": Provider(_NEW_CHAT, "https://api.together.xyz/v1", "TOGETHER_API_KEY"),
    "fireworks": Provider(_NEW_CHAT, "https://api.fireworks.ai/inference/v1", "FIREWORKS_API_KEY"),
    "ollama": Provider(_OLD_CHAT, None, "OLLAMA_API_KEY", "OLLAMA_BASE_URL"),
    "vllm": Provider(_NEW_CHAT, None, "VLLM_API_KEY", "VLLM_BASE_URL"),
}


class GarbledReply(Exception):
    """A server answered with something other than a model's reply."""


def direct_client(route: Route, connections: Connections) -> DirectClient | None:
    """The client of a route, or None if all its calls need the SDK.

    Raises `NamedFailure` if an endpoint's key is missing.
    """
    if route.base_url:
        provider = Provider(_OLD_CHAT, route.base_url, "", takes_schemas=True)
        name, url, key = route.name, route.base_url, route.api_key() or _NO_KEY
    else:
        prefix, _, name = route.name.partition(":")
        if prefix not in PROVIDERS or (prefix == "openrouter" and "/" not in name):
            return None
        provider = PROVIDERS[prefix]
        own_url = os.environ.get(provider.url_variable)
        url = own_url or provider.url or ""
        key = route.key or os.environ.get(provider.key_variable, _NO_KEY if own_url else "")
    if not (name and url and key):  # the SDK says what is missing
        return None
    if not route.is_endpoint and any(map(os.environ.get, _SDK_VARIABLES)):
        return None
    if not _is_plain_url(url) or not provider.api.knows(name):
        return None
    return DirectClient(provider._replace(url=url), name, key, connections)


class DirectClient:
    """One model on one server."""

    def __init__(self, provider: Provider, name: str, key: str, connections: Connections) -> None:
        self._api, self._name, self._connections = provider.api, name, connections
        self._url = f"{str(provider.url).rstrip('/')}/{provider.api.path}"
        self._headers = {
            "Authorization": f"Bearer {key}",
            "Content-Type": "application/json",
            "Accept": "application/json",
            "User-Agent": "redraft",
        }
        # pydantic-ai knows what a `vendor/model` and OpenAI's reasoning models take, and drops the rest.
        has_vendor = "/" in name
        self._takes_schemas = provider.takes_schemas and not has_vendor
        self._settings = set() if has_vendor or REASONING_MODEL.match(name) else self._api.settings

    def takes(self, request: Request, quirks: Quirks) -> bool:
        """Whether this call is plain enough."""
        if request.on_text or request.of_agent or not request.settings.keys() <= self._settings:
            return False
        has_schema = quirks.takes_schema_of(request)
        if has_schema and not (self._takes_schemas and _is_strict(request.schema)):
            return False
        return not any(_CONTROL_TOKEN.search(each.content) for each in request.messages)

    async def complete(self, request: Request, quirks: Quirks) -> Reply:
        """Make one call. Raises `ErrorReply`, `NoReply` or `GarbledReply`."""
        sent = _JSON.encode(self._api.body(self._name, request, quirks)).encode(errors="replace")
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
            return self._api.reply(body, headers)
        except (LookupError, TypeError, AttributeError):
            if isinstance(body, dict) and body.get("error"):
                raise ErrorReply(response.status, body, headers) from None
            message = f"The server's answer is not a model's reply: {clip(repr(body), 200)}"
            raise GarbledReply(message) from None


def _is_plain_url(url: str) -> bool:
    """Whether it has no login and no query, and is reached without a proxy."""
    parts, proxies = urlsplit(url), getproxies()
    if "@" in parts.netloc or parts.query:
        return False
    has_proxy = proxies.get(parts.scheme) or proxies.get("all")
    return not has_proxy or bool(proxy_bypass(parts.netloc))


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
