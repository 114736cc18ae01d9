"""Plans a handbook, writes one file for each section, and resumes over a half-written folder."""

import json
import re
from pathlib import Path

from pydantic import BaseModel

from redraft import Context, Score
from workers.app import app
from workers.files import Name, output, write

LEAST_WORDS = 30


class Handbook(BaseModel):
    topic: str
    folder: Name


class Found(BaseModel):
    outline: list[str]
    files: list[str]


def path_of(book: Handbook, position: int, title: str) -> Path:
    slug = re.sub(r"\W+", "-", title.lower()).strip("-")[:60]
    return output("handbooks", book.folder, f"{position + 1:02}-{slug}.md")


@app.job
async def handbook(book: Handbook, ctx: Context) -> str:
    before = (
        f" The section before it ended: {ctx.plan.outputs[-1][-300:]}" if ctx.plan.outputs else ""
    )
    title = ctx.plan.current_step_text
    return await ctx.chat(f"Write the section '{title}' of a handbook on {book.topic}.{before}")


@handbook.inspector
def look(book: Handbook) -> Found:
    folder = output("handbooks", book.folder)
    outline = folder / "outline.json"
    return Found(
        outline=json.loads(outline.read_text("utf-8")) if outline.exists() else [],
        files=[path.name for path in folder.glob("*.md") if path.stat().st_size],
    )


@handbook.planner
async def sections(book: Handbook, ctx: Context) -> list[str]:
    # The outline is kept beside the files: a new one would not match what is already written.
    if ctx.findings.outline:
        return list(ctx.findings.outline)
    prompt = f"List three to six section titles for a handbook on {book.topic}."
    titles = await ctx.chat(prompt, output=list[str])
    write(output("handbooks", book.folder, "outline.json"), json.dumps(titles))
    return titles


@handbook.progress
async def written(book: Handbook, steps: list[str], ctx: Context) -> dict[int, str]:
    names = {position: path_of(book, position, title).name for position, title in enumerate(steps)}
    return {
        position: f"{name} exists" for position, name in names.items() if name in ctx.findings.files
    }


@handbook.scorer(gate=True)
async def long_enough(book: Handbook, draft: str) -> Score:
    return Score(len(draft.split()) >= LEAST_WORDS, f"Write at least {LEAST_WORDS} words.")


@handbook.effect
def save(book: Handbook, draft: str, ctx: Context) -> None:
    """It runs for each section that passes or that a person approves, and for no other draft."""
    title = ctx.plan.current_step_text
    write(path_of(book, ctx.plan.position, title), f"# {title}\n\n{draft}\n")
