"""The headline benchmark: one file of rows through each tool, against a model that takes 0.5 s.

Each run is a fresh process in a fresh folder, and the tools take turns. It prints Markdown tables.
"""

import argparse
import fcntl
import json
import os
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple
from urllib.request import Request, urlopen

import psutil
import redis

from benchmarks.peers.rows import AT_ONCE, MODEL
from benchmarks.rig import Rig, cpu_seconds, kill_tree
from benchmarks.stand_in import TEXT
from benchmarks.tables import ratio, row, spread

PLAIN, JUDGED = "redraft", "redraft with a budget, three checks and a judge"
BY_URL, ON_POSTGRES = "redraft by `--base-url`", "redraft on Postgres"
RULES = [
    "--budget-cost",
    "50",
    "--contains",
    "lamp",
    "--excludes",
    "cheap",
    "--max-words",
    "80",
    "--rubric",
    "Plain.",
]
PEERS = {
    "lm-deluge": ("lm-deluge", "with_lm_deluge"),
    "Curator": ("curator", "with_curator"),
    "A bare aiohttp loop": ("aiohttp", "bare_aiohttp"),
}
# Curator would report usage and download tables.
OFFLINE = {
    "TELEMETRY_ENABLED": "false",
    "CURATOR_VIEWER": "false",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "HF_HUB_OFFLINE": "1",
}


class Tool(NamedTuple):
    command: list
    env: dict
    calls_per_row: int = 1
    on_postgres: bool = False


class Figures(NamedTuple):
    cpu: float
    wall: float
    first_call: float
    redis_cpu: float
    megabytes: float
    """Of its largest process at its largest, and the same of its Redis."""


def redraft(options, rig):
    """`redraft run`, with its model named as in the README."""
    python = Path(f"{options.venvs}-redraft/bin/python").absolute()
    run = [python, "-m", "redraft", "run", "rows.jsonl", "--concurrency", str(AT_ONCE)]
    named = {"REDRAFT_BASE_URL": "", "OPENAI_BASE_URL": rig.env["REDRAFT_BASE_URL"]}
    return Tool(run, named | {"REDRAFT_MODEL": f"openai:{MODEL}"})


def tools(options, rig):
    plain = redraft(options, rig)
    found = {PLAIN: plain, BY_URL: plain._replace(env={})}
    found[JUDGED] = Tool([*plain.command, *RULES], plain.env, 2)
    found[ON_POSTGRES] = plain._replace(on_postgres=True)
    for name, (venv, module) in PEERS.items():
        folder = Path(f"{options.venvs}-{venv}").absolute()
        tables = folder.glob("lib/*/site-packages/litellm/litellm_core_utils/tokenizers")
        env = OFFLINE | {"TIKTOKEN_CACHE_DIR": str(next(tables, ""))}
        found[name] = Tool([folder / "bin/python", "-m", f"benchmarks.peers.{module}"], env)
    return {name: tool for name, tool in found.items() if name not in options.without}


