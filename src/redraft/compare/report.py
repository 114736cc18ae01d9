"""`Comparison`: how each candidate did on the same rows, and whether the leader is really ahead."""

from __future__ import annotations

from collections import Counter
from typing import Any, Literal

from pydantic import BaseModel, Field, computed_field

from redraft.batches.models import BatchStatus
from redraft.batches.sample import Range, wilson
from redraft.checks.choices import folded
from redraft.compare.candidates import Candidate, Setup
from redraft.compare.outcomes import CandidateDraft, ComparedRow
from redraft.compare.rules import SIGNIFICANCE, answer_in, more_rows, p_value
from redraft.core.attempt import Usage
from redraft.core.errors import import_extra
from redraft.core.text import as_text, counted
from redraft.reports.formatting import duration, per_pass, share_with_interval

Measure = Literal["right", "passed", "passed_first"]
_MEASURES: tuple[Measure, ...] = ("right", "passed", "passed_first")
_IN_WORDS = {
    "right": "got the answer on",
    "passed": "passed on",
    "passed_first": "passed at once on",
}
_LONGEST_LABEL, _SHOWN_CONFUSIONS, _MOST_COUNTED = 40, 5, 10_000


class Confusion(BaseModel):
    """How often a candidate gave one label where another is right."""

    gold: str
    answer: str
    rows: int


class CandidateResult(Candidate):
    """One candidate's figures. Each rate has its 95% interval, and is None if there are no rows for it."""

    first_attempt: Range | None
    pass_rate: Range | None
    passed: int
    accuracy: Range | None
    failed: int
    """Rows that an error stopped. They count as not passed."""
    usage: Usage
    """What its rows have cost, also where another batch paid for them."""
    cost_per_passed: float | None
    seconds: float
    """The mean time of a row's attempts."""
    commonest_fault: str | None
    confusions: list[Confusion]


class PairedTest(BaseModel):
    """The leader against one rival, by the first measure on which they are not level."""

    rival: str
    measure: Measure
    wins: int
    losses: int
    """The rows on which only the leader succeeded, and only the rival."""
    p_value: float
    is_ahead: bool
    more_rows: int | None
    """If it is not clearly ahead, about how many more rows would tell. None if they are level."""


class Comparison(BaseModel):
    """Candidates on the same rows, the leader first. It prints as a table, and a notebook shows one."""

    batch: BatchStatus
    gold: str | None = None
    rows: int
    """Those that every candidate has finished. No other row counts."""
    candidates: list[CandidateResult]
    tests: list[PairedTest]
    drafts: list[ComparedRow] = Field(default_factory=list)
    """As many rows as were asked for, side by side. Those that differ come first."""
    has_other_checks: bool = Field(False, exclude=True)

    @property
    def leader(self) -> CandidateResult:
        """The most accurate, else the one that passes most, else at attempt 1, else the cheapest."""
        return self.candidates[0]

    @computed_field  # type: ignore[prop-decorator]
    @property
    def findings(self) -> list[str]:
        """What the table shows, in sentences."""
        if not self.rows:
            return ["No row has been finished by every candidate."]
        lines = [self._verdict(each) for each in self.tests]
        for each in self.candidates:
            if each.confusions:
                pairs = (f"{c.answer} for {c.gold} ({c.rows:,})" for c in each.confusions)
                lines.append(f"{each.label} most often gave {', '.join(pairs)}.")
            if each.failed:
                lines.append(
                    f"An error stopped {counted(each.failed, 'row')} of {each.label}, which count as "
                    "not passed. Compare again to retry them."
                )
        if self.has_other_checks:
            lines.append(
                "The candidates have different checks, so a pass is not the same for each."
            )
        if left_out := self.batch.rows - self.rows:
            lines.append(
                f"Left out, because they are bad or unfinished: {counted(left_out, 'row')}."
            )
        return lines

    def table(self) -> list[list[str]]:
        """The header, and a line for each candidate."""
        accuracy = ["Accuracy"] if self.gold else []
        rates = ["Passed at attempt 1", "Passed in the end", *accuracy]
        lines = [["Candidate", *rates, "Per pass", "Time per row", "Commonest fault"]]
        for each in self.candidates:
            shares = [each.first_attempt, each.pass_rate, each.accuracy][: len(rates)]
            spent = per_pass(each.usage, each.passed), duration(each.seconds)
            fault = each.commonest_fault or "–"
            lines.append([each.label, *map(share_with_interval, shares), *spent, fault])
        return lines

    def to_pandas(self) -> Any:
        """A frame of the candidates' figures, by their labels."""
        pandas = import_extra("pandas", "data")
        figures = [each.model_dump(exclude={"stage", "confusions"}) for each in self.candidates]
        return pandas.json_normalize(figures).set_index("label")

    def __str__(self) -> str:
        table = self.table()
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in table]
        note = f"On {counted(self.rows, 'row')}, with 95% intervals."
        return "\n".join([*lines, "", note, *self.findings])

    def __repr__(self) -> str:
        return str(self)

    def _repr_html_(self) -> str:
        from redraft.reports.page import environment

        return environment().get_template("comparison.html").render(comparison=self)

    def _verdict(self, test: PairedTest) -> str:
        leader, rival = self.leader.label, test.rival
        if test.wins == test.losses:
            return f"{leader} and {rival} are level, and {leader} costs no more."
        evidence = (
            f"it {_IN_WORDS[test.measure]} {counted(test.wins, 'row')} where the other did not, "
            f"against {test.losses:,}"
        )
        p = "p < 0.001" if test.p_value < 0.001 else f"p = {test.p_value:.2g}"
        if test.is_ahead:
            return f"{leader} is ahead of {rival}: {evidence} ({p})."
        return (
            f"{leader} is not clearly ahead of {rival}: {evidence} ({p}). If that gap is real, "
            f"about {counted(test.more_rows or 0, 'more row')} would show it."
        )


