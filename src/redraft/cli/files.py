"""From a command's flags to the rows of a file, checked before anything is spent."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from redraft.cli import options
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
        flags["prompt"] = options.text_or_file(flags["prompt"])
    return flags


def job_given(job: str, policy: Mapping[str, Any] | None = None) -> tuple[str, JobFile]:
    """The name of the job that --job means, and what a job file and the flags say of it together.

    `policy` takes the place of the flags' own.
    """
    from redraft.core.fleet import is_job_file
    from redraft.jobs.job_file import JobFile, read_job_file

    name, file = job, JobFile()
    if is_job_file(job):
        name, file = "generate", read_job_file(job)
    images = options.collected("images").get("image", ())
    policy = options.policy_overrides() if policy is None else policy
    return name, file.under(reading().get("prompt"), checks(), policy, images)


def rows_of(file: str, name: str, job: Job[Any, Any] | None, given: JobFile) -> Table:
    """The file's rows, with the given prompt and checks. Flags that the job ignores are refused."""
    from redraft.jobs.inputs import ignored_fields, required_fields

    filled = [*given.defaults]
    if given.prompt is not None:
        filled.append("prompt")
    if job and (ignored := ignored_fields(job.input_type, filled)):
        flags = ", ".join(f"--{field.replace('_', '-')}" for field in ignored)
        flags = flags.replace("--prompt-images", "--image")
        raise InvalidInput(
            f"The input of the job '{job.name}' has no field for {flags}. "
            "A job of your own sets its prompt and its checks in its code."
        )
    needed: set[str] = set()
    if job and not given.stages:
        needed = required_fields(job.input_type) - {*filled}
    reading = {name: each for name, each in options.collected("file").items() if name != "prompt"}
    if key := options.collected("terms").get("key"):
        needed.add(key)
    return given.rows(file, name, require=needed, **reading)


def check_models(settings: Settings, overrides: Mapping[str, Any]) -> None:
    """Refuse a model that cannot run under the policy and the flags."""
    import asyncio

    from redraft.llm.delivery import check_usable

    asyncio.run(check_usable(settings, overrides, "budget_cost" in options.collected("terms")))
