"""Each model's `Pace`, which all workers share and any of them may revise."""

from __future__ import annotations

import asyncio
from collections import defaultdict
from collections.abc import Callable

from redraft.limits.pace import CallCount, Pace, Traffic
from redraft.storage.redis.scripts import as_dict, milliseconds
from redraft.storage.store import Store


class PaceStore:
    """Reads and writes the models' paces."""

    def __init__(self, store: Store) -> None:
        self._run = store.scripts.run
        self._turns: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)

    async def read(self, model: str) -> tuple[Pace, Traffic]:
        """The model as it stands."""
        _, pace, traffic = await self._read(model)
        return pace, traffic

    async def revise(self, model: str, rule: Callable[[Pace, Traffic], Pace]) -> Pace:
        """Store what `rule` makes of the model's pace. It runs again if another worker was quicker."""
        async with self._turns[model]:
            while True:
                stored, before, traffic = await self._read(model)
                pace = rule(before, traffic)
                if pace == before or await self._write(model, stored, before, pace):
                    return pace

    async def _read(self, model: str) -> tuple[str, Pace, Traffic]:
        now, flat, in_flight, waiting = await self._run("limits/read_pace", model=model)
        fields = as_dict(flat)
        at, sent = fields.get("lately", f"{now} 0").split()
        traffic = Traffic(
            now / 1000,
            int(fields.get("sent", 0)),
            CallCount(int(at) / 1000, int(sent)),
            answered_at=int(fields.get("answered_at", 0)) / 1000,
            answered_from=int(fields.get("answered_from", 0)) / 1000,
            in_flight=in_flight,
            waiting=waiting,
        )
        stored = fields.get("pace", "")
        pace = Pace.model_validate_json(stored) if stored else Pace()
        return stored, pace, traffic

    async def _write(self, model: str, stored: str, before: Pace, pace: Pace) -> bool:
        applied = {
            "pace": pace.model_dump_json(exclude_defaults=True),
            "gap": 1000 / pace.rate if pace.rate else None,
            "grows_from": milliseconds(pace.grows_from) if pace.rate else None,
            "width": pace.width,
            "probing": 1 if pace.probing else None,
            "down": 1 if pace.down else None,
            "why": pace.why,
            "review_at": milliseconds(pace.review_at),
        }
        # A probe moves `cool_until` on by itself, so it is written only when the rule has changed it.
        moved = pace.closed_until != before.closed_until
        if moved:
            applied |= {"cool_until": milliseconds(pace.closed_until), "next_at": None}
        outcome = await self._run(
            "limits/write_pace",
            model=model,
            was=stored,
            fields={name: "" if value is None else str(value) for name, value in applied.items()},
            opens_at=milliseconds(pace.closed_until) if moved else None,
        )
        return bool(outcome == "ok")
