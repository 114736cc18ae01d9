"""An agent's request as a `Request`, so that it is priced, paced and kept like any other."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from pydantic_ai import messages as ai
from pydantic_ai.models import ModelRequestParameters
from pydantic_core import to_json

from redraft.core.calls import Turn
from redraft.core.images import data_url, short_name
from redraft.core.validation import well_formed
from redraft.llm.request import Message, Role

_TOOL_PREAMBLE = 1000
"""A provider puts a prompt of its own around the tools. Anthropic's is the longest."""
_ROLES: dict[str, Role] = {"system": "system", "assistant": "assistant"}


def turns_in(history: Sequence[ai.ModelMessage]) -> tuple[Turn, ...]:
    """An agent's history as plain turns, after its latest instructions."""
    asked = [each.instructions for each in history if isinstance(each, ai.ModelRequest)]
    turns = [_turn("system", each) for each in asked if each][-1:]
    for message in history:
        if isinstance(message, ai.ModelResponse):
            turns.append(_turn("assistant", message.text or "", tool_calls=tool_calls_in(message)))
            continue
        for part in message.parts:
            if isinstance(part, ai.ToolReturnPart):
                turns.append(
                    _turn("tool", part.model_response_str(), tool_call_id=part.tool_call_id)
                )
            elif isinstance(part, ai.RetryPromptPart):
                id = part.tool_call_id if part.tool_name else None
                turns.append(
                    _turn("tool" if id else "user", part.model_response(), tool_call_id=id)
                )
            elif content := getattr(part, "content", None):
                role = "system" if isinstance(part, ai.SystemPromptPart) else "user"
                names = tuple(map(short_name, map(reference_of, _files([content]))))
                turns.append(_turn(role, _text(content), images=names))
    return tuple(turns)


def tool_calls_in(response: ai.ModelResponse) -> tuple[dict[str, Any], ...]:
    """A response's tool calls, in OpenAI's chat format."""
    return tuple(
        {
            "id": call.tool_call_id,
            "type": "function",
            "function": {"name": call.tool_name, "arguments": call.args_as_json_str()},
        }
        for call in response.tool_calls
    )


def as_messages(turns: Iterable[Turn]) -> list[Message]:
    """The turns as text alone. A tool's result becomes a user's message."""
    messages = []
    for turn in turns:
        calls = ("{name}({arguments})".format(**each["function"]) for each in turn.tool_calls)
        text = f"[Tool result]: {turn.content}" if turn.role == "tool" else turn.content
        messages.append(Message(_ROLES.get(turn.role, "user"), "\n".join([text, *calls]).strip()))
    return messages


def files_in(history: Sequence[ai.ModelMessage]) -> list[ai.BinaryContent | ai.FileUrl]:
    """The images and other files in the prompts, and in what tools have returned."""
    asked = (each for each in history if isinstance(each, ai.ModelRequest))
    return [*_files(getattr(part, "content", None) for each in asked for part in each.parts)]


def reference_of(file: ai.BinaryContent | ai.FileUrl) -> str:
    """A file's URL, or its bytes as a data URL."""
    return data_url(file.data) if isinstance(file, ai.BinaryContent) else file.url


def other_tokens(history: Sequence[ai.ModelMessage], parameters: ModelRequestParameters) -> int:
    """An upper bound on what a request has besides its turns and its images."""
    tools = [*parameters.function_tools, *parameters.output_tools]
    defined = [
        (tool.name, tool.description, tool.parameters_json_schema, tool.return_schema)
        for tool in tools
    ]
    schema = parameters.output_object.json_schema if parameters.output_object else None
    thoughts = (
        len(f"{part.content}{part.signature or ''}".encode(errors="replace"))
        for message in history
        for part in message.parts
        if isinstance(part, ai.ThinkingPart)
    )
    files = (
        len(each.data)
        for each in files_in(history)
        if isinstance(each, ai.BinaryContent) and not each.is_image
    )
    preamble = _TOOL_PREAMBLE if tools or schema else 0
    return preamble + len(json.dumps([defined, schema], default=str)) + sum(thoughts) + sum(files)


def _turn(role: str, content: str, **more: Any) -> Turn:
    return Turn(role=role, content=well_formed(content), **more)


def _text(content: Any) -> str:
    if isinstance(content, list | tuple):
        return "\n".join(filter(None, map(_text, content)))
    if isinstance(content, ai.BinaryContent | ai.FileUrl | ai.CachePoint):
        return ""
    text = getattr(content, "content", content)
    return text if isinstance(text, str) else to_json(text, fallback=str).decode()


def _files(contents: Iterable[Any]) -> Iterator[ai.BinaryContent | ai.FileUrl]:
    for each in contents:
        if isinstance(each, ai.BinaryContent | ai.FileUrl):
            yield each
        elif isinstance(each, list | tuple):
            yield from _files(each)
