"""`redraft doctor`: checks Redis, the database, the workers and the model, and says what to change."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Literal, NamedTuple

import click

from redraft.cli import loading, options
from redraft.cli.output.terminal import say, say_json
from redraft.core.errors import RedraftError

if TYPE_CHECKING:
    from redraft.client.asynchronous import AsyncClient
    from redraft.core.settings import Settings
    from redraft.llm.request import Models
    from redraft.reports.overview import Overview
    from redraft.reports.troubles import Trouble

_OLDEST_REDIS = (6, 2)
_MODEL_SECONDS = 30
_SHORT_REPLY = 16
_SHOWN_ERRORS = 10


class Finding(NamedTuple):
    """One line of the doctor's answer."""

    level: Literal["ok", "warn", "fail"]
    topic: str
    message: str


@click.command()
@click.option("--no-call", is_flag=True, help="Do not send the model a one-word test prompt.")
@options.as_json
@options.models
@options.app
@options.redis
def doctor(no_call: bool, as_json: bool) -> int:
    """Check Redis, the database, the workers and the model. Exits 1 if something must change."""
    import asyncio

    findings = asyncio.run(_examine(loading.load_settings(), call=not no_call))
    if as_json:
        say_json([finding._asdict() for finding in findings])
    else:
        for level, topic, message in findings:
            say(f"{level:<5}{topic:<13}{message}")
    return int(any(finding.level == "fail" for finding in findings))


async def _examine(settings: Settings, *, call: bool) -> list[Finding]:
    from redraft.client.asynchronous import AsyncClient

    client = AsyncClient(settings=settings)
    findings: list[Finding] = []
    try:
        findings += _redis(await client.server_info(), settings)
        database = await _database(client)
        findings.append(database)
        findings += _fleet(await client.overview())
        if database.level == "ok":
            findings += _deliveries(await client.troubles())
    except RedraftError as error:
        advice = " Check REDRAFT_REDIS_URL." if settings.redis_url and not findings else ""
        findings.append(Finding("fail", "redis", f"{error}{advice}"))
    finally:
        await client.close()
    for name in dict.fromkeys([settings.model, settings.judge_model or settings.model]):
        findings.append(await _model(settings, name, call=call))
    return [finding._replace(message=settings.redact(finding.message)) for finding in findings]


async def _database(client: AsyncClient) -> Finding:
    try:
        return Finding("ok", "database", f"{await client.database()} takes results.")
    except RedraftError as error:
        return Finding("fail", "database", str(error))


def _redis(facts: Mapping[str, str], settings: Settings) -> Iterator[Finding]:
    from redraft.batches.models import NO_DISK

    if missing := facts.get("missing_rights"):
        yield Finding(
            "fail", "rights", f"Its user lacks some. Grant them: ACL SETUSER NAME {missing}"
        )
    if "redis_version" not in facts:
        yield Finding(
            "warn",
            "redis",
            "It does not answer INFO, so submits are refused only once it is full. "
            "If it is the in-memory stand-in, install redis-server.",
        )
        return
    version = facts["redis_version"]
    if tuple(map(int, version.split(".")[:2])) < _OLDEST_REDIS:
        yield Finding("fail", "redis", f"Version {version} is too old. Upgrade to 6.2 or later.")
    elif facts.get("cluster_enabled") == "1":
        yield Finding(
            "fail", "redis", "Celery does not support Redis Cluster. Use one server, or Sentinel."
        )
    else:
        yield Finding(
            "ok", "redis", f"Version {version}" + ("." if settings.redis_url else ", embedded.")
        )
    if facts.get("aof_enabled") != "1":
        yield Finding("fail", "persistence", "A restart loses the latest work. Set: appendonly yes")
    elif facts.get("aof_last_write_status", "ok") != "ok":
        yield Finding("fail", "persistence", NO_DISK)
    elif facts.get("appendfsync") == "no":
        yield Finding("warn", "persistence", "A power cut can lose 30 s. Set: appendfsync always")
    else:
        yield Finding(
            "ok",
            "persistence",
            f"Append-only file on, appendfsync {facts.get('appendfsync', 'unknown')}.",
        )
    if (policy := facts.get("maxmemory_policy")) != "noeviction":
        yield Finding(
            "fail",
            "eviction",
            f"{policy} deletes open sessions. Set: maxmemory-policy noeviction",
        )
    else:
        yield Finding("ok", "eviction", "noeviction.")
    yield _memory(facts, settings)


