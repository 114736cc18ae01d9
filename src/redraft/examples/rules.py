"""What an example is, and the sets of them that an attempt can be shown."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Literal

from redraft.core.ids import digest
from redraft.core.policy import Policy
from redraft.core.record import Record
from redraft.core.status import Status
from redraft.core.text import as_text
from redraft.core.validation import Frozen
from redraft.llm.request import Message

_LARGEST_LEARNED_SET = 3


class Example(Frozen):
    """A passed row, as a conversation that ends in its answer."""

    id: str
    asked: tuple[Message, ...]
    """Its first attempt's request, which has no feedback in it."""
    answer: str


def turns_of(examples: Iterable[Example]) -> list[Message]:
    """The examples as one conversation. Many servers take a system message only at the start."""
    turns = []
    for example in examples:
        turns += [each for each in example.asked if each.role != "system"]
        turns.append(Message("assistant", example.answer))
    return turns


def answer_of(record: Record) -> str | None:
    """What a model should have replied for a session. None if that cannot be an example."""
    if record.status is not Status.PASSED or record.retired or record.plan:
        return None
    best = record.progress.best
    attempt = record.attempt(best.number) if best else None
    if attempt and attempt.reshaped:  # the job expects replies of another form than its output
        return None if record.decision == "edit" else attempt.reply
    return as_text(record.best_draft) or None


def pool_size(policy: Policy) -> int:
    """How many examples a policy draws on."""
    return _LARGEST_LEARNED_SET if policy.examples == "learned" else policy.examples


def sets_of(
    pool: Sequence[Example], wanted: int | Literal["learned"]
) -> dict[str, Sequence[Example]]:
    """The sets to choose from, by name. Each further set costs rows to try, so there are few."""
    sets: list[Sequence[Example]] = [pool]
    if wanted == "learned":
        sets = [(), pool[:1], pool[1:2]]
        if len(pool) == _LARGEST_LEARNED_SET:
            sets.append(pool)
    return {name_of(each): each for each in sets}


def name_of(examples: Sequence[Example]) -> str:
    """The name under which a set's outcomes are counted. An edit makes it another set."""
    return digest(repr([(each.id, each.answer) for each in examples]), 6) if examples else ""
