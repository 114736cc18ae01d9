"""Starts a contender with its database, and measures the CPU of all its processes."""

import glob
import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NamedTuple

import psutil
import psycopg
import redis

ROOT = Path(__file__).parent.parent


class Run(NamedTuple):
    seconds: float
    cpu: float
    database_cpu: float
    answer: object


def cpu_seconds(process):
    """With its children, living or ended."""
    total = 0
    for each in [process, *process.children(recursive=True)]:
        with suppress(psutil.NoSuchProcess):
            total += sum(each.cpu_times()[:4])
    return total


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class Rig(ExitStack):
    def __init__(self):
        super().__init__()
        self.folder = Path(self.enter_context(tempfile.TemporaryDirectory()))
        self.env = {
            "PATH": os.environ["PATH"],
            "PYTHONPATH": str(ROOT),
            "C_FORCE_ROOT": "1",
            "LANG": "C.UTF-8",
        }
        self.measured = []

    def start(self, *command, measured=True, **options):
        process = psutil.Popen(
            [*map(str, command)],
            env=self.env,
            cwd=self.folder,
            **{"stdout": subprocess.DEVNULL} | options,
        )
        self.callback(kill_tree, process)
        self.measured += [process] * measured
        return process

    def redis(self, *flags):
        port = free_port()
        self.database = self.start(
            "redis-server",
            ROOT / "config/redis.conf",
            "--port",
            port,
            "--bind",
            "127.0.0.1",
            *flags,
        )
        self.env["BENCH_URL"] = self.env["REDRAFT_REDIS_URL"] = f"redis://127.0.0.1:{port}/0"
        self.db = redis.Redis(port=port, protocol=2)
        _await_port(port)

    def postgres(self):
        """It syncs each commit, as the rig's Redis does each write."""
        initdb = Path(
            max(glob.glob("/usr/lib/postgresql/*/bin/initdb"), default=shutil.which("initdb"))
        )
        user, port = {"user": "nobody"} if os.geteuid() == 0 else {}, free_port()
        self.folder.chmod(0o777)
        self.start(
            initdb,
            "-D",
            "data",
            "-U",
            "bench",
            "-A",
            "trust",
            "-E",
            "UTF8",
            "-N",
            measured=False,
            **user,
        ).wait()
        settings = [
            "-c",
            "unix_socket_directories=",
            "-c",
            "log_min_messages=panic",
        ]
        self.database = self.start(
            initdb.with_name("postgres"), "-D", "data", "-p", port, *settings, **user
        )
        self.env["BENCH_URL"] = f"postgresql://bench@127.0.0.1:{port}/postgres"
        while subprocess.run(
            [initdb.with_name("pg_isready"), "-q", "-h", "127.0.0.1", "-p", str(port)]
        ).returncode:
            time.sleep(0.1)

    def new_database(self):
        """The URL of an empty database in its Postgres."""
        name = f"bench_{time.monotonic_ns()}"
        with psycopg.connect(self.env["BENCH_URL"], autocommit=True) as db:
            db.execute(f"CREATE DATABASE {name}")
        return f"{self.env['BENCH_URL'].rpartition('/')[0]}/{name}"

    def redraft_worker(self, *flags):
        self.worker = self.start(
            sys.executable,
            "-m",
            "redraft",
            "worker",
            "--app",
            "benchmarks.ours:app",
            *flags,
            stderr=subprocess.DEVNULL,
        )

    def stand_in_model(self, seconds=0, name="stand-in"):
        port = free_port()
        self.start(sys.executable, "-m", "benchmarks.stand_in", port, seconds, measured=False)
        _await_port(port)
        self.env |= {"REDRAFT_MODEL": name, "REDRAFT_BASE_URL": f"http://127.0.0.1:{port}/v1"}

    def web_server(self, module, *arguments):
        port = free_port()
        self.start(
            sys.executable, "-m", module, *arguments, "--port", port, stderr=subprocess.DEVNULL
        )
        _await_port(port)
        return port

    def submitter(self, python, module):
        self.producer = self.start(
            python, "-m", module, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        )

    def cpu(self):
        return sum(map(cpu_seconds, self.measured)), cpu_seconds(self.database)

    def order(self, *order):
        before = self.cpu()
        seconds = self._say(json.dumps(order))
        after = self.cpu()
        answer = self._say("check")
        if not answer:
            raise AssertionError(f"A final state is wrong after {order}.")
        return Run(seconds, after[0] - before[0], after[1] - before[1], answer)

    def _say(self, line):
        print(line, file=self.producer.stdin, flush=True)
        return json.loads(self.producer.stdout.readline())


def kill_tree(process):
    with suppress(psutil.NoSuchProcess):
        for each in [process, *process.children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                each.kill()
    process.wait()


def _await_port(port):
    while True:
        with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
            return
        time.sleep(0.02)
