"""The classes of commands with a long `--help`, which they sort into sections."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cached_property
from pkgutil import resolve_name
from typing import Any

import click

_COMMANDS = {
    "Run a file": "run compare batch schedule doctor",
    "Review drafts": "inbox show approve retry reject answer undo",
    "Run a fleet": "worker serve user flower health",
    "Keep the record": "history spend backup restore migrate",
    "Single sessions": "submit ls cancel retry-failed redeliver purge plan tenant graph",
}
_OPTIONS = {
    "Common options": "--job --prompt --file --cron --timezone --model --out --budget-cost "
    "--gold --sample --dry-run --review-below",
    "Checks": "--tell-checks",
    "Attempts": "--learn --examples --max-attempts --threshold --feedback --backoff --auto-retry --keep-drafts "
    "--keep-calls --policy",
    "Models": "--base-url --judge-model --models --ladder --fallback --max-output-tokens",
    "Spending": "--delivery --budget-tokens --renew-budget --max-cost-per-pass --deadline --breaker",
    "Reading the file": "--key --sheet --delimiter --encoding --image",
    "Running it again": "--name --append --allow-shrink --recheck --fresh --no-resume",
}


class Commands(click.Group):
    """The top command, which lists the others by task."""

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        """Write each command's first sentence, in sections."""
        shown = (each for each in self.commands.values() if not each.hidden)
        rows = {str(each.name): (str(each.name), each.get_short_help_str(200)) for each in shown}
        _write(formatter, rows, _COMMANDS, "Other commands")


class ManyOptions(click.Command):
    """A command with flags that come from `models`, and too many for one list."""

    def __init__(self, *arguments: Any, models: Sequence[tuple[str, str]], **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._own = vars(self).pop("params")
        self._models = models

    @cached_property
    def params(self) -> list[click.Parameter]:  # type: ignore[override]
        """Made when the command is used, so that `redraft --help` need not import pydantic."""
        return [*self._own, *(flag for flags in self._generated.values() for flag in flags)]

    @cached_property
    def _generated(self) -> dict[str, list[click.Option]]:
        from redraft.cli.model_flags import flags_of

        return {group: flags_of(resolve_name(model), group) for model, group in self._models}

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        """Write the options in sections."""
        options = (each for each in self.get_params(ctx) if isinstance(each, click.Option))
        rows = {each.opts[0]: row for each in options if (row := each.get_help_record(ctx))}
        checks = [flag.opts[0] for flag in self._generated.get("checks", ())]
        sections = _OPTIONS | {"Checks": " ".join([*checks, _OPTIONS["Checks"]])}
        _write(formatter, rows, sections, "Other options")


def _write(
    formatter: click.HelpFormatter,
    rows: dict[str, tuple[str, str]],
    sections: Mapping[str, str],
    others: str,
) -> None:
    for title, names in [*sections.items(), (others, " ".join(rows))]:
        if section := [rows.pop(name) for name in names.split() if name in rows]:
            with formatter.section(title):
                formatter.write_dl(section)