class _Totals:
    """Of one candidate."""

    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()
        self.faults: Counter[str] = Counter()
        self.confusions: Counter[tuple[str, str]] = Counter()
        self.usage, self.seconds = Usage(), 0.0

    def add(self, draft: CandidateDraft, column: str, gold: Any) -> None:
        self.counts.update(name for name in (*_MEASURES, "failed") if getattr(draft, name))
        self.faults.update(draft.faults)
        self.usage, self.seconds = self.usage + draft.usage, self.seconds + draft.seconds
        if draft.right is False and draft.output is not None:
            pair = folded(as_text(gold)), folded(as_text(answer_in(draft.output, column, gold)))
            has_room = pair in self.confusions or len(self.confusions) < _MOST_COUNTED
            if has_room and max(map(len, pair)) <= _LONGEST_LABEL:
                self.confusions[pair] += 1

    @property
    def merit(self) -> tuple[float, ...]:
        return *(self.counts[name] for name in _MEASURES), -self.usage.cost, -self.usage.tokens

    @property
    def commonest_fault(self) -> str | None:
        """A check with several terms, such as `contains`, counts as one."""
        kinds: Counter[str] = Counter()
        for name, count in self.faults.items():
            kinds[name.partition(":")[0]] += count
        if not kinds:
            return None
        kind, count = kinds.most_common(1)[0]
        names = [name for name in self.faults if name.partition(":")[0] == kind]
        return f"{names[0] if len(names) == 1 else kind} ({count:,})"


class ComparisonBuilder:
    """Adds up a comparison's rows, one at a time."""

    def __init__(self, batch: BatchStatus, setup: Setup) -> None:
        self._batch, self._setup = batch, setup
        self._totals = [_Totals() for _ in setup.candidates]
        self._rows = self._with_gold = 0
        self._golds: set[str] = set()
        self._wins: Counter[tuple[Measure, int, int]] = Counter()

    def add(self, row: ComparedRow) -> None:
        """Count one row."""
        self._rows += 1
        if row.gold is not None:
            self._with_gold += 1
            if len(self._golds) < _MOST_COUNTED:
                self._golds.add(folded(as_text(row.gold))[:_LONGEST_LABEL])
        for totals, draft in zip(self._totals, row.drafts.values(), strict=True):
            totals.add(draft, self._setup.gold or "", row.gold)
        for measure in _MEASURES:
            good = {n for n, draft in enumerate(row.drafts.values()) if getattr(draft, measure)}
            bad = {*range(len(row.drafts))} - good
            self._wins.update((measure, one, other) for one in good for other in bad)

    def finish(self) -> Comparison:
        """The comparison of the rows that were added."""
        order = sorted(range(len(self._totals)), key=lambda n: self._totals[n].merit, reverse=True)
        return Comparison(
            batch=self._batch,
            gold=self._setup.gold,
            rows=self._rows,
            candidates=[*map(self._result, order)],
            tests=[self._test(order[0], rival) for rival in order[1:]],
            has_other_checks=self._setup.has_other_checks,
        )

    def _result(self, number: int) -> CandidateResult:
        totals, rows = self._totals[number], self._rows
        passed = totals.counts["passed"]
        confusions = totals.confusions.most_common(_SHOWN_CONFUSIONS)
        if len(self._golds) >= min(_MOST_COUNTED, 0.9 * self._with_gold):  # they are no labels
            confusions = []
        is_priced = passed and not totals.usage.unpriced_calls
        return CandidateResult(
            **dict(self._setup.candidates[number]),
            first_attempt=wilson(totals.counts["passed_first"], rows) if rows else None,
            pass_rate=wilson(passed, rows) if rows else None,
            passed=passed,
            accuracy=wilson(totals.counts["right"], self._with_gold) if self._with_gold else None,
            failed=totals.counts["failed"],
            usage=totals.usage,
            cost_per_passed=totals.usage.cost / passed if is_priced else None,
            seconds=totals.seconds / max(1, rows),
            commonest_fault=totals.commonest_fault,
            confusions=[
                Confusion(gold=gold, answer=answer, rows=n) for (gold, answer), n in confusions
            ],
        )

    def _test(self, leader: int, rival: int) -> PairedTest:
        uneven = (
            e for e in _MEASURES if self._wins[e, leader, rival] != self._wins[e, rival, leader]
        )
        measure: Measure = next(uneven, "passed")
        wins, losses = self._wins[measure, leader, rival], self._wins[measure, rival, leader]
        is_ahead = p_value(wins, losses) < SIGNIFICANCE
        rows = self._with_gold if measure == "right" else self._rows
        return PairedTest(
            rival=self._setup.candidates[rival].label,
            measure=measure,
            wins=wins,
            losses=losses,
            p_value=p_value(wins, losses),
            is_ahead=is_ahead,
            more_rows=None if is_ahead else more_rows(wins, losses, rows),
        )
