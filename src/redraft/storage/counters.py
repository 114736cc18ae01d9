"""Works out Redis's counters from the sessions in the database."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import Any

from redraft.core.status import Status

STATUSES = tuple(each.value for each in Status)
OF_DELIVERIES = ("wrapping", "behind", "undelivered")
OF_A_BATCH = (
    *STATUSES,
    *OF_DELIVERIES,
    *("sent", "first", "blocked", "fresh", "late", "stumbled", "sampling"),
    *("spilled", "retired", "in_line", "begun", "working", "advancing", "items", "other_lines"),
)
"""As COUNTERS in lua/lib/sessions.lua, after the statuses."""
OF_A_TENANT = (*STATUSES, *OF_DELIVERIES)
OF_ALL = (*(f"sessions:{each}" for each in STATUSES), *OF_DELIVERIES)
_OF_A_STAGE = "of_a_stage"
GROUPS = ("batch_id", "tenant")


def counters_of(groups: Iterable[Any]) -> defaultdict[str, Counter[str]]:
    """The counters in each key of Redis, from the sessions as they are counted by `GROUPS`."""
    keys: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for batch, tenant, status, counters, count in groups:
        names = counters.split()
        owed = {name: count for name in OF_DELIVERIES if name in names}
        keys["stats"].update({f"sessions:{status}": count, **owed})
        if tenant:
            keys[f"tenant:{tenant}"].update({status: count, **owed})
        if batch:
            if "retired" not in names and _OF_A_STAGE not in names:
                names.append(status)
            for name, _, times in (each.partition("=") for each in names):
                keys[f"batch:{batch}"][name] += count * int(times or 1)
    return keys


def of_a_batch(stored: Iterable[str], counted: Iterable[str] = ()) -> tuple[str, ...]:
    """The counters of a batch, with those of its stages that are among its fields or have been counted."""
    return (*OF_A_BATCH, *sorted({n for n in (*stored, *counted) if n.startswith("stage:")}))
