"""Numbers as the terminal, the report and the console all write them."""

from __future__ import annotations

import math
import shlex
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from redraft.core.text import counted

if TYPE_CHECKING:
    from redraft.batches.sample import Range
    from redraft.core.attempt import Usage
    from redraft.delivery.rules import ProviderBatch
    from redraft.examples.report import ExamplesReport
    from redraft.reports.report import Report
    from redraft.review.audit import Acceptance, Audit


def money(dollars: float | None) -> str:
    """Dollars, with two decimals or two significant digits, whichever shows more."""
    if dollars is None:
        return "–"
    two_digits = 1 - math.floor(math.log10(dollars)) if dollars > 0 else 2
    return f"${dollars:,.{max(2, two_digits)}f}"


def cost_of(usage: Usage, dollars: float | None = None) -> str:
    """What some calls cost, or `dollars` that follow from that. With no price, no amount is true."""
    amount = money(usage.cost if dollars is None else dollars)
    if not usage.unpriced_calls:
        return amount
    if not usage.cost:
        return "no price"
    return f"{amount}, and {counted(usage.unpriced_calls, 'call')} with no price"


def tokens_and_cost(tokens: int, dollars: float) -> str:
    """An amount that is reserved or lost. A model with no price has only the tokens."""
    if not dollars:
        return f"{tokens:,} tokens"
    return f"{tokens:,} tokens and {money(dollars)}"


def share(part: float, whole: float = 1) -> str:
    """A percentage that never rounds up to 100%, or down to 0%."""
    if not whole:
        return "–"
    percent = 100 * part / whole
    if 0 < percent < 100:
        percent = min(max(percent, 1), 99)
    return f"{percent:.0f}%"


