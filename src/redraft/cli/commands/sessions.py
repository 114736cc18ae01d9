"""Commands on single sessions: submit, show, ls, cancel, purge, and the moves on a plan."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import click

from redraft.cli import loading, options
from redraft.cli.commands.batch import batch_name
from redraft.cli.help import ManyOptions
from redraft.cli.output.session import say_result, say_standing, standing
from redraft.cli.output.terminal import one_line, say, say_either, say_json, score, table
from redraft.core.errors import NotFound
from redraft.core.status import Status
from redraft.core.text import counted

if TYPE_CHECKING:
    from redraft.core.result import Event

_NO_MESSAGES = "It has no conversation. That is kept from its first pause or wait until it ends."
_STATUSES = click.Choice([status.value for status in Status])


@click.command(cls=ManyOptions, models=[options.POLICY])
@click.argument("job")
@click.argument("input", type=options.Json())
@click.option("--key", help="The same key and input give the same session.")
@click.option("--queue", help="[default: default]")
@click.option("--tenant", help="Whose session it is. Tenants take turns.")
@click.option("--urgent", is_flag=True, help="Go before the others of its tenant that wait.")
@click.option("--plan", type=options.Json(), help="A list of steps, in place of the job's planner.")
@click.option("--delay", type=options.Duration(), default=0, help="Start no sooner than this.")
@click.option(
    "--on-change",
    type=click.Choice(["conflict", "restart"]),
    default="conflict",
    help="What another input under the same key does.",
)
@click.option("--rerun", is_flag=True, help="Start a finished session afresh.")
@click.option("--wait", is_flag=True, help="Wait, and show the result.")
@click.option("--timeout", type=options.Duration(), help="For --wait.")
@options.policy
@options.fleet_model
@options.json_and_redis
def submit(
    job: str, input: Any, wait: bool, timeout: float | None, as_json: bool, **how: Any
) -> int:
    """Submit INPUT (JSON, @FILE or -) to JOB, and print the session's id."""
    client = loading.connect()
    session = client.submit(job, input, policy=options.policy_overrides(), **how)
    result = session.get()
    if result.reason == "unknown_job":
        say(f"warning: {result.error}", err=True)
    if wait:
        result = session.wait(timeout)
        say_result(result, as_json)
        return int(result.status not in (Status.PASSED, Status.EXHAUSTED))
    say_either(as_json, result, session.id)
    return 0


@click.command()
@click.argument("id")
@click.option("--follow", is_flag=True, help="First print its events until it is final or paused.")
@click.option("--messages", is_flag=True, help="Print the conversation of an open session instead.")
@click.option("--batch", callback=batch_name, help="The batch whose key it is.")
@click.option("--tenant", help="The tenant whose key it is.")
@options.json_and_redis
def show(
    id: str, follow: bool, messages: bool, batch: str | None, tenant: str | None, as_json: bool
) -> None:
    """Show where a session stands, and its best draft. ID may also be a key."""
    client = loading.connect()
    within = batch and client.batch(batch).status().id
    session = client.session(loading.session_named(client, id, batch=within, tenant=tenant))
    if follow:
        for event in session.events():
            say_either(as_json, event, _event_line(event))
    result = session.get()
    if messages:
        turns = session.messages()
        text = "\n\n".join(f"{each.role}: {each.content}" for each in turns)
        say_either(as_json, turns, text or _NO_MESSAGES)
    else:
        say_result(result, as_json)


def _event_line(event: Event) -> str:
    facts = event.model_dump(mode="json", exclude={"id", "at", "type"}, exclude_none=True)
    details = " ".join(f"{name}={one_line(value)}" for name, value in facts.items())
    return f"{event.at.astimezone():%H:%M:%S} {event.type} {details}"


@click.command()
@click.option("--status", type=_STATUSES, metavar="STATUS", help="Only those with this status.")
@click.option("--job", help="Only those of this job.")
@click.option("--tenant", help="Only those of this tenant.")
@click.option(
    "--delivery",
    type=click.Choice(["behind", "undelivered"]),
    help="Only those whose post steps are failing, or have given up.",
)
@click.option("--limit", type=int, default=50, show_default=True)
@click.option("--cursor", help="Go on from an earlier page.")
@options.json_and_redis
def ls(as_json: bool, **which: Any) -> None:
    """List sessions, newest first."""
    page = loading.connect().list(**which)
    if as_json:
        say_json(page)
        return
    rows = [
        [r.session_id, r.job, one_line(r.key, 30), standing(r), len(r.attempts), score(r.score)]
        for r in page.items
    ]
    if rows:
        table(["SESSION", "JOB", "KEY", "STATUS", "ATTEMPTS", "SCORE"], rows)
    else:
        say("None among the latest sessions." if page.cursor else "No sessions.")
    if page.cursor:
        say(f"There are more: --cursor {page.cursor}", err=True)


