"""A batch's report, for the terminal."""

from __future__ import annotations

from redraft.cli.output.progress import say_summary
from redraft.cli.output.terminal import one_line, say, table
from redraft.report.formatting import money, options, share
from redraft.session.report import Report

_BAR = 30


def say_report(report: Report) -> None:
    """Print a batch's report as tables."""
    say_summary(report.batch)
    if report.tokens_per_passed is not None:
        say(
            f"{'per passed row':<21}{money(report.cost_per_passed)}, {report.tokens_per_passed:,.0f} tokens"
        )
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
                    money(r.usage.cost),
                ]
                for r in report.by_attempt
            ),
        )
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
    if report.what_if:
        say()
        _say_what_if(report)


def _say_what_if(report: Report) -> None:
    rows = []
    for case in report.what_if:
        spend = (f"{case.attempts:,}", f"{case.usage.tokens:,}", money(case.usage.cost))
        counts = (f"{n:,}" for n in (case.passed, case.not_passed, case.unknown))
        rows.append(
            [options(case.policy), *counts, *("≥ " * bool(case.unknown) + each for each in spend)]
        )
    table(["WHAT IF", "PASSED", "NOT PASSED", "CANNOT TELL", "ATTEMPTS", "TOKENS", "COST"], rows)
    if any(case.unknown for case in report.what_if):
        say(
            "Cannot tell: the row would need an attempt that was never made, ran on a plan, or was reprocessed."
        )
