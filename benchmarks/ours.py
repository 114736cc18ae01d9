"""redraft, with its default settings."""

import asyncio

from benchmarks import workload
from redraft import App, Backoff, Checks, Context, Policy

app = App()
POLICY = Policy(backoff=Backoff(initial=0), max_attempts=30)


@app.job(policy=POLICY)
async def bench(orders: dict[str, float], ctx: Context) -> str:
    if orders["sleep"]:
        await asyncio.sleep(orders["sleep"])
    return workload.draft(ctx.attempt)


@app.job(policy=POLICY)
async def bench_chat(orders: dict[str, float], ctx: Context) -> str:
    return await ctx.chat(f"Describe lamp number {ctx.attempt}.")


@bench.scorer
@bench_chat.scorer
async def grade(orders: dict[str, float], draft: str, ctx: Context) -> float:
    return workload.score(ctx.attempt, orders["attempts"])


@app.job(policy=Policy(max_attempts=1, review_below=0.8))
async def bench_row(row: dict[str, str], ctx: Context) -> str:
    return f"{row['name']} throws a warm and even light across a desk or a bedside table."


@bench_row.scorer
async def one_in_twenty_needs_a_person(row: dict[str, str], draft: str) -> float:
    return 0.5 if int(row["id"]) % 20 == 0 else 1


async def bench_text(row: dict[str, int], ctx: Context) -> str:
    return workload.listing(row["id"], ctx.attempt)


app.job(bench_text)
app.job(bench_text, name="bench_distinct", policy=POLICY).check(Checks(unique=0.8))
