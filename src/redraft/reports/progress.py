"""Says what a submit will do, and shows the batch as it runs."""

from __future__ import annotations

import html
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

from redraft.core.fleet import PRIVATE_QUEUE, WorkerInfo, lack_of_workers
from redraft.core.status import Status
from redraft.core.text import printable
from redraft.reports.formatting import money

if TYPE_CHECKING:
    from redraft.batches.models import BatchStatus, Submitted

Show = Callable[["BatchStatus"], None]
_PLAIN_SECONDS = 5
_WHY_SECONDS = 3
_MOST_REASONS = 5
_SHOWN_PROBLEMS = 10


def say_aside(text: str) -> None:
    """Print a line to standard error, where it is not mixed with a program's own output."""
    print(printable(text), file=sys.stderr, flush=True)


class ProgressDisplay(ExitStack):
    """The display of one batch. Give `show` each status, and `explain` one if it `wants_a_reason`."""

    def __init__(self, shown: bool) -> None:
        super().__init__()
        self._asked, self._told = time.monotonic(), set[str]()
        ipython = sys.modules.get("IPython")
        self._is_shown = shown
        if not shown:
            self.show: Show = lambda status: None
        elif ipython and hasattr(ipython.get_ipython(), "kernel"):
            self.show = _cell_output(sys.modules["IPython.display"])
        else:
            self.show = _bar(self) if sys.stderr.isatty() else _plain_lines()

    @property
    def wants_a_reason(self) -> bool:
        """Whether it is time to look for what holds the batch up."""
        is_time = time.monotonic() - self._asked > _WHY_SECONDS
        return self._is_shown and is_time and len(self._told) < _MOST_REASONS

    def explain(self, status: BatchStatus, workers: Sequence[WorkerInfo]) -> None:
        """Rows wait out an outage or a missing worker in silence, which would look like a hang."""
        self._asked, why = time.monotonic(), status.waiting_for
        if not why and status.state == "loading" and not status.active:
            why = "The batch is still loading. If its submit was cut off, submit it again."
        elif not why and not status.queue.startswith(PRIVATE_QUEUE):
            why = lack_of_workers(status.queue, workers)
        self.say_why(why)

    def say_why(self, why: str | None) -> None:
        """Say what the batch waits for, once."""
        if self._is_shown and why and why not in self._told:
            self._told.add(why)
            say_aside(f"waiting: {why}")


def _line(status: BatchStatus) -> str:
    return f"{status.rows - status.active:,}/{status.rows:,}: {_counts(status)}"


def _counts(status: BatchStatus) -> str:
    counts = ", ".join(
        f"{rows:,} {name}" for name, rows in status.counts.items() if rows and name != "queued"
    )
    parts = [counts or "starting"]
    if status.stages:
        stages = (
            f"{each.name} {each.counts[Status.PASSED]:,}/{sum(each.counts.values()):,}"
            for each in status.stages
        )
        parts.append(", ".join(stages))
    calls = f"{status.usage.calls:,} calls"
    if away := sum(each.calls for each in status.at_provider):
        since = status.at_provider[0].since.astimezone()
        calls += f", {away:,} at the provider since {since:%H:%M:%S}"
    return "; ".join([*parts, calls])


def _bar(display: ExitStack) -> Show:
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress as Bar, TimeElapsedColumn

    columns = (BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), "{task.description}")
    bar = display.enter_context(Bar(*columns, console=Console(stderr=True), transient=True))
    task = bar.add_task("")
    return lambda s: bar.update(
        task, total=s.rows, completed=s.rows - s.active, description=_counts(s)
    )


def _plain_lines() -> Show:
    last, next_time = "", time.monotonic() + 1

    def show(status: BatchStatus) -> None:
        nonlocal last, next_time
        line = _line(status)
        if line != last and (status.settled or time.monotonic() > next_time):
            last, next_time = line, time.monotonic() + _PLAIN_SECONDS
            say_aside(line)

    return show


def _cell_output(ipython: Any) -> Show:
    """A bar in plain HTML, because rich's needs widgets, which a notebook may not have."""
    output, last = ipython.DisplayHandle(), ""

    def show(status: BatchStatus) -> None:
        nonlocal last
        if (line := _line(status)) != last:
            bar = f'<progress value="{status.rows - status.active}" max="{status.rows}"></progress>'
            shown = {"text/plain": line, "text/html": f"{bar} {html.escape(line)}"}
            if last:
                output.update(shown, raw=True)
            else:
                output.display(shown, raw=True)
            last = line

    return show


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
    say_aside(_what_becomes_of(done) + _found(done))
    for name, stage in done.stages.items():
        say_aside(f"  {name}: {_what_becomes_of(stage)}")
    if done.retired:
        edits = ""
        if done.retired_edits:
            edits = f", and a person had edited {done.retired_edits:,} of them"
        say_aside(
            f"{done.retired:,} earlier rows are no longer in the input{edits}. "
            "Their results are kept in case they return.",
        )


def _what_becomes_of(done: Submitted) -> str:
    untouched = done.kept - done.edits - done.decided - done.to_check - done.to_review
    # A pipeline's row runs even if it only takes over its stages' drafts.
    to_run = "to bring up to date" if done.stages and done.tokens == 0 else "to run"
    counts = {
        to_run: done.started - done.changed + done.unfinished,
        "kept": untouched - done.unfinished,
        "to redo": done.changed,
        "to check again": done.to_check,
        "decided again at no cost": done.decided,
        "edit kept" if done.edits == 1 else "edits kept": done.edits,
        "back to the inbox": done.to_review,
        "bad": done.bad,
    }
    always = ("kept", "to redo") if done.kept or done.changed else (to_run,)
    listed = ", ".join(
        f"{rows:,} {what}" for what, rows in counts.items() if rows or what in always
    )
    return f"{done.started + done.kept + done.bad:,} rows: {listed}{_estimate(done)}."


def _found(done: Submitted) -> str:
    places = [f"for {rows:,} of them in {name}" for name, rows in done.found.items()]
    if len(places) > 3:
        rest = sum([*done.found.values()][2:])
        places[2:] = [f"for {rest:,} in {len(places) - 2} other batches"]
    return f" Earlier work was found {', and '.join(places)}." if places else ""


def _estimate(done: Submitted) -> str:
    more = ", and more for rows that fail the check" if done.to_check else ""
    if done.cost:
        return f"; about {money(done.cost)}{more}"
    if done.tokens:
        return f"; about {done.tokens:,} tokens{more}"
    if done.tokens == 0 and (done.stages or not (done.started or done.to_check)):
        return "; nothing to pay"
    return ""
