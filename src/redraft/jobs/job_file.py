"""A job file: the prompt, checks and policy of a `generate` job, or stages of them, in TOML and with no Python."""

from __future__ import annotations

import difflib
import os
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from os import PathLike
from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field

from redraft.checks.spec import TERMS, CheckSpec, as_row_fields, valid_checks
from redraft.core.errors import InvalidInput
from redraft.core.fleet import INTERNAL_JOB, is_job_file
from redraft.core.images import PROMPT_IMAGES
from redraft.core.policy import Overrides, Policy, check_overrides, overlaid
from redraft.core.validation import Frozen, check_name
from redraft.files.decoding import read_toml
from redraft.files.frames import FrameTable
from redraft.files.read import SentFile, read_rows
from redraft.files.rows import Row, Table
from redraft.files.templates import Defaults

_TEXTS = ("prompt", "system")
_IMAGE_KEYS = ("image", "images")
_OF_A_STAGE = ("job", "each", "input", "model")
_STAGE_NAME = re.compile(r"[^\W\d_][\w-]{0,39}")


class Stage(Frozen):
    """One stage of a pipeline, with the keys of any job file that it names."""

    name: str
    job: str = "generate"
    job_file: str | None = None
    prompt: str | None = None
    fields: dict[str, Any] = Field(default_factory=dict)
    """What `JobFile.defaults` has."""
    input: dict[str, str] = Field(default_factory=dict)
    """A template for each of some further fields of the job's input."""
    each: str | None = None
    policy: dict[str, Any] = Field(default_factory=dict)

    def under(self, policy: Mapping[str, Any]) -> Stage:
        """With a submit's policy over its own. One list of models can hardly be meant for all stages."""
        own = {"models": self.policy["models"]} if self.policy.get("models") else {}
        return self.model_copy(update={"policy": overlaid(self.policy, policy) | own})


@dataclass(frozen=True)
class JobFile:
    """What a job file says, validated. An empty one stands for a run that has no such file."""

    prompt: str | None = None
    system: str | None = None
    checks: Mapping[str, Any] = field(default_factory=dict)
    policy: Mapping[str, Any] = field(default_factory=dict)
    images: Sequence[str] = ()
    """A template for each image, such as "{photo}"."""
    path: str | None = field(default=None, compare=False)
    stages: Sequence[Stage] = ()
    """With these it is a pipeline, and has nothing else but a command's policy."""

    def under(
        self,
        prompt: str | None,
        checks: Mapping[str, Any],
        policy: Mapping[str, Any],
        images: Sequence[str] = (),
    ) -> JobFile:
        """This job with a command's or a schedule's own settings over it. Terms add up."""
        if self.stages and (prompt is not None or checks or images):
            raise InvalidInput("In a pipeline, each prompt, check and image belongs in its stage.")
        merged = {**self.checks, **checks}
        for name in self.checks.keys() & checks.keys() & {*TERMS}:
            merged[name] = [*dict.fromkeys([*self.checks[name], *checks[name]])]
        prompt = self.prompt if prompt is None else prompt
        return JobFile(
            prompt,
            self.system,
            valid_checks(merged),
            overlaid(self.policy, policy),
            images or self.images,
            self.path,
            self.stages,
        )

    def policies(self, job: str) -> list[tuple[str, Mapping[str, Any]]]:
        """The job with the policy that is given for it or, for a pipeline, those of each stage."""
        if not self.stages:
            return [(job, self.policy)]
        return [(each.job, each.under(self.policy).policy) for each in self.stages]

    @property
    def defaults(self) -> dict[str, Any]:
        """The fields that it gives each row."""
        others = {"system": self.system, PROMPT_IMAGES: [*self.images]}
        return {**self.checks, **{name: value for name, value in others.items() if value}}

    def rows(self, source: Any, job: str = "generate", **reading: Any) -> Table:
        """The rows of a file, a frame or a list, filled in for `job`. `reading` is for `read_rows`."""
        defaults = as_row_fields(job, self.defaults)
        table: Table
        if isinstance(source, str | PathLike | SentFile):
            table = read_rows(source, prompt=self.prompt, defaults=defaults, **reading)
        else:
            filling = Defaults(self.prompt, defaults)
            table = FrameTable.of(source, filling) or FrameTable(source, filling, (), "The input")
        table.job_file, table.stages = self.path, self.stages
        return table

    def row(self, input: Any) -> Row:
        """One input, filled in for `generate`."""
        filling = Defaults(self.prompt, as_row_fields("generate", self.defaults))
        return FrameTable([input], filling, (), "The input").one_row()


def read_job_file(path: str | Path) -> JobFile:
    """Read and validate a job file. A mistake raises `InvalidInput`, which names the key."""
    keys = read_toml(Path(path))
    try:
        if not keys:
            raise InvalidInput("It is empty.")
        file = job_file_of(keys, Path(path).parent)
    except InvalidInput as error:
        raise InvalidInput(f"{path}: {error}") from None
    return replace(file, path=os.path.realpath(path))


def job_file_of(keys: Mapping[str, Any], folder: Path | None) -> JobFile:
    """From a job file's keys. Without its `folder`, it can name no other file."""
    return pipeline_of(keys, folder) if "stages" in keys else _job_of(keys)


