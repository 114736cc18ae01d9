"""Says what a submit will do, before it is paid for."""

from __future__ import annotations

from typing import TYPE_CHECKING

from redraft.report.formatting import money
from redraft.report.progress import say_aside

if TYPE_CHECKING:
    from redraft.session.batch import Submitted

_SHOWN_PROBLEMS = 10


def say_submitted(done: Submitted) -> None:
    """Print what becomes of the rows and about what that costs, and what is wrong with the bad ones."""
    for note in done.notes:
        say_aside(f"note: {note}")
    for problem in done.problems[:_SHOWN_PROBLEMS]:
        say_aside(f"bad row: {problem}")
    if done.bad > _SHOWN_PROBLEMS:
        say_aside(
            f"...and {done.bad - _SHOWN_PROBLEMS:,} more bad rows. The export lists them all.",
        )
    untouched = done.kept - done.edits - done.decided - done.to_check - done.to_review
    counts = {
        "to run": done.started - done.changed + done.unfinished,
        "kept": untouched - done.unfinished,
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
    say_aside(f"{done.started + done.kept + done.bad:,} rows: {listed}{_estimate(done)}.")
    if done.retired:
        edits = f", and a person had edited {done.retired_edits:,} of them" * bool(
            done.retired_edits
        )
        say_aside(
            f"{done.retired:,} earlier rows are no longer in the input{edits}. "
            "Their results are kept in case they return, for REDRAFT_RESULT_TTL (7 days by default).",
        )


def _estimate(done: Submitted) -> str:
    more = ", and more for rows that fail the check" * bool(done.to_check)
    if done.cost:
        return f"; about {money(done.cost)}{more}"
    if done.tokens:
        return f"; about {done.tokens:,} tokens{more}"
    return "; nothing to pay" if done.tokens == 0 and not (done.started or done.to_check) else ""
