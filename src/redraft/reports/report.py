"""What a batch achieved and cost, and what another policy would have made of the same scores."""

from __future__ import annotations

import json
import operator
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from pydantic import BaseModel, Field

from redraft.batches.models import BatchStatus
from redraft.core.attempt import Attempt, Usage, short_scorers
from redraft.core.decide import decide, tally
from redraft.core.errors import Conflict, InvalidInput
from redraft.core.policy import Overrides, Policy, check_overrides
from redraft.core.progress import Progress
from redraft.core.record import Record
from redraft.core.result import output_and_score
from redraft.core.score import Tier
from redraft.core.status import Reason, Status
from redraft.examples.report import ExamplesReport, ExamplesReportBuilder
from redraft.ladder.report import LadderReport, LadderReportBuilder
from redraft.review.audit import WANTED_SHARE, Audit, AuditBuilder

_REPLAYABLE = ("threshold", "max_attempts", "plateau", "relax")
_MOST_CHECKS = 10


class AttemptRow(BaseModel):
    """One attempt number, over all rows."""

    number: int
    reached: int = 0
    passed: int = 0
    pass_rate: float = 0
    """The share of all rows that had passed by this attempt."""
    usage: Usage = Field(default_factory=Usage)


class WhatIf(BaseModel):
    """What another policy would have made of a batch's recorded scores.

    `unknown` rows would need an attempt that was never made, or ran on a plan.
    """

    policy: dict[str, Any]
    passed: int = 0
    not_passed: int = 0
    unknown: int = 0
    attempts: int = 0
    usage: Usage = Field(default_factory=Usage)


class Report(BaseModel):
    """What a batch achieved and cost, attempt by attempt."""

    batch: BatchStatus
    by_attempt: list[AttemptRow] = Field(default_factory=list)
    scores: list[int] = Field(default_factory=lambda: [0] * 10)
    """How many rows' best scores fall in each tenth of the range. 1 counts to the last."""
    failed_checks: list[tuple[str, int]] = Field(default_factory=list)
    cost_per_passed: float | None = None
    tokens_per_passed: float | None = None
    ladder: LadderReport | None = None
    """There if more than one model wrote drafts, or the policy learns."""
    examples: ExamplesReport | None = None
    """There if any attempt was shown examples."""
    what_if: list[WhatIf] = Field(default_factory=list)
    replaced: Usage = Field(default_factory=Usage)
    """The part of the batch's usage that went into rows which a rerun has since redone or removed."""
    unscored: Usage = Field(default_factory=Usage)
    """The part that is in no attempt of the present rows: an attempt was cut short, or is under way.

    With `replaced` and the usage in `by_attempt`, it adds up to the batch's.
    """
    audit: Audit | None = None
    stages: dict[str, Report] = Field(default_factory=dict, exclude_if=operator.not_)
    """For a pipeline, each stage as if it were a batch. The rest of this report is about all of them."""


def parse_what_if(case: str | Overrides) -> dict[str, Any]:
    """The policy fields to replay, from a policy, JSON, or text such as "plateau.patience=1"."""
    overrides: dict[str, Any] = {}
    try:
        if not isinstance(case, str):
            overrides = check_overrides(case) if isinstance(case, Policy) else dict(case)
        elif case.lstrip().startswith("{"):
            overrides = json.loads(case)
        else:
            for part in re.sub(r"\s*=\s*", "=", case).replace(",", " ").split():
                name, value = part.split("=")
                outer, _, inner = name.replace("-", "_").partition(".")
                nested = {**(overrides.get(outer) or {}), inner: value} if inner else value
                overrides[outer] = None if value in ("off", "none") else nested
    except (ValueError, TypeError):
        overrides = {}
    if not overrides or overrides.keys() - _REPLAYABLE:
        raise InvalidInput(
            f"A what-if can change {', '.join(_REPLAYABLE)}, as in threshold=0.7,max_attempts=2 "
            "or plateau.min_gain=0.05."
        )
    return check_overrides(overrides)


