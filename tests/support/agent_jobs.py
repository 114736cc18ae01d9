"""An agent with tools for real workers. Each step is written to the ledger, and hangs while a file names it."""

import asyncio
import os
from pathlib import Path

from pydantic_ai import Agent, RunContext

from redraft import App, Context
from tests.support.basics import Ledger

app, agent = App(), Agent(deps_type=str)
ledger = Ledger(os.environ.get("LEDGER", os.devnull))


async def reach(name, step):
    ledger.write(name, step)
    while Path(f"{name}.{step}").exists():
        await asyncio.sleep(0.05)


@agent.tool
async def look_up(ctx: RunContext[str], what: str) -> str:
    await reach(ctx.deps, what)
    return f"{what} is fine"


@agent.tool(requires_approval=True)
async def refund(ctx: RunContext[str]) -> str:
    await reach(ctx.deps, "refund")
    return "refunded"


@app.job
async def support(name: str, ctx: Context) -> str:
    result = await ctx.run_agent(agent, name, deps=name)
    await reach(name, "end")
    return result.output
