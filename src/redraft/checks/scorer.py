"""A scorer as a run calls it."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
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


def named_scorers(scoring: Iterable[Scorer | ReadyMade]) -> list[Scorer]:
    """Every scorer of a job, with its checks turned into gates.

    Checkpoints and scores go by a scorer's name, so repeated names are numbered.
    """
    named: dict[str, Scorer] = {}
    for entry in scoring:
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


def tidying_id(scoring: Iterable[Scorer | ReadyMade]) -> str:
    """The same for what a job's checks do to a draft before it is scored."""
    return digest("".join(each.tidying for each in scoring if not isinstance(each, Scorer)), 4)


def gate_id(gate: Scorer) -> str:
    """A short hash of what a gate asks, and of its code."""
    return digest(f"{gate.name}|{gate.rule}{gate.cell}{gate.code}", 4)


def gates_id(scoring: Iterable[Scorer | ReadyMade], scorers: Iterable[Scorer]) -> str:
    """The same for all that can forbid a draft."""
    gates = [(each.name, each.rule, each.cell, each.code) for each in scorers if each.gate]
    return digest(f"{tidying_id(scoring)}{gates}", 4)


def rules_of(
    scoring: Sequence[Scorer | ReadyMade], scorers: Sequence[Scorer], judge_model: str | None
) -> tuple[str, ...]:
    """`MadeWith.rules` for a row that these have scored."""
    return (tidying_id(scoring), *(rule_id(each, judge_model) for each in scorers))
