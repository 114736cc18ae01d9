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

F = TypeVar("F", bound=Callable[..., Any])
LEVELS = click.Choice(["debug", "info", "warning", "error"])
INHERITED_FLAGS = "_REDRAFT_FLAGS"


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


def flag(group: str, *names: str, **options: Any) -> Callable[[F], F]:
    """An option that goes into `collected(group)`, not into the command's arguments."""

    def collect(ctx: click.Context, parameter: click.Parameter, value: Any) -> None:
        if value is not None and value != ():
            ctx.meta.setdefault(group, {})[parameter.name] = value

    return click.option(*names, expose_value=False, callback=collect, **options)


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
    flag("settings", "--namespace", metavar="NAME", help="Keeps deployments apart in one Redis."),
)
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
policy = together(
    flag(
        "policy",
        "--models",
        "pool",
        multiple=True,
        metavar="NAMES",
        help="The models for attempt 1, 2 and so on, or the pool for --ladder learned. Comma-separated.",
    ),
    flag(
        "policy",
        "--ladder",
        type=click.Choice(["fixed", "learned"]),
        help="Try --models in their order, or learn which to try when.",
    ),
    flag(
        "policy",
        "--max-cost-per-pass",
        type=float,
        help="Give a row up when one more passed row would cost more US dollars than this.",
    ),
    flag(
        "policy",
        "--delivery",
        type=click.Choice(["now", "flex", "batch"]),
        help="flex and batch cost half. flex takes minutes, and batch up to a day for each round.",
    ),
    flag(
        "policy",
        "--threshold",
        type=float,
        help="The score from 0 to 1 that passes.  [default: 0.8]",
    ),
    flag("policy", "--max-attempts", type=int, help="The most drafts to try.  [default: 3]"),
    flag(
        "policy",
        "--backoff",
        type=Duration(),
        metavar="SECONDS",
        help="The first wait between attempts.  [default: 1]",
    ),
    flag(
        "policy",
        "--feedback",
        type=click.Choice(["hint", "chat", "none", "learned"]),
        help="How a retry is told what was wrong.  [default: hint]",
    ),
    flag(
        "policy",
        "--review-below",
        type=float,
        help="Send a row to the inbox if its best score ends under this.",
    ),
    flag(
        "policy",
        "--keep-drafts",
        flag_value=True,
        default=None,
        help="Keep every draft, not only the best.",
    ),
    flag(
        "policy",
        "--keep-calls/--no-keep-calls",
        default=None,
        help="Keep every request and reply, and every draft.",
    ),
    flag(
        "policy",
        "--auto-retry/--no-auto-retry",
        default=None,
        help="Turn it off to start each further attempt yourself.",
    ),
    flag(
        "policy",
        "--tell-checks/--no-tell-checks",
        default=None,
        help="State the checks in the first request. Turn it off if they are an answer key.",
    ),
    flag(
        "policy",
        "--fallback",
        multiple=True,
        metavar="NAMES",
        help="Models to call during an outage, in this order. Comma-separated.",
    ),
    flag("policy", "--policy", type=Json(), help="Any other fields of the policy."),
)
fleet_model = flag(
    "policy", "--model", "models", multiple=True, metavar="NAME", help="Repeat it for a ladder."
)
terms = together(
    flag("terms", "--budget-tokens", type=int, help="A hard cap on the batch's tokens."),
    flag("terms", "--budget-cost", type=float, help="A hard cap in US dollars."),
    flag(
        "terms",
        "--deadline",
        type=Deadline(),
        help="When to end the open rows, such as 6h or 2030-01-31T06:00.",
    ),
)
renew = flag(
    "terms",
    "--renew-budget",
    flag_value=True,
    default=None,
    help="Count the budget from zero again.",
)
rerun = together(
    flag(
        "terms",
        "--recheck",
        flag_value=True,
        default=None,
        help="Run every scorer again on the stored drafts.",
    ),
    flag(
        "terms",
        "--dry-run",
        flag_value=True,
        default=None,
        help="Say what would run and what it would cost, and stop.",
    ),
    flag(
        "terms",
        "--sample",
        type=int,
        metavar="N",
        help="Run N random rows, show them, and project the whole file. They count towards the full run.",
    ),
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
    "pictures",
    "--image",
    multiple=True,
    metavar="COLUMN",
    help="A column with a picture's path or URL, to send with the prompt.",
)
rows = together(
    click.option(
        "--job",
        default="generate",
        show_default=True,
        help="The job to run on each row: a name, or a job file such as listing.toml.",
    ),
    click.option(
        "--key", metavar="COLUMN", help="The column that identifies a row.  [default: id]"
    ),
    flag(
        "file",
        "--prompt",
        metavar="TEMPLATE",
        help="The prompt for each row, such as 'Describe {name}', or @FILE.",
    ),
    flag(
        "checks",
        "--contains",
        multiple=True,
        metavar="TERMS",
        help="Terms that must occur. Comma-separated; may use {column}.",
    ),
    flag(
        "checks",
        "--excludes",
        multiple=True,
        metavar="TERMS",
        help="Terms that must not occur. Comma-separated; may use {column}.",
    ),
    flag("checks", "--min-words", type=int, help="The fewest words."),
    flag("checks", "--max-words", type=int, help="The most words."),
    flag("checks", "--min-chars", type=int, help="The fewest characters."),
    flag("checks", "--max-chars", type=int, help="The most characters."),
    flag("checks", "--items", type=int, help="The draft must be a list of this many items."),
    flag(
        "checks",
        "--numbers-from",
        metavar="TEMPLATE",
        help="Each number in the draft must occur here, such as in '{specs}'.",
    ),
    flag(
        "checks",
        "--guards/--no-guards",
        default=None,
        help="Turn away refusals and recitals, and remove chatter.  [default: on for generate]",
    ),
    flag("checks", "--regex", help="A pattern that must match."),
    flag(
        "checks", "--json-schema", type=Json(), help="A schema that the draft must fit, or @FILE."
    ),
    flag("checks", "--rubric", help="What a judge model should look for."),
    flag("checks", "--requirements", help="What a judge model should hold the draft to."),
    flag(
        "terms",
        "--no-breaker",
        "breaker",
        flag_value=False,
        default=None,
        help="Go on even if the early rows mostly fail, or none passes.",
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
    for name in flags.keys() & {"pool", "fallback"}:
        flags[name] = [each.strip() for names in flags[name] for each in names.split(",")]
    if "pool" in flags:
        if "models" in flags:
            raise click.UsageError("Give the models with --models or with --model, not with both.")
        flags["models"] = flags.pop("pool")
    if "backoff" in flags:
        flags["backoff"] = others.get("backoff", {}) | {"initial": flags["backoff"]}
    return check_overrides(others | flags)
