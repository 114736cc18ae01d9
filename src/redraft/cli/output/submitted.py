"""Says what a submit will do before it is paid for, and what a sample foretells."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from redraft.cli.output.terminal import one_line, say
from redraft.report.formatting import money
from redraft.session.text import as_text

if TYPE_CHECKING:
    from redraft.session.batch import Submitted
    from redraft.session.intervals import Range
    from redraft.session.sample import Projection

_SHOWN_PROBLEMS = 10


def say_submitted(done: Submitted) -> None:
    """Print what becomes of the rows and about what that costs, and what is wrong with the bad ones."""
    for note in done.notes:
        say(f"note: {note}", err=True)
    for problem in done.problems[:_SHOWN_PROBLEMS]:
        say(f"bad row: {problem}", err=True)
    if done.bad > _SHOWN_PROBLEMS:
        say(
            f"...and {done.bad - _SHOWN_PROBLEMS:,} more bad rows. The export lists them all.",
            err=True,
        )
    untouched = done.kept - done.edits - done.decided - done.to_check - done.to_review
    counts = {
        "to run": done.started - done.changed,
        "kept": untouched,
        "to redo": done.changed,
        "to check again": done.to_check,
        "decided again at no cost": done.decided,
        f"edit{'s' * (done.edits != 1)} kept": done.edits,
        "back to the inbox": done.to_review,
        "bad": done.bad,
    }
    always = ("kept", "to redo") if done.kept or done.changed else ("to run",)
    listed = ", ".join(
        f"{rows:,} {what}" for what, rows in counts.items() if rows or what in always
    )
    say(f"{done.started + done.kept + done.bad:,} rows: {listed}{_estimate(done)}.", err=True)
    if done.removed:
        edits = f", and a person had edited {done.removed_edits:,} of them" * bool(
            done.removed_edits
        )
        say(
            f"{done.removed:,} earlier rows are no longer in the file{edits}. "
            "Their results are kept in case they return.",
            err=True,
        )


def _estimate(done: Submitted) -> str:
    more = ", and more for rows that fail the check" * bool(done.to_check)
    if done.cost:
        return f"; about {money(done.cost)}{more}"
    if done.tokens:
        return f"; about {done.tokens:,} tokens{more}"
    return "; nothing to pay" if done.tokens == 0 and not (done.started or done.to_check) else ""


def say_projection(projection: Projection) -> None:
    """Print the sample's drafts, and what the whole file would come to."""
    if not projection.to_run:
        return say("No row needs a model, so there is nothing to sample. Leave out --sample.")
    for result in projection.results:
        reason = f" ({result.reason})" if result.reason and not result.passed else ""
        say(f"--- {one_line(result.key or result.session_id, 60)}: {result.status}{reason}")
        say(as_text(result.output, indent=2, none="(no draft)"))
        if not result.passed and (why := result.error or result.feedback):
            say(f"why: {one_line(why, 200)}")
    if not (projection.pass_rate and projection.tokens and projection.cost and projection.seconds):
        return say("No row of the sample has ended, so there is nothing to project.")
    say(
        f"\nFrom {len(projection.results):,} of the {projection.to_run:,} rows to run, with 95% ranges:"
    )
    lines = {
        "pass rate": _range(projection.pass_rate, "{:.0%}".format)
        + f" of all {projection.rows:,} rows",
        "cost": projection.cost.high and _range(projection.cost, money),
        "tokens": _range(projection.tokens, "{:,.0f}".format),
        "time": _range(projection.seconds, _duration) + f" with {projection.concurrency:,} at once",
    }
    for label, value in lines.items():
        if value:
            say(f"{label:<21}{value}")
    return say("To run the rest, give the same command without --sample.")


def _range(value: Range, shown: Callable[[float], str]) -> str:
    return f"{shown(value.estimate)} ({shown(value.low)} to {shown(value.high)})"


def _duration(seconds: float) -> str:
    for unit, length in (("h", 3600), ("min", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:,.0f} {unit}"
    return f"{seconds:.0f} s"
