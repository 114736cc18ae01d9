"""`redraft schedule ...`: run a file or a reprocess on a cron schedule."""

from __future__ import annotations

import os
from collections.abc import Callable, Coroutine
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar
from zoneinfo import ZoneInfo

import click

from redraft.cli import files, options
from redraft.cli.commands.batch import batch_name, picking
from redraft.cli.output.terminal import say, say_json, table
from redraft.errors import NotFound

if TYPE_CHECKING:
    from redraft.store.store import Store

T = TypeVar("T")


def _with_store(action: Callable[[Store], Coroutine[Any, Any, T]]) -> T:
    from redraft.client.blocking import wait_for

    connection = options.connect()._async._connection

    async def act() -> T:
        return await action(connection.store)

    return wait_for(act())


def _absolute(ctx: click.Context, parameter: click.Parameter, path: str | None) -> str | None:
    return path and os.path.abspath(path)


@click.group()
def schedule() -> None:
    """Run batches on a schedule. The workers keep the time, so one must be running."""


@schedule.command()
@click.argument("name")
@click.option("--cron", required=True, help="Such as '0 2 * * *'.")
@click.option("--timezone", default="UTC", show_default=True, help="Such as Europe/Paris.")
@click.option(
    "--file", callback=_absolute, help="The file to run. Workers must be able to read it."
)
@click.option("--batch", help="The file's batch.  [default: the file's path]")
@options.rows
@click.option("--reprocess", metavar="BATCH", callback=batch_name, help="Instead of --file.")
@picking
@click.option("--out", callback=_absolute, help="Export here. May hold {date} and {time}.")
@click.option(
    "--missed",
    type=click.Choice(["once", "skip"]),
    default="once",
    show_default=True,
    help="What to do about ticks that no worker was up for.",
)
@click.option("--queue", help="[default: default]")
@options.fleet_model
@options.policy
@options.terms
@options.redis
def add(**given: Any) -> None:
    """Add a schedule, or replace the one called NAME. Each tick has the whole budget."""
    from redraft.schedules import ticks
    from redraft.session.schedule import parse_schedule
    from redraft.tables.export import check_target

    fields = {name: value for name, value in given.items() if value is not None}
    fields |= files.reading() | options.collected("terms")
    made = parse_schedule(fields | {"checks": files.checks(), "policy": options.policy_overrides()})
    if made.file and not os.path.exists(made.file):
        say(f"warning: {made.file} is not there yet.", err=True)
    if made.out:
        check_target(Path(made.out), made.file)
    _with_store(lambda store: ticks.put(store, made))
    click.get_current_context().invoke(ls, as_json=False)


@schedule.command()
@click.argument("file", required=False, type=click.Path(path_type=Path))
@options.redis
def load(file: Path | None) -> None:
    """Load config/schedules.toml, or FILE. A worker does this as it starts."""
    from redraft.schedules import ticks

    _with_store(lambda store: ticks.load(store, file or store.settings.schedules))
    click.get_current_context().invoke(ls, as_json=False)


@schedule.command()
@options.as_json
@options.redis
def ls(as_json: bool) -> None:
    """List the schedules, with each one's next tick and last run."""
    found = _with_store(_listing)
    if as_json:
        return say_json(found)
    rows = [
        [
            s["name"],
            s["cron"],
            f"{s['next_tick']:%Y-%m-%d %H:%M:%S %Z}",
            s["file"] or f"reprocess {s['reprocess']}",
            f"{s['last_status']} {s['last_session']}" if s["last_status"] else "-",
        ]
        for s in found
    ]
    return (
        table(["NAME", "CRON", "NEXT", "RUNS", "LAST RUN"], rows) if rows else say("No schedules.")
    )


async def _listing(store: Store) -> list[dict[str, Any]]:
    from redraft.session.schedule import Schedule

    _, stored = await store.schedules.read()
    runs = await store.sessions.read_many(
        [s.last_session for s in stored.values() if s.last_session]
    )
    statuses = {run.id: run.fields.get("status") for run in runs}
    listing = []
    for definition, next_tick, last in stored.values():
        each = Schedule.model_validate_json(definition)
        when = datetime.fromtimestamp(next_tick, ZoneInfo(each.timezone))
        listing.append(
            dict(each)
            | {"next_tick": when, "last_session": last, "last_status": statuses.get(last or "")}
        )
    return listing


@schedule.command()
@click.argument("name")
@options.redis
def run(name: str) -> None:
    """Start one run now, and print its session's id."""
    from redraft.schedules import ticks

    say(id := _with_store(lambda store: ticks.fire_now(store, name)))
    say(f"It is queued for the workers. Follow it: redraft show --follow {id}", err=True)


@schedule.command()
@click.argument("name")
@options.redis
def remove(name: str) -> None:
    """Remove a schedule. One from the file comes back when a worker starts, so edit that too."""
    if not _with_store(lambda store: store.schedules.remove(name)):
        raise NotFound(f"There is no schedule {name!r}.")
    say(f"Removed {name}.")


COMMANDS = [schedule]
