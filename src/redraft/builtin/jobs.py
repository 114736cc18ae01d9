"""The jobs that every `App` has: `generate` and `review`."""

from __future__ import annotations

import json
from collections.abc import Collection
from functools import lru_cache
from typing import Annotated, Any

from pydantic import BeforeValidator, ConfigDict, StringConstraints, model_validator

from redraft.checks.checks import Checks
from redraft.checks.spec import EXTRA_CHECK_NAMES, TEXT_ONLY, CheckSpec, extra_checks_in
from redraft.core.errors import Conflict
from redraft.core.images import references
from redraft.core.interruptions import Fail
from redraft.core.text import as_text, loose_name
from redraft.engine.context import Context
from redraft.jobs.job import Job
from redraft.llm.json_replies import json_in, object_schema, schema_rule

_CHECK_NAMES = {*CheckSpec.model_fields}


class _Input(Checks):
    model_config = ConfigDict(extra="ignore")

    prompt_images: Annotated[tuple[str, ...], BeforeValidator(references)] = ()

    @model_validator(mode="before")
    @classmethod
    def _tell_checks_from_data(cls, input: Any) -> Any:
        if not isinstance(input, dict):
            return input
        extra = extra_checks_in(input)
        if unknown := extra.keys() - CheckSpec.model_fields.keys():
            raise ValueError(f"there is no check named '{min(unknown)}'")
        others = {name: value for name, value in input.items() if name not in EXTRA_CHECK_NAMES}
        return others | extra


class GenerateInput(_Input):
    """The input of `generate`: a prompt, and the checks that its answer must pass."""

    prompt: Annotated[str, StringConstraints(pattern=r"\S")]
    system: str | None = None
    guards: bool = True


class ReviewInput(_Input):
    """The input of `review`: the checks, and a draft if it comes as a row of a file."""

    prompt: str | None = None
    draft: str | None = None


async def generate(input: GenerateInput, ctx: Context) -> str | dict[str, Any]:
    """Answers `prompt` until the answer passes the input's checks. With `fields`, as an object."""
    schema = input.json_schema
    if schema is None and input.fields:
        schema = _schema_of(input, leave_out=ctx.kept_fields, whole=True)
    rules = ctx.rules
    if schema is not None:
        rules = rules.replace(schema_rule(_checks(input).json_schema or schema), "")
    lines = [line for line in rules.splitlines() if line]
    if schema is not None:  # the shape is no secret, so it is stated even without `tell_checks`
        lines.append(schema_rule(schema))
    elif input.guards:
        lines.append(TEXT_ONLY)
    prompt = "\n\n".join(filter(None, [input.prompt, *_step_of(ctx), "\n".join(lines)]))
    reply = await ctx.chat(
        prompt, system=input.system, json_schema=schema, images=input.prompt_images
    )
    return _as_fields(reply, input) if input.fields else reply


async def review(input: ReviewInput) -> str:
    """Scores drafts that the caller supplies."""
    if input.draft is None:
        raise Fail("The 'review' job writes nothing. Use client.review(), or give a 'draft' field.")
    return input.draft


def builtin_jobs() -> list[Job[Any, Any]]:
    """New `generate` and `review` jobs, each checked by its own input."""
    writer: Job[Any, Any] = Job(generate)
    reviewer: Job[Any, Any] = Job(review)
    writer.check(_checks)
    reviewer.check(lambda input: input)
    return [writer, reviewer]


def _step_of(ctx: Context) -> list[str]:
    """For a session that was submitted with a plan: what is done, and what is next."""
    try:
        plan = ctx.plan
    except Conflict:
        return []
    done = ["Written so far:", *map(as_text, plan.outputs)] if plan.outputs else []
    return [*done, f"Now do only this step: {plan.current_step_text}"]


def _checks(input: GenerateInput) -> Checks:
    """The input's checks. Most rows of a batch have the same, and so share one `Checks`."""
    return _stored_checks(input.model_dump_json(include=_CHECK_NAMES))


@lru_cache(32)
def _stored_checks(stored: str) -> Checks:
    """Fields with no schema of their own must be there, and not be blank."""
    checks = Checks.model_validate_json(stored)
    if checks.json_schema is not None or not checks.fields:
        return checks
    return checks.model_copy(update={"json_schema": _schema_of(checks, filled=True, whole=True)})


def _schema_of(
    checks: CheckSpec, *, leave_out: Collection[str] = (), filled: bool = False, whole: bool = False
) -> dict[str, Any]:
    """The schema that the checks imply: an object for `fields`, a list for a field's `items`, else text.

    `filled` gives the one that drafts are checked against, in which no text may be blank.
    `whole` says that the checks are the draft's own, and not a field's.
    """
    if checks.json_schema is not None:
        return checks.json_schema
    schema: dict[str, Any] = {"type": "string"}
    if checks.fields:
        properties = {
            name: _schema_of(each, filled=filled)
            for name, each in checks.fields.items()
            if name not in leave_out
        }
        schema = object_schema(properties)
    elif filled and checks.items is None:
        schema["minLength"] = 1
    if checks.item_range is None or whole:
        return schema
    if filled:  # the gate for `items` says more clearly what is wrong with a count
        return {"type": "array", "items": schema}
    least, most = checks.item_range
    return {"type": "array", "items": schema, "minItems": least, "maxItems": most}


def _as_fields(reply: str, input: GenerateInput) -> str | dict[str, Any]:
    """The reply's object, with only the fields that were asked for. Else the text, which fails its checks."""
    try:
        value = json_in(reply)
    except ValueError:
        return reply
    if not isinstance(value, dict):
        return json.dumps(value, ensure_ascii=False)
    if input.json_schema is not None:
        return value
    given = {
        loose_name(name): each.strip() if isinstance(each, str) else each
        for name, each in value.items()
    }
    fields = {name: given[loose_name(name)] for name in input.fields if loose_name(name) in given}
    return fields or reply


BUILT_IN = {job.name: job for job in builtin_jobs()}
"""For a producer, which runs their free checks itself. An `App` has its own, to add to."""
