"""Commands for the people in the loop: inbox, answer, approve, retry, reject, undo."""

from __future__ import annotations

import getpass
import shlex
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from redraft.cli import loading, options
from redraft.cli.commands.batch import batch_name
from redraft.cli.output.session import say_standing
from redraft.cli.output.terminal import one_line, say, say_either, say_json, score, table
from redraft.core.errors import BrokenChecks, InvalidInput
from redraft.core.text import counted

if TYPE_CHECKING:
    from redraft.client.synchronous import Client
    from redraft.core.result import Result
    from redraft.review.sheets import Applied


def _login() -> str | None:
    with suppress(KeyError, OSError):
        return getpass.getuser()
    return None


_by = click.option(
    "--by", default=_login, metavar="NAME", help="Who decides.  [default: your login]"
)
_seen = click.option(
    "--seen", metavar="REVISION", help="Refuse if it has changed since `show` or `inbox` gave this."
)
_deciding = options.together(_by, _seen, options.as_json, options.app, options.redis)
_note = click.option("--note", help="Kept with the decision.")


@click.command()
@click.option("--job", help="Only those of this job.")
@click.option("--batch", callback=batch_name, help="Only those of this batch.")
@click.option("--tenant", help="Only those of this tenant.")
@click.option("--limit", type=int, default=20, show_default=True)
@click.option("--cursor", help="Go on from an earlier page.")
@click.option(
    "--out", type=click.Path(path_type=Path), help="Write all of it to a .xlsx, .csv or .tsv file."
)
@click.option(
    "--apply", type=click.Path(path_type=Path), help="Carry out the decisions in such a file."
)
@options.reading
@_by
@options.as_json
@options.app
@options.redis
def inbox(out: Path | None, apply: Path | None, by: str | None, as_json: bool, **which: Any) -> int:
    """List what waits for a review or an answer, worst first. Or review it in a spreadsheet.

    With --apply, it exits 1 if any decision in the file was not carried out.
    """
    client = loading.connect()
    if apply and (out or which["job"] or which["batch"] or which["tenant"]):
        raise click.UsageError(
            "--apply takes the whole file, so it goes with no --out, --job, --batch or --tenant."
        )
    if apply:
        applied = client.apply_inbox(apply, by=by, **options.collected("file"))
        if as_json:
            say_json(applied)
        else:
            _say_applied(applied)
        return 1 if applied.changed or applied.refused else 0
    if which["batch"]:
        client.batch(which["batch"]).status()  # a misspelt name must not read as an empty inbox
    if out:
        _export(client, out, as_json, which)
    else:
        _list(client, as_json, which)
    return 0


def _export(client: Client, out: Path, as_json: bool, which: dict[str, Any]) -> None:
    rows = client.export_inbox(out, job=which["job"], batch=which["batch"], tenant=which["tenant"])
    say_either(as_json, {"rows": rows}, f"Wrote {counted(rows, 'row')} to {out}.")
    if not rows:
        say("Nothing waits for a person.", err=True)
        return
    say(
        "Write approve, retry or reject under 'decision', and change a draft where it stands. "
        f"Then run: redraft inbox --apply {shlex.quote(str(out))}",
        err=True,
    )


def _list(client: Client, as_json: bool, which: dict[str, Any]) -> None:
    from redraft.review.inbox import why_it_waits

    page = client.inbox(**which)
    if as_json:
        say_json(page)
        return
    if not page.items:
        say("Nothing waits for a person.")
        return
    job = "JOB OR STAGE" if any(each.stage for each in page.items) else "JOB"
    header = ["SESSION", "REVISION", job, "KEY", "SCORE", "WAITS FOR", "DRAFT OR QUESTION"]
    rows = [_inbox_row(each) for each in page.items]
    reasons = [None if each.question else why_it_waits(each) for each in page.items]
    if any(reasons):
        header.append("WHY")
        for row, reason in zip(rows, reasons, strict=True):
            row.append(one_line(reason, 100))
    table(header, rows)
    say(f"\nIn the whole inbox: {client.inbox_counts().total:,}.", err=True)
    say(
        "Next: redraft show SESSION, then approve | retry | reject | answer with --seen REVISION",
        err=True,
    )
    if page.cursor:
        say(f"There are more: --cursor {page.cursor}", err=True)


