"""Reads what each candidate made of a comparison's rows."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import Any

from pydantic import Field
from sqlalchemy import Connection, select

from redraft.compare.candidates import Setup
from redraft.compare.loading import gold_in
from redraft.compare.rules import answer_in, is_right
from redraft.core.attempt import Attempt, Usage, seconds_of, short_scorers
from redraft.core.record import Record, readable
from redraft.core.result import fault_of, has_text, output_and_score
from redraft.core.score import Tier
from redraft.core.status import Reason, Status
from redraft.core.text import as_text
from redraft.core.validation import Frozen
from redraft.storage.sql.sessions import matching, origins
from redraft.storage.sql.tables import history
from redraft.storage.store import Store


class CandidateDraft(Frozen):
    """What one candidate made of one row, without anything that a person has done since."""

    session_id: str
    output: Any = None
    passed: bool
    passed_first: bool
    right: bool | None = None
    """Whether it is the known answer. None if the row has none."""
    why: str | None = None
    """What is wrong with it, if it did not pass."""
    failed: bool = False
    """An error stopped it."""
    faults: list[str] = Field(default_factory=list)
    """The flaw or the failed checks of each attempt."""
    usage: Usage
    seconds: float


class ComparedRow(Frozen):
    """A row that every candidate has finished, with their drafts by their labels."""

    id: str
    key: str | None
    input: Any
    gold: Any = None
    drafts: dict[str, CandidateDraft]

    @property
    def agreement(self) -> int:
        """0 if the candidates' verdicts differ, 1 if only their texts do, and else 2."""
        if len({(each.passed, each.right) for each in self.drafts.values()}) > 1:
            return 0
        return 1 if len({as_text(each.output) for each in self.drafts.values()}) > 1 else 2


async def compared(store: Store, setup: Setup, rows: Sequence[Record]) -> list[ComparedRow]:
    """Those of some rows that can be compared."""
    rows = [*readable(rows)]
    stages = await store.sessions.read_many(
        [id for row in rows for id in row.stage_ids], previous=False
    )
    ended = {(each.row_id, each.stage): each for each in readable(stages) if _has_ended(each)}
    found = []
    for row in rows:
        own = {each.label: ended.get((row.id, each.stage)) for each in setup.candidates}
        if row.unchecked or not all(own.values()):
            continue
        gold = gold_in(row.input, setup.gold) if setup.gold else None
        drafts = {
            label: await _draft(store, stage, setup.gold or "", gold)
            for label, stage in own.items()
            if stage
        }
        found.append(ComparedRow(id=row.id, key=row.key, input=row.input, gold=gold, drafts=drafts))
    return found


def _has_ended(record: Record) -> bool:
    if record.reason is Reason.REVIEW:
        return True
    stopped = (
        record.status in (Status.CANCELLED, Status.EXPIRED) or record.reason is Reason.DEADLINE
    )
    return record.status.final and not stopped


async def _draft(store: Store, record: Record, column: str, gold: Any) -> CandidateDraft:
    attempts, passed = record.attempts(), record.status is Status.PASSED
    output = output_and_score(record)[0] if has_text(record) else None
    decisions = [e for e in record.progress.interactions if e.kind not in ("answer", "default")]
    if decisions:
        attempts = [each for each in attempts if each.started_at <= decisions[0].at]
    best = max(attempts, key=lambda each: each.assessment.rank, default=None)
    if decisions:
        passed = bool(best and best.passed)
        is_usable = best and best.tier is not Tier.FAULTY
        output = await store.sql.read(_text_of, record.id, best) if best and is_usable else None
    failed = record.status is Status.FAILED and not decisions
    faults = [name for each in attempts for name in _faults(each)]
    if failed:
        faults.append(str(record.reason))
    why = record.error
    if best and not why:
        why = fault_of(best)
    return CandidateDraft(
        session_id=record.id,
        output=output,
        passed=passed,
        passed_first=passed and bool(attempts) and attempts[0].passed,
        right=None if gold is None else is_right(answer_in(output, column, gold), gold),
        why=None if passed else why or None,
        failed=failed,
        faults=faults,
        usage=sum((each.usage for each in attempts), Usage()) if decisions else record.usage,
        seconds=seconds_of(attempts),
    )


def _faults(attempt: Attempt) -> list[str]:
    if attempt.flaw:
        return [attempt.flaw]
    if attempt.passed:
        return []
    return short_scorers(attempt)


def _text_of(db: Connection, id: str, attempt: Attempt) -> Any:
    """An attempt's draft from the history, since an edit takes its place in the session."""
    for each in [id, *origins(db, [id])]:
        own = select(history.c.text).where(*matching(history, session_id=each, kind="draft"))
        same = history.c.detail.contains(attempt.digest)
        if text := db.scalar(own.where(same).limit(1)):
            return json.loads(text)
    return None
