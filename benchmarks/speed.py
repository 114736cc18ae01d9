"""redraft beside its peers: `make bench-engine`. Prints Markdown tables of medians and ranges.

Each contender keeps its processes, warmed up, for the whole comparison, and they take turns.
"""

import argparse
import os
import statistics
import subprocess
import sys
import time
from collections import defaultdict
from contextlib import ExitStack, closing
from http.client import HTTPConnection

from benchmarks.rig import Rig, cpu_seconds
from benchmarks.tables import ratio, row, spread
from benchmarks.workload import ATTEMPTS

SESSIONS = 1000


def ours(*flags, chat=False, worker=True):
    rig = Rig()
    rig.redis()
    if chat:
        rig.stand_in_model()
    if worker:
        rig.redraft_worker(*flags)
    rig.submitter(sys.executable, "benchmarks.producer")
    return rig


def celery(python, threads):
    rig, module = Rig(), "benchmarks.peers.plain_celery"
    rig.redis()
    quiet = ["--without-mingle", "--without-gossip", "--loglevel", "error"]
    rig.start(
        python,
        "-m",
        "celery",
        "-A",
        module,
        "worker",
        "-P",
        "threads",
        "-c",
        threads,
        *quiet,
        stderr=subprocess.DEVNULL,
    )
    rig.submitter(python, module)
    return rig


def on_postgres(python, module):
    rig = Rig()
    rig.postgres()
    rig.submitter(python, f"benchmarks.peers.{module}")
    return rig


def peers(options):
    cpu, makespan, trip = defaultdict(list), defaultdict(list), defaultdict(list)
    with ExitStack() as stack:
        rigs = {
            "redraft": stack.enter_context(ours()),
            "Plain Celery": stack.enter_context(celery(options.peers, 16)),
            "DBOS": stack.enter_context(on_postgres(options.peers, "with_dbos")),
            "LangGraph": stack.enter_context(on_postgres(options.peers, "with_langgraph")),
        }
        # Celery gets few threads for instant attempts, and one for each session when they wait.
        waiting = rigs | {"Plain Celery": stack.enter_context(celery(options.peers, SESSIONS))}
        for rig in {*rigs.values(), *waiting.values()}:
            rig.order("submit", 30, 0)
        for _ in range(options.runs):
            for name, rig in rigs.items():
                cpu[name].append(
                    1000
                    * rig.order("submit", options.instant, 0).cpu
                    / (options.instant * ATTEMPTS)
                )
            for name, rig in waiting.items():
                makespan[name].append(rig.order("submit", SESSIONS, 1).seconds)
            for name in ("redraft", "Plain Celery"):
                trip[name].append(1000 * rigs[name].order("round_trip", 50).answer)
            print(dict(cpu), dict(makespan), dict(trip), file=sys.stderr, flush=True)
    row(
        "",
        "CPU per attempt",
        "redraft's share",
        "Makespan",
        "redraft's share",
        "Round trip",
        "redraft's share",
    )
    row(*["---"] * 7)
    for name in rigs:
        cells = [name]
        for figures, unit in ((cpu, " ms"), (makespan, " s"), (trip, " ms")):
            cells += (
                [spread(figures[name], unit), ratio(figures["redraft"], figures[name])]
                if name in figures
                else ["", ""]
            )
        row(*cells)


def blocking(options):
    """The blocking client submits each session in turn, and then waits for each."""
    own, theirs, attempts = [], [], options.instant * ATTEMPTS
    with ours() as rig, celery(options.peers, 16) as plain:
        rig.order("one_by_one", 30)
        plain.order("submit", 30, 0)
        for _ in range(options.runs):
            own.append(1000 * rig.order("one_by_one", options.instant).cpu / attempts)
            theirs.append(1000 * plain.order("submit", options.instant, 0).cpu / attempts)
    figures = spread(own, " ms"), ratio(own, theirs), spread(theirs, " ms")
    row("CPU per attempt with the blocking `Client`, against plain Celery", *figures)


def per_attempt(rig, sessions, attempts=ATTEMPTS, job="bench"):
    run = rig.order("submit", sessions, 0, attempts, job)
    return 1000 * run.cpu / (sessions * attempts), 1000 * run.database_cpu / (sessions * attempts)


