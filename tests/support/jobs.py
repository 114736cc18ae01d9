"""The jobs that real workers run in the system tests. Each writes what it does to the ledger."""

import asyncio
import hashlib
import os
import random
import re
import signal
import time
from contextlib import suppress
from functools import cache
from pathlib import Path

from pydantic import BaseModel

from redraft import App, Backoff, Context, Policy, Score
from redraft.storage import hand_over
from redraft.storage.hand_over import SqlStore
from redraft.storage.redis import scripts
from redraft.storage.redis.scripts import Script
from redraft.worker.celery_guest import can_use_celery
from tests.support.basics import Ledger

app = App()
celery = app.celery
ledger = Ledger(os.environ.get("LEDGER", os.devnull))
AT_ONCE = Policy(backoff=Backoff(initial=0))


class Orders(BaseModel):
    scores: list[float] = [1]
    sleep: float = 0
    hang_at: int = 0
    """The attempt that waits until a file named "go" exists."""
    block: float = 0
    holds_the_gil: bool = False
    raises: str | None = None
    kills: bool = False
    text: str = "draft"


@app.job(policy=AT_ONCE)
async def work(orders: Orders, ctx: Context) -> str:
    ledger.write("start", ctx.session_id, ctx.attempt, os.getpid(), time.time())
    try:
        await asyncio.sleep(orders.sleep)
        while orders.hang_at == ctx.attempt and not Path("go").exists():
            await asyncio.sleep(0.25)
    except asyncio.CancelledError:
        ledger.write("stopped", ctx.session_id, time.time())
        raise
    time.sleep(orders.block)
    if orders.holds_the_gil:
        re.match(r"(a+)+$", "a" * 80 + "!")
    if orders.kills:
        os.kill(os.getpid(), signal.SIGKILL)
    if orders.raises:
        raise ValueError(orders.raises)
    return f"{orders.text} {ctx.attempt}"


@work.scorer
async def scripted(orders: Orders, draft: str, ctx: Context) -> Score:
    return Score(orders.scores[ctx.attempt - 1], f"Improve {draft}.")


@app.job(policy=AT_ONCE)
def plain(seconds: float, ctx: Context) -> str:
    ledger.write("start", ctx.session_id, ctx.attempt, os.getpid(), time.time())
    time.sleep(seconds)
    return "late"


@app.job(policy=AT_ONCE)
async def asks(text: str, ctx: Context) -> str:
    await ctx.step("before", ledger.write, "step", ctx.session_id)
    return f"{await ctx.ask(text, int)} it is"


@app.job(policy=AT_ONCE)
async def outline(steps: list[str], ctx: Context) -> str:
    return ctx.plan.current_step_text.upper()


outline.planner(lambda steps: steps)


@app.job(policy=AT_ONCE)
async def flowing(text: str, ctx: Context) -> str:
    return await ctx.chat(stream=True)


flowing.step(lambda text: text, name="opening", phase="init")
flowing.step(lambda: "It is raining.", name="weather", phase="observe")


@flowing.step(phase="post")
async def deliver(text: str, ctx: Context) -> None:
    ledger.write("post", ctx.session_id, ctx.result.status)
    while text == "hang" and not Path("go").exists():
        await asyncio.sleep(0.05)


@app.job(policy=AT_ONCE)
async def saved(save: dict) -> str:
    return f"text {save['number']}"


@saved.step(phase="post")
def store(save: dict, ctx: Context) -> None:
    """As a request does, it takes effect some time after it has begun, whatever has happened since."""
    is_first_try = not ledger.lines("sending", save["number"])
    ledger.write("sending", save["number"])
    while save.get("hangs") and is_first_try and not Path("go").exists():
        time.sleep(0.02)
    time.sleep(save.get("seconds", 0))
    ledger.write("stored", save["number"])


async def paid_call(name: str, ctx: Context) -> str:
    """Its value differs each time, so the ledger can tell which call a result came from."""
    receipt = f"{os.getpid()}-{random.getrandbits(40):x}"
    ledger.write("call", ctx.session_id, ctx.attempt, name, receipt, time.time())
    await asyncio.sleep(random.uniform(0.02, 0.2))
    return receipt


async def saved_call(name: str, ctx: Context) -> str:
    receipt = await ctx.step(name, paid_call, name, ctx)
    if receipt.startswith(f"{os.getpid()}-"):
        ledger.write("saved", receipt, time.time())
    return receipt


@app.job(
    policy=Policy(
        backoff=Backoff(initial=0 if os.environ.get("SABOTAGE") else 0.05, max=0.3),
        max_attempts=4,
        max_crashes=100,
        keep_drafts=True,
    )
)
async def chaotic(passes_at: int, ctx: Context) -> str:
    return await saved_call("write", ctx)


@chaotic.scorer
async def chaotic_judge(passes_at: int, draft: str, ctx: Context) -> Score:
    receipt = await saved_call("judge", ctx)
    return Score(0.9 if ctx.attempt == passes_at else ctx.attempt / 10, receipt)


if skew := float(os.environ.get("CLOCK_SKEW", 0)):
    time.time = lambda true=time.time: true() + skew

if os.environ.get("NEWER_JOB"):
    app.job(name="newer")(lambda: "from a newer worker")


def ordinary_task(word):
    ledger.write("ordinary", word)


if can_use_celery():
    celery.task(ordinary_task, name="ordinary")


def stop_if_asked(point, unsaved):
    """Stops this process in the middle of a hand-over, if a test has left a file that asks for it."""
    ids = [each.id for each in unsaved.sessions if each.at_rest and each.fields]
    with suppress(FileNotFoundError):
        if ids:
            os.remove(f"stop-{point}")
            ledger.write("stopped", os.getpid(), *ids)
            os.kill(os.getpid(), signal.SIGSTOP)


async def save_with_stops(sql, unsaved, save=SqlStore._save):
    stop_if_asked("before", unsaved)
    latest = await save(sql, unsaved)
    stop_if_asked("after", unsaved)
    return latest


if os.environ.get("STOPS_IN_HAND_OVERS"):
    SqlStore._save = save_with_stops

if os.environ.get("SABOTAGE") == "hand-over":
    fenced = hand_over.save
    hand_over.save = lambda db, unsaved: (
        db.exec_driver_sql("UPDATE deployment SET revision = 0") and fenced(db, unsaved)
    )
elif sabotage := os.environ.get("SABOTAGE"):  # to show that the chaos suite can fail
    old, new = {
        "fencing": (
            "return s and s.place == 'lease' and s.token == args.token end",
            "return s and not args.seq end",
        ),
        "due index": (
            "call('ZRANGEBYSCORE', key.due, '-inf', NOW, 'LIMIT', 0, MOST_ENTRIES)",
            "{}",
        ),
    }[sabotage]

    @cache
    def sabotaged(name, whole=scripts.script):
        source = whole(name).source.replace(old, new)
        return Script(source, hashlib.sha1(source.encode()).hexdigest())

    scripts.script = sabotaged
