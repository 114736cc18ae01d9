"""An audit: people judge a random sample of a batch's rows, which measures what "passed" is worth.

Only these verdicts count. The ordinary inbox is worked worst first, so it is no sample of anything.
"""

from __future__ import annotations

import math
from collections import Counter
from datetime import datetime
from typing import NamedTuple

from pydantic import BaseModel, Field

from redraft.batches.sample import Range, exact_share
from redraft.core.change import Change, back_at
from redraft.core.decide import clears_bar
from redraft.core.errors import InvalidInput
from redraft.core.ids import digest
from redraft.core.progress import Audited, last_decision
from redraft.core.record import Record
from redraft.core.score import Tier
from redraft.core.status import Reason, Status

WANTED_SHARE = 0.9
_MOST_THRESHOLDS = 10


class Acceptance(BaseModel):
    """What people made of the sampled rows in a group, such as those at or over one `threshold`."""

    threshold: float | None = None
    rows: int
    """All scored rows of the batch that are in the group."""
    judged: int
    accepted: int
    """Those that were approved as they stood. An edit, a retry and a rejection all count against."""
    share: Range | None = None
    """`accepted` of `judged`, with its exact 95% interval."""


class Audit(BaseModel):
    """What people made of a batch's random samples."""

    judged: int
    waiting: int
    outdated: int
    """Verdicts that do not count, because the row's judge, models or version has changed since."""
    newer_rows: int = 0
    """Scored rows that have had an attempt since the latest draw. The audit does not speak for them."""
    passed: Acceptance
    """The rows that pass by their score."""
    by_threshold: list[Acceptance] = Field(default_factory=list)
    wanted: float
    threshold: float | None = None
    """The lowest at which even the interval's low end reaches `wanted`."""
    too_small: bool = False
    """There is no such threshold yet, but a larger sample may show one."""
    more_rows: int | None = None
    """About how many more rows that would take, if the shares stayed as they are."""


class Judged(NamedTuple):
    """One sampled row: its score, whether that passes, and whether a person accepted its draft."""

    score: float
    passed: bool
    accepted: bool


def can_be_audited(record: Record) -> bool:
    """Whether a row has a verdict that rests on its score, and that no person has touched.

    A draft that broke a gate passes under no threshold, so it says nothing of the judge.
    """
    at_rest = record.status in (Status.PASSED, Status.EXHAUSTED) or (
        record.status is Status.PAUSED and record.reason is Reason.REVIEW
    )
    if not (at_rest and record.settled) or record.in_audit:
        return False
    return _score(record) is not None and not last_decision(record.progress)


def drawn(record: Record) -> Change | None:
    """Put a row into the inbox for an audit. It keeps its status."""
    if not can_be_audited(record):
        return None
    was = record.stands
    return Change(back_at(was), error=was.error, audit=True, updated_at=was.updated)


def audited(record: Record) -> Audited:
    """What a verdict on this row is a verdict on."""
    best, policy = record.progress.best, record.policy
    assert best is not None and policy is not None
    return Audited(
        attempt=best.number,
        score=best.score,
        threshold=policy.threshold,
        passed=clears_bar(policy, record.progress),
        of=_what_was_judged(record, best.number),
    )


def check_share(wanted: float) -> float:
    """The share, if a sample could ever show it."""
    if not 0 < wanted < 1:
        raise InvalidInput(f"The wanted share must be above 0 and below 1, not {wanted}.")
    return wanted


