"""Lets a batch's rows into the queue, or pauses it, by the rules in session/feeding.py."""

from __future__ import annotations

from collections.abc import Mapping

from redraft.session import feeding
from redraft.session.attempt import Attempt
from redraft.session.feeding import Counts, Feed
from redraft.session.status import Status
from redraft.store.batches import Batches
from redraft.store.runner import ScriptRunner
from redraft.store.sessions import Sessions

_ROWS_TO_READ = 200


class Feeder:
    """Feeds the batches that the pump finds due."""

    def __init__(self, scripts: ScriptRunner, batches: Batches, sessions: Sessions) -> None:
        self._run, self._batches, self._sessions = scripts.run, batches, sessions

    async def feed(self, id: str, fields: Mapping[str, str], now: float) -> str | None:
        """Take the next step for a batch that has these stored fields. Gives an error that is news."""
        try:
            await self._step(id, fields, now)
        except Exception as error:  # one damaged batch must not hold up the others
            if await self._run("batch/note_feed_error", id=id, message=str(error)):
                return str(error)
        return None

    async def _step(self, id: str, fields: Mapping[str, str], now: float) -> None:
        counts = Counts.of(fields, now)
        step, starts = feeding.next_step(counts), fields.get("starts")
        if isinstance(step, Feed):
            await self._run(
                "batch/feed",
                id=id,
                starts=starts,
                rows=step.rows,
                most_sent=step.most_sent,
                most_out=step.most_out,
            )
            return
        if step.why == "failing":
            message = feeding.failing_message(counts, fields.get("last_error", ""))
        else:
            message = feeding.hopeless_message(counts, await self._best_of_early_rows(id))
        await self._run("batch/feed", id=id, starts=starts, trip=message)

    async def _best_of_early_rows(self, id: str) -> list[Attempt]:
        ids, _ = await self._batches.rows(id, None, _ROWS_TO_READ)
        ended = (
            each for each in await self._sessions.read_many(ids) if each.status is Status.EXHAUSTED
        )
        return [each.attempt(best.number) for each in ended if (best := each.progress.best)]