def _job_of(keys: Mapping[str, Any], also_known: Collection[str] = ("stages",)) -> JobFile:
    checks = dict(keys)
    _check_keys(checks, [*_TEXTS, *_IMAGE_KEYS, "policy", *also_known])
    prompt, system, policy = (checks.pop(name, None) for name in (*_TEXTS, "policy"))
    if not isinstance(prompt, str | None) or not isinstance(system, str | None):
        raise InvalidInput("The prompt and the system message must be text.")
    images = []
    for name in _IMAGE_KEYS:
        given = checks.pop(name, [])
        images += given if isinstance(given, list) else [given]
    if not all(isinstance(each, str) and each for each in images):
        raise InvalidInput('An image must be text that names a column, such as "{photo}".')
    if isinstance(policy, dict):
        _check_known(policy, Policy.model_fields, " under [policy]")
    return JobFile(prompt, system, valid_checks(checks), check_overrides(policy), images)


def pipeline_of(keys: Mapping[str, Any], folder: Path | None) -> JobFile:
    """From the keys of a job file with stages. Without the `folder` of one, a stage can name no file."""
    tables = keys["stages"]
    if not (tables and isinstance(tables, dict)):
        raise InvalidInput("Write each stage under a heading such as [stages.summary].")
    for stray in keys.keys() - {"stages", "policy"}:
        raise InvalidInput(
            f"Beside stages there can only be a policy. Move '{stray}' into a stage."
        )
    shared = _job_of({"policy": keys.get("policy")}).policy
    stages = []
    for name, table in tables.items():
        try:
            stages.append(_stage_of(name, table, shared, folder))
        except InvalidInput as error:
            raise InvalidInput(f"The stage '{name}': {error}") from None
    return JobFile(stages=stages)


def _stage_of(name: str, table: Any, shared: Mapping[str, Any], folder: Path | None) -> Stage:
    if not _STAGE_NAME.fullmatch(name):
        raise InvalidInput("Its name must be a letter and then up to 39 letters, digits, _ or -.")
    if not (table and isinstance(table, dict)):
        raise InvalidInput(f"Write its prompt or its job under the heading [stages.{name}].")
    own = _job_of({key: table[key] for key in table if key not in _OF_A_STAGE}, _OF_A_STAGE)
    job, each, input = table.get("job", "generate"), table.get("each"), table.get("input", {})
    if not isinstance(each, str | None):
        raise InvalidInput('each must name a list, such as "{questions}".')
    if not (isinstance(input, dict) and all(isinstance(text, str) for text in input.values())):
        raise InvalidInput('input must have a template for each field, as in { text = "{en}" }.')
    base = JobFile()
    if is_job_file(job):
        if folder is None:
            raise InvalidInput("Here it cannot name a job file. Give the file's keys instead.")
        if "stages" in read_toml(folder / job):
            raise InvalidInput(f"{job} is a pipeline itself. Copy its stages into this one.")
        job, base = "generate", read_job_file(folder / job)
    if check_name(job, "job name").startswith(INTERNAL_JOB):
        raise InvalidInput(f"The job '{job}' cannot be a stage.")
    model = check_overrides({"models": [table["model"]]} if "model" in table else None)
    file = base.under(own.prompt, own.checks, own.policy, own.images)
    return Stage(
        name=name,
        job=job,
        job_file=base.path,
        prompt=file.prompt,
        fields=replace(file, system=own.system or base.system).defaults,
        input=input,
        each=each,
        policy=overlaid(shared, file.policy) | model,
    )


def _check_keys(
    checks: Mapping[str, Any], others: Collection[str], path: Sequence[str] = ()
) -> None:
    where = f" under [{'.'.join(path)}]" if path else ""
    _check_known(checks, [*CheckSpec.model_fields, *others], where)
    fields = checks.get("fields")
    if not isinstance(fields, dict):
        return
    for name, inner in fields.items():
        if isinstance(inner, dict):
            _check_keys(inner, (), (*path, "fields", name))


def _check_known(table: Mapping[str, Any], known: Collection[str], where: str) -> None:
    for key in table:
        if key in known:
            continue
        if key in Policy.model_fields:
            is_a_stage = "each" in known
            heading = "stages.NAME.policy" if is_a_stage else "policy"
            advice = f"It belongs under [{heading}]."
        elif key in (*_TEXTS, *_IMAGE_KEYS, *CheckSpec.model_fields):
            advice = "Move it above the first heading."
        elif close := difflib.get_close_matches(key.lower(), known, 1):
            advice = f"Did you mean '{close[0]}'?"
        else:
            advice = f"The keys are: {', '.join(known)}."
        raise InvalidInput(f"There is no key '{key}'{where}. {advice}")


def for_rows(path: Any, rows: Any, policy: Overrides | None) -> tuple[Table, Overrides]:
    """The rows and the policy to submit to `generate`. `rows` is a file's path, a frame or some dicts."""
    if isinstance(rows, Table | Mapping | bytes) or not isinstance(rows, Iterable | os.PathLike):
        raise InvalidInput(
            "With a job file, give the rows as a file's path, a frame or a list of dicts."
        )
    file = read_job_file(path)
    return file.rows(rows), overlaid(file.policy, check_overrides(policy))


def for_input(file: JobFile, input: Any, policy: Overrides | None) -> tuple[str, Any, Overrides]:
    """The same for one input, which is a dict or a model."""
    if isinstance(input, BaseModel):
        input = input.model_dump(mode="json")
    row = file.row(dict(input) if hasattr(input, "keys") else input)  # a frame's row too
    if row.error:
        raise InvalidInput(
            f"The input does not fit {os.path.basename(file.path or '')}: {row.error}"
        )
    return "generate", row.input, overlaid(file.policy, check_overrides(policy))
