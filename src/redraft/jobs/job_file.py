"""A job file: the prompt, checks and policy of a `generate` job, in TOML and with no Python."""

from __future__ import annotations

import difflib
import os
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from redraft.checks.spec import TERMS, CheckSpec, as_row_fields, valid_checks
from redraft.core.errors import InvalidInput
from redraft.core.images import PROMPT_IMAGES
from redraft.core.policy import Overrides, Policy, check_overrides, overlaid
from redraft.files.decoding import read_toml
from redraft.files.frames import FrameTable
from redraft.files.read import read_rows
from redraft.files.rows import Row, Table
from redraft.files.templates import Defaults

_TEXTS = ("prompt", "system")
_IMAGE_KEYS = ("image", "images")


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

    def under(
        self,
        prompt: str | None,
        checks: Mapping[str, Any],
        policy: Mapping[str, Any],
        images: Sequence[str] = (),
    ) -> JobFile:
        """This job with a command's or a schedule's own settings over it. Terms add up."""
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
        )

    @property
    def defaults(self) -> dict[str, Any]:
        """The fields that it gives each row."""
        others = {"system": self.system, PROMPT_IMAGES: [*self.images]}
        return {**self.checks, **{name: value for name, value in others.items() if value}}

    def rows(self, source: Any, job: str = "generate", **reading: Any) -> Table:
        """The rows of a file, a frame or a list, filled in for `job`. `reading` is for `read_rows`."""
        defaults = as_row_fields(job, self.defaults)
        table: Table
        if isinstance(source, str | PathLike):
            table = read_rows(source, prompt=self.prompt, defaults=defaults, **reading)
        else:
            filling = Defaults(self.prompt, defaults)
            table = FrameTable.of(source, filling) or FrameTable(source, filling, (), "The input")
        table.job_file = self.path
        return table

    def row(self, input: Any) -> Row:
        """One input, filled in for `generate`."""
        filling = Defaults(self.prompt, as_row_fields("generate", self.defaults))
        return FrameTable([input], filling, (), "The input").one_row()


def read_job_file(path: str | Path) -> JobFile:
    """Read and validate a job file. A mistake raises `InvalidInput`, which names the key."""
    checks = read_toml(Path(path))
    try:
        _check_keys(checks, [*_TEXTS, *_IMAGE_KEYS, "policy"], "")
        prompt, system, policy = (checks.pop(name, None) for name in (*_TEXTS, "policy"))
        if not isinstance(prompt, str | None) or not isinstance(system, str | None):
            raise InvalidInput("The prompt and the system message must be text.")
        given = [checks.pop(name, []) for name in _IMAGE_KEYS]
        images = [each for one in given for each in (one if isinstance(one, list) else [one])]
        if not all(isinstance(each, str) and each for each in images):
            raise InvalidInput('An image must be text that names a column, such as "{photo}".')
        if isinstance(policy, dict):
            _check_known(policy, Policy.model_fields, " under [policy]")
        if not (checks or prompt or system or policy or images):
            raise InvalidInput("It is empty.")
        return JobFile(
            prompt,
            system,
            valid_checks(checks),
            check_overrides(policy),
            images,
            os.path.realpath(path),
        )
    except InvalidInput as error:
        raise InvalidInput(f"{path}: {error}") from None


def _check_keys(checks: Mapping[str, Any], others: Collection[str], heading: str) -> None:
    _check_known(checks, [*CheckSpec.model_fields, *others], heading and f" under [{heading[:-1]}]")
    fields = checks.get("fields")
    for name, inner in fields.items() if isinstance(fields, dict) else ():
        if isinstance(inner, dict):
            _check_keys(inner, (), f"{heading}fields.{name}.")


def _check_known(table: Mapping[str, Any], known: Collection[str], where: str) -> None:
    for key in table:
        if key in known:
            continue
        if key in Policy.model_fields:
            advice = "It belongs under [policy]."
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


def for_input(path: Any, input: Any, policy: Overrides | None) -> tuple[str, Any, Overrides]:
    """The same for one input, which is a dict or a model."""
    file = read_job_file(path)
    if isinstance(input, BaseModel):
        input = input.model_dump(mode="json")
    row = file.row(dict(input) if hasattr(input, "keys") else input)  # a frame's row too
    if row.error:
        raise InvalidInput(f"The input does not fit {path}: {row.error}")
    return "generate", row.input, overlaid(file.policy, check_overrides(policy))
