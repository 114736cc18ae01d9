"""What a chat completion's first choice may hold in place of a message, for both clients."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from redraft.llm.errors import ErrorReply


def first_choice(body: Any, headers: Mapping[str, str]) -> Mapping[str, Any]:
    """The choice, or nothing. Raises `ErrorReply` if it is an error, as OpenRouter's can be."""
    choices = body.get("choices") if isinstance(body, Mapping) else None
    choice = choices[0] if isinstance(choices, list) and choices else None
    if not isinstance(choice, Mapping):
        return {}
    if choice.get("error"):
        error = {"error": choice["error"], "usage": body.get("usage")}
        raise ErrorReply(200, error, headers, midway=True)
    return choice


def has_only_an_ending(choice: Mapping[str, Any]) -> bool:
    """Whether it says why it ended and has no message, as a filtered one may."""
    return bool(choice.get("finish_reason")) and not choice.get("message") and "text" not in choice
