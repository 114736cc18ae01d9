"""`redraft user`: who may use the HTTP API and the console."""

from __future__ import annotations

from typing import Any

import click

from redraft.cli import loading, options
from redraft.cli.output.terminal import say, say_json, table


@click.group()
def user() -> None:
    """Add, list or remove the users of the console and the API."""


@user.command()
@click.argument("name")
@click.option(
    "--role",
    required=True,
    type=click.Choice(["viewer", "reviewer", "editor", "admin"], case_sensitive=False),
    help="Each may do all that those before it may.",
)
@click.option("--tenant", help="Let them see this tenant alone.")
@options.app
@options.redis
def add(name: str, role: Any, tenant: str | None) -> None:
    """Add a user, and print their token. It is shown only this once."""
    say(loading.connect().users.add(name, role, tenant=tenant))


@user.command()
@options.json_and_redis
def ls(as_json: bool) -> None:
    """List the users."""
    users = loading.connect().users.list()
    if as_json:
        say_json(users)
    elif users:
        table(["NAME", "ROLE", "TENANT"], [[e.name, e.role, e.tenant or ""] for e in users])
    else:
        say("No users.")


@user.command()
@click.argument("name")
@options.app
@options.redis
def remove(name: str) -> None:
    """Remove a user, which ends their sign-ins at once."""
    loading.connect().users.remove(name)
    say(f"Removed the user {name}.")


COMMANDS = [user]
