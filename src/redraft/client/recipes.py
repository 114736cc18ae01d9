"""Finds out which recipe a submit's rows are held to."""

from __future__ import annotations

import asyncio
import time
from typing import NamedTuple

from redraft.client.connection import Connection
from redraft.client.requests import AnyJob, name_of
from redraft.session.checks import BUILT_IN_FIELDS
from redraft.session.fleet import PRIVATE_QUEUE
from redraft.session.recipe import Recipe
from redraft.store.fleet import JobWorker

_POLL_SECONDS = 0.1


class Recipes(NamedTuple):
    """The recipes that may run a batch. A row that agrees with any of them is kept."""

    known: list[Recipe]
    partly: bool = False
    """Some live workers are of release 1.0, and may run yet another."""


async def recipes_for(connection: Connection, job: AnyJob, queue: str, *, settle: bool) -> Recipes:
    """The fleet knows best what it runs. A job at hand speaks only for a queue of its own.

    With `settle`, workers that disagree are given a heartbeat's time to show that they are alive.
    """
    name, fleet = name_of(job), connection.store.fleet
    own = None if isinstance(job, str) else job.recipe(connection.settings)
    if own and queue.startswith(PRIVATE_QUEUE):
        return Recipes([own])
    last, workers = await fleet.recipes(name, queue)
    if settle and len({each.recipe for each in workers}) > 1:
        workers = await _still_beating(connection, name, queue, workers)
    known = [*dict.fromkeys(each.recipe for each in workers if each.recipe)]
    older = any(each.recipe is None for each in workers)
    partly = older and bool(known)
    if last and last not in known and (older or not known):
        known.append(last)
    return Recipes([_completed(each, name, own) for each in known], partly)


async def _still_beating(
    connection: Connection, job: str, queue: str, workers: list[JobWorker]
) -> list[JobWorker]:
    """A worker that was killed stays listed until its word runs out. It beats four times as often."""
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
