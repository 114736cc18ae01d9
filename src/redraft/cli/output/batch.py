"""A batch in the terminal: its summary, a sample's projection and its report."""

from __future__ import annotations

import math
import os
import shlex
import time
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

from redraft.cli.output.terminal import one_line, say, say_json, table
from redraft.client.asynchronous import AsyncClient
from redraft.client.following import follow
from redraft.client.synchronous import wait_for
from redraft.core.result import why_not_passed
from redraft.core.settings import Settings
from redraft.core.status import Status
from redraft.core.text import as_text
from redraft.ladder.report import LadderReport
from redraft.reports.formatting import (
    EXAMPLES_HEADERS,
    accepted,
    at_provider,
    audit_findings,
    cost_of,
    duration,
    examples_findings,
    examples_table,
    ladder_flags,
    lost_calls,
    money,
    options,
    outside_attempts,
    overruns,
    share,
    tokens_and_cost,
)
from redraft.reports.report import Report
from redraft.review.audit import Audit

if TYPE_CHECKING:
    from redraft.batches.models import BatchStatus
    from redraft.batches.sample import Projection, Range
    from redraft.client.synchronous import Batch
    from redraft.core.attempt import Usage

_BAR = 30


def wait_for_batch(settings: Settings, name: str, timeout: float | None = None) -> BatchStatus:
    """Show a batch until it settles. Raises `TimeoutError`, which says what it waits for."""
    deadline = math.inf if timeout is None else time.monotonic() + timeout

    async def wait() -> BatchStatus:
        async with AsyncClient(settings=settings) as client:
            batch = client.batch(name)
            return await follow(client, batch, deadline=deadline) or await batch.wait(0)

    return wait_for(wait())


