"""Builds `ctx.messages` from the outputs of a flow's steps.

Steps run in parallel, but the conversation is always put together in the order in which they were
declared, so it does not depend on which finished first.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from typing import TYPE_CHECKING, Any

from redraft.llm.request import Message
from redraft.session.frozen import Frozen
from redraft.session.text import as_text

if TYPE_CHECKING:
    from redraft.jobs.flow import Step


class StepOutput(Frozen):
    """A step's checkpoint: what it returned, and what it did to the history."""

    value: Any = None
    added: tuple[Message, ...] = ()
    replaced: bool = False
    """`added` takes the place of all the messages that the step was given."""


def conversation(
    steps: Iterable[Step], outputs: Mapping[str, StepOutput], seen: Collection[str]
) -> list[Message]:
    """The messages for a caller that has waited for the steps named in `seen`."""
    turns: list[tuple[str, Message]] = []
    for step in steps:
        if step.name not in seen or step.phase in ("pre", "post") or step.name not in outputs:
            continue
        output = outputs[step.name]
        added = [(step.name, message) for message in output.added]
        if output.replaced:
            turns = added + [turn for turn in turns if turn[0] not in step.sees]
        else:
            turns += added
        if text := as_text(output.value):
            prefix = f"[Observation from {step.name}]: " if step.phase == "observe" else ""
            turns.append((step.name, Message(step.role, prefix + text)))
    return [message for _, message in turns]
