"""`redraft tenant`: one tenant's usage, budget and purge."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import click

from redraft.cli import loading, options
from redraft.cli.output.terminal import say_either, say_facts, say_json
from redraft.core.text import counted
from redraft.reports.formatting import cost_of, money

if TYPE_CHECKING:
    from redraft.limits.tenants import TenantStatus


@click.group()
def tenant() -> None:
    """See, cap or delete a tenant."""


@tenant.command()
@click.argument("name")
@options.json_and_redis
def status(name: str, as_json: bool) -> None:
    """Show a tenant's sessions, usage and budget."""
    _say_status(loading.connect().tenant(name).status(), as_json)


@tenant.command()
@click.argument("name")
@click.option("--tokens", type=int, help="The most tokens in each period.")
@click.option("--cost", type=float, help="The most dollars in each period.")
@click.option("--period", help="day, month, or a duration.  [default: as it was, or month]")
@click.option("--none", is_flag=True, help="Lift the cap.")
@options.json_and_redis
def budget(name: str, period: str | None, none: bool, as_json: bool, **caps: Any) -> None:
    """Replace a tenant's budget."""
    if none == any(cap is not None for cap in caps.values()):
        raise click.UsageError("Give --tokens, --cost or both, or else --none.")
    span: Any = period if period in (None, "day", "month") else options.Duration()(period)
    _say_status(loading.connect().tenant(name).set_budget(period=span, **caps), as_json)


@tenant.command()
@click.argument("name")
@click.option("--force", is_flag=True, help="Open sessions too.")
@options.json_and_redis
def purge(name: str, force: bool, as_json: bool) -> None:
    """Delete a tenant's sessions. Its usage and its budget stay."""
    purged = loading.connect().tenant(name).purge(force=force)
    said = f"Purged the tenant {name}, with {counted(purged, 'session')}."
    say_either(as_json, {"purged": purged}, said)


def _say_status(status: TenantStatus, as_json: bool) -> None:
    if as_json:
        say_json(status)
        return
    open = "".join(f", {count:,} {name}" for name, count in status.open.items() if count)
    usage, caps = status.usage, status.budget
    lines = {
        "sessions": f"{status.sessions:,}{open}",
        "calls": f"{usage.calls:,}",
        "tokens": f"{usage.tokens:,}",
        "cost": cost_of(usage),
    }
    if caps and caps.tokens:
        lines["token budget"] = f"{status.spent_tokens:,} of {caps.tokens:,}"
    if caps and caps.cost:
        lines["money budget"] = f"{money(status.spent_cost)} of {money(caps.cost)}"
    if status.renews_at:
        lines["renews"] = f"{status.renews_at.astimezone():%Y-%m-%d %H:%M:%S}"
    say_facts(lines, width=14)


COMMANDS = [tenant]