def say_summary(status: BatchStatus, before: Usage | None = None) -> None:
    """Print a batch's counts and spend.

    `before` is the usage before this run, if it went on from an earlier one.
    """
    passed, usage = status.counts[Status.PASSED], status.usage
    now = usage - before if before and before.calls else None
    others = _listed(status.counts | {Status.PASSED: 0})
    since = (
        " since it was renewed" if status.spent_tokens < usage.tokens + usage.lost_tokens else ""
    )
    lines = {
        "rows": f"{status.rows:,}",
        "passed at attempt 1": not status.stages
        and f"{status.passed_first:,} ({share(status.passed_first, status.rows)})",
        "passed in the end": f"{passed:,} ({share(passed, status.rows)})",
        "others": others,
        **{f"stage {each.name}": _listed(each.counts) or "not begun" for each in status.stages},
        "target": status.target and _target(status),
        "not delivered": status.undelivered
        and f"{status.undelivered:,}, whose post steps have failed: see redraft doctor",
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
            say(f"{label:<20} {value}")
    for each in status.at_provider:
        say(f"{'at the provider':<21}{at_provider(each)}")
    if status.counts[Status.PAUSED]:
        name = (
            status.name.removeprefix(f"{os.getcwd()}{os.sep}")
            if status.name == status.source
            else status.name
        )
        say(f"{'to review':<21}redraft inbox --batch {shlex.quote(name)}")


def _listed(counts: Mapping[Status, int]) -> str:
    return ", ".join(f"{rows:,} {status}" for status, rows in counts.items() if rows)


def _target(status: BatchStatus) -> str:
    if status.reason == "target":
        return f"{status.target:,}, met. Raise it to go on."
    has_run_out = status.state == "done" and not status.reason
    return f"{status.target:,}" + (", not met: the input ran out" if has_run_out else "")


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
    """0 if every row ended passed or exhausted and was delivered, and at least one passed. Else 1.

    With a target, it is 0 if that is met.
    """
    if status.undelivered:
        return 1
    if status.target:
        return int(status.is_short_of_target)
    passed = status.counts[Status.PASSED]
    ended = passed + status.counts[Status.EXHAUSTED]
    return int(ended < status.rows or passed == 0 < status.rows or status.state == "paused")


def report_sample(
    batch: Batch, concurrency: int | None, how_to_go_on: str, *, as_json: bool = False
) -> int:
    """Print how a batch's sample went, and give the command's exit code."""
    projection, status = batch.projection(concurrency=concurrency), batch.status()
    if as_json:
        say_json(projection)
    else:
        _say_projection(projection)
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


def say_report(report: Report) -> None:
    """Print a batch's report as tables."""
    say_summary(report.batch)
    if report.tokens_per_passed is not None:
        cost = cost_of(report.batch.usage, report.cost_per_passed)
        say(f"{'per passed row':<21}{cost}, {report.tokens_per_passed:,.0f} tokens")
    for name, stage in report.stages.items():
        usage = stage.batch.usage
        say(f"\nThe stage {name}: {usage.calls:,} calls, {usage.tokens:,} tokens, {cost_of(usage)}")
        _say_attempts(stage)
    if not report.stages:
        _say_attempts(report)


def _say_attempts(report: Report) -> None:
    if report.by_attempt:
        say()
        table(
            ["ATTEMPT", "ROWS", "PASSED", "PASSED SO FAR", "TOKENS", "COST"],
            (
                [
                    r.number,
                    f"{r.reached:,}",
                    f"{r.passed:,}",
                    share(r.pass_rate),
                    f"{r.usage.tokens:,}",
                    cost_of(r.usage),
                ]
                for r in report.by_attempt
            ),
        )
        if rest := outside_attempts(report):
            say(rest)
        say()
        most = max(report.scores) or 1
        table(
            ["BEST SCORE", "ROWS", ""],
            (
                [
                    f"{tenth / 10:.1f}–{(tenth + 1) / 10:.1f}",
                    f"{rows:,}",
                    "█" * -(-_BAR * rows // most),
                ]
                for tenth, rows in enumerate(report.scores)
            ),
        )
    if report.failed_checks:
        say()
        table(
            ["FAILED CHECK", "ATTEMPTS"],
            ([one_line(name), f"{n:,}"] for name, n in report.failed_checks),
        )
    say_learned(report)
    if report.audit:
        say()
        _say_audit(report.audit)
    if report.what_if:
        say()
        _say_what_if(report)


def say_learned(report: Report) -> None:
    """Print what each model and the examples gave, where there was a choice."""
    for name, stage in report.stages.items():
        if stage.ladder or stage.examples:
            say(f"\nThe stage {name}:")
            say_learned(stage)
    if report.ladder:
        say()
        _say_ladder(report.ladder)
    if report.examples:
        say()
        rows = ([one_line(name, 40), *rest] for name, *rest in examples_table(report.examples))
        table([each.upper() for each in EXAMPLES_HEADERS], rows)
        say(examples_findings(report.examples))


def _say_ladder(ladder: LadderReport) -> None:
    """Print what each model cost and rescued, and the ladder to use next time."""
    table(
        ["MODEL", "ATTEMPTS", "PASSED", "RESCUED", "COST", "PER PASS"],
        (
            [
                row.model,
                *(f"{n:,}" for n in (row.attempts, row.passed, row.rescued)),
                cost_of(row.usage),
                cost_of(row.usage, row.usage.cost / row.passed) if row.passed else money(None),
            ]
            for row in ladder.by_model
        ),
    )
    if ladder.by_feedback:
        say()
        table(
            ["MODEL", "FEEDBACK", "RETRIES", "PASSED"],
            ([r.model, r.feedback, f"{r.attempts:,}", f"{r.passed:,}"] for r in ladder.by_feedback),
        )
    if ladder.one_more_pass is not None:
        say(f"{'one more pass':<21}about {money(ladder.one_more_pass)}")
    if best := ladder.recommended:
        say(f"{'as a fixed ladder':<21}{ladder_flags(best.models)}")
        cost = f", for about {money(best.cost)}" if best.cost else ""
        say(f"{'':<21}would pass about {share(best.pass_rate)}{cost}")


def _say_audit(audit: Audit) -> None:
    say("\n".join(audit_findings(audit)))
    if audit.by_threshold:
        table(
            ["THRESHOLD", "ROWS THAT PASS", "JUDGED", "ACCEPTED"],
            (
                [f"{g.threshold:.2f}", f"{g.rows:,}", f"{g.judged:,}", accepted(g)]
                for g in audit.by_threshold
            ),
        )


def _say_what_if(report: Report) -> None:
    rows = []
    for case in report.what_if:
        spend = (f"{case.attempts:,}", f"{case.usage.tokens:,}", cost_of(case.usage))
        counts = (f"{n:,}" for n in (case.passed, case.not_passed, case.unknown))
        rows.append(
            [
                options(case.policy),
                *counts,
                *(("≥ " if case.unknown else "") + each for each in spend),
            ]
        )
    table(["WHAT IF", "PASSED", "NOT PASSED", "CANNOT TELL", "ATTEMPTS", "TOKENS", "COST"], rows)
    if any(case.unknown for case in report.what_if):
        say("Cannot tell: the row would need an attempt that was never made, or ran on a plan.")
