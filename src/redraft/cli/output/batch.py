"""A batch in the terminal: its summary, a sample's projection and its report."""

from __future__ import annotations

import math
import os
import shlex
import time
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

from redraft.cli.output.terminal import one_line, say, say_fact, say_facts, say_json, table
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
    passed = status.counts[Status.PASSED]
    say_fact("rows", f"{status.rows:,}")
    if not status.stages:
        first = status.passed_first
        say_fact("passed at attempt 1", f"{first:,} ({share(first, status.rows)})")
    say_fact("passed in the end", f"{passed:,} ({share(passed, status.rows)})")
    if others := _listed(status.counts | {Status.PASSED: 0}):
        say_fact("others", others)
    for stage in status.stages:
        say_fact(f"stage {stage.name}", _listed(stage.counts) or "not begun")
    if status.target:
        say_fact("target", _target(status))
    if status.undelivered:
        failed = f"{status.undelivered:,}, whose post steps have failed: see redraft doctor"
        say_fact("not delivered", failed)
    _say_spend(status, before)
    for each in status.at_provider:
        say_fact("at the provider", at_provider(each))
    if status.counts[Status.PAUSED]:
        name = status.name
        if name == status.source:
            name = name.removeprefix(f"{os.getcwd()}{os.sep}")
        say_fact("to review", f"redraft inbox --batch {shlex.quote(name)}")


def _say_spend(status: BatchStatus, before: Usage | None) -> None:
    usage, budget = status.usage, status.budget
    if before and before.calls:
        say_fact("calls", f"{(usage - before).calls:,} in this run, {usage.calls:,} in all")
    else:
        say_fact("calls", f"{usage.calls:,}")
    say_fact("tokens", f"{usage.tokens:,} ({usage.input_tokens:,} in, {usage.output_tokens:,} out)")
    say_fact("cost", cost_of(usage))
    if status.reserved_tokens:
        reserved = tokens_and_cost(status.reserved_tokens, status.reserved_cost)
        say_fact("reserved", f"{reserved} for calls in flight")
    say_facts({"lost replies": lost_calls(usage), "over their reserve": overruns(usage)})
    is_renewed = status.spent_tokens < usage.tokens + usage.lost_tokens
    since = " since it was renewed" if is_renewed else ""
    if budget.tokens:
        say_fact("token budget", f"{status.spent_tokens:,} of {budget.tokens:,}{since}")
    if budget.cost:
        say_fact("money budget", f"{money(status.spent_cost)} of {money(budget.cost)}{since}")


def _listed(counts: Mapping[Status, int]) -> str:
    return ", ".join(f"{rows:,} {status}" for status, rows in counts.items() if rows)


def _target(status: BatchStatus) -> str:
    if status.reason == "target":
        return f"{status.target:,}, met. Raise it to go on."
    if status.state == "done" and not status.reason:
        return f"{status.target:,}, not met: the input ran out"
    return f"{status.target:,}"


def say_why_paused(status: BatchStatus, how_to_go_on: str) -> None:
    """Print why a batch is paused and what to do, if it is."""
    if status.state != "paused":
        return
    why = "" if status.reason == "caller" else f" ({status.reason})"
    say(f"Paused{why}. {status.message or ''}".rstrip(), err=True)
    if status.reason == "budget":
        say(f"Raise --budget-tokens or --budget-cost and {how_to_go_on}", err=True)
    else:
        say(f"To go on, {how_to_go_on}", err=True)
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
    none_passed = status.rows > 0 and passed == 0
    return 1 if ended < status.rows or none_passed or status.state == "paused" else 0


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
    others = ended - {Status.PASSED, Status.EXHAUSTED}
    return 1 if others or ended == {Status.EXHAUSTED} else 0


def _say_projection(projection: Projection) -> None:
    """Print the sample's drafts, and what the whole file would come to."""
    if not projection.to_run:
        say("No row needs a model, so there is nothing to sample. Leave out --sample.")
        return
    for result in projection.results:
        reason = f" ({result.reason})" if result.reason and not result.passed else ""
        say(f"--- {one_line(result.key or result.session_id, 60)}: {result.status}{reason}")
        say(as_text(result.output, indent=2, none="(no draft)"))
        if not result.passed and (why := result.error or why_not_passed(result)):
            say(f"why: {one_line(why, 200)}")
    if not (projection.pass_rate and projection.tokens and projection.cost and projection.seconds):
        say("No row of the sample has ended, so there is nothing to project.")
        return
    say(
        f"\nFrom {len(projection.results):,} of the {projection.to_run:,} rows to run, with 95% ranges:"
    )
    pass_rate = _range(projection.pass_rate, "{:.0%}".format)
    say_fact("pass rate", f"{pass_rate} of all {projection.rows:,} rows")
    if projection.cost.high:
        say_fact("cost", _range(projection.cost, money))
    say_fact("tokens", _range(projection.tokens, "{:,.0f}".format))
    seconds = _range(projection.seconds, duration)
    say_fact("time", f"{seconds} with {projection.concurrency:,} at once")
    say("To run the rest, give the same command without --sample.")


def _range(value: Range, shown: Callable[[float], str]) -> str:
    return f"{shown(value.estimate)} ({shown(value.low)} to {shown(value.high)})"


def say_report(report: Report) -> None:
    """Print a batch's report as tables."""
    say_summary(report.batch)
    if report.tokens_per_passed is not None:
        cost = cost_of(report.batch.usage, report.cost_per_passed)
        say_fact("per passed row", f"{cost}, {report.tokens_per_passed:,.0f} tokens")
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
        _say_scores(report.scores)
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


def _say_scores(scores: list[int]) -> None:
    most = max(scores) or 1
    lines = []
    for tenth, rows in enumerate(scores):
        bar = "█" * math.ceil(_BAR * rows / most)
        lines.append([f"{tenth / 10:.1f}–{(tenth + 1) / 10:.1f}", f"{rows:,}", bar])
    table(["BEST SCORE", "ROWS", ""], lines)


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
        say_fact("one more pass", f"about {money(ladder.one_more_pass)}")
    if best := ladder.recommended:
        say_fact("as a fixed ladder", ladder_flags(best.models))
        cost = f", for about {money(best.cost)}" if best.cost else ""
        say_fact("", f"would pass about {share(best.pass_rate)}{cost}")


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
        at_least = "≥ " if case.unknown else ""
        rows.append([options(case.policy), *counts, *(at_least + each for each in spend)])
    table(["WHAT IF", "PASSED", "NOT PASSED", "CANNOT TELL", "ATTEMPTS", "TOKENS", "COST"], rows)
    if any(case.unknown for case in report.what_if):
        say("Cannot tell: the row would need an attempt that was never made, or ran on a plan.")
