"""What a job makes its rows with, and what a stored row was made with."""

from __future__ import annotations

import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Any, NamedTuple

from pydantic_core import to_json

from redraft.core.ids import canonical, digest
from redraft.core.policy import Policy
from redraft.core.text import loose_name
from redraft.core.validation import Frozen

# Every stored row carries a hash of these fields, which shape its drafts or its verdict. A change
# to this table, or to its order, would make an upgrade pay for every finished row again.
_STAMPED: dict[str, tuple[str, ...]] = {
    "threshold": (),
    "max_attempts": (),
    "feedback": (),
    "relax": ("step", "floor"),
    "plateau": ("min_gain", "patience"),
    "review_below": (),
    "candidates": (),
    "max_tokens": (),
    "max_cost": (),
}
_STAMPED_IF_SET = ("ladder", "max_cost_per_pass", "temperature")
_WHOLE_NUMBER = re.compile(r"(-?\d+)\.0+")
_NUMBER = re.compile(r"-?\d+(?:\.\d+)*")
_FILLED = ("prompt", "system")


class MadeWith(Frozen):
    """What a row's drafts were written with, and what they were scored by."""

    version: str
    models: tuple[str | None, ...]
    temperature: float | None = None
    judge: str | None = None
    checks: str | None = None
    """The job's `JobSpec.checks`."""
    rules: tuple[str, ...] | None = None
    """The id of each scorer that its scores are from. None if release 1.0 scored it."""
    scorer_code: tuple[str, ...] | None = None
    generator_code: str | None = None
    """As in its job's spec. A row that was migrated has neither, until its next submit."""

    def lacks(self, code: str) -> bool:
        """Whether a scorer with this source has yet to see the row."""
        return bool(code) and self.scorer_code is not None and code not in self.scorer_code

    def model(self, attempt: int) -> str | None:
        """This attempt's rung on the ladder of models."""
        return self.models[min(attempt, len(self.models)) - 1]


class JobSpec(Frozen):
    """What, besides its input, decides a session's result."""

    version: str
    policy: Policy
    model: str | None = None
    judge_model: str | None = None
    checks: str | None = None
    """A hash of the job's own checks and scorers."""
    scorer_code: tuple[str, ...] = ()
    """A hash of the source of each of its own scorers."""
    generator_code: str | None = None
    """A hash of the source of its generator and its steps."""
    gates: tuple[str, ...] = ()
    """The names of the gates that every row has."""
    reads: tuple[str, ...] | None = None
    """The loose names of the input's fields that the job can see. None means all."""
    check_fields: tuple[str, ...] = ()
    """Those of them that hold a row's own checks."""
    not_text: tuple[str, ...] | None = None
    """Those that are numbers, dates and the like, and so take a cell's value. None if that is not known."""
    input_type: str = ""
    """A hash of the type of its input, by which a worker tells that a deploy has changed that."""

    def stamp(self, overrides: Mapping[str, Any]) -> str:
        """A hash of the version, the models and the policy."""
        policy = self.policy.merged(overrides)
        return stamp_of(self.version, policy, self.model, self.judge_model)

    def made(self, policy: Policy, rules: tuple[str, ...] | None = None) -> MadeWith:
        """What a row is made with when it runs under `policy`."""
        return MadeWith(
            version=self.version,
            models=policy.models or (self.model,),
            temperature=policy.temperature,
            judge=self.judge_under(policy),
            checks=self.checks,
            rules=rules,
            scorer_code=self.scorer_code,
            generator_code=self.generator_code,
        )

    def judge_under(self, policy: Policy) -> str | None:
        """The model that scorers call."""
        return self.judge_model or self.model or policy.model(1)

    def source_of(self, input: Any) -> str:
        """A hash of the part of an input that drafts are generated from."""
        if not isinstance(input, dict):
            return _hash(input)
        reads, checks, input = self.reads, self.check_fields, _as_plain_text(input)
        if reads is None:
            return _hash(
                {k: v for k, v in input.items() if v != "" and loose_name(k) not in checks}
            )
        return _hash([cell for cell in _cells(input) if cell[0] in reads and cell[0] not in checks])

    def checks_of(self, input: Any) -> str:
        """A hash of the part of an input that holds its own checks."""
        cells = _cells(_as_plain_text(input)) if isinstance(input, dict) else ()
        return _hash([cell for cell in cells if cell[0] in self.check_fields])


class Description(NamedTuple):
    """What a worker tells the fleet of one job."""

    spec: JobSpec
    posts: int
    """As `Job.posts`."""
    draft_schema: str = ""
    """Its `DraftSchema` as JSON. Empty for a built-in job, which every client knows."""


@lru_cache(256)
def stamp_of(version: str, policy: Policy, model: str | None, judge_model: str | None) -> str:
    """The hash by which a rerun tells whether a finished row ran under these."""
    # Validated again, so that the default 1 and a given 1.0 are written alike.
    fields = Policy.model_validate(policy.model_dump()).model_dump(mode="json")
    stamped = {}
    for name, parts in _STAMPED.items():
        if parts and fields[name]:
            stamped[name] = {part: fields[name][part] for part in parts}
        else:
            stamped[name] = fields[name]
    for name in _STAMPED_IF_SET:
        if fields[name] != Policy.model_fields[name].default:
            stamped[name] = fields[name]
    models = policy.models or (model,)
    return digest(f"{version}|{models}|{judge_model}|{to_json(stamped).decode()}", 8)


def with_timing_of(policy: Policy, other: Policy) -> Policy:
    """A policy, with those fields of another that shape neither a draft nor a verdict."""
    timing = Policy.model_fields.keys() - {*_STAMPED, *_STAMPED_IF_SET, "models"}
    return policy.model_copy(update={name: getattr(other, name) for name in timing})


def content_hash(job: str, input: Any) -> int:
    """A number for a row of a job with these cells, whatever kind of file or frame they came from."""
    cells = _cells(_as_plain_text(input)) if isinstance(input, dict) else input
    return hash_number(job, _hash(cells))


def hash_number(*parts: str | None) -> int:
    """A hash that fits a database's integer, also with the number of a repeat added to it."""
    return int(digest(repr(parts), 8), 16) >> 2


def plain_number(text: str) -> str:
    """A text such as "20.0" as "20", and any other as it is."""
    whole = _WHOLE_NUMBER.fullmatch(text)
    return whole[1] if whole else text


def _as_plain_text(input: Mapping[str, Any]) -> dict[str, Any]:
    """The cells with 20, 20.0 and "20.0" all as "20", also where a prompt has been filled with one.

    One gap in a column makes pandas write all its whole numbers that way.
    """
    cells, spellings = dict(input), {}
    for name, cell in input.items():
        if cell is None:
            cells[name] = ""
        elif type(cell) in (int, float, str):
            cells[name] = plain = plain_number(str(cell))
            if plain != str(cell):
                spellings[str(cell)] = plain
    for name in _FILLED:
        if spellings and isinstance(cells.get(name), str):
            cells[name] = _NUMBER.sub(lambda found: spellings.get(found[0], found[0]), cells[name])
    return cells


def _cells(input: Mapping[str, Any]) -> list[tuple[str, Any]]:
    """The cells that are not empty, in the order of their loose names."""
    cells = ((loose_name(name), cell) for name, cell in input.items() if cell != "")
    return sorted(cells, key=lambda cell: cell[0])


def _hash(value: Any) -> str:
    return digest(canonical(value), 12)
