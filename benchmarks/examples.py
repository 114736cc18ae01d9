"""Passes and cost with and without examples, on two tasks and one attempt at each row.

    python -m benchmarks.examples COMMONGEN.jsonl [--rows 100]

Each row of the file has `id` and `contains`. The model comes from the REDRAFT_* settings. Give it a price
at which output costs four times what input does, so that "learned" weighs tokens as the table does.
"""

import argparse
import itertools
import json
import random
import statistics
from pathlib import Path

from redraft import App
from redraft.checks.similarity import shingles_of, similarity

OUT = Path("out/examples")
MATERIALS = (
    "brass",
    "oak",
    "steel",
    "copper",
    "bamboo",
    "ceramic",
    "glass",
    "walnut",
    "marble",
    "pine",
)
THINGS = (
    *("ladle", "lamp", "tray", "bowl", "stool", "vase", "clock", "shelf", "mug", "mirror"),
    *("hook", "frame", "jug", "coaster", "candlestick"),
)
SHOP = """
prompt = "Write a description of a {material} {thing} for a web shop."
contains = ["{material}", "{thing}"]
excludes = ["perfect", "amazing", "best"]
max_words = 30
"""
SENTENCE = """
prompt = "Write one sentence about a scene from daily life with these words: {words}."
max_words = 30
"""


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("--rows", type=int, default=100)
    arguments = parser.parse_args()
    products = random.Random(1).sample([*itertools.product(MATERIALS, THINGS)], arguments.rows)
    sentences = map(json.loads, arguments.file.read_text().splitlines()[: arguments.rows])
    tasks = {
        "shop": (SHOP, [{"material": material, "thing": thing} for material, thing in products]),
        "sentence": (
            SENTENCE,
            [
                {"words": ", ".join(row["contains"]), "contains": row["contains"]}
                for row in sentences
            ],
        ),
    }
    OUT.mkdir(parents=True, exist_ok=True)
    print("| Task | `examples` | Passed | Turned away as copies | Cost of a pass | Similarity |")
    print("|---|---|---|---|---|---|")
    for task, (job, rows) in tasks.items():
        (OUT / f"{task}.toml").write_text(job)
        for examples in (0, 1, 3, "learned"):
            policy = {"examples": examples, "max_attempts": 1, "temperature": 0.8, "timeout": 3600}
            options = {"fresh": True, "breaker": False, "concurrency": 4, "progress": False}
            name, file = f"{task}-{examples}", str(OUT / f"{task}.toml")
            batch = App().map(file, rows, name=name, policy=policy, **options)
            print(f"| {task} | {examples} | {' | '.join(figures(batch))} |", flush=True)


def figures(batch):
    """A token of output counts as four of input, as in most price lists."""
    results, usage = [*batch.results()], batch.status().usage
    texts = [shingles_of(each.output) for each in results if each.passed]
    copies = sum(attempt.flaw == "copied" for each in results for attempt in each.attempts)
    cost = f"{(usage.input_tokens + 4 * usage.output_tokens) / len(texts):,.0f}" if texts else ""
    pairs = [similarity(*pair) for pair in itertools.combinations(texts, 2)]
    return str(len(texts)), str(copies), cost, f"{statistics.mean(pairs):.2f}" if pairs else ""


if __name__ == "__main__":
    main()
