"""`redraft run`: a file, a worker of its own, and an export."""

from __future__ import annotations

from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING

import click

from redraft.cli import files, loading, options
from redraft.cli.commands import services
from redraft.cli.help import ManyOptions
from redraft.cli.output.terminal import one_line, say, say_fact
from redraft.core.status import INTERRUPTED, Status

if TYPE_CHECKING:
    from redraft.batches.models import BatchStatus
    from redraft.client.synchronous import Batch

_AGAIN = "run the same command again."
_SHOWN_FAILURES = 10


@click.command(cls=ManyOptions, models=[options.POLICY, options.CHECKS, options.BATCH_OPTIONS])
@click.argument("file")
@options.rows
@options.image
@options.out
@click.option("--no-resume", is_flag=True, help="Delete this batch first, and buy new drafts.")
@options.local_worker
@options.models
@options.policy
@options.app
@options.redis
def run(
    file: str, job: str, out: Path, no_resume: bool, concurrency: int | None, log_level: str
) -> int:
    """Run every row of FILE here, and write the results.

    FILE is JSON Lines, JSON, CSV, TSV, xlsx or Parquet, or - for standard input. Run it again to
    resume, or after a change: only what that touches runs.

    Exits 0 if every row ended passed or exhausted, 1 if any did not or none passed, 2 if it could
    not start.
    """
    standby = services.standby_worker()

    from redraft.cli.commands.running import LocalRun, check_models
    from redraft.cli.output import batch as output
    from redraft.client.synchronous import Client
    from redraft.core.validation import RUN_FIRST_WAVE
    from redraft.files.export import check_target, check_width

    app = loading.load_app()
    job, given = files.job_given(job)
    spec, settings = loading.job_named(app, job), app.settings
    rows = files.rows_of(file, job, spec, given)
    check_target(out, rows.path)
    check_models(app, given.policies(job))
    next(iter(rows))  # a file that cannot be read must stop us before --no-resume deletes anything
    check_width(out, len(rows.columns))

    client = click.get_current_context().with_resource(Client(settings=settings))
    terms = options.collected("terms")
    name = terms.pop("name", None)
    batch = client.batch(name) if name else client.batch_for(job, rows, tenant=terms.get("tenant"))
    if no_resume:
        terms["fresh"] = True
    local = LocalRun(app, concurrency, log_level, standby)
    batch, before, has_begun, interrupted = local.run(
        spec, rows, batch, purge=no_resume, policy=given.policy, **terms
    )
    if not has_begun:
        return 130 if interrupted else 0
    if terms.get("sample"):
        if interrupted:
            return 130
        return output.report_sample(batch, concurrency or RUN_FIRST_WAVE, _AGAIN)
    batch.export(out)
    status = batch.status()
    _say_failures(batch, status)
    _say_exhausted(batch, status)
    output.say_summary(status, before)
    say_fact("results", out)
    policies = [spec.policy.merged(each) for _, each in given.policies(job)]
    if any(each.learns or each.shows_examples for each in policies):
        output.say_learned(batch.report())
    if status.counts[Status.EXHAUSTED] and not status.counts[Status.PASSED]:
        say(
            f"No row has passed. To see which checks fail: redraft batch report {status.id}",
            err=True,
        )
    if (
        terms.get("where")
        and status.state == "paused"
        and status.reason == "caller"
        and not interrupted
    ):
        say("The batch's other open rows wait. To run them, leave out --where.", err=True)
        return int(status.paused_by_operator or any(status.counts[each] for each in INTERRUPTED))
    output.say_why_paused(status, _AGAIN)
    if status.reason in ("bad_model", "no_price") and not status.usage.calls:
        return 2
    return 130 if interrupted else output.exit_code(status)


def _say_failures(batch: Batch, status: BatchStatus) -> None:
    """Print the first few errors that the submit or a pause does not already explain."""
    if status.counts[Status.FAILED] <= batch.submitted.bad or status.state == "paused":
        return
    errors: dict[str, str] = {}
    for result in batch.results():
        is_new = result.error not in batch.submitted.problems
        if result.status is Status.FAILED and result.error and is_new:
            errors.setdefault(result.error, result.key or result.session_id)
        if len(errors) == _SHOWN_FAILURES:
            break
    for error, row in errors.items():
        say(f"failed: {row}: {error}", err=True)


def _say_exhausted(batch: Batch, status: BatchStatus) -> None:
    """Why the first few rows that ran out of attempts did not pass."""
    from redraft.core.result import why_not_passed

    count = status.counts[Status.EXHAUSTED]
    if not count:
        return
    exhausted = (each for each in batch.results() if each.status is Status.EXHAUSTED)
    for result in islice(exhausted, min(count, _SHOWN_FAILURES)):
        row = one_line(result.key or result.session_id, 60)
        why = one_line(why_not_passed(result) or result.reason, 200)
        stage = f" at the stage '{result.stage}'" if result.stage else ""
        say(f"exhausted: {row}{stage}: {why}", err=True)
    if count > _SHOWN_FAILURES:
        say(f"...and {count - _SHOWN_FAILURES:,} more. The export says why of each.", err=True)


COMMANDS = [run]