class Trial:
    """One tool in a folder of its own, with the stand-in's counts from zero."""

    def __init__(self, rig, tool, rows):
        self.folder, self.tool, self.rows = Path(tempfile.mkdtemp(dir=rig.folder)), tool, rows
        self.url = rig.env["REDRAFT_BASE_URL"]
        self.env = rig.env | {"HOME": str(self.folder), "OPENAI_API_KEY": "none"} | tool.env
        self.postgres = rig.database if tool.on_postgres else None
        if self.postgres:
            self.env["REDRAFT_DATABASE_URL"] = rig.new_database()
        lines = (json.dumps({"id": n, "prompt": f"Describe lamp number {n}."}) for n in range(rows))
        with (self.folder / "rows.jsonl").open("w") as file:
            file.writelines(f"{line}\n" for line in lines)
        self.counts("DELETE")

    def counts(self, method="GET"):
        with urlopen(Request(f"{self.url}/counts", method=method)) as reply:
            return json.load(reply)

    def start(self):
        with (self.folder / "log").open("w") as log:
            return psutil.Popen(
                self.tool.command, cwd=self.folder, env=self.env, stdout=log, stderr=log
            )

    def run(self):
        """Runs the tool to its end, and checks every output."""
        (data := self.folder / ".redraft").mkdir(exist_ok=True)
        with (data / "users.lock").open("w") as lock:
            # This keeps the embedded Redis alive, to be asked for its CPU time.
            fcntl.flock(lock, fcntl.LOCK_SH)
            before = cpu_seconds(self.postgres) if self.postgres else 0
            began = time.time()
            _, status, usage = os.wait4(self.start().pid, 0)
            wall, (in_redis, redis_bytes) = time.time() - began, used_by_redis(data)
        if status:
            raise RuntimeError((self.folder / "log").read_text()[-2000:])
        # Line by line, because the next child's peak memory would start from this process's.
        with (self.folder / "results.jsonl").open() as lines:
            for number, line in zip(range(self.rows), lines, strict=True):
                if json.loads(line)["output"] != TEXT.format(number):
                    raise AssertionError(f"The outputs of {self.tool.command} are wrong.")
        cpu = usage.ru_utime + usage.ru_stime + in_redis
        cpu += cpu_seconds(self.postgres) - before if self.postgres else 0
        megabytes = usage.ru_maxrss / 2**10 + redis_bytes / 2**20
        return Figures(cpu, wall, self.counts()["first"] - began, in_redis, megabytes)

    def repeats_after_a_kill(self):
        """Kills every process of the tool halfway, its Redis too, and runs it again."""
        process, calls = self.start(), self.rows * self.tool.calls_per_row
        while self.counts()["calls"] < calls / 2:
            time.sleep(0.02)
        kill_tree(process)
        self.run()
        return self.counts()["calls"] - calls


def used_by_redis(data):
    """The CPU time and the most memory of the folder's embedded Redis, which is then stopped."""
    if not (data / "url").exists():
        return 0, 0
    with redis.Redis.from_url((data / "url").read_text(), protocol=2) as server:
        used = server.info()
        server.shutdown()
    times = (f"used_cpu_{kind}{whose}" for kind in ("sys", "user") for whose in ("", "_children"))
    return sum(used[name] for name in times), used["used_memory_peak"]


def report(runs, repeats, rows):
    figures = {name: Figures(*zip(*each, strict=True)) for name, each in runs.items()}
    row(
        "",
        *(
            cell
            for name in ("CPU", "Wall time", "First call")
            for cell in (name, "redraft's share")
        ),
    )
    row(*["---"] * 7)
    for name, each in figures.items():
        pairs = zip(each[:3], figures[PLAIN], strict=False)
        row(name, *(cell for own, ours in pairs for cell in (spread(own, " s"), ratio(ours, own))))
    print()
    if JUDGED in figures:
        row(
            "CPU for each call, judged against plain",
            ratio([cpu / 2 for cpu in figures[JUDGED].cpu], figures[PLAIN].cpu),
        )
    for name, each in figures.items():
        if any(each.redis_cpu):
            row(
                f"Redis CPU for each row: {name}",
                spread([1000 * cpu / rows for cpu in each.redis_cpu], " ms"),
            )
    for name, each in repeats.items():
        row(f"Calls repeated after `kill -9` halfway: {name}", spread(each, digits=0))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--venvs", default=".venv", help="the tools are in VENVS-redraft, VENVS-curator and so on"
    )
    parser.add_argument("--without", action="append", default=[], help="a tool to leave out")
    parser.add_argument("--rows", type=int, default=5000)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--kills", type=int, default=1)
    options = parser.parse_args()
    runs, repeats = defaultdict(list), defaultdict(list)
    with Rig() as rig:
        rig.stand_in_model(seconds=0.5, name=MODEL)
        if ON_POSTGRES not in options.without:
            rig.postgres()
        contenders = tools(options, rig)
        # A short run compiles each one's modules, and reads them from the disk.
        for tool in contenders.values():
            Trial(rig, tool, 10).run()
        for _ in range(options.runs):
            for name, tool in contenders.items():
                runs[name].append(Trial(rig, tool, options.rows).run())
                print(name, runs[name][-1], file=sys.stderr)
        for name, tool in [*contenders.items()] * options.kills:
            repeats[name].append(Trial(rig, tool, options.rows).repeats_after_a_kill())
    report(runs, repeats, options.rows)


if __name__ == "__main__":
    main()
