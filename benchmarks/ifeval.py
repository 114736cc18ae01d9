"""The built-in checks against IFEval's verdicts, where both express the same instruction.

    python -m benchmarks.ifeval IFEVAL.jsonl

Each row has a `response`, its `instruction_id_list` with their `kwargs`, and the verdicts.
"""

import asyncio
import json
import re
import sys
from collections import defaultdict
from pathlib import Path

from redraft import Checks


def length(options):
    words = options["num_words"]
    return {"min_words": words} if options["relation"] == "at least" else {"max_words": words - 1}


AS_CHECKS = {
    "keywords:existence": lambda options: {"contains": options["keywords"]},
    "keywords:forbidden_words": lambda options: {"excludes": options["forbidden_words"]},
    "punctuation:no_comma": lambda options: {"excludes": [","]},
    "length_constraints:number_words": length,
    "detectable_format:json_format": lambda options: {"json_schema": {}},
    "detectable_format:title": lambda options: {"regex": r"<<[^\n]*[^\s<>][^\n]*>>"},
    "startend:quotation": lambda options: {"regex": r'(?s)^\s*".*"\s*$'},
    "startend:end_checker": lambda options: {
        "regex": rf'(?i){re.escape(options["end_phrase"].strip())}"*\s*$'
    },
}


async def main(path):
    agreed = defaultdict(list)
    for row in map(json.loads, Path(path).read_text("utf-8").strip().split("\n")):
        for kind, options, theirs in zip(
            row["instruction_id_list"], row["kwargs"], row["verdicts"], strict=True
        ):
            if kind in AS_CHECKS:
                scores = [
                    await each.score(None, row["response"], None)
                    for each in Checks(**AS_CHECKS[kind](options)).scorers()
                ]
                faults = [score.feedback for score in scores if not score.value]
                agreed[kind].append(theirs == (not faults))
                if not agreed[kind][-1]:
                    words = len(re.findall(r"\w+", row["response"]))
                    print(
                        f"{row['key']} {kind} {options}: IFEval says {theirs} ({words} \\w+ runs); {faults}",
                        file=sys.stderr,
                    )
    for kind, verdicts in agreed.items():
        print(f"| `{kind}` | {sum(verdicts)} of {len(verdicts)} |")


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1]))
