"""Commands for the people in the loop: inbox, answer, approve, retry, reject."""

from __future__ import annotations

import getpass
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import click

from redraft.cli import options
from redraft.cli.commands.batch import batch_name
from redraft.cli.output.session import standing
from redraft.cli.output.terminal import one_line, say, say_json, score, table

if TYPE_CHECKING:
    from redraft.session.result import Result


def _login() -> str | None:
    with suppress(KeyError, OSError):
        return getpass.getuser()
    return None


_deciding = options.together(
    click.option(
        "--by", default=_login, metavar="NAME", help="Who decides.  [default: your login]"
    ),
    options.as_json,
    options.redis,
)
_note = click.option("--note", help="Kept with the decision.")


@click.command()
@click.option("--job", help="Only those of this job.")
@click.option("--batch", callback=batch_name, help="Only those of this batch.")
@click.option("--limit", type=int, default=20, show_default=True)
@click.option("--cursor", help="Go on from an earlier page.")
@options.as_json
@options.redis
def inbox(as_json: bool, **which: Any) -> None:
    """List what waits for a review or an answer, worst score first."""
    page = options.connect().inbox(**which)
    if as_json:
        return say_json(page)
    if not page.items:
        return say("Nothing waits for a person.")
    has_reasons = any(each.error for each in page.items)
    rows = (
        [
            r.session_id,
            r.job,
            one_line(r.key, 20),
            score(r.score),
            r.question.id if r.question else "review",
            one_line(r.question.text if r.question else r.output),
            *([one_line(r.error, 100)] if has_reasons else []),
        ]
        for r in page.items
    )
    table(
        [
            "SESSION",
            "JOB",
            "KEY",
            "SCORE",
            "WAITS FOR",
            "DRAFT OR QUESTION",
            *["WHY"] * has_reasons,
        ],
        rows,
    )
    say("\nNext: redraft show | approve | retry | reject | answer SESSION", err=True)
    return say(f"There are more: --cursor {page.cursor}", err=True) if page.cursor else None


@click.command(context_settings={"ignore_unknown_options": True})
@click.argument("id")
@click.argument("question_id")
@click.argument("value")
@_deciding
def answer(id: str, question_id: str, value: str, by: str | None, as_json: bool) -> None:
    """Answer a session's question. VALUE is text, or JSON if the question wants another type."""
    from redraft.session.schemas import typed_in

    client = options.connect()
    result = client.get(id)
    earlier = [each.answer for each in result.interactions if each.question_id == question_id]
    schema = result.question.json_schema if result.question and not earlier else {"enum": earlier}
    _say(client.answer(id, question_id, typed_in(value, schema), by=by), as_json)


@click.command()
@click.argument("id")
@click.option("--edit", metavar="DRAFT", help="Pass this draft instead: text, @FILE or -.")
@_note
@_deciding
def approve(id: str, edit: str | None, note: str | None, by: str | None, as_json: bool) -> None:
    """Pass a session that waits for review."""
    from redraft.session.result import parse_edit

    client, draft = options.connect(), edit and options.text_or_file(edit)
    draft = draft and parse_edit(client.get(id), draft)
    _say(client.approve(id, edit=draft, note=note, by=by), as_json)


@click.command()
@click.argument("id")
@click.option("--note", help="The next attempt's feedback.")
@_deciding
def retry(id: str, note: str | None, by: str | None, as_json: bool) -> None:
    """Grant one more attempt to a session that waits for review."""
    _say(options.connect().retry(id, note=note, by=by), as_json)


@click.command()
@click.argument("id")
@_note
@_deciding
def reject(id: str, note: str | None, by: str | None, as_json: bool) -> None:
    """End a session that waits for review as rejected."""
    _say(options.connect().reject(id, note=note, by=by), as_json)


def _say(result: Result, as_json: bool) -> None:
    say_json(result) if as_json else say(f"{result.session_id}: {standing(result)}")


COMMANDS = [inbox, answer, approve, retry, reject]
