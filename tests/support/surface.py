"""Lists the public surface: `python -m tests.support.surface`."""

import dataclasses
import enum
import importlib
import inspect
import pkgutil
import re
from functools import cache
from pathlib import Path

import click
from pydantic import BaseModel

import redraft
import redraft.testing
from redraft.cli.main import cli
from redraft.web.server import create_server

# Not exported, but reached through what is.
_RETURNED = """AsyncSchedules Schedules ScheduleStatus Schedule EventLog Report AttemptRow WhatIf Budget
Frame Interaction Overview Plan PlanStep PlanView Question Submitted Applied Audit InboxCounts
LadderReport Projection Trouble""".split()  # noqa: SIM905
_FOR_THE_PASS = {
    "Job": {
        "posts",
        "input_type",
        "makes_checks",
        "note_edits",
        "plain_input",
        "spec",
        "scoring_for",
        "is_built_in",
        "draft_schema",
        "text_as_draft",
        "typed_draft",
        "typed_input",
        "typed_result",
    },
    "Plan": {
        "moved",
        "of",
        "onward",
        "planned",
        "recorded",
        "scored",
        "skipping",
        "stretch",
        *("having_seen", "looked_at_again", "looks", "unapplied", "with_step"),
    },
    "PlanStep": {"cleared", "set_aside", "used"},
    "Attempt": {"assessment"},
    "Policy": {"bar", "merged", "model"},
    "Checks": {"rules", "scorers", "tidy", "tidying"},
    "Settings": {"fixes_output_limit", "redact"},
    "Schedule": {"batch_options", "out_at", "tick_after"},
}
_BUILT_BY_USERS = {
    "App",
    "AsyncClient",
    "Client",
    "Harness",
    "Job",
    "Message",
    "RetryLater",
    "Score",
}


def _arguments(name, function):
    yield name
    for position, each in enumerate(
        p for p in inspect.signature(function).parameters.values() if p.name != "self"
    ):
        place = (
            f"{position}:"
            if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)
            else ""
        )
        yield f"{name}({place}{each.name})"


def _members(kind):
    name = kind.__name__
    yield from _arguments(name, kind) if name in _BUILT_BY_USERS else [name]
    if issubclass(kind, enum.Enum):
        members = dict.fromkeys(member.value for member in kind)
    else:
        fields = kind.model_fields if issubclass(kind, BaseModel) else ()
        fields = (
            [field.name for field in dataclasses.fields(kind)]
            if dataclasses.is_dataclass(kind)
            else fields
        )
        members = dict.fromkeys(fields)
        for base in kind.__mro__[::-1]:
            if base is kind or base.__name__ == "AsyncPeople":
                members |= vars(base)
    for member, value in members.items():
        if not member.startswith(("_", "model_config")) and member not in _FOR_THE_PASS.get(
            name, ()
        ):
            yield from (
                _arguments(f"{name}.{member}", value)
                if inspect.isfunction(value)
                else [f"{name}.{member}"]
            )


def _commands(command, path):
    yield path
    yield from (
        f"{path} {flag}" for each in command.params for flag in [*each.opts, *each.secondary_opts]
    )
    for name, child in command.commands.items() if isinstance(command, click.Group) else ():
        if not child.hidden:
            yield from _commands(child, f"{path} {name}")


def _routes():
    schema = create_server(redraft.Settings(redis_url="redis://unused")).openapi()
    for path, methods in schema["paths"].items():
        for method, operation in methods.items():
            yield (route := f"{method.upper()} {path}")
            yield from (
                f"{route} {each['in']}:{each['name']}" for each in operation.get("parameters", ())
            )
            for name, body in schema["components"]["schemas"].items():
                if f"/{name}'" in str(operation.get("requestBody")):
                    yield from (f"{route} body:{field}" for field in body["properties"])


def _returned():
    """Finds those classes by name, wherever they are defined."""
    found = {}
    for module in pkgutil.walk_packages(redraft.__path__, "redraft."):
        source = Path(module.module_finder.find_spec(module.name).origin).read_text()
        for name in {*re.findall(r"(?m)^class (\w+)", source)} & {*_RETURNED}:
            if not module.name.startswith(("redraft.web", "redraft.storage")):
                assert name not in found, f"Two classes are named {name}."
                found[name] = getattr(importlib.import_module(module.name), name)
    return [found[name] for name in _RETURNED]


@cache
def surface():
    exported = [
        getattr(module, name) for module in (redraft, redraft.testing) for name in module.__all__
    ]
    lines = {*_commands(cli, "redraft"), *_routes()}
    for each in [*exported, *_returned()]:
        lines.update(_members(each) if inspect.isclass(each) else _arguments(each.__name__, each))
    return sorted(lines)


if __name__ == "__main__":
    print("\n".join(surface()))
