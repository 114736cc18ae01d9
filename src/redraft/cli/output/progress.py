"""Shows a batch as it runs, and sums it up."""

from __future__ import annotations

import math
import os
import shlex
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from redraft.cli.output.terminal import say
from redraft.errors import NeedsRepair, Unavailable
from redraft.report.formatting import (
    at_provider,
    cost_of,
    lost_calls,
    money,
    overruns,
    share,
    tokens_and_cost,
)
from redraft.report.progress import Progress
from redraft.session.batch import NO_DISK
from redraft.session.status import Status

if TYPE_CHECKING:
    from redraft.client.synchronous import Batch, Client
    from redraft.session.attempt import Usage
    from redraft.session.batch import BatchStatus


def follow(
    client: Client,
    batch: Batch,
    tend: Callable[[], None] = lambda: None,
    timeout: float | None = None,
    patience: float = math.inf,
) -> BatchStatus:
    """Show a batch until it settles: a live bar on a terminal, else a plain line now and then.

    Raises `NeedsRepair` once Redis has been unable to save or to start for `patience` seconds.
    """
    started = worked = time.monotonic()
    with Progress() as progress:
        while True:
            try:
                progress.show(status := batch.status())
                if status.settled:
                    return status
                if progress.wants_a_reason:
                    progress.explain(status, client.overview().workers)
                problem = status.waiting_for if status.waiting_for == NO_DISK else None
            except Unavailable as error:
                progress.say_why(str(error))
                problem = str(error) if isinstance(error, NeedsRepair) else None
            if not problem:
                worked = time.monotonic()
            elif time.monotonic() - worked > patience:
                raise NeedsRepair(f"{problem} Then run the same command again.")
            if timeout is not None and time.monotonic() - started > timeout:
                return batch.wait(0)
            tend()
            time.sleep(0.1)


def say_summary(status: BatchStatus, before: Usage | None = None) -> None:
    """Print a batch's counts and spend.

    `before` is the usage before this run, if it went on from an earlier one.
    """
    passed, usage = status.counts[Status.PASSED], status.usage
    now = usage - before if before and before.calls else None
    others = ", ".join(
        f"{n:,} {name}" for name, n in status.counts.items() if n and name is not Status.PASSED
    )
    since = (
        " since it was renewed" if status.spent_tokens < usage.tokens + usage.lost_tokens else ""
    )
    lines = {
        "rows": f"{status.rows:,}",
        "passed at attempt 1": f"{status.passed_first:,} ({share(status.passed_first, status.rows)})",
        "passed in the end": f"{passed:,} ({share(passed, status.rows)})",
        "others": others,
        "calls": f"{now.calls:,} in this run, {usage.calls:,} in all"
        if now
        else f"{usage.calls:,}",
        "tokens": f"{usage.tokens:,} ({usage.input_tokens:,} in, {usage.output_tokens:,} out)",
        "cost": cost_of(usage),
        "reserved": status.reserved_tokens
        and f"{tokens_and_cost(status.reserved_tokens, status.reserved_cost)} for calls in flight",
        "lost replies": lost_calls(usage),
        "over their reserve": overruns(usage),
        "token budget": status.budget.tokens
        and f"{status.spent_tokens:,} of {status.budget.tokens:,}{since}",
        "money budget": status.budget.cost
        and f"{money(status.spent_cost)} of {money(status.budget.cost)}{since}",
    }
    for label, value in lines.items():
        if value:
            say(f"{label:<21}{value}")
    for each in status.at_provider:
        say(f"{'at the provider':<21}{at_provider(each)}")
    if status.counts[Status.PAUSED]:
        name = (
            status.name.removeprefix(f"{os.getcwd()}{os.sep}")
            if status.name == status.source
            else status.name
        )
        say(f"{'to review':<21}redraft inbox --batch {shlex.quote(name)}")


def say_why_paused(status: BatchStatus, how_to_go_on: str) -> None:
    """Print why a batch is paused and what to do, if it is."""
    if status.state == "paused":
        advice = (
            "Raise --budget-tokens or --budget-cost and "
            if status.reason == "budget"
            else "To go on, "
        )
        say(f"Paused ({status.reason}). {status.message or ''}".rstrip(), err=True)
        say(f"{advice}{how_to_go_on}", err=True)
        if status.at_provider:
            say("What is at the provider runs on, and is not paid for twice.", err=True)


def exit_code(status: BatchStatus) -> int:
    """0 if every row ended passed or exhausted and at least one passed, else 1."""
    passed = status.counts[Status.PASSED]
    ended = passed + status.counts[Status.EXHAUSTED]
    return int(ended < status.rows or passed == 0 < status.rows or status.state == "paused")
