"""What `unique` costs for a row as its batch grows, and how many planted near-duplicates it finds.

One worker runs a job that calls no model. It prints a Markdown table.
"""

import argparse
import time

from benchmarks.rig import Rig
from benchmarks.tables import row
from benchmarks.workload import is_planted
from redraft import Client, Settings

PARTS = 10


def run(rig, client, job, count):
    """Gives the milliseconds of CPU for a row in each tenth, and the rows that were tried again."""
    (worker,) = rig.worker.children()
    size, times = count // PARTS, []
    for start in range(0, count, size):
        before = sum(worker.cpu_times()[:2])
        rows = ({"id": n} for n in range(start, start + size))
        batch = client.submit_batch(job, rows, name=job, append=bool(start))
        batch.wait()
        times.append((sum(worker.cpu_times()[:2]) - before) / size * 1000)
    if batch.status().counts["passed"] != count:
        raise AssertionError(f"The batch has {batch.status().counts}.")
    return times, {int(each.key) for each in batch.results() if len(each.attempts) > 1}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("database", choices=["sqlite", "postgres"])
    parser.add_argument("--rows", type=int, default=100_000)
    options = parser.parse_args()
    with Rig() as rig:
        rig.redis()
        url = f"sqlite:///{rig.folder}/record.db"
        if options.database == "postgres":
            rig.postgres()
            url = rig.new_database()
        rig.env["REDRAFT_DATABASE_URL"] = url
        client = Client(settings=Settings(redis_url=rig.env["REDRAFT_REDIS_URL"], database_url=url))
        rig.redraft_worker()
        while not client.overview().workers:
            time.sleep(0.1)
        plain, _ = run(rig, client, "bench_text", options.rows // PARTS)
        times, retried = run(rig, client, "bench_distinct", options.rows)
    planted = {n for n in range(options.rows) if is_planted(n)}
    twins = {n // 2 for n in planted}
    found = sum(n in retried or n // 2 in retried for n in planted)
    row(options.database, f"{options.rows:,} rows")
    row("---", "---")
    row("CPU for a row without the check", f"{sum(plain) / PARTS:.1f} ms")
    row("With it, in each tenth of the batch", ", ".join(f"{each:.1f}" for each in times) + " ms")
    row("Planted near-duplicates that were found", f"{found:,} of {len(planted):,}")
    row("Other rows that were tried again", f"{len(retried - planted - twins):,}")


if __name__ == "__main__":
    main()
