"""Scores an attempt's drafts: gates first, then the other scorers side by side."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from redraft.builtin.checks import scorers_of
from redraft.context.context import Context
from redraft.context.work import Work
from redraft.graph.drafting import survivors
from redraft.graph.parallel import in_parallel, values_of
from redraft.jobs.scorer import Scorer
from redraft.jobs.values import typed
from redraft.session.draft import Draft, Scored
from redraft.session.identity import fingerprint
from redraft.session.limits import encode
from redraft.session.plan import Move
from redraft.session.record import ATTEMPT_SCOPE
from redraft.session.score import Mark, Score, Tier, combine, faulty, holds


async def best_of(work: Work, drafts: Mapping[int, Draft]) -> Scored:
    """The first candidate of the highest rank. Drafts that are alike are judged once."""
    distinct: dict[tuple[str, bool], _Assessor] = {}
    for candidate, draft in drafts.items():
        assessor = _Assessor(work, candidate, draft, alone=len(drafts) == 1)
        distinct.setdefault((assessor.digest, not draft.fault), assessor)
    scored = survivors(await in_parallel([assessor.assess for assessor in distinct.values()]))
    return max(scored, key=lambda each: each.assessment.rank)


class _Assessor:
    def __init__(self, work: Work, candidate: int, draft: Draft, *, alone: bool) -> None:
        self._work, self._candidate, self._draft, self._alone = work, candidate, draft, alone
        self._json = encode(draft.value, "The draft", work.journal.max_bytes)
        self.digest = fingerprint(self._json)
        self._moves: dict[str, list[Move]] = {}

    async def assess(self) -> Scored:
        work, draft = self._work, self._draft
        scored = partial(Scored, self._json, self.digest, model=draft.model)
        if draft.fault:
            return scored(faulty(draft.fault))
        twin = work.record.twin(self.digest)
        if twin and twin.tier is not Tier.FAULTY:
            return scored(twin.assessment, repeated=True, moves=draft.moves)
        scorers = scorers_of(work.job, work.input)
        gates = [scorer for scorer in scorers if scorer.gate]
        others = [scorer for scorer in scorers if not scorer.gate]
        value = typed(work.job.generator.returns, draft.value)
        gate_marks = await self._marks(gates, value, last=not others)
        marks = await self._marks(others, value, last=True) if all(map(holds, gate_marks)) else []
        moves = [move for scorer in scorers for move in self._moves.get(scorer.name, ())]
        assessment = combine(gate_marks, marks, has_others=bool(others))
        return scored(assessment, moves=(*draft.moves, *moves))

    async def _marks(self, scorers: Sequence[Scorer], value: Any, *, last: bool) -> list[Mark]:
        costly = [scorer for scorer in scorers if not scorer.free]
        marks = {s.name: await self._mark(s, value, keep=False) for s in scorers if s.free}
        # The commit follows the very last scorer at once, and stands in for its checkpoint.
        keep = not (last and self._alone and len(costly) == 1)
        paid = await in_parallel(
            [partial(self._mark, scorer, value, keep=keep) for scorer in costly]
        )
        marks |= {mark.name: mark for mark in values_of(paid)}
        return [marks[scorer.name] for scorer in scorers]

    async def _mark(self, scorer: Scorer, value: Any, *, keep: bool) -> Mark:
        work, journal = self._work, self._work.journal
        key, what = (
            f"{ATTEMPT_SCOPE}{self._candidate}/@score/{scorer.name}",
            f"The score of '{scorer.name}'",
        )
        if key in journal:
            *parts, moves = journal[key]
            self._moves[scorer.name] = [Move.model_validate(move) for move in moves]
            return Mark(scorer.name, Score(*parts), scorer.weight)
        ctx = Context(work, scorer.name, "scorer", candidate=self._candidate)

        async def call() -> Score:
            score = await scorer.score(work.input, value, ctx)
            if not score.details:
                return score
            details = json.loads(encode(dict(score.details), what, journal.max_bytes // 16))
            return Score(score.value, score.feedback, details)

        score = await ctx._run(call)
        self._moves[scorer.name] = ctx._moves
        if keep:
            await journal.put(key, [score.value, score.feedback, score.details, ctx._moves], what)
        return Mark(scorer.name, score, scorer.weight)