def _memory(facts: Mapping[str, str], settings: Settings) -> Finding:
    used, limit = int(facts["used_memory"]), int(facts.get("maxmemory", 0))
    room = f"{used / 2**20:,.0f} MB used."
    if limit and used > limit * settings.memory_high_water:
        stopped = "no attempt starts" if used >= limit else "submits are refused"
        return Finding("fail", "memory", f"{used / limit:.0%} used, so {stopped}. Raise maxmemory.")
    if not limit and settings.redis_url:
        advice = "With no limit, submits cannot be refused before memory runs out. Set maxmemory."
        return Finding("warn", "memory", f"{room} {advice}")
    return Finding("ok", "memory", room)


def _fleet(overview: Overview) -> Iterator[Finding]:
    from redraft.core.fleet import job_names, lack_of_workers

    if overview.workers:
        jobs = job_names(job for each in overview.workers for job in each.jobs)
        yield Finding("ok", "workers", f"{len(overview.workers)} alive, for: {jobs}.")
    else:
        yield Finding("warn", "workers", "None is alive. Start one: redraft worker")
    for subject, problem in list(overview.pump_errors.items())[:_SHOWN_ERRORS]:
        yield Finding(
            "fail",
            "pump",
            f"The {subject} is due but cannot move on: {problem}. "
            "Workers try again every 5 s. Look for a key that something else has overwritten.",
        )
    for queue in overview.queues:
        if queue.depth and (lack := lack_of_workers(queue.name, overview.workers)):
            yield Finding("fail", "queues", f"{queue.depth:,} wait in '{queue.name}'. {lack}")


def _deliveries(troubles: list[Trouble]) -> Iterator[Finding]:
    for each in troubles:
        if each.delivery:
            advice = f"{each.next_step} Run: {each.command}"
            yield Finding("fail", "deliveries", f"{each.what} {each.detail or ''} {advice}")


async def _model(settings: Settings, name: str | None, *, call: bool) -> Finding:
    from redraft.llm.request import LOCAL, NO_MODEL, Request

    if name is None:
        return Finding("warn", "model", NO_MODEL)
    from redraft.llm.errors import classify_error
    from redraft.llm.gateway import Gateway
    from redraft.llm.prices import Prices

    gateway, finding = Gateway(settings), Finding("ok", "model", f"{name} is set up.")
    try:
        await gateway.load(Request(name, [], 1, _MODEL_SECONDS))
        if call and not name.startswith(LOCAL):
            finding = await _answer(gateway, settings, name)
    except Exception as error:
        known = classify_error(error)
        message = str(known.interruption if known else error)
        if not (known and known.cause in ("rate_limit", "quota")):
            message += " Check REDRAFT_MODEL, REDRAFT_BASE_URL and the key."
        return Finding("fail", "model", message)
    finally:
        await gateway.close()
    priced = await Prices(settings).bound(name, 1) is not None
    note = "" if priced else " It has no price, so no cost is shown: set REDRAFT_PRICES."
    return finding._replace(message=finding.message + note)


async def _answer(models: Models, settings: Settings, name: str) -> Finding:
    """Ask for one word, within the output limit that real calls would have."""
    from redraft.llm.output_limits import thinking_used_it_up, too_low
    from redraft.llm.replies import outcome_of
    from redraft.llm.request import Message, Request

    limit = settings.max_output_tokens
    request = Request(name, [Message("user", "Say OK.")], min(limit, _SHORT_REPLY), _MODEL_SECONDS)
    reply = await models.complete(request)
    outcome = outcome_of(reply, request)
    thinks = thinking_used_it_up(reply, outcome)
    if thinks and limit > request.max_tokens:
        request = replace(request, max_tokens=limit, timeout=4 * _MODEL_SECONDS)
        reply = await models.complete(request)
        outcome = outcome_of(reply, request)
    if thinking_used_it_up(reply, outcome):
        if settings.fixes_output_limit:
            return Finding("fail", "model", too_low(name, limit))
        return Finding(
            "warn",
            "model",
            f"{too_low(name, limit)} Until then, workers pay for a few such calls and raise it themselves.",
        )
    if not outcome.text:
        return Finding(
            "fail", "model", f"{name} gave no text ({outcome.flaw}). Look at the server's log."
        )
    message = f"{name} answers."
    if thinks or reply.reasoned:
        message += " It thinks first, which counts towards --max-output-tokens."
    return Finding("ok", "model", message)


COMMANDS = [doctor]
