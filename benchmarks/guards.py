"""Counts the guards' false alarms on real responses, and prints each one and each trimmed draft.

    python -m benchmarks.guards IFEVAL.jsonl

Each row has a `prompt` and a `response`. Keywords that a row requires become its `contains`.
"""

import json
import sys
from collections import Counter
from pathlib import Path

from redraft.testing import Harness


def main(path):
    outcomes = Counter()
    with Harness() as harness:
        for row in map(json.loads, Path(path).read_text("utf-8").strip().split("\n")):
            terms = [term for options in row["kwargs"] for term in options.get("keywords") or ()]
            input, reply = {"prompt": row["prompt"], "contains": terms}, row["response"]
            result = harness.run("generate", input, replies=[reply], policy={"max_attempts": 1})
            if flaw := result.attempts[0].flaw:
                print(f"{row['key']} {flaw}: {reply[:200]!r}", file=sys.stderr)
            elif result.output != reply.strip():
                flaw, removed = "trimmed", reply.split(result.output)
                print(f"{row['key']} trimmed: {removed}", file=sys.stderr)
            outcomes[flaw or "untouched"] += 1
    for outcome, rows in outcomes.most_common():
        print(f"| {outcome} | {rows} of {outcomes.total()} |")


if __name__ == "__main__":
    main(sys.argv[1])
