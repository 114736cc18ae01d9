"""`redraft compare`: several prompts or models on the same rows of a file."""

from __future__ import annotations

import shlex
from pathlib import Path
from typing import TYPE_CHECKING

import click

from redraft.cli import files, loading, options
from redraft.cli.commands import services
from redraft.cli.help import ManyOptions
from redraft.cli.output.terminal import say, say_fact, say_json

if TYPE_CHECKING:
    from redraft.compare.candidates import Candidate

_ONLY_FOR_COMPARING = (
    *("jobs", "prompts", "models", "gold", "sample", "out", "name", "as_json", "fresh", "recheck"),
    *("budget_cost", "budget_tokens", "renew_budget", "deadline"),
)


class _Compare(ManyOptions):
    """Keeps its arguments as they were typed, to make the winner's command of them."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        ctx.meta["typed"] = [*args]
        return super().parse_args(ctx, args)


@click.command(cls=_Compare, models=[options.POLICY, options.CHECKS, options.BATCH_OPTIONS])
@click.argument("file")
@click.option("--job", "jobs", multiple=True, help="A job file or a job's name. Repeat it.")
@click.option(
    "--prompt", "prompts", multiple=True, metavar="TEMPLATE", help="A prompt, or @FILE. Repeat it."
)
@click.option("--gold", metavar="COLUMN", help="A column of known answers, which no model sees.")
@click.option(
    "--out",
    type=click.Path(path_type=Path),
    help="Write the drafts side by side, to a .csv, .tsv, .xlsx or .jsonl file.",
)
@options.reading
@options.image
@options.local_worker
@options.models
@options.policy
@options.app
@options.json_and_redis
def compare(
    file: str,
    jobs: tuple[str, ...],
    prompts: tuple[str, ...],
    gold: str | None,
    out: Path | None,
    concurrency: int | None,
    log_level: str,
    as_json: bool,
) -> int:
    """Run several prompts or models on the same rows of FILE, and say which is best.

    Each --job or --prompt runs on each of --models, under one budget. --sample picks the same rows
    each time. What has been paid for is used again, here and by a later `redraft run`.

    Exits 0 if every candidate finished every row, 1 if not, 2 if it could not start.
    """
    standby = services.standby_worker()

    from redraft.cli.commands.running import LocalRun, check_models
    from redraft.cli.output.batch import say_why_paused
    from redraft.client.synchronous import Client
    from redraft.compare.api import FORMATS
    from redraft.compare.candidates import Entry, rows_to_compare
    from redraft.files.export import check_target
    from redraft.reports.formatting import cost_of

    app, terms, policy = loading.load_app(), options.collected("terms"), options.policy_overrides()
    entries = []
    for job in jobs or ["generate"]:
        name, given = files.job_given(job, policy={})
        loading.job_named(app, name)
        for prompt in prompts:
            entries.append(Entry(job, given.under(options.text_or_file(prompt), {}, {}), prompt))
        if not prompts:
            entries.append(Entry(job, given))
    require = [terms["key"]] if "key" in terms else []
    models = policy.pop("models", ())
    rows = rows_to_compare(entries, file, models, gold, require=require, **files.reading())
    if out:
        check_target(out, rows.path, FORMATS)
    check_models(app, [(each.job, each.under(policy).policy) for each in rows.stages])

    client = click.get_current_context().with_resource(Client(settings=app.settings))
    batch = client.batch_for("generate", rows, tenant=terms.get("tenant"))
    if "name" in terms:
        batch = client.batch(terms.pop("name"))
    local = LocalRun(app, concurrency, log_level, standby)
    ended = local.run(app.jobs["generate"], rows, batch, policy=policy, **terms)
    if not ended.has_begun:
        return 130 if ended.interrupted else 0
    comparison = ended.batch.comparison()
    status = comparison.batch
    if out:
        ended.batch.export(out)
    if as_json:
        say_json(comparison)
    else:
        spent = status.usage - ended.before if ended.before else status.usage
        say(f"{comparison if comparison.rows else comparison.findings[0]}\n")
        say_fact("this run", f"{spent.calls:,} calls, {spent.tokens:,} tokens, {cost_of(spent)}")
        if out:
            say_fact("side by side", out)
        if comparison.rows:
            say_fact("to run the leader", app.settings.redact(_command_for(comparison.leader)))
    if status.reason == "bad_model" and models:
        say_why_paused(status, f"check the names {', '.join(models)}, and compare again.")
    else:
        say_why_paused(status, "run the same command again.")
    if ended.interrupted:
        return 130
    if status.reason in ("bad_model", "no_price") and not status.usage.calls:
        return 2
    return int(comparison.rows < status.rows or any(each.failed for each in comparison.candidates))


def _command_for(leader: Candidate) -> str:
    """`redraft run` with the flags that were given here, except those that were about comparing."""
    ctx = click.get_current_context()
    flags = {name: each for each in ctx.command.params for name in each.opts}
    typed, kept = iter(ctx.meta["typed"]), []
    for word in typed:
        flag = flags.get(word.partition("=")[0]) if word.startswith("--") else None
        has_a_value = isinstance(flag, click.Option) and not flag.is_flag and "=" not in word
        words = [word, next(typed)] if has_a_value else [word]
        if flag is None or flag.name not in _ONLY_FOR_COMPARING:
            kept += words
    own = {"--job": leader.job, "--prompt": leader.prompt, "--models": leader.model}
    for name, value in own.items():
        if value is not None and (name, value) != ("--job", "generate"):
            kept += [name, value]
    return shlex.join(["redraft", "run", *kept])


COMMANDS = [compare]
