"""`redraft batch ...`: hand a file to the fleet, and steer it."""

from __future__ import annotations

import os
import shlex
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
from click.core import ParameterSource

from redraft.cli import files, loading, options
from redraft.cli.help import ManyOptions
from redraft.cli.output.terminal import (
    one_line,
    say,
    say_either,
    say_fact,
    say_facts,
    say_json,
    table,
)
from redraft.core.status import Status
from redraft.core.text import counted

if TYPE_CHECKING:
    from redraft.batches.models import BatchStatus


def batch_name(ctx: click.Context, parameter: click.Parameter, name: str | None) -> str | None:
    """The batch that a command's argument means.

    A file's batch goes by its absolute path, and any path to the file will do.
    """
    if name and os.path.isfile(name) and Path(name).suffix:
        return os.path.realpath(name)
    return name


_named = options.together(click.argument("name", callback=batch_name), options.redis)


@click.group()
def batch() -> None:
    """Hand a file to the workers, or steer, export and report on one that has run.

    NAME is a batch's name, its id or its file."""


@batch.command(cls=ManyOptions, models=[options.POLICY, options.CHECKS, options.BATCH_OPTIONS])
@click.argument("file")
@options.rows
@options.image
@options.fleet_model
@options.policy
@options.as_json
@options.app
@options.redis
def submit(file: str, job: str, as_json: bool) -> int:
    """Hand FILE to the workers, and return. Submitted again, only what a change touches runs."""
    from redraft.builtin.jobs import BUILT_IN
    from redraft.cli.output import batch as output
    from redraft.reports.progress import say_submitted

    job, given = files.job_given(job)
    known = BUILT_IN.get(job)
    if app := loading.app_at_hand():
        known = app.jobs.get(job)
    rows, overrides = files.rows_of(file, job, known, given), given.policy
    for _, policy in given.policies(job):
        files.check_models(loading.load_settings(), policy)
    client, terms = loading.connect(), options.collected("terms")
    made = client.submit_batch(known or job, rows, policy=overrides, **terms)
    say_submitted(made.submitted)
    if terms.get("dry_run"):
        if as_json:
            say_json(made.submitted)
        return 0
    workers = client.overview().workers
    if workers and not any(job in worker.jobs for worker in workers):
        say(
            f"warning: no running worker knows the job '{job}'. Start one: redraft worker", err=True
        )
    if terms.get("sample"):
        output.wait_for_batch(loading.load_settings(), made.name)
        return output.report_sample(made, None, "submit it again.", as_json=as_json)
    if as_json:
        say_json(made.status())
    else:
        say(made.name)
    return 0


@batch.command()
@options.json_and_redis
def ls(as_json: bool) -> None:
    """List the most recent batches."""
    from redraft.reports.formatting import cost_of, words

    found = loading.connect().batches()
    if as_json:
        say_json(found)
        return
    rows = [
        [
            b.id,
            b.name,
            b.job,
            words(b.standing),
            f"{b.finished:,}/{b.rows:,}",
            f"{b.counts[Status.PASSED]:,}",
            cost_of(b.usage),
            f"{(b.started_at or b.created_at).astimezone():%Y-%m-%d %H:%M}",
        ]
        for b in found
    ]
    if rows:
        table(["ID", "NAME", "JOB", "STATE", "DONE", "PASSED", "COST", "STARTED"], rows)
    else:
        say("No batches.")


@batch.command()
@_named
@options.as_json
def status(name: str, as_json: bool) -> None:
    """Show a batch's progress and spend."""
    _say_status(loading.connect().batch(name).status(), as_json)


@batch.command()
@_named
@click.option("--timeout", type=options.Duration(), help="Give up after this long.")
@options.as_json
def wait(name: str, timeout: float | None, as_json: bool) -> int:
    """Wait until a batch ends or pauses. Exits 0 if every row ended passed or exhausted."""
    from redraft.cli.output import batch as output

    ended = output.wait_for_batch(loading.load_settings(), name, timeout)
    _say_status(ended, as_json)
    return output.exit_code(ended)


@batch.command()
@_named
@options.as_json
def pause(name: str, as_json: bool) -> None:
    """Start no more model calls."""
    _say_status(loading.connect().batch(name).pause(), as_json)


@batch.command(cls=ManyOptions, models=[options.TERMS])
@_named
@options.as_json
def resume(name: str, as_json: bool) -> None:
    """Go on with a paused batch, under new caps if given."""
    _say_status(loading.connect().batch(name).resume(**options.collected("terms")), as_json)


@batch.command()
@_named
@options.as_json
def cancel(name: str, as_json: bool) -> None:
    """Cancel every open row. Each keeps its best draft."""
    _say_status(loading.connect().batch(name).cancel(), as_json)


@batch.command()
@_named
@options.as_json
def recount(name: str, as_json: bool) -> None:
    """Rebuild a batch's counts from its rows."""
    _say_status(loading.connect().batch(name).recount(), as_json)


