"""The jobs that every `App` has: `generate` and `review`."""

from __future__ import annotations

import json
from typing import Annotated, Any

from pydantic import ConfigDict, StringConstraints

from redraft.builtin.checks import Checks
from redraft.context.context import Context
from redraft.jobs.job import Job
from redraft.session.setbacks import Fail


class GenerateInput(Checks):
    """The input of `generate`: a prompt, and the checks that its answer must pass."""

    model_config = ConfigDict(extra="ignore")

    prompt: Annotated[str, StringConstraints(pattern=r"\S")]
    system: str | None = None


class ReviewInput(Checks):
    """The input of `review`: the checks, and a draft if it comes as a row of a file."""

    model_config = ConfigDict(extra="ignore")

    prompt: str | None = None
    draft: str | None = None


async def generate(input: GenerateInput, ctx: Context) -> str:
    """Answers `prompt` until the answer passes the input's checks."""
    prompt = input.prompt
    if input.json_schema:
        prompt += (
            f"\n\nReply with JSON only, fitting this JSON Schema: {json.dumps(input.json_schema)}"
        )
    return await ctx.chat(prompt, system=input.system)


async def review(input: ReviewInput) -> str:
    """Scores drafts that the caller supplies."""
    if input.draft is None:
        raise Fail("The 'review' job writes nothing. Use client.review(), or give a 'draft' field.")
    return input.draft


def builtin_jobs() -> list[Job[Any, str]]:
    """New `generate` and `review` jobs, each checked by its own input."""
    jobs: list[Job[Any, str]] = [Job(generate), Job(review)]
    for job in jobs:
        job.check(lambda input: input)
    return jobs
