"""`redraft run`: a file, a worker of its own, and an export."""

from __future__ import annotations

import math
import sys
from contextlib import suppress
from functools import partial
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING

import click

from redraft.cli import files, loading, options
from redraft.cli.commands import services
from redraft.cli.help import ManyOptions
from redraft.cli.output.terminal import one_line, say
from redraft.core.errors import InvalidInput, NeedsRepair, NotFound, Superseded, Unavailable
from redraft.core.ids import random_id
from redraft.core.status import Status

if TYPE_CHECKING:
    from redraft.client.synchronous import Batch

_AGAIN = "run the same command again."
_PATIENCE_SECONDS = 10
_SHOWN_FAILURES = 10


@click.command(cls=ManyOptions)
@click.argument("file")
@options.rows
@options.image
@options.out
@click.option("--name", help="The batch's name.  [default: the file's path]")
@click.option("--no-resume", is_flag=True, help="Delete earlier results of this batch first.")
@click.option(
    "--concurrency",
    type=click.IntRange(1),
    help="Rows at once.  [default: 16 at first, then as many as the model takes]",
)
@click.option(
    "--log-level",
    type=options.LEVELS,
    default="error",
    show_default=True,
    help="At warning, the job's tracebacks.",
)
@options.models
@options.policy
@options.terms
@options.renew
@options.rerun
@options.app
@options.redis
def run(
    file: str,
    job: str,
    key: str | None,
    out: Path,
    name: str | None,
    no_resume: bool,
    concurrency: int | None,
    log_level: str,
) -> int:
    """Run every row of FILE here, and write the results.

    FILE is JSON Lines, JSON, CSV, TSV, xlsx or Parquet, or - for standard input. Run it again to
    resume, or after a change: only what that touches runs.

    Exits 0 if every row ended passed or exhausted, 1 if any did not or none passed, 2 if it could
    not start.
    """
    standby = services.standby_worker()

    from redraft.cli.output import batch as progress, batch as report
    from redraft.cli.output.batch import report_sample
    from redraft.client.synchronous import Client
    from redraft.core.fleet import PRIVATE_QUEUE
    from redraft.core.validation import MOST_AT_ONCE, RUN_DRAIN_SECONDS, RUN_FIRST_WAVE
    from redraft.files.export import check_target, check_width
    from redraft.llm.request import NO_MODEL
    from redraft.reports.progress import say_submitted
    from redraft.worker.local import ANOTHER_RUN, RunLock

    app, (job, given) = loading.load_app(), files.job_given(job)
    overrides = given.policy
    recipe, settings = loading.job_named(app, job), app.settings
    rows = files.rows_of(file, job, recipe, given, key)
    check_target(out, rows.path)
    if job == "generate" and not (
        settings.model or overrides.get("models") or recipe.policy.models
    ):
        raise InvalidInput(NO_MODEL)
    files.check_models(settings, overrides)
    next(iter(rows))  # a file that cannot be read must stop us before --no-resume deletes anything
    check_width(out, len(rows.columns))

    client = click.get_current_context().with_resource(Client(settings=settings))
    batch, before, terms = client.batch(name or rows.name), None, options.collected("terms")
    # A queue of its own: a fleet on the same Redis may run other code, or another model.
    queue, interrupted = PRIVATE_QUEUE + batch.id, False
    submit = partial(
        client.submit_batch,
        recipe,
        rows,
        key=key or "id",
        policy=overrides,
        queue=queue,
        first_wave=None if concurrency else RUN_FIRST_WAVE,
        **terms,
    )
    if terms.get("dry_run"):
        say_submitted(submit(name=f"unused-{random_id(8)}" if no_resume else batch.name).submitted)
        return 0
    lock = click.get_current_context().with_resource(RunLock(client.address, batch.id))
    if not lock.take():
        say(ANOTHER_RUN, err=True)
        lock.take(wait=True)
    with suppress(NotFound):
        if no_resume:
            batch.purge(force=True)
        before = batch.status().usage
    options.collected("settings").update(
        concurrency=concurrency or MOST_AT_ONCE, drain_seconds=RUN_DRAIN_SECONDS
    )
    worker, is_ours = services.supervisor(1, [queue], log_level, RUN_DRAIN_SECONDS, standby), True
    # A person can free some space while the worker holds its paid replies. A cron job cannot.
    patience = math.inf if settings.redis_url or sys.stderr.isatty() else _PATIENCE_SECONDS
    try:
        batch = submit(name=batch.name)
        say_submitted(batch.submitted)
        # The worker starts only now, so that a file which cannot be read to its end costs nothing.
        progress.follow(client, batch, worker.tend, patience=patience)
    except (Superseded, NeedsRepair):
        # Another machine's run must not be paused, and a Redis that cannot save will not be.
        is_ours = False
        raise
    except KeyboardInterrupt:
        interrupted = True
        say("Stopping. Calls in flight get a few seconds to finish.", err=True)
    finally:
        with suppress(NotFound, Unavailable):
            if is_ours and not batch.status().settled:
                batch.pause()
        worker.stop()
        if is_ours:
            batch.move(queue, recipe.queue)
    if terms.get("sample"):
        return 130 if interrupted else report_sample(batch, concurrency or RUN_FIRST_WAVE, _AGAIN)
    batch.export(out)
    status = batch.status()
    _say_failures(batch)
    _say_exhausted(batch)
    progress.say_summary(status, before)
    say(f"{'results':<21}{out}")
    if recipe.policy.merged(overrides).learns and (ladder := batch.report().ladder):
        say()
        report.say_ladder(ladder)
    if status.counts[Status.EXHAUSTED] and not status.counts[Status.PASSED]:
        say(
            f"No row has passed. To see which checks fail: redraft batch report {status.id}",
            err=True,
        )
    progress.say_why_paused(status, _AGAIN)
    if status.reason in ("bad_model", "no_price") and not status.usage.calls:
        return 2
    return 130 if interrupted else progress.exit_code(status)


def _say_failures(batch: Batch) -> None:
    """Those that the submit or a pause does not already explain."""
    status, errors = batch.status(), dict[str, str]()
    if status.counts[Status.FAILED] > batch.submitted.bad and status.state != "paused":
        for result in batch.results():
            if (
                result.status == "failed"
                and result.error
                and result.error not in batch.submitted.problems
            ):
                errors.setdefault(result.error, result.key or result.session_id)
            if len(errors) == _SHOWN_FAILURES:
                break
    for error, row in errors.items():
        say(f"failed: {row}: {error}", err=True)


def _say_exhausted(batch: Batch) -> None:
    """Why the first few rows that ran out of attempts did not pass."""
    from redraft.core.result import why_not_passed

    count = batch.status().counts[Status.EXHAUSTED]
    if not count:
        return
    exhausted = (each for each in batch.results() if each.status is Status.EXHAUSTED)
    for result in islice(exhausted, min(count, _SHOWN_FAILURES)):
        row, why = (
            one_line(result.key or result.session_id, 60),
            one_line(why_not_passed(result) or result.reason, 200),
        )
        say(f"exhausted: {row}: {why}", err=True)
    if count > _SHOWN_FAILURES:
        say(f"...and {count - _SHOWN_FAILURES:,} more. The export says why of each.", err=True)


COMMANDS = [run]
