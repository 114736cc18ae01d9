"""Says what a sample foretells."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from redraft.cli.output.progress import say_why_paused
from redraft.cli.output.terminal import one_line, say, say_json
from redraft.report.formatting import duration, money
from redraft.session.inbox import why_not_passed
from redraft.session.status import Status
from redraft.session.text import as_text

if TYPE_CHECKING:
    from redraft.client.synchronous import Batch
    from redraft.session.intervals import Range
    from redraft.session.sample import Projection


def report_sample(
    batch: Batch, concurrency: int | None, how_to_go_on: str, *, as_json: bool = False
) -> int:
    """Print how a batch's sample went, and give the command's exit code."""
    projection, status = batch.projection(concurrency=concurrency), batch.status()
    say_json(projection) if as_json else _say_projection(projection)
    if status.reason != "caller":
        say_why_paused(status, how_to_go_on)
    ended = {each.status for each in projection.results}
    return int(bool(ended - {Status.PASSED, Status.EXHAUSTED}) or ended == {Status.EXHAUSTED})


def _say_projection(projection: Projection) -> None:
    """Print the sample's drafts, and what the whole file would come to."""
    if not projection.to_run:
        return say("No row needs a model, so there is nothing to sample. Leave out --sample.")
    for result in projection.results:
        reason = f" ({result.reason})" if result.reason and not result.passed else ""
        say(f"--- {one_line(result.key or result.session_id, 60)}: {result.status}{reason}")
        say(as_text(result.output, indent=2, none="(no draft)"))
        if not result.passed and (why := result.error or why_not_passed(result)):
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
        "time": _range(projection.seconds, duration) + f" with {projection.concurrency:,} at once",
    }
    for label, value in lines.items():
        if value:
            say(f"{label:<21}{value}")
    return say("To run the rest, give the same command without --sample.")


def _range(value: Range, shown: Callable[[float], str]) -> str:
    return f"{shown(value.estimate)} ({shown(value.low)} to {shown(value.high)})"