def _inbox_row(result: Result) -> list[Any]:
    waits_for = "audit" if result.audit else "review"
    text = result.output
    if result.question:
        waits_for, text = result.question.id, result.question.text
    return [
        result.session_id,
        result.revision,
        result.stage or result.job,
        one_line(result.key, 20),
        score(result.score),
        waits_for,
        one_line(text),
    ]


@click.command(context_settings={"ignore_unknown_options": True})
@click.argument("id")
@click.argument("question_id")
@click.argument("value")
@_deciding
def answer(id: str, question_id: str, value: str, as_json: bool, **who: Any) -> None:
    """Answer a session's question. VALUE is text, or JSON if the question wants another type."""
    from redraft.checks.schemas import typed_in

    client = loading.connect()
    result = client.get(id)
    earlier = [each.answer for each in result.interactions if each.question_id == question_id]
    schema = result.question.json_schema if result.question and not earlier else {"enum": earlier}
    say_standing(client.answer(id, question_id, typed_in(value, schema), **who), as_json)


@click.command()
@click.argument("id")
@click.option("--edit", metavar="DRAFT", help="Pass this draft instead: text or JSON, @FILE or -.")
@click.option("--attempt", type=int, help="Pass the draft of this attempt instead.")
@click.option(
    "--overrule/--no-overrule",
    default=None,
    help="Whether an edit may break checks.  [default: only those that the draft fails]",
)
@_note
@_deciding
def approve(id: str, edit: str | None, as_json: bool, **decision: Any) -> None:
    """Pass a session that waits for review or, with --seen, correct one that has ended."""
    from redraft.core.text import as_object
    from redraft.review.inbox import draft_under_review

    client = loading.connect()
    draft = edit and options.text_or_file(edit)
    if draft and not isinstance(draft_under_review(client.get(id)), str | None):
        draft = as_object(draft)  # a job with no type goes by its draft
    try:
        result = client.approve(id, edit=draft, **decision)
    except BrokenChecks as error:
        raise InvalidInput(f"{error} To approve it all the same, add --overrule.") from None
    if draft and (broken := result.interactions[-1].overruled):
        say(
            f"warning: the edit breaks {', '.join(broken)}. To take it back: redraft undo {id}",
            err=True,
        )
    say_standing(result, as_json)


@click.command()
@click.argument("id")
@click.option("--note", help="The next attempt's feedback.")
@_deciding
def retry(id: str, as_json: bool, **decision: Any) -> None:
    """Grant one more attempt to a session that waits for review or, with --seen, has ended."""
    say_standing(loading.connect().retry(id, **decision), as_json)


@click.command()
@click.argument("id")
@_note
@_deciding
def reject(id: str, as_json: bool, **decision: Any) -> None:
    """Reject a session that waits for review or, with --seen, has ended."""
    say_standing(loading.connect().reject(id, **decision), as_json)


@click.command()
@click.argument("id")
@_by
@_seen
@options.json_and_redis
def undo(id: str, by: str | None, seen: str | None, as_json: bool) -> None:
    """Take back the last decision on a session."""
    say_standing(loading.connect().undo(id, seen=seen, by=by), as_json)


def _say_applied(applied: Applied) -> None:
    """Print what became of a review sheet's rows."""
    from redraft.review.sheets import applied_counts

    for note in applied.notes:
        say(f"note: {note}", err=True)
    say(applied_counts(applied))
    for title, rows in (
        ("Changed meanwhile", applied.changed),
        ("Not applied", applied.refused),
        ("Overruled", applied.overruled),
    ):
        for each in rows:
            say(f"{title}: {each.origin} ({each.key or each.session_id}): {each.why}")


COMMANDS = [inbox, answer, approve, retry, reject, undo]
