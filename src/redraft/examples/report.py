"""What a batch's attempts say of its examples: what they gained, and how alike the passed rows are."""

from __future__ import annotations

from collections.abc import Sequence, Set

from pydantic import BaseModel, Field

from redraft.checks.gates import prose
from redraft.checks.similarity import shingles_of, similarity
from redraft.core.attempt import Attempt, Usage
from redraft.core.record import Record
from redraft.core.status import Status
from redraft.core.text import as_object

_MOST_SETS, _SHOWN_SETS, _MOST_PAIRS = 1000, 6, 2000


class ExamplesRow(BaseModel):
    """The attempts that were shown the same examples."""

    examples: list[str] = Field(default_factory=list)
    """The keys of their rows. For one that has no key or has been purged, its id."""
    attempts: int = 0
    passed: int = 0
    copied: int = 0
    """The attempts that were turned away for copying an example."""
    usage: Usage = Field(default_factory=Usage)
    similarity: float | None = None
    """From 0 to 1, how alike two of the passed rows are on average, as the check `unique` measures it."""


class ExamplesReport(BaseModel):
    """The attempts without examples against those with any, and the sets that were shown most."""

    without: ExamplesRow
    with_examples: ExamplesRow
    by_set: list[ExamplesRow]


class _Counter:
    """Compares each passed row with the one before it, so it holds only one."""

    def __init__(self) -> None:
        self.row = ExamplesRow()
        self._last: Set[int] | None = None
        self._pairs = 0

    def add(self, attempt: Attempt) -> None:
        self.row.attempts += 1
        self.row.passed += attempt.passed
        self.row.copied += attempt.flaw == "copied"
        self.row.usage += attempt.usage

    def add_passed(self, record: Record) -> None:
        if self._pairs == _MOST_PAIRS:
            return
        shingles = shingles_of(prose(as_object(record.best_draft)))
        if self._last is not None:
            self._pairs += 1
            mean = self.row.similarity or 0
            self.row.similarity = mean + (similarity(self._last, shingles) - mean) / self._pairs
        self._last = shingles


class ExamplesReportBuilder:
    """Adds up the attempts of a batch's rows."""

    def __init__(self) -> None:
        self._without, self._with = _Counter(), _Counter()
        self._sets: dict[tuple[str, ...], _Counter] = {}

    def add(self, record: Record, attempts: Sequence[Attempt]) -> None:
        """Count one row. A text that a person wrote says nothing of the model's sameness."""
        is_the_models = record.status is Status.PASSED and record.decision != "edit"
        best = record.progress.best if is_the_models else None
        for attempt in attempts:
            for counter in self._counters(attempt.examples):
                counter.add(attempt)
                if best and best.number == attempt.number:
                    counter.add_passed(record)

    def finish(self) -> ExamplesReport | None:
        """The report, which names each example by its id. None if no attempt saw any."""
        if not self._sets:
            return None
        rows = [
            counter.row.model_copy(update={"examples": [*ids]})
            for ids, counter in self._sets.items()
        ]
        rows.sort(key=lambda row: -row.attempts)
        return ExamplesReport(
            without=self._without.row, with_examples=self._with.row, by_set=rows[:_SHOWN_SETS]
        )

    def _counters(self, examples: tuple[str, ...]) -> list[_Counter]:
        if not examples:
            return [self._without]
        if examples not in self._sets and len(self._sets) == _MOST_SETS:
            return [self._with]
        return [self._with, self._sets.setdefault(examples, _Counter())]


def name_by_keys(report: ExamplesReport, records: Sequence[Record]) -> None:
    """Put the keys of these sessions in place of their ids."""
    keys = {each.id: each.key for each in records}
    for row in report.by_set:
        row.examples = [keys.get(id) or id for id in row.examples]
