"""From a command's flags to the rows of a file, checked before anything is spent."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from redraft.cli import options, options as values
from redraft.core.errors import InvalidInput

if TYPE_CHECKING:
    from redraft.core.settings import Settings
    from redraft.files.rows import Table
    from redraft.jobs.job import Job
    from redraft.jobs.job_file import JobFile


def checks() -> dict[str, Any]:
    """The checks that the flags give for every row."""
    from redraft.checks.spec import valid_checks

    return valid_checks(options.collected("checks"))


def reading() -> dict[str, Any]:
    """The flags that say how to read the file, as arguments of `read_rows`."""
    flags = dict(options.collected("file"))
    if "prompt" in flags:
        flags["prompt"] = values.text_or_file(flags["prompt"])
    return flags


def job_given(job: str, policy: Mapping[str, Any] | None = None) -> tuple[str, JobFile]:
    """The name of the job that --job means, and what a job file and the flags say of it together.

    `policy` takes the place of the flags' own.
    """
    from redraft.core.fleet import is_job_file
    from redraft.jobs.job_file import JobFile, read_job_file

    name, file = ("generate", read_job_file(job)) if is_job_file(job) else (job, JobFile())
    images = options.collected("images").get("image", ())
    policy = options.policy_overrides() if policy is None else policy
    return name, file.under(reading().get("prompt"), checks(), policy, images)


def rows_of(file: str, name: str, job: Job[Any, Any] | None, given: JobFile) -> Table:
    """The file's rows, with the given prompt and checks. Flags that the job ignores are refused."""
    from redraft.jobs.inputs import ignored_fields, required_fields

    filled = [*given.defaults, *(["prompt"] if given.prompt is not None else [])]
    if job and (ignored := ignored_fields(job.input_type, filled)):
        flags = ", ".join(f"--{field.replace('_', '-')}" for field in ignored)
        flags = flags.replace("--prompt-images", "--image")
        raise InvalidInput(
            f"The input of the job '{job.name}' has no field for {flags}. "
            "A job of your own sets its prompt and its checks in its code."
        )
    needed = (required_fields(job.input_type) if job and not given.stages else set()) - {*filled}
    reading = {name: each for name, each in options.collected("file").items() if name != "prompt"}
    if key := options.collected("terms").get("key"):
        needed.add(key)
    return given.rows(file, name, require=needed, **reading)


def policies_of(job: str, given: JobFile) -> list[tuple[str, Mapping[str, Any]]]:
    """The job with the policy that is given for it or, for a pipeline, those of each stage."""
    stages = [(each.job, each.under(given.policy).policy) for each in given.stages]
    return [*stages] or [(job, given.policy)]


def check_models(settings: Settings, overrides: Mapping[str, Any]) -> None:
    """Refuse a model that lacks the delivery, or the price that a budget or a ladder needs."""
    import asyncio

    from redraft.llm.delivery import refusal
    from redraft.llm.prices import BUDGETING, WEIGHING, Prices, no_price

    models = overrides.get("models") or [settings.model]
    needed = {}
    for model in filter(None, models if (delivery := overrides.get("delivery")) else ()):
        if why := asyncio.run(refusal(settings, Prices(settings), model, str(delivery))):
            raise InvalidInput(why)
    if overrides.get("max_cost_per_pass") or (overrides.get("ladder") == "learned" and models[1:]):
        needed = dict.fromkeys(models, WEIGHING)
    if "budget_cost" in options.collected("terms") or overrides.get("max_cost"):
        called = [*models, settings.judge_model, *overrides.get("fallback", ())]
        needed |= dict.fromkeys(called, BUDGETING)
    for model, what in needed.items():
        if model and asyncio.run(Prices(settings).bound(model, 1)) is None:
            raise InvalidInput(no_price(model, what))
