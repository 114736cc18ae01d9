import subprocess
from contextlib import suppress

import redis

from tests.support.basics import free_port, program, until


class RedisServer:
    def __init__(self, folder, *flags, password=None, sentinel_for=None, config=None):
        folder.mkdir(parents=True, exist_ok=True)
        self.port = free_port()
        self.url = f"redis://{f':{password}@' if password else ''}127.0.0.1:{self.port}/0"
        self.db = redis.Redis.from_url(self.url, decode_responses=True, protocol=2)
        self.command = [program("redis-server", "valkey-server"), *([config] if config else [])]
        if sentinel_for:
            (folder / "sentinel.conf").write_text(
                f"sentinel monitor main 127.0.0.1 {sentinel_for.port} 1\n"
                "sentinel down-after-milliseconds main 1500\nsentinel failover-timeout main 4000\n"
            )
            self.command += [folder / "sentinel.conf", "--sentinel"]
        else:
            self.command += ["--save", "", *flags] + (
                ["--requirepass", password] if password else []
            )
        self.command += ["--port", str(self.port), "--bind", "127.0.0.1", "--dir", folder]
        self.start()

    def start(self):
        self.process = subprocess.Popen(self.command, stdout=subprocess.DEVNULL)
        until(self._answers, what="Redis to start")

    def kill(self):
        self.process.kill()
        self.process.wait()

    def _answers(self):
        with suppress(redis.ConnectionError):
            return self.db.ping()


_KEPT = {"batch", "batches", "tenant", "database", "departures"}
_OF_THE_FLEET = {
    "stats",
    "recipes",
    "described",
    "posts",
    "workers",
    "alive",
    "lanes",
    "schedules",
    "ticks",
    "pace",
    "last",
}
_EXPIRING = {"saving", "fenced", "rate", "failing", "signed-out"}


def leaks(db, namespace):
    """Whatever is left that should not be, once every session is final and handed over."""
    found = []
    for key in db.scan_iter(f"{namespace}:*", count=5000):
        kind = key.split(":")[1]
        if kind == "due":
            found += [f"due:{entry}" for entry in db.zrange(key, 0, -1) if entry[1] != ":"]
        elif kind in ("batch", "tenant"):
            counters = (
                "held_tokens",
                "held_cost",
                "sent",
                "blocked",
                "fresh",
                "late",
                "stumbled",
                "running",
                "queued",
                "wrapping",
                "deferred",
            )
            found += [f"{key}.{name}" for name in counters if int(db.hget(key, name) or 0)]
        elif kind == "stats":
            found += [
                f"stats.{n}"
                for n in (
                    "sessions:running",
                    "sessions:waiting",
                    "wrapping",
                    "pump_errors",
                    "backlog:default",
                )
                if int(db.hget(key, n) or 0)
            ]
        elif kind == "outcomes":
            owner = key.replace("outcomes", "batch", 1)
            found += [key] * (db.ttl(key) == -1 and not db.exists(owner))
        elif kind in _EXPIRING:
            found += [key] * (db.ttl(key) == -1)
        elif kind not in {
            *_KEPT,
            *_OF_THE_FLEET,
            "celery",
        }:
            found.append(key)
    return found
