"""A model call and its reply, in terms that need no SDK."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Literal, Protocol

from redraft.llm.billing import Billed

if TYPE_CHECKING:
    from pydantic_ai.messages import ModelMessage, ModelResponse
    from pydantic_ai.models import Model, ModelRequestParameters

    from redraft.core.calls import Turn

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

    @property
    def images(self) -> tuple[str, ...]:
        """Its images, as paths, URLs or data URLs."""
        return ()


@dataclass(frozen=True, slots=True)
class _WithImages(Message):
    """A class of its own, so that a plain message is still a role and a content to any SDK."""

    images: tuple[str, ...] = ()


def message(role: Role, content: str, images: Sequence[str] = ()) -> Message:
    """A turn, with any images."""
    return _WithImages(role, content, tuple(images)) if images else Message(role, content)


@dataclass(frozen=True, slots=True)
class AgentRequest:
    """An agent's request in pydantic-ai's own terms, which is what gets sent."""

    history: list[ModelMessage]
    parameters: ModelRequestParameters
    model: Model | None
    """The agent's own model. With None, the request's is looked up by its name."""
    turns: tuple[Turn, ...]
    """The history, for people to read."""
    other_tokens: int
    """The most that it has besides text and images: its tools' definitions, and any files."""


@dataclass(frozen=True, slots=True)
class Request:
    """What `ctx.chat` or an agent sends to a model."""

    model: str
    messages: Sequence[Message]
    max_tokens: int
    timeout: float
    schema: Mapping[str, Any] | None = None
    settings: Mapping[str, Any] = field(default_factory=dict)
    on_text: Callable[[str], None] | None = None
    main_model: str | None = None
    """The session's first model. With no `model` setting, `api_key` belongs to its provider."""
    delay: float = 0
    """The seconds until this call's turn under a rate limit."""
    image_sizes: Sequence[tuple[int, int]] = ()
    of_agent: AgentRequest | None = None
    is_apart: bool = False
    """It is no part of its caller's own conversation."""
    example_turns: int = 0
    """How many of the turns that follow its first system messages are other rows' examples."""

    def with_examples(self, turns: Sequence[Message]) -> Request:
        """They go before all that differs by row, so that a provider's prompt cache can serve them."""
        roles = [each.role for each in self.messages]
        start = next((n for n, role in enumerate(roles) if role != "system"), len(roles))
        messages = [*self.messages[:start], *turns, *self.messages[start + self.example_turns :]]
        return replace(self, messages=messages, example_turns=len(turns))

    def to(self, model: str) -> Request:
        """The same request for another model, which also takes the place of an agent's own."""
        agent = replace(self.of_agent, model=None) if self.of_agent else None
        return replace(self, model=model, of_agent=agent)


@dataclass(frozen=True, slots=True)
class Reply:
    """What a model answered, and the tokens that it counted."""

    text: str
    input_tokens: int = 0
    output_tokens: int = 0
    """These two are for a model that has no `billed`. Read them through `usage`."""
    truncated: bool = False
    """It reached the output limit."""
    finish_reason: str | None = None
    """Why it ended, in the provider's own word."""
    reasoned: bool = False
    """The provider sent reasoning apart from the text."""
    billed: Billed | None = None
    """The provider's own, fuller account of the call."""
    used_up_for: float | None = None
    """The seconds for which the provider says that its rate limit has no room."""
    seconds: float = 0
    """How long the provider took."""
    tool_calls: tuple[dict[str, Any], ...] = ()
    response: ModelResponse | None = None
    """The whole of it, if it came through pydantic-ai."""

    @property
    def usage(self) -> Billed:
        """What the call is billed for."""
        return self.billed or Billed(self.input_tokens, self.output_tokens)


class Models(Protocol):
    """Whatever can answer a request: the real providers, or a test's script."""

    async def complete(self, request: Request) -> Reply:
        """Make one call."""
