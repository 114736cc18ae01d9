"""Writes to the terminal. Drafts and inputs are untrusted, so control characters are shown, not sent."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import click

from redraft.core.text import as_text, printable


def say(text: str = "", *, err: bool = False) -> None:
    """Print a line, with any control characters spelt out."""
    click.echo(printable(text), err=err)


def say_json(value: Any) -> None:
    """Print a value as one line of JSON."""
    from pydantic_core import to_json

    say(to_json(value).decode())


def say_either(as_json: bool, value: Any, text: str) -> None:
    """Print a command's answer: `value` under --json, and otherwise `text`."""
    if as_json:
        say_json(value)
    else:
        say(text)


def say_fact(label: str, value: object, width: int = 21) -> None:
    """Print a value after a label that is padded to `width`."""
    say(f"{label:<{width - 1}} {value}")


def say_facts(facts: Mapping[str, object], width: int = 21) -> None:
    """Print each value that is not empty after its label."""
    for label, value in facts.items():
        if value:
            say_fact(label, value, width)


def one_line(value: Any, width: int = 60) -> str:
    """A value as one line of at most `width` characters."""
    text = " ".join(as_text(value).split())
    return text if len(text) <= width else text[: width - 1] + "…"


def table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """Print rows in aligned columns."""
    cells = [list(header), *([str(cell) for cell in row] for row in rows)]
    widths = [max(len(row[column]) for row in cells) for column in range(len(header))]
    for row in cells:
        say("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())


def score(value: float | None) -> str:
    """A score with two decimals, or a dash."""
    return "-" if value is None else f"{value:.2f}"
