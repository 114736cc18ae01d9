import io
import os
import subprocess
import sys
from contextlib import chdir, redirect_stderr, redirect_stdout, suppress
from unittest import mock

import psutil

from redraft import Client, Settings
from redraft.cli.main import execute
from tests.support.basics import ROOT, Ledger, free_port, listening, new_namespace, until


class Deployment:
    """Real redraft processes in one folder and one namespace."""

    def __init__(self, folder, url, database_url=None, namespace=None):
        self.folder, self.namespace = folder, namespace or new_namespace()
        self.ledger = Ledger(folder / "ledger")
        self.env = {
            "PATH": f"{os.path.dirname(sys.executable)}{os.pathsep}{os.environ['PATH']}",
            "HOME": str(folder),
            "PYTHONPATH": str(ROOT),
            "LEDGER": str(self.ledger.path),
            "REDRAFT_APP": "tests.support.jobs:app",
            "REDRAFT_LEASE_SECONDS": "5",
        }
        self.set(namespace=self.namespace, redis_url=url or "")
        self.url, self.processes = url, []
        self.use_database(database_url)

    def use_database(self, database_url):
        self.set(database_url=database_url or "")
        names = {"redis_url": self.url, "namespace": self.namespace, "database_url": database_url}
        self.settings = Settings(**names, data_dir=self.folder / ".redraft")
        self.client = Client(settings=self.settings) if self.url else None

    def set(self, **settings):
        self.env |= {f"REDRAFT_{name.upper()}": str(value) for name, value in settings.items()}

    def start(self, *command, env=None, **options):
        log = self.folder / f"process-{len(self.processes)}.log"
        with log.open("w") as output:
            options = {
                "stdout": output,
                "stderr": output,
                "stdin": subprocess.DEVNULL,
                "cwd": self.folder,
            } | options
            process = psutil.Popen([*map(str, command)], env=self.env | (env or {}), **options)
        process.log = log
        self.processes.append(process)
        return process

    def worker(self, *queues, wait=True, env=None):
        """One worker process with no supervisor, so that a kill is final."""
        command = [sys.executable, "-m", "redraft", "worker-process", "warning", *queues]
        process = self.start(*command, stdin=subprocess.PIPE, env=env)
        if wait:
            self.await_worker(process)
        return process

    def workers(self, count):
        started = [self.worker(wait=False) for _ in range(count)]
        for process in started:
            self.await_worker(process)
        return started

    def await_worker(self, process):
        def announced():
            assert process.poll() is None, process.log.read_text()
            return any(f"-{process.pid}@" in each.name for each in self.client.overview().workers)

        until(announced, what="a worker to start")

    def server(self, *command, env=None):
        """Starts a command that takes --port, and gives its URL."""
        port = free_port()
        process = self.start(*command, "--port", port, env=env)
        until(lambda: process.poll() is not None or listening(port), what=f"{command} to listen")
        assert process.poll() is None, process.log.read_text()
        return f"http://127.0.0.1:{port}"

    def run(self, *command, code=0, stdin="", env=None):
        done = subprocess.run(
            [*map(str, command)],
            env=self.env | (env or {}),
            cwd=self.folder,
            input=stdin,
            text=True,
            capture_output=True,
        )
        assert code in (done.returncode, None), done.stdout + done.stderr
        assert "Traceback" not in done.stderr, done.stderr
        return done

    def cli(self, *arguments, **options):
        return self.run("redraft", *arguments, **options)

    def command(self, *arguments, code=0, env=None):
        """Like `cli`, but in this process, which saves a second each time."""
        out, err = io.StringIO(), io.StringIO()
        variables = self.env | {"REDRAFT_APP": ""} | (env or {})
        with (
            chdir(self.folder),
            mock.patch.dict(os.environ, variables),
            redirect_stdout(out),
            redirect_stderr(err),
        ):
            assert execute([*arguments]) == code, out.getvalue() + err.getvalue()
        return subprocess.CompletedProcess(arguments, code, out.getvalue(), err.getvalue())

    def logs(self):
        return "".join(process.log.read_text() for process in self.processes)

    def close(self):
        for process in self.processes:
            with suppress(psutil.NoSuchProcess):
                for each in [process, *process.children(recursive=True)]:
                    with suppress(psutil.NoSuchProcess):
                        each.kill()
            process.communicate()
        if self.client:
            self.client.close()


def kill(*processes):
    for process in processes:
        process.kill()
        process.wait()


def submit_many(fleet, job, inputs, **options):
    return [fleet.client.submit(job, input, **options) for input in inputs]
