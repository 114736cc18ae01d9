"""`redraft schedule ...`: run a file, a query, one input or a reprocess on a cron schedule."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

import click

from redraft.cli import files, loading, options
from redraft.cli.commands.batch import batch_name, row_filters
from redraft.cli.help import ManyOptions
from redraft.cli.output.terminal import say, say_json, table
from redraft.reports.formatting import words


def _absolute(ctx: click.Context, parameter: click.Parameter, path: str | None) -> str | None:
    return path and os.path.abspath(path)


@click.group()
def schedule() -> None:
    """Run batches on a schedule. The workers keep the time, so one must be running."""


@schedule.command(
    cls=ManyOptions, models=[options.POLICY, options.CHECKS, options.STANDING_OPTIONS]
)
@click.argument("name")
@click.option("--cron", required=True, help="When it runs, such as '0 2 * * *' or @daily.")
@click.option("--timezone", default="UTC", show_default=True, help="Such as Europe/Paris.")
@click.option(
    "--file", callback=_absolute, help="The file to run. Workers must be able to read it."
)
@click.option("--rows", metavar="MODULE:FUNCTION", help="Instead of --file: what this gives.")
@click.option("--input", type=options.Json(), help="Instead of --file: one session's input.")
@click.option("--batch", help="Its batch.  [default: the file's path, or NAME]")
@options.rows
@options.image
@click.option("--reprocess", metavar="BATCH", callback=batch_name, help="Instead of --file.")
@row_filters
@click.option("--out", callback=_absolute, help="Export here. May hold {date} and {time}.")
@click.option(
    "--missed",
    type=click.Choice(["once", "skip"]),
    default="once",
    show_default=True,
    help="What to do about ticks that no worker was up for.",
)
@options.fleet_model
@options.policy
@options.redis
def add(**given: Any) -> None:
    """Add a schedule, or replace the one called NAME. Each tick has the whole budget."""
    from redraft.files.export import check_target
    from redraft.jobs.job_file import read_job_file
    from redraft.pipelines.definition import Definition, Pipeline
    from redraft.schedules.models import parse_schedule

    fields = {name: value for name, value in given.items() if value is not None}
    fields |= files.reading() | options.collected("terms")
    fields["images"] = options.collected("images").get("image", ())
    made = parse_schedule(fields | {"checks": files.checks(), "policy": options.policy_overrides()})
    if made.job_file:
        stages = read_job_file(made.job_file).stages  # a mistake should show now, and not at night
        Pipeline(Definition(stages=tuple(stages)))
        made = made.model_copy(update={"job_file": os.path.abspath(made.job_file)})
    if made.file and not os.path.exists(made.file):
        say(f"warning: {made.file} is not there yet.", err=True)
    if made.out:
        check_target(Path(made.out), made.file)
    loading.connect().schedules.add(**dict(made))
    _say_schedules()


@schedule.command()
@click.argument("file", required=False, type=click.Path(path_type=Path))
@options.redis
def load(file: Path | None) -> None:
    """Load config/schedules.toml, or FILE. A worker does this as it starts."""
    loading.connect().schedules.load(file)
    _say_schedules()


@schedule.command()
@options.json_and_redis
def ls(as_json: bool) -> None:
    """List the schedules, with each one's next tick and last run."""
    if as_json:
        say_json(loading.connect().schedules.list())
    else:
        _say_schedules()


def _say_schedules() -> None:
    rows = [
        [
            s.name,
            s.cron,
            f"{s.next_tick:%Y-%m-%d %H:%M:%S %Z}" if s.next_tick else "paused",
            f"reprocess {s.subject}" if s.reprocess else s.subject,
            f"{words(s.runs[0].standing)} {s.last_session}" if s.last_status else "-",
        ]
        for s in loading.connect().schedules.list()
    ]
    if rows:
        table(["NAME", "CRON", "NEXT", "RUNS", "LAST RUN"], rows)
    else:
        say("No schedules.")


@schedule.command()
@click.argument("name")
@options.redis
def run(name: str) -> None:
    """Start one run now, and print its session's id."""
    id = loading.connect().schedules.run(name)
    say(id)
    say(f"It is queued for the workers. Follow it: redraft show --follow {id}", err=True)


@schedule.command()
@click.argument("name")
@options.redis
def pause(name: str) -> None:
    """Let no tick start until it is resumed."""
    loading.connect().schedules.pause(name)
    _say_schedules()


@schedule.command()
@click.argument("name")
@options.redis
def resume(name: str) -> None:
    """Go on with a paused schedule, from its next tick."""
    loading.connect().schedules.resume(name)
    _say_schedules()


@schedule.command()
@click.argument("name")
@options.redis
def remove(name: str) -> None:
    """Remove a schedule. One from the file comes back when a worker starts, so edit that too."""
    loading.connect().schedules.remove(name)
    say(f"Removed {name}.")


COMMANDS = [schedule]
