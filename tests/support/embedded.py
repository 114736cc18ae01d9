"""Faults for a folder's embedded Redis."""

import os
import resource
from contextlib import suppress

import psutil

from tests.support.basics import program


def server_of(data):
    """The Redis that works in this folder, which only the test's own commands can have started."""
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            is_ours = process.name().endswith("-server") and process.cwd() == str(data.resolve())
            if is_ours and process.status() != psutil.STATUS_ZOMBIE:
                return process
    return None


def survive_a_full_disk(deployment):
    """Makes `limit_disk` fail a write, as a full disk does, where it would kill the server."""
    (folder := deployment.folder / "bin").mkdir()
    real = program("redis-server", "valkey-server")
    (folder / "redis-server").write_text(f'#!/bin/sh\ntrap "" XFSZ\nexec {real} "$@"\n')
    (folder / "redis-server").chmod(0o755)
    (folder / "redis-check-aof").symlink_to(os.path.realpath(real))
    deployment.env["PATH"] = f"{folder}{os.pathsep}{deployment.env['PATH']}"


def limit_disk(run, data, size=None):
    """Fails Redis's writes beyond `size`, and the run's beyond 4 MB, which spares its log. None lifts both."""
    server, unlimited = server_of(data), resource.RLIM_INFINITY
    limits = dict.fromkeys([run, *run.children(recursive=True)] if run else [], 4 * 2**20)
    if server:
        limits.pop(server, None)
        limits[server] = size  # last, since the others start it again as soon as it stops
    for process, limit in limits.items():
        with suppress(psutil.NoSuchProcess):
            process.rlimit(resource.RLIMIT_FSIZE, (limit if size else unlimited, unlimited))


def append_only_file(data):
    return max([*data.glob("appendonlydir/*.incr.aof"), *data.glob("appendonly.aof")])


def tear(data, inside, ending=b""):
    """Cuts the append-only file off where it first has these bytes."""
    stored = (file := append_only_file(data)).read_bytes()
    file.write_bytes(stored[: stored.index(inside)] + ending)
