"""What tenants cost: `python -m benchmarks.tenants`. Prints a Markdown table of medians and ranges.

Each run queues the same sessions in a fresh Redis, spread over so many tenants with a budget each,
and then lets one worker make their calls.
"""

import argparse
import asyncio
import time
from collections import defaultdict

from benchmarks.rig import Rig
from benchmarks.tables import row, spread
from redraft import AsyncClient

SESSIONS, AT_ONCE = 20_000, 250


def commands(rig):
    stats = rig.db.info("commandstats")
    return sum(each["calls"] for name, each in stats.items() if "evalsha" not in name)


async def in_waves(start, count):
    for first in range(0, count, AT_ONCE):
        await asyncio.gather(*map(start, range(first, min(first + AT_ONCE, count))))


async def measure(rig, tenants):
    async with AsyncClient(rig.env["BENCH_URL"]) as client:

        def submit(number):
            tenant = {"tenant": f"t{number % tenants}"} if tenants else {}
            return client.submit("bench_chat", {"attempts": 1}, **tenant)

        await in_waves(lambda n: client.tenant(f"t{n}").set_budget(tokens=10**9), tenants)
        empty = commands(rig)
        await in_waves(submit, SESSIONS)
        queued, before = commands(rig), rig.cpu()
        rig.redraft_worker()
        while (await client.overview()).sessions["passed"] < SESSIONS:
            time.sleep(1)
        after = rig.cpu()
    totals = (queued - empty, commands(rig) - queued, after[0] - before[0], after[1] - before[1])
    return [
        total / SESSIONS * scale for total, scale in zip(totals, (1, 1, 1000, 1000), strict=True)
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--tenants", type=int, nargs="+", default=[0, 10, 10_000])
    given, runs = parser.parse_args(), defaultdict(list)
    for tenants in given.tenants * given.runs:
        with Rig() as rig:
            rig.redis()
            rig.stand_in_model()
            runs[tenants].append(asyncio.run(measure(rig, tenants)))
    row(
        "Tenants",
        "Commands per submit",
        "Commands per attempt",
        "CPU per attempt",
        "Of that, Redis",
    )
    row(*["---"] * 5)
    for tenants, figures in runs.items():
        submits, attempts, cpu, redis = zip(*figures, strict=True)
        counts = (spread(each, digits=1) for each in (submits, attempts))
        row(f"{tenants:,}", *counts, spread(cpu, " ms"), spread(redis, " ms"))


if __name__ == "__main__":
    main()