def long_sessions(options):
    """The difference between sessions of 30 and of 20 attempts is the cost of attempts 21 to 30."""
    with ours() as rig:
        per_attempt(rig, 100)
        runs = [
            (per_attempt(rig, 500), per_attempt(rig, 100, 20)[0], per_attempt(rig, 100, 30)[0])
            for _ in range(options.runs)
        ]
    small, in_redis = [run[0][0] for run in runs], [run[0][1] for run in runs]
    late = [3 * thirty - 2 * twenty for _, twenty, thirty in runs]
    row(
        "CPU per attempt at attempts 21 to 30",
        spread(late, " ms"),
        ratio(late, small),
        spread(small, " ms"),
    )
    row(
        "Redis CPU per attempt",
        spread(in_redis, " ms"),
        f"{1000 / statistics.median(in_redis):,.0f} attempts/s for one Redis",
    )


def _open_sessions(rig):
    names = (f"sessions:{status}" for status in ("queued", "running", "waiting"))
    return sum(int(count or 0) for count in rig.db.hmget("redraft:stats", *names))


def crowd(options):
    with ours("--concurrency", 10_000) as rig:
        rig.order("submit", 1, 0)
        rig.order("fill", 10_000, 40, 1)
        (process,) = rig.worker.children()
        sizes, most = [], 0
        while _open_sessions(rig):
            sizes.append(process.memory_info().rss)
            most = max(most, int(rig.db.hget("redraft:stats", "sessions:running")))
            time.sleep(0.5)
        lost = int(rig.db.hget("redraft:stats", "recovered_leases") or 0)
    row(
        f"{most:,} attempts awaiting in one process",
        f"{max(sizes) / 2**20:.0f} MB",
        f"{lost} leases lost",
    )


def idle(options):
    with ours() as rig:
        rig.order("submit", 10, 0)
        time.sleep(1)
        before = cpu_seconds(rig.worker)
        time.sleep(20)
        row(
            "Idle worker with its supervisor",
            f"{(cpu_seconds(rig.worker) - before) / 20:.2%} of a core",
        )


def start_up(options):
    commands = {
        "import pydantic, redis": ["-c", "import pydantic, redis"],
        "redraft --help": ["-m", "redraft", "--help"],
        "from redraft import Client": ["-c", "from redraft import Client"],
    }
    times = defaultdict(list)
    for _ in range(3 * options.runs + 1):
        for name, command in commands.items():
            began = time.perf_counter()
            subprocess.run(
                [sys.executable, *command], env={}, stdout=subprocess.DEVNULL, check=True
            )
            times[name].append(time.perf_counter() - began)
    for name, each in times.items():
        row(
            f"`{name}`",
            spread(each[1:], " s"),
            ratio(each[1:], times["import pydantic, redis"][1:]),
        )


def chat(options):
    with ours(chat=True) as rig:
        per_attempt(rig, 20, job="bench_chat")
        row(
            "CPU per attempt through `ctx.chat`",
            spread(
                [per_attempt(rig, 150, job="bench_chat")[0] for _ in range(options.runs)], " ms"
            ),
        )


def serve(options):
    """`GET /health`, which asks Redis, 500 times on one connection."""
    commands = {"redraft serve": ["redraft", "serve"], "stock": ["benchmarks.stock_uvicorn"]}
    times = defaultdict(list)
    with Rig() as rig:
        rig.redis()
        ports = {name: rig.web_server(*command) for name, command in commands.items()}
        for name, port in [*ports.items()] * (options.runs + 1):
            with closing(HTTPConnection("127.0.0.1", port)) as connection:
                began = time.perf_counter()
                for _ in range(500):
                    connection.request("GET", "/health")
                    assert b"ok" in connection.getresponse().read()
                times[name].append(2 * (time.perf_counter() - began))
    own, stock = (each[1:] for each in times.values())
    row("A request to `redraft serve`", spread(own, " ms"), ratio(own, stock), spread(stock, " ms"))


def memory(options):
    with ours(worker=False) as rig:

        def used():
            return rig.db.info("memory")["used_memory_dataset"]

        rig.order("fill", 1)
        empty = used()
        rig.order("fill", 2000)
        row("Redis bytes for a queued session", f"{(used() - empty) / 2000:,.0f}")


MEASURES = {
    each.__name__: each
    for each in (peers, blocking, long_sessions, crowd, idle, start_up, chat, serve, memory)
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measures", nargs="*", help=f"any of {', '.join(MEASURES)}; by default all")
    parser.add_argument("--peers", type=os.path.abspath, help="the Python of the peers' own venv")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument(
        "--instant", type=int, default=500, help="sessions in a run of instant attempts"
    )
    options = parser.parse_args()
    for name in options.measures or MEASURES:
        MEASURES[name](options)


if __name__ == "__main__":
    main()
