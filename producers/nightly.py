"""A night's work: `python -m producers.nightly FILE [--stronger MODEL]`.

It runs the rows that are new or changed under a budget and a deadline, gives the weak ones a
second round, and writes an export and a report. To have the fleet run a file by itself, see
config/schedules.toml.
"""

import argparse
import subprocess
import sys
import time
from pathlib import Path

from redraft import Client, read_rows

NIGHT_SECONDS = 6 * 3600


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file")
    parser.add_argument("--stronger", help="the model for the second round")
    parser.add_argument("--budget-tokens", type=int, default=2_000_000)
    parser.add_argument("--out", type=Path, default=Path("out"))
    arguments = parser.parse_args()
    morning = time.monotonic() + NIGHT_SECONDS

    with Client() as client:
        batch = client.submit_batch(
            "describe",
            read_rows(arguments.file, require=["sku", "name", "material"]),
            key="sku",
            policy={"plateau": {"patience": 1}},
            budget_tokens=arguments.budget_tokens,
            renew_budget=True,
            deadline=NIGHT_SECONDS,
        )
        for problem in batch.submitted.problems:
            print(f"Bad row: {problem}")
        status = batch.wait()
        if (
            arguments.stronger
            and status.state == "done"
            and (left := morning - time.monotonic()) > 0
        ):
            batch.reprocess(status="exhausted", model=arguments.stronger, deadline=left)
            status = batch.wait()
        batch.export(arguments.out / "descriptions.xlsx")

    report = ["batch", "report", batch.id, "--html", str(arguments.out / "report.html")]
    subprocess.run(
        [sys.executable, "-m", "redraft", *report, "--what-if", "threshold=0.6"], check=True
    )
    return int(status.state == "paused")


if __name__ == "__main__":
    sys.exit(main())
