"""Shapes a conversation for the strictest chat templates, such as Qwen's, Gemma's and Mistral's."""

from collections.abc import Sequence

from redraft.llm.request import Message, message

_OPENING = Message("user", "Begin.")


def strict_turns(messages: Sequence[Message], *, system_role: bool = True) -> list[Message]:
    """One system message first, and then user and assistant in turn, starting with a user's.

    Without `system_role`, the system's text opens the first user message.
    """
    said = [each for each in messages if each.content.strip() or each.images]
    system = "\n\n".join(each.content for each in said if each.role == "system")
    others = [each for each in said if each.role != "system"]
    if system and not (system_role and others):
        system, others = "", [Message("user", system), *others]
    turns = [] if others and others[0].role == "user" else [_OPENING]
    for each in others:
        if turns and (last := turns[-1]).role == each.role:
            text = "\n\n".join(filter(None, [last.content, each.content]))
            turns[-1] = message(each.role, text, last.images + each.images)
        else:
            turns.append(each)
    return [Message("system", system), *turns] if system else turns