class ReportBuilder:
    """Adds up a batch's rows, one at a time, into its `Report`."""

    def __init__(
        self,
        batch: BatchStatus,
        what_if: Sequence[str | Overrides] = (),
        wanted: float = WANTED_SHARE,
    ) -> None:
        self._report = Report(
            batch=batch, what_if=[WhatIf(policy=parse_what_if(p)) for p in what_if]
        )
        self._failed: Counter[str] = Counter()
        self._ladder = LadderReportBuilder()
        self._examples = ExamplesReportBuilder()
        self._audit = AuditBuilder(wanted, batch.audited_at)
        self._used, self._rows = Usage(), 0
        self._stages = {}
        for stage in batch.stages:
            own = {"counts": stage.counts, "rows": sum(stage.counts.values()), "stages": []}
            self._stages[stage.name] = ReportBuilder(batch.model_copy(update=own), what_if, wanted)

    def add(self, record: Record) -> None:
        """Count one row. One that is damaged is left out."""
        try:
            attempts, score = record.readable().attempts(), output_and_score(record)[1]
        except (Conflict, ValueError):
            return
        _count(self._report, record, attempts, score)
        self._used, self._rows = self._used + record.usage, self._rows + 1
        if record.stage in self._stages:
            self._stages[record.stage].add(record)
        self._audit.add(record)
        self._examples.add(record, attempts)
        if record.policy:
            self._ladder.add(record.policy, record.status, attempts)
        self._failed.update(name for attempt in attempts for name in _failed_checks(attempt))
        for scenario in self._report.what_if:
            status = _replay(scenario, record, attempts)
            if status is Status.PASSED:
                scenario.passed += 1
            elif status is not None:
                scenario.not_passed += 1
            elif record.reason is not Reason.INVALID_INPUT:
                scenario.unknown += 1

    def finish(self) -> Report:
        """The report on the rows that were added."""
        report, passed = self._report, 0
        rows = self._rows if self._stages else report.batch.rows
        for row in report.by_attempt:
            passed += row.passed
            row.pass_rate = passed / max(1, rows)
        scored = sum((row.usage for row in report.by_attempt), Usage())
        # Rows are read after the batch's counters, so in a running batch they can be ahead of them.
        used = min(self._used, report.batch.usage, key=lambda usage: usage.calls)
        report.replaced = report.batch.usage - used
        report.unscored = used - scored if used.calls >= scored.calls else Usage()
        report.audit = self._audit.finish()
        if not self._stages:
            report.ladder = self._ladder.finish(report.batch)
            report.examples = self._examples.finish()
        report.stages = {name: each.finish_stage() for name, each in self._stages.items()}
        report.failed_checks = self._failed.most_common(_MOST_CHECKS)
        if passed := report.batch.counts[Status.PASSED]:
            report.cost_per_passed = report.batch.usage.cost / passed
            report.tokens_per_passed = report.batch.usage.tokens / passed
        return report

    def finish_stage(self) -> Report:
        """The same for one stage, whose usage is only known from its sessions."""
        report = self._report
        first = report.by_attempt[0].passed if report.by_attempt else 0
        report.batch = report.batch.model_copy(update={"usage": self._used, "passed_first": first})
        return self.finish()


def _count(
    report: Report, record: Record, attempts: Sequence[Attempt], score: float | None
) -> None:
    for attempt in attempts:
        if attempt.number > len(report.by_attempt):
            report.by_attempt.append(AttemptRow(number=attempt.number))
        row = report.by_attempt[attempt.number - 1]
        row.reached += 1
        row.usage += attempt.usage
        if attempt is attempts[-1] and record.reason is Reason.THRESHOLD:
            row.passed += 1
    if score is not None:
        report.scores[min(9, int(round(score * 10, 9)))] += 1


def _failed_checks(attempt: Attempt) -> list[str]:
    failed = short_scorers(attempt)
    # Terms often differ from row to row, so each kind of term is counted as a whole too.
    return [*{f"{name.partition(':')[0]} (any term)" for name in failed if ":" in name}, *failed]


def _replay(scenario: WhatIf, record: Record, attempts: Sequence[Attempt]) -> Status | None:
    """How a row would have ended, or None if that cannot be told. Its attempts are added to `scenario`.

    A row that was reprocessed or retried keeps its further rounds, unless the limits are replayed.
    """
    if record.policy is None or record.plan:
        return None
    policy = record.policy.merged(scenario.policy)
    progress = Progress()
    present = record.progress
    keeps_rounds = scenario.policy.keys().isdisjoint(("max_attempts", "plateau"))
    last_round = present.total - present.attempts + 1
    for attempt in attempts:
        if attempt.number == last_round and keeps_rounds:
            progress = progress.new_round(allowed=present.allowed)
        scenario.attempts += 1
        scenario.usage += attempt.usage
        assessment = attempt.assessment
        is_best = present.best and present.best.number == attempt.number
        if attempt.number <= present.stale and not is_best:  # it was scored by old rules
            assessment = replace(assessment, tier=min(attempt.tier, Tier.GATE_FAILED))
        progress = tally(policy, progress, assessment)
        status = decide(policy, progress).status
        if status is Status.WAITING:
            continue
        if status is Status.PASSED or not keeps_rounds or attempt is attempts[-1]:
            return status
        if attempt.number < last_round:
            progress = progress.new_round()
    return None
