"""The record at scale: one large batch from its submit to its export, and reads with all of it stored.

Redis has a `maxmemory` of 256 MB. It prints a Markdown table for one database.
"""

import argparse
import statistics
import sys
import time
from collections import defaultdict
from contextlib import suppress

import psutil

from benchmarks.rig import Rig
from benchmarks.tables import row
from redraft import Client, Settings

SMALL, READS, MB = 10_000, 300, 2**20


class Deployment:
    """One namespace with a database of its own, and one batch of so many rows."""

    def __init__(self, rig, database, rows):
        self.rig, self.rows, self.name = rig, rows, f"rows-{rows}"
        url = rig.new_database() if database == "postgres" else f"sqlite:///{rig.folder}/{rows}.db"
        self.env = {"REDRAFT_NAMESPACE": self.name, "REDRAFT_DATABASE_URL": url}
        redis_url = rig.env["REDRAFT_REDIS_URL"]
        self.client = Client(
            settings=Settings(redis_url=redis_url, namespace=self.name, database_url=url)
        )
        self.batch = self.client.batch("b")
        self.peaks = defaultdict(int)

    def run(self):
        rig = self.rig
        rig.env |= self.env
        with (rig.folder / "rows.csv").open("w") as file:
            file.write("id,name\n")
            file.writelines(f"{n},Lamp number {n}\n" for n in range(self.rows))
        began = time.monotonic()
        rig.redraft_worker()
        job = ["--job", "bench_row", "--app", "benchmarks.ours:app", "--name", "b"]
        self.watch("The submit", "batch", "submit", "rows.csv", *job)
        self.watch("`batch wait`", "batch", "wait", "b")
        self.watch("The export", "batch", "export", "b", "--out", "out.csv")
        self.seconds = time.monotonic() - began
        rig.worker.terminate()
        rig.worker.wait()
        counts = self.batch.status().counts
        with (rig.folder / "out.csv").open() as file:
            exported = sum(1 for _ in file) - 1
        if not exported == counts["passed"] + counts["paused"] == self.rows:
            raise AssertionError(f"{exported} rows were exported, and the batch has {counts}.")
        keys = rig.db.scan_iter(f"{self.name}:*")
        self.bytes_left = sum(rig.db.memory_usage(key, samples=0) or 0 for key in keys)

    def watch(self, name, *command):
        process = self.rig.start(sys.executable, "-m", "redraft", *command)
        while process.poll() is None:
            workers = self.rig.worker.children()
            for label, each in [(name, process), *(("The worker", each) for each in workers)]:
                with suppress(psutil.NoSuchProcess):
                    self.peaks[label] = max(self.peaks[label], each.memory_info().rss)
            used = self.rig.db.info("memory")["used_memory"]
            self.peaks["Redis"] = max(self.peaks["Redis"], used)
            time.sleep(0.2)

    def reads(self, number):
        """Each is of another row, or from another place in its listing."""
        n = number * 7919 % self.rows
        client = self.client
        [found] = timed(times := {}, "A read by key", client.find, str(n))
        timed(times, "A page of the inbox", client.inbox, cursor=f"1.500000:{n // 2:015}")
        timed(times, "A page of history", client.history, since=found.created_at)
        timed(times, "One session's history", client.history, found.session_id)
        timed(
            times,
            "A page of one batch's drafts",
            client.history,
            batch="b",
            kind="draft",
            since=found.created_at,
        )
        timed(times, "A page of one person's decisions", client.history, by="ana", job="bench_row")
        return times


def timed(times, name, read, *arguments, **options):
    began = time.perf_counter()
    value = read(*arguments, **options)
    times[name] = time.perf_counter() - began
    if not len(value):
        raise AssertionError(f"{name} is empty.")
    return value


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("database", choices=["sqlite", "postgres"])
    parser.add_argument("--rows", type=int, default=1_000_000)
    options = parser.parse_args()
    with Rig() as rig:
        rig.redis("--maxmemory", "256mb")
        if options.database == "postgres":
            rig.postgres()
        both = [Deployment(rig, options.database, rows) for rows in (SMALL, options.rows)]
        times = [defaultdict(list) for _ in both]
        for each in both:
            each.run()
            for waiting in each.client.inbox(limit=20):
                each.client.approve(waiting.session_id, by="ana")
        for number in range(READS):
            for each, own in zip(both, times, strict=True):
                for name, seconds in each.reads(number).items():
                    own[name].append(seconds)
    row(options.database, *(f"{each.rows:,} rows" for each in both))
    row(*["---"] * 3)
    row("From the submit to the export", *(f"{each.seconds:,.0f} s" for each in both))
    row(
        "Redis memory for a finished row",
        *(f"{each.bytes_left / each.rows:.2f} bytes" for each in both),
    )
    for name in both[0].peaks:
        row(f"{name} at its largest", *(f"{each.peaks[name] / MB:.0f} MB" for each in both))
    for name in times[0]:
        row(name, *(f"{statistics.median(own[name]) * 1000:.1f} ms" for own in times))


if __name__ == "__main__":
    main()
