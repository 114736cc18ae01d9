"""Cells and rows of the Markdown tables that the benchmarks print."""

import statistics


def spread(values, unit="", digits=2):
    return f"{statistics.median(values):.{digits}f}{unit} ({min(values):.{digits}f}–{max(values):.{digits}f})"


def ratio(ours, theirs):
    return f"{statistics.median(ours) / statistics.median(theirs):.2f}×"


def row(*cells):
    print("|", " | ".join(map(str, cells)), "|", flush=True)
