"""A scorer as a run calls it."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Protocol

from redraft.core.ids import digest
from redraft.core.score import Score
from redraft.llm.request import Message

UNIQUE = "unique"
"""Ends the name of each gate that has a `Uniqueness`."""


@dataclass(frozen=True, slots=True)
class Uniqueness:
    """How alike a draft and another row's may be, and which part of them that is about."""

    limit: float
    text_of: Callable[[Any], str]
    against: Callable[[str], Score]
    """The score of a draft that is too like this text."""


@dataclass(frozen=True, slots=True)
class Scorer:
    """A function that scores drafts, with its weight and whether it is a gate."""

    name: str
    function: Callable[[Any, Any, Any], Awaitable[Any]]
    weight: float = 1
    gate: bool = False
    free: bool = False
    """It costs nothing to run again, so it is not checkpointed, and gets no `ctx`."""
    rule: str = ""
    """What a ready-made scorer asks. A stored score holds for as long as this stays the same."""
    judge_model: str | None = None
    """The model that a ready-made judge calls, where "" is the scorers' own."""
    cell: str = ""
    """A hash of its code, if that is in a notebook. It counts as `rule` does."""
    code: str = ""
    """A hash of its source, if that is the user's and in a file. An edit has it run again."""
    secret: str = ""
    """Its words that would give an answer key away, which `tell_checks=False` keeps from a retry."""
    unique: Uniqueness | None = None
    """Its score depends on other rows, so it is never kept, and only a worker can give it."""

    async def score(self, input: Any, draft: Any, ctx: Any) -> Score:
        """Call the function, and make a `Score` of what it gives."""
        value = await self.function(input, draft, ctx)
        try:
            return value if isinstance(value, Score) else Score(value)
        except ValueError as error:
            raise ValueError(f"The scorer '{self.name}' gave no usable score. {error}") from None


class ReadyMade(Protocol):
    """What `Job.check` takes: a set of ready-made scorers, such as `Checks`."""

    @property
    def fields(self) -> Mapping[str, Any]:
        """The fields of the draft that have checks of their own."""

    @property
    def tidying(self) -> str:
        """The settings that `tidy` goes by. Empty if it changes nothing."""

    def scorers(self) -> list[Scorer]:
        """The scorers to add to the job."""

    def rules(self) -> list[str]:
        """What they ask of a draft, in sentences for a prompt."""

    def tidy(self, draft: Any, asked: Sequence[Message]) -> Any:
        """The draft as it should be checked and published. Raises `UnusableReply` if it is none."""


class Scoring:
    """A job's scorers and checks for an input, and all that follows from them.

    Rows whose checks are the same share one, so that none of it is worked out twice.
    """

    def __init__(self, entries: Sequence[Scorer | ReadyMade]) -> None:
        self.entries = entries
        self.checks = [each for each in entries if not isinstance(each, Scorer)]
        self.scorers = _named_scorers(entries)
        """Every scorer, with the checks turned into gates."""
        self.is_free = all(each.free for each in self.scorers)
        self._rule_ids: dict[str | None, tuple[str, ...]] = {}

    @cached_property
    def rules(self) -> str:
        """The checks in words, one to a line."""
        return "\n".join(dict.fromkeys(line for each in self.checks for line in each.rules()))

    @cached_property
    def tidying_id(self) -> str:
        """A short hash of what the checks do to a draft before it is scored."""
        return digest("".join(each.tidying for each in self.checks), 4)

    @cached_property
    def gates_id(self) -> str:
        """The same for all that can forbid a draft."""
        gates = [(each.name, each.rule, each.cell, each.code) for each in self.scorers if each.gate]
        return digest(f"{self.tidying_id}{gates}", 4)

    def rule_ids(self, judge_model: str | None) -> tuple[str, ...]:
        """`MadeWith.rules` for a row that these have scored."""
        if judge_model not in self._rule_ids:
            self._rule_ids[judge_model] = self.rule_ids_of(self.scorers, judge_model)
        return self._rule_ids[judge_model]

    def rule_ids_of(self, scorers: Iterable[Scorer], judge_model: str | None) -> tuple[str, ...]:
        """The same for a row that only some of them have scored."""
        return (self.tidying_id, *(rule_id(each, judge_model) for each in scorers))


def _named_scorers(entries: Iterable[Scorer | ReadyMade]) -> list[Scorer]:
    """Checkpoints and scores go by a scorer's name, so repeated names are numbered."""
    named: dict[str, Scorer] = {}
    for entry in entries:
        for scorer in [entry] if isinstance(entry, Scorer) else entry.scorers():
            if scorer.name in named:
                scorer = replace(scorer, name=f"{scorer.name}#{len(named) + 1}")
            named[scorer.name] = scorer
    return list(named.values())


def rule_id(scorer: Scorer, judge_model: str | None) -> str:
    """A short hash of all that a scorer's score depends on, apart from the draft and its own code."""
    rule = digest(f"{scorer.name}|{scorer.rule}{scorer.cell}", 4)
    return rule if scorer.free else f"{rule}@{digest(str(judge_model), 3)}"


def code_ids(scorers: Iterable[Scorer]) -> tuple[str, ...]:
    """`MadeWith.scorer_code` for a row that these have scored."""
    return tuple(each.code for each in scorers if each.code)


def gate_id(gate: Scorer) -> str:
    """A short hash of what a gate asks, and of its code."""
    return digest(f"{gate.name}|{gate.rule}{gate.cell}{gate.code}", 4)
