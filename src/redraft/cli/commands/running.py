"""Runs a batch on a worker of the command's own."""

from __future__ import annotations

import math
import sys
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from redraft.cli import files, options
from redraft.cli.commands import services
from redraft.client.synchronous import Batch, wait_for, wait_to_the_end
from redraft.core.errors import InvalidInput, NotFound
from redraft.core.fleet import PRIVATE_QUEUE
from redraft.core.ids import random_id
from redraft.core.validation import MOST_AT_ONCE, RUN_DRAIN_SECONDS
from redraft.llm.request import NO_MODEL
from redraft.worker.local import LocalRunner
from redraft.worker.local_workers import ChildWorker

if TYPE_CHECKING:
    from redraft.app import App
    from redraft.client.batches import AsyncBatch
    from redraft.core.attempt import Usage
    from redraft.files.rows import Table
    from redraft.jobs.job import Job
    from redraft.worker.supervisor import Standby

_PATIENCE_SECONDS = 10


class LocalOutcome(NamedTuple):
    """How a local run has ended."""

    batch: Batch
    before: Usage | None
    """The batch's usage before this run, if it was there."""
    has_begun: bool
    """False for a dry run, and for one that was stopped as it waited for another."""
    interrupted: bool


def check_models(app: App, policies: Iterable[tuple[str, Mapping[str, Any]]]) -> None:
    """Refuse a job that has no model, or one that its policy cannot use."""
    for job, policy in policies:
        has_a_model = (
            app.settings.model or policy.get("models") or app.jobs["generate"].policy.models
        )
        if job == "generate" and not has_a_model:
            raise InvalidInput(NO_MODEL)
        files.check_models(app.settings, policy)


@dataclass
class LocalRun:
    """The options of a command's own worker, and the forked process that will become it."""

    app: App
    concurrency: int | None
    log_level: str
    standby: Standby | None

    def run(
        self, job: Job[Any, Any], rows: Table, batch: Batch, *, purge: bool = False, **terms: Any
    ) -> LocalOutcome:
        """Submit the rows, and show the batch until it settles. With `purge`, it is deleted first."""
        before: Usage | None = None
        has_begun = interrupted = False

        async def prepare(stored: AsyncBatch) -> None:
            nonlocal before, has_begun
            has_begun = True
            with suppress(NotFound):
                if purge:
                    await stored.purge(force=True)
                before = (await stored.status()).usage

        settings, queues = self.app.settings, [PRIVATE_QUEUE + batch.id]
        options.collected("settings")["concurrency"] = self.concurrency or MOST_AT_ONCE
        supervisor = services.supervisor(1, queues, self.log_level, RUN_DRAIN_SECONDS, self.standby)
        runner = LocalRunner(settings, self.app.jobs, ChildWorker(supervisor))
        # A person can free some space while the worker holds its paid replies. A cron job cannot.
        patience = math.inf if settings.redis_url or sys.stderr.isatty() else _PATIENCE_SECONDS
        name = f"unused-{random_id(8)}" if purge and terms.get("dry_run") else batch.name
        running = runner.run_batch(
            job,
            rows,
            name,
            concurrency=self.concurrency,
            patience=patience,
            prepare=prepare,
            **terms,
        )
        try:
            batch = Batch(wait_to_the_end(running, supervisor.hurry))
        except KeyboardInterrupt:
            interrupted = True
        finally:
            wait_for(runner.close())
        return LocalOutcome(batch, before, has_begun, interrupted)
