"""Counts what the guards do to recorded replies, and prints each one that they change or turn away.

    python -m benchmarks.guards REPLIES.jsonl IFEVAL.jsonl

Each row has a `prompt`, and a `reply` or a `response`. Keywords that a row requires become its
`contains`.
"""

import json
import re
import sys
from collections import Counter
from pathlib import Path

from redraft.testing import Harness

# How the prefaces in these files begin. It is apart from the guards' own wording, on purpose.
PREFACE = re.compile(
    r"¡?claro|aquí|voici|bien sûr|sure|certainly|absolutely|here['’ ]"
    r"|はい(?!、そう)|ハイ|分かりました|以下[はにの]|[^。\n]*(説明し|紹介し|まとめ|作成し|示し)ま(す|した)[。:]\n",
    re.IGNORECASE,
)


def outcomes_of(path, harness):
    outcomes = Counter()
    for number, line in enumerate(Path(path).read_text("utf-8").strip().split("\n"), 1):
        row = json.loads(line)
        terms = [
            term for options in row.get("kwargs", ()) for term in options.get("keywords") or ()
        ]
        input, reply = (
            {"prompt": row["prompt"], "contains": terms},
            row.get("reply") or row["response"],
        )
        result = harness.run("generate", input, replies=[reply], policy={"max_attempts": 1})
        outcome = result.attempts[0].flaw
        if outcome:
            print(f"{number} {outcome}: {result.feedback} {reply[:100]!r}", file=sys.stderr)
        elif result.attempts[0].reply:
            outcome = "trimmed"
            print(f"{number} trimmed: {reply.split(result.output)}", file=sys.stderr)
        outcomes[outcome or "untouched"] += 1
        if PREFACE.match(reply.strip()):
            stays = outcome in (None, "trimmed") and reply.strip().startswith(result.output[:30])
            fate = "stays" if stays else "removed" if outcome == "trimmed" else "turned away"
            outcomes[f"with a preface: {fate}"] += 1
            if stays:
                print(f"{number} preface stays: {reply[:100]!r}", file=sys.stderr)
    return outcomes


def main(paths):
    with Harness() as harness:
        for path in paths:
            print(Path(path).name)
            for outcome, rows in sorted(outcomes_of(path, harness).items()):
                print(f"| {outcome} | {rows} |")


if __name__ == "__main__":
    main(sys.argv[1:])
