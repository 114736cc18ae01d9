"""Reads the counts of outcomes that a learned ladder goes by, and keeps the pass rates that they give."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping
from typing import NamedTuple

from redraft.batches.models import funds_of
from redraft.batches.sample import Sample
from redraft.core.attempt import NANO
from redraft.core.progress import Funds
from redraft.ladder.pass_rates import PassRates, Situation, Tally
from redraft.storage.redis.scripts import as_dict
from redraft.storage.store import Store

_MOST_SCOPES = 64


class BatchBudget(NamedTuple):
    """What is left of a batch's budget, and the rows that it must serve."""

    funds: Funds = Funds()
    tokens: float = math.inf
    cost: float = math.inf
    rows: int = 1
    fresh: int = 0
    """Those of the rows that have yet to make an attempt."""
    complete: bool = True
    """All rows are in."""


class _Known(NamedTuple):
    pass_rates: PassRates
    total: str | None = None
    since: str | None = None


class OutcomeStore:
    """The pass rates of each batch and job. They are fitted again only when the counts have moved."""

    def __init__(self, store: Store) -> None:
        self._run = store.scripts.run
        self._known: dict[str, _Known] = {}

    async def read(self, scope: str, batch: str | None) -> tuple[PassRates, BatchBudget]:
        """The pass rates in a scope, and what is left of the batch's budget if there is one."""
        known = self._known.get(scope) or _Known(PassRates({}))
        counts, fields = await self._run(
            "ladder/read_outcomes", scope=scope, batch=batch, known=known.total, since=known.since
        )
        if counts is not None:
            known = self._fitted(scope, as_dict(counts))
        return known.pass_rates, _budget_of(as_dict(fields)) if batch else BatchBudget()

    def _fitted(self, scope: str, stored: dict[str, str]) -> _Known:
        total, since = stored.pop("total", "0"), stored.pop("since", "")
        known = self._known.pop(scope, None)
        if not known or (known.total, known.since) != (total, since):  # many runs ask at once
            counts = {
                Situation(*json.loads(situation)): Tally(*map(float, tally.split()))
                for situation, tally in stored.items()
            }
            known = _Known(PassRates(counts), total, since)
        if len(self._known) >= _MOST_SCOPES:
            del self._known[next(iter(self._known))]
        self._known[scope] = known
        return known


def _budget_of(fields: Mapping[str, str]) -> BatchBudget:
    def count(name: str) -> int:
        return int(fields.get(name, 0))

    def left(unit: str) -> float:
        cap = count(f"max_{unit}")
        return max(0, cap - count(f"spent_{unit}")) if cap else math.inf

    rows, fresh = count("queued") + count("running") + count("waiting"), count("fresh")
    if "sample" in fields:  # the rows that it stands for will need their part of the budget
        sample = Sample.model_validate_json(fields["sample"])
        to_come = max(0, sample.to_run - len(sample.picked) - fresh)
        rows, fresh = rows + to_come, fresh + to_come
    return BatchBudget(
        funds_of(fields), left("tokens"), left("cost") / NANO, rows, fresh, "sealed" in fields
    )
