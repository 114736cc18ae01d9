"""A flow from end to end: load → validate → prompt → chat → save → notify."""

from pydantic import BaseModel

from redraft import Checks, Context, Fail
from workers.app import app
from workers.files import LIBRARY, Name, output, write


class Release(BaseModel):
    version: Name


@app.job
async def release_note(release: Release, ctx: Context) -> str:
    return await ctx.chat()


release_note.check(lambda release: Checks(contains=[release.version], max_words=150))


@release_note.step(phase="pre")
def load(release: Release) -> list[str]:
    path = LIBRARY / f"changes-{release.version}.txt"
    return path.read_text("utf-8").splitlines() if path.exists() else []


@release_note.step(phase="pre", after=["load"])
async def validate(release: Release, ctx: Context) -> None:
    if not ctx.outputs["load"]:
        raise Fail(f"No changes are listed for version {release.version}.")


@release_note.step(phase="init")
async def prompt(release: Release, ctx: Context) -> str:
    changes = "\n".join(ctx.outputs["load"])
    return f"Write a short note to customers about version {release.version}:\n{changes}"


@release_note.step(phase="post")
def save(release: Release, ctx: Context) -> str | None:
    if not ctx.result.passed:
        return None
    write(path := output("release-notes", f"{release.version}.md"), str(ctx.result.output))
    return str(path)


@release_note.step(phase="post", after=["save"])
def notify(release: Release, ctx: Context) -> None:
    # Named by session, so that a repeat after a crash leaves one notice and not two.
    notice = (
        f"{release.version}: {ctx.result.status}. {ctx.outputs['save'] or 'Nothing was saved.'}"
    )
    write(output("notices", f"{ctx.session_id}.txt"), notice)