class AuditBuilder:
    """Gathers a batch's rows, one at a time, into its `Audit`."""

    def __init__(self, wanted: float, drawn_at: datetime | None) -> None:
        self._wanted, self._drawn_at = check_share(wanted), drawn_at
        self._waiting = self._outdated = self._newer = 0
        self._verdicts: list[tuple[str | None, Judged]] = []
        self._rows: Counter[tuple[float, bool]] = Counter()
        self._versions: set[str | None] = set()

    def add(self, record: Record) -> None:
        """Count one row."""
        policy, score = record.policy, _score(record)
        if record.in_audit:
            self._waiting += 1
        if policy is None:
            return
        if not record.progress.interactions:
            self._versions.add(record.job_version)
        passed = clears_bar(policy, record.progress)
        for each in record.progress.interactions:
            then = each.audit
            if then is None:
                continue
            if then.of != _what_was_judged(record, then.attempt):
                self._outdated += 1
                continue
            score, same_bar = then.score, then.threshold == policy.threshold
            passed = then.passed if same_bar else score >= policy.threshold
            accepted = each.kind == "approve" and each.attempt in (None, then.attempt)
            self._verdicts.append((record.job_version, Judged(score, passed, accepted)))
        if score is not None and self._is_newer(record):
            self._newer += 1
        elif score is not None:
            self._rows[score, passed] += 1

    def _is_newer(self, record: Record) -> bool:
        if self._drawn_at is None or record.progress.interactions:
            return False
        return record.attempts(1)[0].started_at > self._drawn_at

    def finish(self) -> Audit | None:
        """The audit, or None if the batch has had none."""
        if not (self._verdicts or self._waiting or self._outdated):
            return None
        # A new version writes every row again, except those that a person has decided on.
        current = [v for version, v in self._verdicts if version in (self._versions or {version})]
        outdated = self._outdated + len(self._verdicts) - len(current)
        audit = measure(current, self._rows, self._wanted)
        return audit.model_copy(
            update={"waiting": self._waiting, "outdated": outdated, "newer_rows": self._newer}
        )


def measure(verdicts: list[Judged], rows: dict[tuple[float, bool], int], wanted: float) -> Audit:
    """What the verdicts show. `rows` counts all scored rows, by score and by whether that passes."""

    def at(threshold: float | None) -> Acceptance:
        def counts(score: float, passed: bool) -> bool:
            return passed if threshold is None else score >= threshold

        group = [each.accepted for each in verdicts if counts(each.score, each.passed)]
        return Acceptance(
            threshold=threshold,
            rows=sum(number for kind, number in rows.items() if counts(*kind)),
            judged=len(group),
            accepted=sum(group),
            share=exact_share(sum(group), len(group)) if group else None,
        )

    # The thresholds come from the scores alone. Picking among many by their verdicts would find luck.
    scores = sorted(math.floor(round(each.score * 100, 6)) / 100 for each in verdicts)
    marks = {scores[len(scores) * n // _MOST_THRESHOLDS] for n in range(_MOST_THRESHOLDS) if scores}
    distinct = {*scores}
    groups = [*map(at, sorted(distinct if len(distinct) <= 2 * _MOST_THRESHOLDS else marks))]
    shown = next((each for each in groups if each.share and each.share.low >= wanted), None)
    hopes = [each for each in groups if each.share and each.share.high >= wanted]
    factors = [factor for each in hopes if (factor := _factor_needed(each, wanted))]
    return Audit(
        judged=len(verdicts),
        waiting=0,
        outdated=0,
        passed=at(None),
        by_threshold=groups,
        wanted=wanted,
        threshold=shown and shown.threshold,
        too_small=not shown and bool(hopes or not verdicts),
        more_rows=math.ceil(len(verdicts) * (min(factors) - 1)) if factors and not shown else None,
    )


def _factor_needed(group: Acceptance, wanted: float) -> float | None:
    """How many times larger a sample with the same share must be for it to show `wanted`."""
    share, count = group.accepted / group.judged, group.judged
    while share > wanted and count < 1000:
        count = math.ceil(count * 1.2)
        if exact_share(math.floor(share * count), count).low >= wanted:
            return count / group.judged
    return None


def _score(record: Record) -> float | None:
    best = record.progress.best
    return best.score if best and best.tier is Tier.SOUND and record.plan is None else None


def _what_was_judged(record: Record, number: int) -> str:
    made = record.made
    draft = record.attempt(number).digest if number <= record.attempt_count else None
    rules = made.rules if made else None
    paid_scorers = [rule for rule in rules or () if "@" in rule]
    return digest(repr([draft, made and made.models, paid_scorers]), 6)
