"""Flags that several commands share, and the kinds of value that they take."""

from __future__ import annotations

import json
import os
import re
import sys
from collections.abc import Callable
from datetime import datetime
from pathlib import Path
from typing import Any, TypeVar

import click

from redraft.core.text import as_list

F = TypeVar("F", bound=Callable[..., Any])
LEVELS = click.Choice(["debug", "info", "warning", "error"])
INHERITED_FLAGS = "_REDRAFT_FLAGS"
LIST = "A,B,..."
# The models that `ManyOptions` makes flags of, each with the group that its flags go into.
POLICY = ("redraft.core.policy:Policy", "policy")
CHECKS = ("redraft.checks.spec:CheckSpec", "checks")
TERMS = ("redraft.batches.options:Terms", "terms")
STANDING_OPTIONS = ("redraft.batches.options:StandingOptions", "terms")
BATCH_OPTIONS = ("redraft.batches.options:BatchOptions", "terms")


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


def comma_separated(
    ctx: click.Context, parameter: click.Parameter, given: tuple[str, ...]
) -> list[str]:
    """The callback of an option that may be repeated, or have several names with commas."""
    return [name.strip() for each in given for name in each.split(",")]


def together(*decorators: Callable[[Any], Any]) -> Callable[[F], F]:
    """Several decorators as one."""

    def apply(command: F) -> F:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return apply


def collected(group: str) -> dict[str, Any]:
    """The flags of one group that were given."""
    flags: dict[str, Any] = click.get_current_context().meta.setdefault(group, {})
    return flags


def collector(group: str) -> Callable[..., None]:
    """The callback of an option that goes into `collected(group)`."""

    def collect(ctx: click.Context, parameter: click.Parameter, value: Any) -> None:
        if parameter.metavar == LIST:
            value = tuple(item for given in value for item in as_list(given))
        if value is not None and value != ():
            ctx.meta.setdefault(group, {})[parameter.name] = value

    return collect


def flag(group: str, *names: str, **options: Any) -> Callable[[F], F]:
    """An option that goes into `collected(group)`, not into the command's arguments."""
    return click.option(*names, expose_value=False, callback=collector(group), **options)


as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
out = click.option(
    "--out",
    type=click.Path(path_type=Path),
    default="results.jsonl",
    show_default=True,
    help="Where the results go: a .jsonl, .csv, .tsv, .xlsx or .parquet file.",
)
redis = together(
    flag("settings", "--redis-url", metavar="URL", help="Default: REDRAFT_REDIS_URL, or embedded."),
    flag(
        "settings",
        "--database-url",
        metavar="URL",
        help="Default: REDRAFT_DATABASE_URL, or SQLite.",
    ),
    flag("settings", "--namespace", metavar="NAME", help="Keeps deployments apart in one Redis."),
)
json_and_redis = together(as_json, redis)
app = flag("settings", "--app", metavar="MODULE:ATTR", help="Your App. Default: REDRAFT_APP.")
models = together(
    flag(
        "settings",
        "--model",
        metavar="NAME",
        help="The model, such as openai:gpt-4o-mini or local:FOLDER. Default: REDRAFT_MODEL.",
    ),
    flag("settings", "--judge-model", metavar="NAME", help="The scorers' model. Default: --model."),
    flag("settings", "--base-url", metavar="URL", help="An OpenAI-compatible server."),
    flag(
        "settings",
        "--max-output-tokens",
        type=int,
        metavar="N",
        help="The output limit of each call, thinking included.  [default: 2048, raised if need be]",
    ),
)
local_worker = together(
    click.option(
        "--concurrency",
        type=click.IntRange(1),
        help="Rows at once.  [default: 16 at first, then as many as the model takes]",
    ),
    click.option(
        "--log-level",
        type=LEVELS,
        default="error",
        show_default=True,
        help="At warning, the job's tracebacks.",
    ),
)
policy = flag("policy", "--policy", type=Json(), help="Any other fields of the policy.")
fleet_model = flag(
    "policy", "--model", multiple=True, metavar="NAME", help="Repeat it for a ladder."
)
reading = together(
    flag("file", "--sheet", help="The sheet of an .xlsx file."),
    flag("file", "--delimiter", help="The delimiter of a CSV file, if it cannot be told."),
    flag(
        "file",
        "--encoding",
        help="The encoding of a text file, such as cp1250.  [default: detected]",
    ),
)
image = flag(
    "images",
    "--image",
    multiple=True,
    metavar="COLUMN",
    help="A column with an image's path or URL, to send with the prompt.",
)
rows = together(
    click.option(
        "--job",
        default="generate",
        show_default=True,
        help="The job to run on each row: a name, or a job file such as listing.toml.",
    ),
    flag(
        "file",
        "--prompt",
        metavar="TEMPLATE",
        help="The prompt for each row, such as 'Describe {name}', or @FILE.",
    ),
    reading,
)


def settings_flags() -> dict[str, Any]:
    """The settings that flags give, those of a supervising command included."""
    inherited: dict[str, Any] = json.loads(os.environ.get(INHERITED_FLAGS, "{}"))
    return inherited | collected("settings")


def policy_overrides() -> dict[str, Any]:
    """The fields of the policy that the flags set."""
    from redraft.core.policy import check_overrides

    flags = dict(collected("policy"))
    others = check_overrides(flags.pop("policy", None))
    if "model" in flags:
        if "models" in flags:
            raise click.UsageError("Give the models with --models or with --model, not with both.")
        flags["models"] = flags.pop("model")
    if "backoff" in flags:
        flags["backoff"] = others.get("backoff", {}) | {"initial": flags["backoff"]}
    return check_overrides(others | flags)