def _statuses(help: str) -> Callable[[options.F], options.F]:
    return click.option(
        "--status",
        multiple=True,
        metavar="STATUSES",
        help=help,
        callback=options.comma_separated,
    )


row_filters = options.together(
    _statuses("[default: exhausted,failed,expired]"),
    click.option("--below", type=float, help="Only rows whose best score is under this."),
)


@batch.command(cls=ManyOptions, models=[options.POLICY, options.TERMS])
@_named
@row_filters
@options.fleet_model
@options.policy
@options.as_json
def reprocess(name: str, as_json: bool, **which: Any) -> None:
    """Give finished rows another round. An earlier, better draft stays the best."""
    overrides, terms = options.policy_overrides(), options.collected("terms")
    rows = loading.connect().batch(name).reprocess(policy=overrides, **which, **terms)
    say_either(as_json, {"reopened": rows}, f"{rows:,} rows will run again on the workers.")


@batch.command()
@_named
@options.out
@click.option(
    "--form",
    type=click.Choice(["results", "chat", "pairs"]),
    default="results",
    help="With --keep-calls: the passed rows as chat examples, or as preference pairs.",
)
@_statuses("Only rows with one of these, such as passed.")
def export(name: str, out: Path, form: Any, status: list[str]) -> None:
    """Write every row, in input order, with its best draft so far."""
    if click.get_current_context().get_parameter_source("out") is ParameterSource.DEFAULT:
        out = out.with_stem(form)
    written = loading.connect().batch(name).export(out, form=form, status=status)
    say(f"Wrote {counted(written, 'row')} to {out}.")
    if form == "pairs" and not written:
        say("A pair needs a passed row with a failed draft, which --keep-calls keeps.", err=True)


@batch.command()
@_named
@click.option(
    "--html", type=click.Path(path_type=Path), help="Also write it as one page with plots."
)
@click.option(
    "--what-if",
    multiple=True,
    metavar="POLICY",
    help="Such as threshold=0.7,max_attempts=2. Repeatable.",
)
@click.option(
    "--wanted",
    type=float,
    default=0.9,
    show_default=True,
    help="After an audit: the share of passed rows that people should accept.",
)
@options.as_json
def report(
    name: str, html: Path | None, what_if: tuple[str, ...], wanted: float, as_json: bool
) -> None:
    """Show what passed, what it cost, and what to change. Calls no model."""
    from redraft.cli.output.batch import say_report
    from redraft.files.export import check_not_input
    from redraft.files.replacing import replacing
    from redraft.reports.page import report_page

    made = loading.connect().batch(name).report(what_if=what_if, wanted=wanted)
    if html:
        check_not_input(html, made.batch.source)
        with replacing(html) as file:
            file.write(report_page(made).encode())
        say(f"Wrote {html}.", err=True)
    if as_json:
        say_json(made)
    else:
        say_report(made)


@batch.command()
@_named
@click.option("--sample", type=int, default=50, show_default=True, help="How many rows to draw.")
@options.as_json
def audit(name: str, sample: int, as_json: bool) -> None:
    """Send a random sample of scored rows to the inbox, to measure what "passed" is worth."""
    rows, given = loading.connect().batch(name).audit(sample), shlex.quote(name)
    if as_json:
        say_json({"drawn": rows})
    elif rows:
        say(f"Sent {rows:,} rows to the inbox, with their scores hidden.")
        say(
            f"Judge them (redraft inbox --batch {given}), then run: redraft batch report {given}",
            err=True,
        )
    else:
        say("No row is left that has a score, kept its gates, and has not been seen by a person.")


@batch.command()
@_named
@click.option("--force", is_flag=True, help="Even if it has open rows.")
def purge(name: str, force: bool) -> None:
    """Delete a batch and its results."""
    loading.connect().batch(name).purge(force=force)
    say(f"Purged {one_line(name, 200)}.")


def _say_status(status: BatchStatus, as_json: bool) -> None:
    from redraft.cli.output import batch as output
    from redraft.reports.formatting import words

    if as_json:
        say_json(status)
        return
    state = status.state if status.state == "paused" else words(status.standing)
    if status.reason:
        state += f" ({status.reason})"
    say_facts({"batch": status.name, "state": state, "waiting for": status.waiting_for})
    output.say_summary(status)
    if status.retired:
        say_fact("retired", f"{status.retired:,} rows have left the input")
    resume = f"run: redraft batch resume {shlex.quote(status.name)}"
    if status.state == "loading":
        say(f"If its submit was cut off, {resume}", err=True)
    if status.state == "done":
        _say_what_went_wrong(status.name)
    after_a_sample = status.sampled and status.reason == "caller" and not status.paused_by_operator
    output.say_why_paused(status, "leave out --sample." if after_a_sample else resume)


def _say_what_went_wrong(name: str) -> None:
    for trouble in loading.connect().troubles(batch=name):
        if trouble.batch:
            say(
                "\n".join(filter(None, [trouble.what, trouble.detail, trouble.next_step])), err=True
            )
            if trouble.command:
                say(f"Next: {trouble.command}", err=True)


COMMANDS = [batch]
