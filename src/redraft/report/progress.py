"""Shows a batch as it runs: a bar in a terminal or a notebook, else a plain line now and then."""

from __future__ import annotations

import html
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

from redraft.session.fleet import PRIVATE_QUEUE, WorkerInfo, lack_of_workers
from redraft.session.text import printable

if TYPE_CHECKING:
    from redraft.session.batch import BatchStatus

Show = Callable[["BatchStatus"], None]
_PLAIN_SECONDS = 5
_WHY_SECONDS = 3
_MOST_REASONS = 5


def say_aside(text: str) -> None:
    """Print a line to standard error, where it is not mixed with a program's own output."""
    print(printable(text), file=sys.stderr, flush=True)


class Progress(ExitStack):
    """The display of one batch. Give `show` each status, and `explain` one if it `wants_a_reason`."""

    def __init__(self) -> None:
        super().__init__()
        self._asked, self._told = time.monotonic(), set[str]()
        ipython = sys.modules.get("IPython")
        if ipython and hasattr(ipython.get_ipython(), "kernel"):
            self.show = _cell_output(sys.modules["IPython.display"])
        else:
            self.show = _bar(self) if sys.stderr.isatty() else _plain_lines()

    @property
    def wants_a_reason(self) -> bool:
        """Whether it is time to look for what holds the batch up."""
        return time.monotonic() - self._asked > _WHY_SECONDS and len(self._told) < _MOST_REASONS

    def explain(self, status: BatchStatus, workers: Sequence[WorkerInfo] = ()) -> None:
        """Rows wait out an outage or a missing worker in silence, which would look like a hang."""
        self._asked, why = time.monotonic(), status.waiting_for
        if not why and status.state == "loading" and not status.active:
            why = "The batch is still loading. If its submit was cut off, submit it again."
        elif not why and not status.queue.startswith(PRIVATE_QUEUE):
            why = lack_of_workers(status.queue, workers)
        self.say_why(why)

    def say_why(self, why: str | None) -> None:
        """Say what the batch waits for, once."""
        if why and why not in self._told:
            self._told.add(why)
            say_aside(f"waiting: {why}")


def _line(status: BatchStatus) -> str:
    return f"{status.rows - status.active:,}/{status.rows:,}: {_counts(status)}"


def _counts(status: BatchStatus) -> str:
    counts = ", ".join(
        f"{rows:,} {name}" for name, rows in status.counts.items() if rows and name != "queued"
    )
    away = sum(each.calls for each in status.at_provider)
    since = away and f"{status.at_provider[0].since.astimezone():%H:%M:%S}"
    at = f", {away:,} at the provider since {since}" if away else ""
    return f"{counts or 'starting'}; {status.usage.calls:,} calls{at}"


def _bar(display: ExitStack) -> Show:
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, TimeElapsedColumn
    from rich.progress import Progress as Bar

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
            (output.update if last else output.display)(shown, raw=True)
            last = line

    return show
