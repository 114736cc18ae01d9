"""Makes a comparison's candidates out of jobs and models, and gives the rows to submit."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from redraft.core.errors import InvalidInput
from redraft.core.fleet import is_job_file
from redraft.core.ids import digest
from redraft.core.policy import check_overrides
from redraft.core.stages import CANDIDATE
from redraft.core.validation import Frozen, clip
from redraft.files.rows import Table
from redraft.jobs.job_file import JobFile, Stage, read_job_file
from redraft.jobs.requests import AnyJob, name_of, queue_of
from redraft.pipelines.definition import MOST_STAGES


class Candidate(Frozen):
    """One pairing of a job and a model."""

    stage: str
    label: str
    job: str
    """As it was given: a name, or the path of a job file."""
    prompt: str | None = None
    """There if it was given beside the job."""
    model: str | None = None
    """None if it is left to the job."""


class Setup(Frozen):
    """What a comparison compares. Its batch stores it."""

    candidates: tuple[Candidate, ...]
    gold: str | None = None
    has_other_checks: bool = False


class Entry(NamedTuple):
    """A job as it was given, with what a job file and a command's flags say of it."""

    job: str
    file: JobFile
    prompt: str | None = None


def rows_to_compare(
    entries: Sequence[Entry],
    rows: Any,
    models: Sequence[str] | str = (),
    gold: str | None = None,
    **reading: Any,
) -> Table:
    """The rows, with a stage for each pairing. Its name is the same whenever the same are compared."""
    models = [models] if isinstance(models, str) else [*dict.fromkeys(models)]
    check_overrides({"models": models})
    pairings = [*_pairings(entries, models)]
    if not 2 <= len(pairings) <= MOST_STAGES:
        raise InvalidInput(
            f"A comparison needs from 2 to {MOST_STAGES} pairings of a job or prompt and a model, "
            f"and this has {len(pairings)}."
        )
    if isinstance(rows, Table | Mapping | bytes) or not isinstance(rows, Iterable | os.PathLike):
        raise InvalidInput("Give the rows to compare as a file's path, a frame or a list of dicts.")
    candidates, stages = zip(*pairings, strict=True)
    table = JobFile(stages=stages).rows([*rows] if isinstance(rows, Iterator) else rows, **reading)
    table.comparison = Setup(
        candidates=candidates,
        gold=gold or None,
        has_other_checks=any(each.file.checks != entries[0].file.checks for each in entries),
    )
    contents = "" if table.name else [digest(repr(row.input), 8) for row in table]
    mark = digest(repr([stages, gold, contents]), 3)
    labels = clip(" vs ".join(each.label for each in candidates), 80)
    table.name = f"{table.name or 'rows'} ({labels.replace('/', ':')}, {mark})"
    return table


def submit_of(
    jobs: Sequence[AnyJob] | AnyJob,
    rows: Any,
    models: Sequence[str],
    gold: str | None,
    options: Mapping[str, Any],
) -> tuple[Table, dict[str, Any]]:
    """The rows and the options to submit, from the arguments of `compare` in Python."""
    if options.get("dry_run"):
        raise InvalidInput("For a dry run of a comparison, use the command `redraft compare`.")
    given = [*jobs] if isinstance(jobs, Sequence) and not isinstance(jobs, str) else [jobs]
    entries, queues = [], set()
    for job in given:
        if is_job_file(job):
            entries.append(Entry(str(job), read_job_file(str(job))))
            queues.add(queue_of("generate", options.get("queue")))
        else:
            entries.append(Entry(name_of(job), JobFile()))
            queues.add(queue_of(job, options.get("queue")))
    if len(queues) > 1:
        raise InvalidInput("The jobs have different queues. Name the queue to compare them on.")
    policy = check_overrides(options.get("policy"))
    table = rows_to_compare(entries, rows, models or policy.pop("models", ()), gold)
    name = options.get("name") or table.name
    if options.get("tenant") and not options.get("name"):
        name += f" for {options['tenant']}"
    return table, {**options, "name": name, "policy": policy, "queue": queues.pop()}


def _pairings(entries: Sequence[Entry], models: Sequence[str]) -> Iterator[tuple[Candidate, Stage]]:
    number = 0
    each_model: Sequence[str | None] = models or (None,)
    for (job, file, prompt), called in zip(entries, _labels(entries), strict=True):
        if file.stages:
            raise InvalidInput(f"{job} is a pipeline. Compare the job files of one of its stages.")
        for model in each_model:
            number += 1
            parts = [called] if len(entries) > 1 else []
            if model and len(models) > 1:
                parts.append(model)
            label = " with ".join(parts)
            name = f"{CANDIDATE}{number}-" + re.sub(r"\W+", "-", label.replace(".toml", ""))[:40]
            # A fallback's drafts would count for the model that was down.
            own = {"models": [model], "fallback": []} if model else {}
            stage = Stage(
                name=name,
                job="generate" if is_job_file(job) else job,
                job_file=file.path,
                prompt=file.prompt,
                fields=file.defaults,
                policy={**file.policy, **own},
            )
            yield Candidate(stage=name, label=label, job=job, prompt=prompt, model=model), stage


def _labels(entries: Sequence[Entry]) -> list[str]:
    jobs = [*dict.fromkeys(each.job for each in entries)]
    prompts = [*dict.fromkeys(each.prompt for each in entries)]
    if len({(each.job, each.prompt) for each in entries}) < len(entries):
        raise InvalidInput("The same job or prompt is given twice.")
    is_told_by_name = len({*map(os.path.basename, jobs)}) == len(jobs)
    labels = []
    for job, _, prompt in entries:
        parts = []
        if len(jobs) > 1:
            parts.append(os.path.basename(job) if is_told_by_name else job)
        if len(prompts) > 1:
            parts.append(f"prompt {prompts.index(prompt) + 1}")
        labels.append(", ".join(parts))
    return labels