@click.command()
@click.argument("id")
@options.json_and_redis
def cancel(id: str, as_json: bool) -> None:
    """Stop a session. It keeps its best draft."""
    say_standing(loading.connect().cancel(id), as_json)


@click.command("retry-failed")
@click.option("--job", help="Only those of this job.")
@click.option("--tenant", help="Only those of this tenant.")
@options.json_and_redis
def retry_failed(job: str | None, tenant: str | None, as_json: bool) -> None:
    """Try the failed sessions outside batches again."""
    reopened = loading.connect().retry_failed(job=job, tenant=tenant)
    say_either(as_json, {"reopened": reopened}, f"{counted(reopened, 'session')} will run again.")


@click.command()
@click.argument("id", required=False)
@click.option("--since", metavar="TIME", help="All that have ended since a day or a time, in UTC.")
@click.option("--job", help="Only those of this job.")
@click.option("--batch", callback=batch_name, help="Only those of this batch, or of this file.")
@click.option("--tenant", help="Only those of this tenant.")
@options.json_and_redis
def redeliver(id: str | None, since: str | None, as_json: bool, **whose: Any) -> None:
    """Run post steps again: those of the session ID, or all that are behind or undelivered."""
    client = loading.connect()
    if id:
        whose["batch"] = whose["batch"] and client.batch(whose["batch"]).id
        sent = client.redeliver(loading.session_named(client, id, **whose), since=since)
    else:
        sent = client.redeliver(since=since, **whose)
    say_either(as_json, {"sent": sent}, f"{counted(sent, 'result')} will be sent again.")


@click.command()
@click.argument("ids", nargs=-1)
@click.option(
    "--status", type=_STATUSES, metavar="STATUS", help="All with this status, except batch rows."
)
@click.option("--job", help="With --status: only those of this job.")
@click.option("--force", is_flag=True, help="Open sessions too.")
@options.json_and_redis
def purge(
    ids: tuple[str, ...], status: str | None, job: str | None, force: bool, as_json: bool
) -> None:
    """Delete finished sessions, by id or by status."""
    if bool(ids) == bool(status):
        raise click.UsageError("Give either session ids or --status.")
    client, cursor = loading.connect(), None
    missing = [id for id in ids if not client.purge(id, force=force)]
    purged = len(ids) - len(missing)
    while status:
        page = client.list(status=status, job=job, limit=200, cursor=cursor)
        purged += sum(client.purge(r.session_id, force=force) for r in page.items if not r.batch)
        cursor = page.cursor
        if not cursor:
            break
    say_either(as_json, {"purged": purged}, f"Purged {counted(purged, 'session')}.")
    if missing:
        raise NotFound(f"There is no session {', '.join(missing)}.")


@click.group()
def plan() -> None:
    """Move a session's plan."""


def _move(name: str, help: str) -> None:
    @plan.command(name, help=help)
    @click.argument("id")
    @options.json_and_redis
    def move(id: str, as_json: bool) -> None:
        say_result(getattr(loading.connect(), name.replace("-", "_"))(id), as_json)


_move("advance", "Go to the next step.")
_move("back", "Run the previous step again.")
_move("break-out", "Skip the rest of the current workflow.")
_move("restart", "Run the plan again from its first step.")


@plan.command()
@click.argument("id")
@click.argument("name")
@click.argument("steps", nargs=-1, required=True)
@click.option("--context", type=options.Json(), help="What the steps share.")
@options.json_and_redis
def push(id: str, name: str, steps: tuple[str, ...], context: Any, as_json: bool) -> None:
    """Run a nested workflow of STEPS next."""
    say_result(loading.connect().push(id, name, steps, context), as_json)


COMMANDS = [submit, show, ls, cancel, retry_failed, redeliver, purge, plan]
