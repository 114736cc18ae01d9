"""How a stored row differs from what a submit wants, and which of its snapshots is the closest."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from redraft.core.attempt import model_of
from redraft.core.change import NewInput
from redraft.core.job_spec import JobSpec, MadeWith
from redraft.core.policy import Policy
from redraft.core.progress import Funds
from redraft.core.record import Record
from redraft.core.status import Status
from redraft.reruns.migrated import made_with
from redraft.reruns.reconsider import stored_drafts


@dataclass(frozen=True)
class Wanted:
    """What one submit asks of every row."""

    spec: JobSpec
    overrides: Mapping[str, Any]
    recheck: bool = False
    funds: Funds = field(default_factory=Funds)
    """The batch's, under this submit."""
    inputs_only: bool = False
    """Nobody has said what the fleet runs, so the job spec tells only which fields the job reads."""

    @cached_property
    def policy(self) -> Policy:
        """The job's policy with the submit's over it."""
        return self.spec.policy.merged(self.overrides)

    @cached_property
    def made(self) -> MadeWith:
        """What a row that ran now would be made with."""
        return self.spec.made(self.policy)

    @cached_property
    def stamp(self) -> str:
        """The stamp of a row that ran now."""
        return self.spec.stamp(self.overrides)


class Difference(NamedTuple):
    """How a snapshot of a row differs from what is wanted. Of several, the least is the closest."""

    source: bool
    """Something that the job reads has changed."""
    maker: bool
    """The job's version or the temperature has changed, or a model that wrote its drafts."""
    checks: bool
    base: Record
    made: MadeWith | None
    wanted: Wanted

    @property
    def needs_drafts(self) -> bool:
        """Whether it has to be generated again."""
        return self.source or self.maker

    @property
    def distance(self) -> tuple[bool, bool]:
        """Whether it needs new drafts, and whether it needs new scores."""
        return self.needs_drafts, self.checks

    @property
    def judge(self) -> str | None:
        """The model that scorers call now."""
        if self.made and self.wanted.inputs_only:
            return self.made.judge
        return self.wanted.made.judge


def compare(record: Record, row: NewInput, wanted: Wanted) -> Difference:
    """The row's closest snapshot: the present one, unless a change is being undone."""
    present = _compared(record, row, wanted)
    if not any(present.distance):
        return present
    earlier = [*record.earlier]
    if record.decision:  # nothing may take back what a person did since
        earlier = [
            each for each in earlier if each.progress.interactions == record.progress.interactions
        ]
    earlier = [each for each in earlier if not record.progress.refusal_of(each.best_draft)]
    found = [_compared(each, row, wanted) for each in earlier]
    if not present.needs_drafts and record.status is Status.PASSED:
        found = [each for each in found if each.base.status is Status.PASSED]
    in_order = [*found, present] if record.held else [present, *found]  # the first wins a tie
    return min(in_order, key=lambda each: each.distance)


def _compared(base: Record, row: NewInput, wanted: Wanted) -> Difference:
    spec, source, checks = wanted.spec, False, wanted.recheck
    if base.fingerprint != row.fingerprint:
        old, new = base.input, json.loads(row.json)
        source = spec.source_of(old) != spec.source_of(new)
        checks = checks or spec.checks_of(old) != spec.checks_of(new)
    source = source or any(row.images.get(name, was) != was for name, was in base.images.items())
    if wanted.inputs_only:
        return Difference(source, False, checks, base, base.made, wanted)
    made = base.made or made_with(base, wanted.spec, wanted.policy)
    if made is None:
        maker = base.policy is not None  # one without a policy has not run
    else:
        now = wanted.made
        maker = (made.version, made.temperature) != (now.version, now.temperature)
        maker = maker or _other_models(base, made, wanted)
        checks = checks or made.judge != now.judge or now.checks != made.checks
        checks = checks or any(map(made.lacks, spec.scorer_code))
    return Difference(source, maker and not base.decision, checks, base, made, wanted)


def _other_models(base: Record, made: MadeWith, wanted: Wanted) -> bool:
    """Whether a rung that the row used has changed or, in a pool, its draft's model has left."""
    now, best = wanted.made, base.progress.best
    if "learned" in (wanted.policy.ladder, base.policy and base.policy.ladder):
        numbers = [each.number for each in stored_drafts(base) if each.number]
        writers = {model_of(base.attempt(n)) or made.model(n) for n in numbers}
        return bool(writers & {*made.models} - {*now.models})
    used = best.number if best and base.status is Status.PASSED else base.progress.total
    return any(made.model(n) != now.model(n) for n in range(1, max(used, 1) + 1))
