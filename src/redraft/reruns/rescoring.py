"""Scores a row's stored drafts again: free checks first, and no scorer whose score still applies."""

from __future__ import annotations

import json
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from typing import Any

from pydantic import ValidationError

from redraft.checks.scorer import Scorer, Scoring, rule_id
from redraft.core.attempt import Attempt, short_scorers
from redraft.core.errors import explain
from redraft.core.ids import fingerprint
from redraft.core.record import Record
from redraft.core.score import Mark, Score, Tier, combine, faulty, passes
from redraft.core.text import as_text
from redraft.jobs.functions import plain, typed
from redraft.jobs.job import Job
from redraft.llm.replies import UnusableReply
from redraft.llm.request import Message
from redraft.reruns.migrated import scored_by
from redraft.reruns.reconsider import Rescored, Scores, StoredDraft, stored_drafts

Paid = Callable[[Sequence[Scorer], StoredDraft, Any], Awaitable[list[Mark]]]
"""Runs scorers that are not free on a stored draft, which it also gets in the job's own type."""
Compare = Callable[[Scorer, Any, bool], Awaitable[Mark]]
"""Holds a draft against the other rows or, with True, only files it, because a person has passed it."""


class Rescorer:
    """One row under a job's present checks. `input` is of the job's own type."""

    def __init__(
        self,
        job: Job[Any, Any],
        record: Record,
        input: Any,
        judge_model: str | None,
        *,
        everything: bool,
        all_gates: bool = False,
    ) -> None:
        self._all_gates = all_gates
        self._job, self._record, self._input, self._everything = job, record, input, everything
        self._judge_model, self._scoring = judge_model, job.scoring_for(input)
        self._scorers = self._scoring.scorers
        self.rules = self._scoring.rule_ids(judge_model)
        """The ids of the present rules."""
        if record.made and record.made.rules is not None:
            self._old = set(record.made.rules)
        else:
            self._old = set(scored_by(record, self._old_scoring(), judge_model))

    @property
    def has_other_rules(self) -> bool:
        """Whether a rule has come, gone or changed since the row was scored."""
        return self._old != {*self.rules}

    async def scores(self, paid: Paid, compare: Compare) -> Scores:
        """Each stored draft's new score."""
        return {
            draft.number: await self._rescored(draft, paid, compare)
            for draft in stored_drafts(self._record)
        }

    def _old_scoring(self) -> Scoring:
        """What the job now makes of the input that the row was scored under."""
        mark = self._record.rescore
        given = mark.scored_input if mark and mark.scored_input is not None else self._record.input
        return self._job.scoring_for(self._job.typed_input(given, row=bool(self._record.batch)))

    async def _failed_before(
        self, draft: StoredDraft, attempt: Attempt | None, value: Any
    ) -> set[str]:
        """The scorers that the draft fell short of under the old rules, which may have been stricter."""
        is_own = attempt and attempt.digest == fingerprint(draft.json)
        if attempt and (is_own or not draft.decided):
            return set() if attempt.passed else set(short_scorers(attempt))
        old = [
            each
            for each in self._old_scoring().scorers
            if each.free and rule_id(each, None) in self._old
        ]
        failed = {
            each.name for each in old if (await each.score(self._input, value, None)).value < 1
        }
        return failed | {*self._record.progress.overruled}

    async def _rescored(self, draft: StoredDraft, paid: Paid, compare: Compare) -> Rescored:
        attempt = self._record.attempt(draft.number) if draft.number else None
        tidies_anew = self.rules[0] not in self._old
        if attempt and attempt.tier is Tier.FAULTY and not draft.decided:
            faults = {"format": attempt.feedback or ""} if tidies_anew else {}
            return Rescored(draft.json, attempt.assessment, new_faults=faults)
        tidied = stored = json.loads(draft.json)
        try:
            if not draft.decided and (tidies_anew or self._everything or self._all_gates):
                tidied = self._tidied(stored)
            value = typed(self._job.generator.returns, tidied)
        except UnusableReply as unusable:
            return Rescored(
                draft.json, faulty(str(unusable)), unusable.flaw, {"format": str(unusable)}
            )
        except ValidationError as error:
            fault = f"The draft does not fit its type: {explain(error)}."
            return Rescored(draft.json, faulty(fault), "malformed", {"format": fault})
        failed = await self._failed_before(draft, attempt, value)
        if tidied != stored:
            draft, attempt = draft._replace(json=json.dumps(tidied, ensure_ascii=False)), None
        others = [each for each in self._scorers if not each.gate]
        gates = await self._marks(
            [each for each in self._scorers if each.gate], draft, attempt, value, paid
        )
        for place, mark in enumerate(gates):
            gate = next(each for each in self._scorers if each.name == mark.name)
            if gate.unique and (draft.decided or all(map(passes, gates))):
                is_settled = draft.decided and not self._is_new(gate, draft)
                gates[place] = await compare(gate, value, is_settled)
        marks = []
        if all(map(passes, gates)):
            marks = await self._marks(others, draft, attempt, value, paid)
        assessment = combine(gates, marks, has_others=bool(others))
        keeps_scores = marks and not any(self._must_run(each, draft) for each in others)
        if keeps_scores and attempt and attempt.tier is Tier.SOUND:
            # The scorers' own words are stored only together, so they hold only if all scores do.
            assessment = replace(assessment, feedback=attempt.feedback, details=attempt.details)
        new = {each.name for each in self._scorers if self._is_new(each, draft)} - failed
        faults = {
            mark.name: mark.score.feedback or f"The check '{mark.name}' failed."
            for mark in gates
            if not passes(mark) and mark.name not in failed
        }
        return Rescored(
            draft.json, assessment, None, faults, tuple(m for m in marks if m.name in new)
        )

    async def _marks(
        self,
        scorers: Sequence[Scorer],
        draft: StoredDraft,
        attempt: Attempt | None,
        value: Any,
        paid: Paid,
    ) -> list[Mark]:
        """The free scorers' marks and, unless one of those is a gate that fails, the others'."""
        marks: dict[str, Mark] = {}
        due = []
        for scorer in scorers:
            old = attempt.scores.get(scorer.name) if attempt else None
            may_keep = not self._must_run(scorer, draft)
            if may_keep and draft.decided:
                score = Score(1)  # a person has had the last word on the old rules
            elif may_keep and attempt and old is not None and (old == 1 or not scorer.free):
                score = Score(old, attempt.feedback if scorer.gate and old < 1 else None)
            elif scorer.free:
                score = await scorer.score(self._input, value, None)
            else:
                due.append(scorer)
                continue
            marks[scorer.name] = Mark(scorer.name, score, scorer.weight)
        if due and (not due[0].gate or all(map(passes, marks.values()))):
            marks |= {mark.name: mark for mark in await paid(due, draft, value)}
        return [marks[each.name] for each in scorers if each.name in marks]

    def _is_new(self, scorer: Scorer, draft: StoredDraft) -> bool:
        """A person who has overruled a rubric has overruled it for every judge."""
        rule = rule_id(scorer, self._judge_model)
        if draft.decided:
            return rule.partition("@")[0] not in {each.partition("@")[0] for each in self._old}
        return rule not in self._old

    def _must_run(self, scorer: Scorer, draft: StoredDraft) -> bool:
        if self._all_gates and scorer.gate:
            return True
        made = self._record.made
        is_doubted = self._everything or bool(made and made.lacks(scorer.code))
        return self._is_new(scorer, draft) or (is_doubted and (scorer.gate or not draft.decided))

    def _tidied(self, stored: Any) -> Any:
        """The request is not stored, so the guards go by the input's prompt, or else all of the input."""
        task = getattr(self._input, "prompt", None) or as_text(self._record.input)
        system = getattr(self._input, "system", None) or ""
        asked = [Message("system", str(system)), Message("user", str(task))]
        for checks in self._scoring.checks:
            stored = checks.tidy(stored, asked)
        return plain(self._job.generator.returns, typed(self._job.generator.returns, stored))
