"""Finds out which recipe a submit's rows are held to."""

from __future__ import annotations

import asyncio
import time

from redraft.client.connection import Connection
from redraft.client.requests import AnyJob, name_of
from redraft.session.checks import BUILT_IN_FIELDS
from redraft.session.fleet import PRIVATE_QUEUE
from redraft.session.recipe import Recipe
from redraft.store.fleet import JobWorker

_POLL_SECONDS = 0.1


async def recipes_for(
    connection: Connection, job: AnyJob, queue: str, *, settle: bool
) -> list[Recipe]:
    """The recipes that may run a batch: the workers' or, for a local run, that of the job at hand.

    With `settle`, workers that disagree are given a heartbeat's time to show that they are alive.
    """
    name, fleet = name_of(job), connection.store.fleet
    own = None if isinstance(job, str) else job.recipe(connection.settings)
    if own and queue.startswith(PRIVATE_QUEUE):
        return [own]
    last, workers = await fleet.recipes(name, queue)
    if settle and len({each.recipe for each in workers}) > 1:
        workers = await _still_beating(connection, name, queue, workers)
    if workers:
        return [*dict.fromkeys(each.recipe for each in workers)]
    return [_completed(last, name, own)] if last else []


async def _still_beating(
    connection: Connection, job: str, queue: str, workers: list[JobWorker]
) -> list[JobWorker]:
    """A dead worker stays listed until its heartbeat expires, so wait for the next one."""
    seen = {each.name: each.alive_until for each in workers}
    deadline = time.monotonic() + max(each.seconds_left for each in workers) / 3 + 0.5
    while True:
        await asyncio.sleep(_POLL_SECONDS)
        _, workers = await connection.store.fleet.recipes(job, queue)
        beating = [each for each in workers if each.alive_until != seen.get(each.name)]
        if {each.recipe for each in beating} == {
            each.recipe for each in workers
        } or time.monotonic() > deadline:
            return beating or workers


def _completed(recipe: Recipe, job: str, own: Recipe | None) -> Recipe:
    """Release 1.0 did not say which fields a job reads, but the job at hand may."""
    if recipe.checks is not None:
        return recipe
    if own and own.version == recipe.version:
        return recipe.model_copy(
            update=own.model_dump(include={"checks", "gates", "reads", "check_fields", "not_text"})
        )
    return recipe.model_copy(update=BUILT_IN_FIELDS.get(job, {}))
