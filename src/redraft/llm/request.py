"""A model call and its reply, in terms that need no SDK."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

Role = Literal["system", "user", "assistant"]
LOCAL = "local:"
DEFAULT_LOCAL_MODEL = "local:HuggingFaceTB/SmolLM2-360M-Instruct"
NO_MODEL = (
    "No model is set. Use --model or REDRAFT_MODEL: for example 'openai:gpt-4o-mini', "
    f"'{DEFAULT_LOCAL_MODEL}' (needs no key), or a name on the server at REDRAFT_BASE_URL."
)


@dataclass(frozen=True, slots=True)
class Message:
    """One turn of a conversation."""

    role: Role
    content: str


@dataclass(frozen=True, slots=True)
class Request:
    """What `ctx.chat` sends to a model."""

    model: str
    messages: Sequence[Message]
    max_tokens: int
    timeout: float
    schema: Mapping[str, Any] | None = None
    settings: Mapping[str, Any] = field(default_factory=dict)
    on_text: Callable[[str], None] | None = None


@dataclass(frozen=True, slots=True)
class Reply:
    """What a model answered, and the tokens that it counted."""

    text: str
    input_tokens: int = 0
    output_tokens: int = 0
    cached_tokens: int = 0
    truncated: bool = False
    """It reached the output limit."""
    finish_reason: str | None = None
    """Why it ended, in the provider's own word."""
    reasoned: bool = False
    """The provider sent reasoning apart from the text."""


class Models(Protocol):
    """Whatever can answer a request: the real providers, or a test's script."""

    async def complete(self, request: Request) -> Reply:
        """Make one call."""
