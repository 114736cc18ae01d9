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
    *("spilled", "retired", "in_line", "begun"),
)
"""As COUNTERS in lua/lib/sessions.lua, after the statuses."""
OF_A_TENANT = (*STATUSES, *OF_DELIVERIES)
OF_ALL = (*(f"sessions:{each}" for each in STATUSES), *OF_DELIVERIES)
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
            names += [] if "retired" in names else [status]
            keys[f"batch:{batch}"].update(dict.fromkeys(names, count))
    return keys
