"""The files and settings that each peer of benchmarks/calls.py shares with `redraft run`."""

import json
import os
from pathlib import Path

MODEL, AT_ONCE = "gpt-4o-mini", 500
URL = os.environ.get("REDRAFT_BASE_URL")


def prompts():
    return [json.loads(line)["prompt"] for line in Path("rows.jsonl").read_text().splitlines()]


def write(outputs):
    Path("results.jsonl").write_text(
        "".join(json.dumps({"output": each}) + "\n" for each in outputs)
    )
