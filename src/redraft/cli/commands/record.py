"""The commands on the lasting record: `history`, `spend`, `backup`, `restore` and `migrate`."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from redraft.cli import loading, options
from redraft.cli.commands.batch import batch_name
from redraft.cli.output.terminal import one_line, say, say_json, score, table
from redraft.core.text import counted

if TYPE_CHECKING:
    from redraft.history.models import HistoryEntry

_filters = options.together(
    click.option("--job", help="Only that of this job."),
    click.option("--batch", callback=batch_name, help="Only that of this batch, or of this file."),
    click.option("--tenant", help="Only that of this tenant."),
    click.option("--since", metavar="TIME", help="From a day or a time on, in UTC unless it says."),
    click.option("--until", metavar="TIME", help="Up to the start of a day, or up to a time."),
)


@click.command()
@click.argument("id", required=False)
@_filters
@click.option("--by", metavar="NAME", help="Only this person's decisions.")
@click.option("--kind", help="call, draft, score, decision, result, replaced or copied.")
@click.option("--limit", type=int, default=50, show_default=True)
@click.option("--after", metavar="CURSOR", help="Go on from an earlier page.")
@options.json_and_redis
def history(id: str | None, as_json: bool, **which: Any) -> None:
    """List calls, drafts, scores and decisions, oldest first. ID is a session's id or key."""
    client = loading.connect()
    if id:
        # These pick the session. Its text may have been written in another batch, or by a stage's job.
        name, job = which.pop("batch"), which.pop("job")
        batch = name and client.batch(name).id
        id = loading.session_named(client, id, tenant=which["tenant"], batch=batch, job=job)
    page = client.history(id, **which)
    if as_json:
        say_json(page)
        return
    rows = [
        [f"{e.at.astimezone():%Y-%m-%d %H:%M:%S}", one_line(_subject(e), 32), e.kind, _what(e)]
        for e in page
    ]
    if rows:
        table(["TIME", "SESSION", "KIND", "WHAT"], rows)
    else:
        say("No entries.")
    if page.cursor:
        say(f"There are more: --after {page.cursor}", err=True)


def _subject(entry: HistoryEntry) -> str:
    return entry.key or entry.session_id or entry.batch or entry.tenant or ""


def _what(entry: HistoryEntry) -> str:
    from redraft.reports.formatting import cost_of

    parts: list[str | None] = [entry.action]
    if entry.by:
        parts.append(f"by {one_line(entry.by, 40)}")
    parts.append(entry.status)
    if entry.usage:
        parts += [entry.model, f"{entry.usage.tokens:,} tokens,", cost_of(entry.usage)]
        if entry.usage.lost_calls:
            parts.append("(its reply was lost)")
    if entry.score is not None:
        parts.append(f"attempt {entry.attempt}, score {score(entry.score)}")
    if entry.copy_of:
        parts.append(f"from session {entry.copy_of}")
    texts = [entry.text, entry.answer, entry.note]
    if entry.prompt:
        texts.append(entry.prompt[-1].content)
    summary = " ".join(filter(None, parts))
    shown = " | ".join(one_line(each) for each in texts if each is not None)
    return ": ".join(filter(None, [summary, shown]))


@click.command()
@click.option(
    "--by",
    multiple=True,
    metavar="FIELDS",
    help="Any of tenant, job, batch, model, month and day, with commas.",
    callback=options.comma_separated,
)
@_filters
@options.json_and_redis
def spend(by: list[Any], as_json: bool, **which: Any) -> None:
    """Sum what model calls have cost."""
    lines = loading.connect().spend(by, **which)
    if as_json:
        say_json(lines)
        return
    rows = []
    for line in lines:
        counts = (f"{count:,}" for count in (line.calls, line.input_tokens, line.output_tokens))
        rows.append(
            [*(one_line(getattr(line, name) or "-") for name in by), *counts, f"${line.cost:,.4f}"]
        )
    table([*map(str.upper, by), "CALLS", "INPUT", "OUTPUT", "COST"], rows)
    if unpriced := sum(line.unpriced_calls for line in lines):
        say(f"The cost leaves out {counted(unpriced, 'call')} to models with no price.", err=True)
    if lost := sum(line.lost_calls for line in lines):
        most = sum(line.lost_cost for line in lines)
        say(
            f"{counted(lost, 'call')} with no reply may have cost up to ${most:,.4f} more.",
            err=True,
        )


@click.command()
@click.argument("file", type=click.Path(path_type=Path))
@options.redis
def backup(file: Path) -> None:
    """Write all that is stored to FILE. Workers may go on meanwhile."""
    say(f"Wrote {counted(loading.connect().backup(file), 'session')} to {file}.")


@click.command()
@click.argument("file", required=False, type=click.Path(path_type=Path))
@click.option("--force", is_flag=True, help="Replace the data that this deployment has.")
@options.redis
def restore(file: Path | None, force: bool) -> None:
    """Restore a backup, with no worker running. With no FILE, fill a new Redis from the database."""
    say(f"Restored {counted(loading.connect().restore(file, force=force), 'session')}.")


@click.command()
@options.redis
def migrate() -> None:
    """Bring over what an earlier release stored. It can be run again."""
    client = loading.connect()
    sessions = client.migrate()
    done = "There is nothing to migrate."
    if sessions is not None:
        done = f"Migrated {counted(sessions, 'session')}."
    say(f"{done} The database is at {client.database()}.")


COMMANDS = [history, spend, backup, restore, migrate]
