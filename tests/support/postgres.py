"""A real Postgres on loopback, which a test may kill or freeze."""

import os
import shutil
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path

import psutil
import psycopg

from tests.support.basics import free_port, new_namespace, program, until


class Postgres:
    def __init__(self, *, durable=False):
        debian = sorted(map(str, Path("/usr/lib/postgresql").glob("*/bin/initdb")), reverse=True)
        self.programs = Path(program("initdb", *debian)).resolve().parent
        self.folder, self.port = Path(tempfile.mkdtemp(prefix="postgres-")), free_port()
        self.url = f"postgresql://redraft@127.0.0.1:{self.port}/postgres"
        self.user = "nobody" if os.getuid() == 0 else None  # it refuses to run as root
        if self.user:
            shutil.chown(self.folder, self.user)
        options = ["-D", ".", "-U", "redraft", "-A", "trust", "-E", "UTF8", "--no-sync"]
        assert self._spawn("initdb", *options).wait() == 0
        self.flags = [] if durable else ["-F"]
        self.start()

    def start(self):
        listening = ["-p", str(self.port), "-h", "127.0.0.1", "-k", ""]
        self.process = self._spawn("postgres", "-D", ".", *listening, *self.flags)
        until(self._answers, what="Postgres to start")

    def new_database(self):
        """The URL of an empty schema, which is quicker to make than a database."""
        name = new_namespace()
        with psycopg.connect(self.url, autocommit=True) as db:
            db.execute(f"CREATE SCHEMA {name}")
        return f"{self.url}?options=-csearch_path%3D{name}"

    def freeze(self):
        self._each(psutil.Process.suspend)

    def thaw(self):
        self._each(psutil.Process.resume)

    def kill(self):
        self.freeze()  # so that it starts no process meanwhile
        family = self._each(psutil.Process.kill)
        self.process.wait()
        until(lambda: not any(map(_is_running, family)), what="Postgres to end")

    def close(self):
        if self.process.poll() is None:
            self.thaw()
            self.process.send_signal(3)  # unlike a kill, this frees its shared memory
            self.process.wait()
        shutil.rmtree(self.folder)

    def _each(self, action):
        action(self.process)
        children = self.process.children() if self.process.is_running() else []
        for child in {*children, *getattr(self, "_children", ())}:
            with suppress(psutil.NoSuchProcess):
                action(child)
        self._children = children or getattr(self, "_children", [])
        return self._children

    def _spawn(self, name, *arguments):
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        command = [self.programs / name, *arguments]
        return psutil.Popen(command, cwd=self.folder, user=self.user, **quiet)

    def _answers(self):
        with suppress(psycopg.OperationalError), psycopg.connect(self.url):
            return True


def _is_running(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False
