"""Writes the tables of docs/reference.md that come from the code."""

import re
from collections.abc import Callable, Iterator
from pathlib import Path

import click
from fastapi.routing import APIRoute
from pydantic import BaseModel
from pydantic.fields import FieldInfo

from redraft import Policy, Settings
from redraft.batches.options import BatchOptions, StandingOptions, Terms
from redraft.checks.spec import CheckSpec
from redraft.cli.main import cli
from redraft.cli.model_flags import flags_of
from redraft.web.access import ROLE_OF
from redraft.web.api import batches, history, sessions, tenants, users

Rows = Iterator[tuple[str, ...]]

PAGE = Path(__file__).parents[1] / "docs/reference.md"
OF_EVERY_COMMAND = {"--redis-url", "--database-url", "--namespace"}
GROUPS: dict[str, type[BaseModel]] = {
    "the [checks](#checks)": CheckSpec,
    "the [policy's](#policy)": Policy,
    "the [batch options](#batch-options)": BatchOptions,
    "a schedule's [batch options](#batch-options)": StandingOptions,
}


def commands(group: click.Group = cli, path: str = "") -> Rows:
    for name, command in group.commands.items():
        if isinstance(command, click.Group):
            yield from commands(command, f"{path}{name} ")
        elif not command.hidden:
            words = [f"{path}{name}"]
            for each in command.params:
                if isinstance(each, click.Argument):
                    word = each.human_readable_name
                    words.append(word if each.required else f"[{word}]")
            yield f"`{' '.join(words)}`", command.get_short_help_str(200), flags_in_words(command)


def flags_in_words(command: click.Command) -> str:
    options = [each for each in command.params if isinstance(each, click.Option)]
    flags = [each.opts[0] for each in options if each.opts[0] not in OF_EVERY_COMMAND]
    groups = []
    for title, model in GROUPS.items():
        group = {each.opts[0] for each in flags_of(model, "")}
        if group <= {*flags}:
            flags = [each for each in flags if each not in group]
            groups.append(title)
    return ", ".join([*(f"`{each}`" for each in flags), *groups])


def checks() -> Rows:
    for name, field in CheckSpec.model_fields.items():
        if field.description:
            yield f"`{name}`", f"`--{name.replace('_', '-')}`", field.description


def batch_options() -> Rows:
    uses: dict[str, type[BaseModel]] = {
        "schedules": StandingOptions,
        "`resume` and `reprocess`": Terms,
    }
    for name, field in BatchOptions.model_fields.items():
        also = ", ".join(use for use, model in uses.items() if name in model.model_fields)
        yield f"`{name}`", default_of(field), field.description or "", also


def routes() -> Rows:
    for api in (sessions, batches, tenants, history, users):
        for route in api.router.routes:
            assert isinstance(route, APIRoute)
            assert route.methods
            summary = " ".join(route.description.partition("\n\n")[0].split())
            yield f"`{min(route.methods)} /v1{route.path}`", ROLE_OF[route.endpoint], summary


def settings() -> Rows:
    for name, field in Settings.model_fields.items():
        yield f"`REDRAFT_{name.upper()}`", default_of(field), field.description or ""


def default_of(field: FieldInfo) -> str:
    default = field.get_default(call_default_factory=True)
    return "none" if default in (None, (), {}) else f"`{default}`"


TABLES: dict[tuple[str, ...], Callable[[], Rows]] = {
    ("Command", "What it does", "Its own flags"): commands,
    ("Check", "Flag", "Meaning"): checks,
    ("Option", "Default", "Meaning", "Also for"): batch_options,
    ("Route", "Role", "What it does"): routes,
    ("Variable", "Default", "Meaning"): settings,
}


def updated(page: str) -> str:
    """The page with each table as the code has it now. A table is found by its header."""
    for columns, rows in TABLES.items():
        header = f"| {' | '.join(columns)} |\n{'|---' * len(columns)}|\n"
        before, after = page.split(header)
        table = "".join(f"| {' | '.join(row)} |\n" for row in rows())
        page = before + header + table + re.sub(r"\A(\|.*\n)*", "", after)
    return page


if __name__ == "__main__":
    PAGE.write_text(updated(PAGE.read_text()))
