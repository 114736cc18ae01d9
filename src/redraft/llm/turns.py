"""Shapes a conversation for the strictest chat templates, such as Qwen's, Gemma's and Mistral's."""

from collections.abc import Sequence

from redraft.llm.request import Message

_OPENING = Message("user", "Begin.")


def strict_turns(messages: Sequence[Message], *, system_role: bool = True) -> list[Message]:
    """One system message first, and then user and assistant in turn, from a user's to a user's.

    Without `system_role`, the system's text opens the first user message.
    """
    said = [message for message in messages if message.content.strip()]
    system = "\n\n".join(message.content for message in said if message.role == "system")
    others = [message for message in said if message.role != "system"]
    if system and not (system_role and others):
        system, others = "", [Message("user", system), *others]
    turns = [] if others and others[0].role == "user" else [_OPENING]
    for message in others:
        if turns and turns[-1].role == message.role:
            turns[-1] = Message(message.role, f"{turns[-1].content}\n\n{message.content}")
        else:
            turns.append(message)
    return [Message("system", system), *turns] if system else turns
