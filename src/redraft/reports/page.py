"""Renders a report as one HTML page that needs nothing else. The console shares its templates."""

from __future__ import annotations

from datetime import datetime
from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from redraft.reports import formatting, wording
from redraft.reports.report import Report

TEMPLATES = Path(__file__).parent / "templates"
_GLOBALS = (
    *("lost_calls", "overruns", "outside_attempts", "audit_findings", "accepted"),
    *("EXAMPLES_HEADERS", "examples_table", "examples_findings"),
)


def environment(*more_templates: Path) -> Environment:
    """A Jinja environment that escapes every value, with the report's templates and filters."""
    loader = FileSystemLoader([*more_templates, TEMPLATES])
    pages = Environment(
        loader=loader,
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    pages.filters |= {
        "money": formatting.money,
        "cost": formatting.cost_of,
        "share": formatting.share,
        "duration": formatting.duration,
        "options": formatting.options,
        "ladder_flags": formatting.ladder_flags,
        "words": formatting.words,
        "check": wording.of_check,
        "reason": wording.of_reason,
        "when": _when,
        "number": "{:,.0f}".format,
        "score": lambda score: "–" if score is None else f"{score:.2f}",
    }
    for name in _GLOBALS:
        pages.globals[name] = getattr(formatting, name)
    return pages


def _when(at: datetime, seconds: bool = False) -> str:
    return f"{at:%Y-%m-%d %H:%M:%S %Z}" if seconds else f"{at:%Y-%m-%d %H:%M %Z}"


def report_page(report: Report) -> str:
    """The report as HTML."""
    return environment().get_template("report_page.html").render(report=report)
