"""Scores an attempt's drafts: gates first, then the other scorers side by side."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from redraft.context.context import Context
from redraft.context.invocation import Invocation
from redraft.context.journal import Checkpoint
from redraft.context.services import Services
from redraft.context.state import SessionState
from redraft.graph.drafting import survivors
from redraft.graph.parallel import in_parallel, values_of
from redraft.jobs.scorer import Scorer
from redraft.jobs.values import typed
from redraft.session.checkpoint_keys import ATTEMPT_SCOPE
from redraft.session.draft import Draft, Scored
from redraft.session.identity import fingerprint
from redraft.session.limits import encode
from redraft.session.plan import Move
from redraft.session.score import Mark, Score, Tier, combine, faulty, passes, refused


async def best_of(services: Services, session: SessionState, drafts: Mapping[int, Draft]) -> Scored:
    """The first candidate of the highest rank. Drafts that are alike are judged once."""
    distinct: dict[tuple[str, object], _Assessor] = {}
    for candidate, draft in drafts.items():
        assessor = _Assessor(services, session, candidate, draft, alone=len(drafts) == 1)
        distinct.setdefault((assessor.digest, draft.text if draft.fault else False), assessor)
    scored = survivors(await in_parallel([assessor.assess for assessor in distinct.values()]))
    return max(scored, key=lambda each: (each.assessment.rank, bool(each.text)))


class _Assessor:
    """Scores one candidate's draft."""

    def __init__(
        self,
        services: Services,
        session: SessionState,
        candidate: int,
        draft: Draft,
        *,
        alone: bool,
    ) -> None:
        self._services = services
        self._session, self._candidate, self._draft, self._alone = session, candidate, draft, alone
        self._json = encode(draft.value, "The draft", session.journal.max_bytes)
        self.digest = fingerprint(self._json)
        self._moves: dict[str, list[Move]] = {}

    async def assess(self) -> Scored:
        session, draft = self._session, self._draft
        scored = partial(Scored, self._json, self.digest, model=draft.model, reply=draft.reply)
        if draft.fault:
            return scored(faulty(draft.fault), flaw=draft.flaw, text=draft.text)
        if refusal := session.progress.refusal_of(draft.value):
            return scored(refused(refusal.note), repeated=True)
        earlier = session.record.attempt_with_draft(self.digest)
        if earlier and earlier.tier is not Tier.FAULTY:
            return scored(earlier.assessment, repeated=True, moves=draft.moves)
        scorers = session.scorers
        gates = [scorer for scorer in scorers if scorer.gate]
        others = [scorer for scorer in scorers if not scorer.gate]
        value = typed(session.job.generator.returns, draft.value)
        gate_marks = await self._marks(gates, value, last=not others)
        marks = await self._marks(others, value, last=True) if all(map(passes, gate_marks)) else []
        moves = [move for scorer in scorers for move in self._moves.get(scorer.name, ())]
        assessment = combine(gate_marks, marks, has_others=bool(others))
        return scored(assessment, moves=(*draft.moves, *moves))

    async def _marks(self, scorers: Sequence[Scorer], value: Any, *, last: bool) -> list[Mark]:
        costly = [scorer for scorer in scorers if not scorer.free]
        marks = {s.name: await self._free_mark(s, value) for s in scorers if s.free}
        # The commit follows the very last scorer at once, and stands in for its checkpoint.
        keep = not (last and self._alone and len(costly) == 1)
        paid = await in_parallel(
            [partial(self._mark, scorer, value, keep=keep) for scorer in costly]
        )
        marks |= {mark.name: mark for mark in values_of(paid)}
        return [marks[scorer.name] for scorer in scorers]

    async def _free_mark(self, scorer: Scorer, value: Any) -> Mark:
        return Mark(
            scorer.name, await scorer.score(self._session.input, value, None), scorer.weight
        )

    async def _mark(self, scorer: Scorer, value: Any, *, keep: bool) -> Mark:
        mark, self._moves[scorer.name] = await paid_mark(
            self._services, self._session, scorer, value, candidate=self._candidate, keep=keep
        )
        return mark


async def paid_mark(
    services: Services,
    session: SessionState,
    scorer: Scorer,
    value: Any,
    *,
    candidate: int = 0,
    keep: bool = True,
    about: str = "",
) -> tuple[Mark, list[Move]]:
    """Run a scorer that is not free, and give its mark and the moves that it asked for.

    With `keep` it is checkpointed. `about` tells its checkpoints from those on another draft.
    """
    journal, name = session.journal, scorer.name + about
    key, what = f"{ATTEMPT_SCOPE}{candidate}/@score/{name}", f"The score of '{scorer.name}'"
    invocation = Invocation(services, session, "scorer", name, candidate=candidate)

    async def call() -> Checkpoint:
        score = await scorer.score(session.input, value, Context(invocation))
        details = (
            json.loads(encode(dict(score.details), what, journal.max_bytes // 16))
            if score.details
            else None
        )
        return Checkpoint([score.value, score.feedback, details, invocation.moves])

    run = partial(invocation.run, call)
    *parts, moves = (
        await journal.once(key, what, run) if keep or key in journal else (await run()).value
    )
    return Mark(scorer.name, Score(*parts), scorer.weight), [
        Move.model_validate(move) for move in moves
    ]
