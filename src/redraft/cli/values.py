"""The kinds of value that flags take."""

from __future__ import annotations

import json
import re
import sys
from datetime import datetime
from pathlib import Path
from typing import Any

import click


class Json(click.ParamType[Any]):
    """A flag's value as JSON, given in place, as @FILE or on standard input."""

    name = "json"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        """The value that the flag's text stands for."""
        try:
            return json.loads(text_or_file(value))
        except (ValueError, RecursionError) as error:
            self.fail(f"not valid JSON ({error}). Give JSON, or @FILE.", param, ctx)


class Duration(click.ParamType[Any]):
    """A flag's value as seconds, from a number with an optional unit."""

    name = "duration"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        """The value that the flag's text stands for."""
        if not (found := re.fullmatch(r"(\d*\.?\d+)\s*([smhd]?)", str(value))):
            self.fail(f"{value!r} is not a duration, such as 90, 30m or 6h.", param, ctx)
        return float(found[1]) * {"m": 60, "h": 3600, "d": 86400}.get(found[2], 1)


class Deadline(Duration):
    """A flag's value as a duration or a time."""

    name = "when"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        """The value that the flag's text stands for."""
        if "-" not in value[1:]:
            return super().convert(value, param, ctx)
        try:
            return datetime.fromisoformat(value)
        except ValueError:
            self.fail(f"{value!r} is not a time, such as 2030-01-31T06:00.", param, ctx)


def text_or_file(value: str) -> str:
    """The text itself, or what "@name" (a file) or "-" (standard input) holds."""
    try:
        if value == "-":
            return sys.stdin.buffer.read().decode("utf-8-sig")
        return Path(value[1:]).read_text("utf-8-sig") if value.startswith("@") else value
    except (OSError, UnicodeError) as error:
        raise click.UsageError(f"Cannot read {value[1:] or 'standard input'}: {error}.") from None