def duration(seconds: float) -> str:
    """Seconds in the largest unit that reads well."""
    for unit, size in (("d", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:.0f} {unit}"
    return f"{seconds:.0f} s" if seconds >= 10 else f"{round(seconds, 1):g} s"


def options(policy: Mapping[str, Any], prefix: str = "") -> str:
    """A policy's fields as `name=value`, with dots for nested ones."""
    parts = []
    for name, value in policy.items():
        if isinstance(value, Mapping) and value:
            parts.append(options(value, f"{name}."))
        else:
            parts.append(f"{prefix}{name}={value}")
    return ", ".join(parts)


def ladder_flags(models: Sequence[str]) -> str:
    """The flags for a fixed ladder with one attempt on each of these models."""
    rungs = list(models)
    while rungs[-2:-1] == rungs[-1:]:  # the last rung repeats by itself
        rungs.pop()
    return f"--models {shlex.quote(','.join(rungs))} --max-attempts {len(models)}"


def at_provider(batch: ProviderBatch) -> str:
    """A provider batch in words: its calls, its model, and since when it has been there."""
    calls = f"{counted(batch.calls, 'call')} to {batch.model}"
    state = "" if batch.state == "running" else f", {batch.state}"
    since = f"{batch.since.astimezone():%Y-%m-%d %H:%M:%S %Z}"
    return f"{calls} since {since} ({batch.id or 'no id yet'}{state})"


def lost_calls(usage: Usage) -> str:
    """The calls that may have been billed without a reply, in words. Empty if there were none."""
    if not usage.lost_calls:
        return ""
    calls = counted(usage.lost_calls, "call")
    return f"{calls} may have been billed: up to {tokens_and_cost(usage.lost_tokens, usage.lost_cost)} more"


def overruns(usage: Usage) -> str:
    """The calls that used more than was reserved, in words. Empty if there were none."""
    if not usage.overruns:
        return ""
    calls = counted(usage.overruns, "call")
    return f"{calls} used more than was reserved, which a budget cannot prevent"


def words(name: str) -> str:
    """A name such as "needs_attention", as it is read."""
    return name.replace("_", " ")


def outside_attempts(report: Report) -> str:
    """Where the rest of a batch's cost went, if its attempts do not add up to it."""
    parts = [
        f"{usage.tokens:,} tokens ({cost_of(usage)}) {where}"
        for usage, where in (
            (report.replaced, "went into rows that a rerun has since redone or removed"),
            (report.unscored, "went into attempts that were cut short or are under way"),
        )
        if usage.calls
    ]
    return f"Besides the attempts shown, {', and '.join(parts)}." if parts else ""


def share_with_interval(found: Range | None) -> str:
    """A share, and then its interval, which is rounded outwards."""
    if found is None:
        return "–"
    low, high = math.floor(round(100 * found.low, 6)), math.ceil(round(100 * found.high, 6))
    return f"{share(found.estimate)} ({low}% to {high}%)"


def accepted(group: Acceptance) -> str:
    """The share of a group that people accept, with its interval."""
    return share_with_interval(group.share)


def audit_findings(audit: Audit) -> list[str]:
    """What an audit shows, in sentences."""
    passed, wanted, lines = audit.passed, f"{100 * audit.wanted:g}%", []
    if passed.judged:
        lines.append(
            f"People accept {accepted(passed)} of the rows that pass by their score: "
            f"{passed.accepted:,} of {passed.judged:,} in a random sample. The range is the 95% interval."
        )
    else:
        lines.append("People have judged no passed row of a random sample yet.")
    if audit.threshold is not None:
        lines.append(
            f"The lowest threshold at which they accept at least {wanted} is {audit.threshold:g}."
        )
    elif audit.too_small:
        more = f" About {audit.more_rows:,} more rows might." if audit.more_rows else ""
        lines.append(
            f"The sample is too small to show a threshold at which they accept {wanted}.{more}"
        )
    else:
        lines.append(f"They accept less than {wanted} at every threshold that the sample covers.")
    if audit.waiting:
        lines.append(f"Still in the inbox: {audit.waiting:,} of the sample.")
    if audit.newer_rows:
        lines.append(
            f"Rows that were written after the draw, for which this does not speak: {audit.newer_rows:,}."
        )
    if audit.outdated:
        lines.append(
            f"Left out, because the judge, a model or the version has changed since: {audit.outdated:,}."
        )
    return lines


def per_pass(usage: Usage, passed: int) -> str:
    """What one pass has cost: in dollars or, where no call has a price, in tokens."""
    if not passed:
        return "–"
    if not usage.cost:
        return f"{usage.tokens / passed:,.0f} tokens"
    return cost_of(usage, usage.cost / passed)


EXAMPLES_HEADERS = ("Examples", "Attempts", "Passed", "Copied", "Per pass", "Similarity")


def examples_table(report: ExamplesReport) -> list[list[str]]:
    """The cells under `EXAMPLES_HEADERS`."""
    rows = [("none", report.without), ("any", report.with_examples)]
    rows += [(", ".join(row.examples), row) for row in report.by_set]
    return [
        [
            name,
            f"{row.attempts:,}",
            f"{row.passed:,} ({share(row.passed, row.attempts)})",
            f"{row.copied:,}",
            per_pass(row.usage, row.passed),
            "–" if row.similarity is None else f"{row.similarity:.2f}",
        ]
        for name, row in rows
    ]


def examples_findings(report: ExamplesReport) -> str:
    """What examples have gained, in sentences."""
    shown, plain = report.with_examples, report.without
    text = f"With examples, {share(shown.passed, shown.attempts)} of the attempts passed"
    if plain.attempts:
        text += f", and without them {share(plain.passed, plain.attempts)}"
    text += "."
    if shown.passed and plain.passed:
        costs = per_pass(shown.usage, shown.passed), per_pass(plain.usage, plain.passed)
        text += f" A pass cost {costs[0]}, against {costs[1]}."
    return f"{text} Similarity is how alike two passed rows are on average, from 0 to 1."
