"""Pass rate for each model call: one attempt, always three, and each feedback style.

    python -m benchmarks.quality ROWS.jsonl [--rows 100]

Each row has `id`, `prompt` and `contains`. The model comes from the REDRAFT_* settings. Every arm
starts from the same first draft, so the arms differ only in what they do after it.
"""

import argparse
import json
import math
import subprocess
import sys
from pathlib import Path

from pydantic import BaseModel

from redraft import App, Checks, Context

app = App()
OUT = Path("out/quality")


class Row(BaseModel):
    prompt: str
    contains: list[str]
    first: str | None
    """None if the first reply was cut off."""


@app.job
async def continued(row: Row, ctx: Context) -> str:
    return row.first if ctx.attempt == 1 else await ctx.chat(row.prompt)


continued.check(lambda row: Checks(contains=row.contains))


def run(name, rows, *flags):
    source, results = OUT / f"{name}.in.jsonl", OUT / f"{name}.jsonl"
    source.write_text("".join(json.dumps(row) + "\n" for row in rows))
    command = [sys.executable, "-m", "redraft", "run", str(source), "--out", str(results)]
    command.append("--fresh")  # or each arm would take over the drafts of the one before it
    subprocess.run(
        [*command, "--backoff", "0", "--concurrency", "4", "--policy", '{"timeout": 3600}', *flags],
        check=True,
        stdout=sys.stderr,
    )
    return [json.loads(line) for line in results.read_text().splitlines()]


def covered(result):
    return any(attempt["tier"] == 2 for attempt in result["attempts"])


def wilson(passed, rows, z=1.96):
    middle = (passed + z * z / 2) / (rows + z * z)
    reach = z * math.sqrt(passed * (rows - passed) / rows + z * z / 4) / (rows + z * z)
    return middle - reach, middle + reach


def sign_test(wins, losses):
    """The exact two-sided p-value that two arms are alike, from the rows on which they differ."""
    tail = sum(math.comb(wins + losses, k) for k in range(min(wins, losses) + 1))
    return min(1, 2 * tail / 2 ** (wins + losses))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("--rows", type=int, default=100)
    arguments = parser.parse_args()
    rows = [json.loads(line) for line in arguments.file.read_text().splitlines()[: arguments.rows]]
    OUT.mkdir(parents=True, exist_ok=True)

    first = run("one", rows, "--max-attempts", "1", "--no-tell-checks", "--no-guards")
    rows = [
        row | {"first": result["output"] if result["attempts"][0]["tier"] else None}
        for row, result in zip(rows, first, strict=True)
    ]
    job = ["--app", "benchmarks.quality:app", "--job", "continued", "--feedback"]
    arms = {"One attempt": first}
    for style in ("hint", "none", "chat"):
        arms[f"Up to three, feedback `{style}`"] = run(style, rows, *job, style)

    hint = [*map(covered, arms["Up to three, feedback `hint`"])]
    print(
        "| Arm | Passed | 95% interval | Calls | Calls per passed row | Repeats | p against `hint` |"
    )
    print("|---|---|---|---|---|---|---|")
    for name, results in arms.items():
        passes = [*map(covered, results)]
        calls = sum(result["usage"]["calls"] for result in results) + len(rows) * (
            results is not first
        )
        repeats = sum(attempt["repeated"] for result in results for attempt in result["attempts"])
        pairs = list(zip(passes, hint, strict=True))
        p = sign_test(pairs.count((True, False)), pairs.count((False, True)))
        low, high = wilson(sum(passes), len(rows))
        print(
            f"| {name} | {sum(passes)} of {len(rows)} | {low:.0%}–{high:.0%} | {calls} "
            f"| {calls / sum(passes):.2f} | {repeats} | {p:.3f} |"
        )
    # Attempts after a pass cannot change whether a row passed, so they are counted and not made.
    blind = sum(map(covered, arms["Up to three, feedback `none`"]))
    low, high = wilson(blind, len(rows))
    calls = 3 * len(rows)
    rate = f"{blind} of {len(rows)} | {low:.0%}–{high:.0%}"
    print(f"| Always three | {rate} | {calls} | {calls / blind:.2f} | | |")


if __name__ == "__main__":
    main()
