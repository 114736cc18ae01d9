"""A batch's report, for the terminal."""

from __future__ import annotations

from redraft.cli.output.progress import say_summary
from redraft.cli.output.terminal import one_line, say, table
from redraft.report.formatting import (
    accepted,
    audit_findings,
    cost_of,
    ladder_flags,
    money,
    options,
    outside_attempts,
    share,
)
from redraft.session.audit import Audit
from redraft.session.ladder_report import LadderReport
from redraft.session.report import Report

_BAR = 30


def say_report(report: Report) -> None:
    """Print a batch's report as tables."""
    say_summary(report.batch)
    if report.tokens_per_passed is not None:
        cost = cost_of(report.batch.usage, report.cost_per_passed)
        say(f"{'per passed row':<21}{cost}, {report.tokens_per_passed:,.0f} tokens")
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
    if report.ladder:
        say()
        say_ladder(report.ladder)
    if report.audit:
        say()
        _say_audit(report.audit)
    if report.what_if:
        say()
        _say_what_if(report)


def say_ladder(ladder: LadderReport) -> None:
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
            [options(case.policy), *counts, *("≥ " * bool(case.unknown) + each for each in spend)]
        )
    table(["WHAT IF", "PASSED", "NOT PASSED", "CANNOT TELL", "ATTEMPTS", "TOKENS", "COST"], rows)
    if any(case.unknown for case in report.what_if):
        say("Cannot tell: the row would need an attempt that was never made, or ran on a plan.")
