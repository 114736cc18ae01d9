"""The run on a session whose rules a rerun or a deploy has changed: it scores the stored drafts again."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

from redraft.checks.scorer import Scorer
from redraft.core.change import Change, Queue
from redraft.core.history import Rescore
from redraft.core.score import Mark, Score
from redraft.core.status import Status
from redraft.engine.attempts import paid_mark
from redraft.engine.parallel import in_parallel, values_of
from redraft.engine.services import Services
from redraft.engine.state import SessionState
from redraft.engine.steps import run_phase
from redraft.jobs.functions import UserFunction
from redraft.reruns.reconsider import StoredDraft, reconsidered
from redraft.reruns.rescoring import Rescorer
from redraft.unique.api import remember, unique_mark


async def rescore(services: Services, session: SessionState) -> Change:
    """The change that follows from the row's new scores, with its mark taken off."""
    record = session.record
    mark = record.rescore or Rescore(was=record.stands)
    now = session.job.spec(services.settings).made(session.policy)
    rescorer = Rescorer(
        session.job,
        record,
        session.input,
        now.judge,
        everything=mark.everything,
        all_gates=not record.batch,  # only a row keeps what it was scored by
    )

    async def paid(scorers: Sequence[Scorer], draft: StoredDraft, value: Any) -> list[Mark]:
        with ExitStack() as stack:
            if draft.number:
                stack.enter_context(session.back_at(record.attempt(draft.number), draft.position))
            if any(map(_may_read_steps, scorers)):  # their outputs were wiped with the verdict
                for phases in (["pre"], ["init"], ["in", "observe"]):
                    await run_phase(services, session, *phases)  # type: ignore[arg-type]
            score = partial(paid_mark, services, session, value=value, about=f"@{draft.number}")
            marks = values_of(await in_parallel([partial(score, each) for each in scorers]))
        return [each for each, _ in marks]

    async def compare(gate: Scorer, value: Any, is_settled: bool) -> Mark:
        if not is_settled:
            return await unique_mark(services.store, record, gate, value)
        await remember(services.store, record, [gate])
        return Mark(gate.name, Score(1))

    scores = await rescorer.scores(paid, compare)
    rule = session.job.completion_rule
    change = reconsidered(record, session.policy, mark.was, scores, rule=rule)
    if not (record.rescore or record.plan or change.to.status is Status.PASSED):
        change = replace(change, to=Queue(), updated_at=None)  # it was due for an attempt
    progress = (change.progress or record.progress).replace(gates=session.scoring.gates_id)
    change = replace(change, progress=progress)
    made = (record.made or now).model_copy(
        update={
            "checks": now.checks,
            "judge": now.judge,
            "rules": rescorer.rules,
            "scorer_code": now.scorer_code,
        }
    )
    return replace(
        _with_usage(change, session),
        rescore=False,
        made=made if record.batch else None,
        forgets_scores=True,
    )


def _may_read_steps(scorer: Scorer) -> bool:
    function = scorer.function
    return isinstance(function, UserFunction) and function.arity == 3 and not scorer.rule


def _with_usage(change: Change, session: SessionState) -> Change:
    """What the scorers used is added to the attempt that they scored, and not to the next one."""
    billed, usage = session.progress.billed, session.usage
    unbilled = usage - billed if billed else usage
    if not (unbilled.calls and change.rescored and change.progress):
        return change
    *others, last = change.rescored
    rescored = [*others, last.model_copy(update={"usage": last.usage + unbilled})]
    return replace(change, rescored=rescored, progress=change.progress.replace(billed=usage))
