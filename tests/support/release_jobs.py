"""Jobs that every release can run, because they use only the first release's public names."""

import os

import redraft
from redraft import App, Backoff, Checks, Policy, judge
from tests.support.basics import Ledger

app = App()
ledger = Ledger(os.environ.get("LEDGER", os.devnull))
RELEASE = os.environ.get("RELEASE")
assert redraft.__file__.startswith(os.environ["RELEASE_PATH"]), redraft.__file__


@app.job(policy=Policy(backoff=Backoff(initial=0)))
async def twice(row, ctx):
    """Passes at its second attempt."""
    reply = await ctx.chat(f"{row['id']} attempt {ctx.attempt}", history=False)
    ledger.write("ran", RELEASE, row["id"], ctx.attempt)
    return reply


twice.scorer(lambda row, draft: draft.endswith("2"), name="second")


@app.job
async def interview(topic, ctx):
    opening = await ctx.chat(f"{topic} opening")
    first, second = await ctx.ask("First?"), await ctx.ask("Second?")
    return await ctx.chat(f"{opening}, {first}, {second}", history=False)


@app.job
async def judged(row, ctx):
    return await ctx.chat(f"Describe {row['id']}.")


judged.check(lambda row: Checks(contains=row["id"]))
judged.scorer(judge("Plain."))


@app.job
async def posted(word):
    return word


@posted.step(phase="post")
async def send(word):
    """The receiver is down until the upgrade."""
    if RELEASE != "this":
        raise redraft.Fail("The receiver is down.")
    ledger.write("sent", word)
