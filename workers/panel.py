"""A lead frames a question, two experts answer side by side, and a synthesis joins them."""

from redraft import Checks, Context
from workers.app import app


@app.job
async def panel(question: str, ctx: Context) -> str:
    return await ctx.chat("Weigh the two experts' views, and give one recommendation.")


panel.check(Checks(rubric="It draws on both cost and risk, and ends in one clear recommendation."))


@panel.step(phase="init")
async def opening(question: str) -> str:
    return question


@panel.step
async def lead(question: str, ctx: Context) -> str:
    shortfall = f" The last answer fell short: {ctx.feedback}" if ctx.feedback else ""
    return "Lead: " + await ctx.chat(f"As the lead, say what must be found out.{shortfall}")


@panel.step(after=["lead"])
async def cost_expert(question: str, ctx: Context) -> str:
    return "Cost expert: " + await ctx.chat("As the cost expert, give your view.")


@panel.step(after=["lead"])
async def risk_expert(question: str, ctx: Context) -> str:
    return "Risk expert: " + await ctx.chat("As the risk expert, give your view.")
