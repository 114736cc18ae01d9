"""Runs a nightly file through `redraft run` and its embedded Redis, with seeded faults."""

import csv
import json
import random
import re
from collections import Counter
from contextlib import suppress

import psutil
import redis

from tests.support.basics import until
from tests.support.embedded import append_only_file, limit_disk, server_of, survive_a_full_disk
from tests.support.model_server import Failure

FAULTS = ("kill_redis", "fill_disk", "fill_memory", "kill_run", "cut_power")
ROWS, NEW_EACH_NIGHT, AT_ONCE = 400, 300, 8
RUN = ("redraft", "run", "rows.csv", "--out", "out.jsonl", "--concurrency", AT_ONCE)
RULES = ("--contains", "fine", "--backoff", "0", "--feedback", "chat")


class HardNights:
    """`excused` counts the replies that a fault may rightly have made it pay for again."""

    def __init__(self, deployment, model, seed):
        self.folder, self.random, self.data = (
            deployment,
            random.Random(seed),
            deployment.folder / ".redraft",
        )
        self.replies, self.excused, self.allowed = [], 0, 0
        deployment.set(model="stand-in", base_url=model.url, app="", lease_seconds=2)
        survive_a_full_disk(deployment)
        model.reply = self.reply

    def reply(self, body):
        """Fails now and then, misses the check at a third of the first attempts, and keeps to `allowed`."""
        until(lambda: len(self.replies) < self.allowed, 300)
        if random.random() < 0.03:
            return Failure(500)
        said = json.dumps(body["messages"])
        row, is_retry = int(re.search(r"Row (\d+)", said)[1]), "poor" in said
        self.replies.append((row, is_retry))
        return f"A {'fine' if is_retry or row % 3 else 'poor'} answer to row {row}."

    def night(self, number):
        """Gives the problems of one night, which meets each fault once."""
        ids = range(first := number * NEW_EACH_NIGHT, first + ROWS)
        with (self.folder.folder / "rows.csv").open("w", newline="") as file:
            rows = [(n, f"Row {n}") for n in ids]
            csv.writer(file).writerows([("id", "prompt"), *rows, ("huge", "x" * 3_000_000)])
        self.start()
        for fault in self.random.sample(FAULTS, len(FAULTS)):
            self.allowed = len(self.replies) + self.random.randint(30, 60)
            until(lambda: len(self.replies) >= self.allowed - AT_ONCE, 120, "the run to go on")
            getattr(self, fault)()
        self.allowed = float("inf")
        assert self.run.wait(180) == 1, self.folder.logs()  # for the row that is too large
        return self.problems(ids, retired=first)

    def start(self):
        self.run = self.folder.start(*RUN, *RULES)

    def db(self):
        return redis.Redis.from_url((self.data / "url").read_text(), decode_responses=True)

    def says(self, text):
        self.allowed += 2 * AT_ONCE
        until(lambda: text in self.run.log.read_text(), what=f"the run to say {text!r}")

    def kill_redis(self):
        before = server_of(self.data)
        before.kill()
        until(lambda: server_of(self.data) not in (None, before), what="a new server")

    def fill_disk(self):
        limit_disk(self.run, self.data, append_only_file(self.data).stat().st_size + 100)
        self.says("cannot write to its disk")
        limit_disk(self.run, self.data)
        until(lambda: server_of(self.data), what="a new server")

    def fill_memory(self):
        self.db().config_set("maxmemory", 1)
        self.allowed = float("inf")  # only rows that have begun go on, and they may hold every slot
        self.says("Redis is full")
        self.allowed = len(self.replies)
        self.db().config_set("maxmemory", 0)

    def kill_run(self, then=lambda: None):
        server = server_of(self.data)
        for each in [self.run, *self.run.children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                _ = each == server or each.kill()
        self.run.wait()
        self.excused += AT_ONCE
        then()
        self.start()

    def cut_power(self):
        self.kill_run(then=self.tear)

    def tear(self):
        server_of(self.data).kill()
        until(lambda: not server_of(self.data))
        stored = (file := append_only_file(self.data)).read_bytes()
        end = len(stored) - self.random.randint(1, 30_000)
        self.excused += len(set(re.findall(rb"A \w+ answer to row \d+", stored[end - 5000 :])))
        file.write_bytes(stored[:end])

    def problems(self, ids, retired):
        lines = (self.folder.folder / "out.jsonl").read_text().splitlines()
        outputs = [json.loads(line)["output"] for line in lines]
        status, recounted = (
            json.loads(self.folder.cli("batch", verb, "rows.csv", "--json").stdout)
            for verb in ("status", "recount")
        )
        calls = len(self.replies)
        self.folder.run(*RUN, *RULES, code=1)
        return +Counter(
            {
                "wrong export": outputs != [*(f"A fine answer to row {n}." for n in ids), None],
                "wrong counts": status != recounted or status["state"] != "done",
                "wrong count of retired rows": status["retired"] != retired,
                "paid twice": calls - len(set(self.replies)) - self.excused,
                "paid for by a rerun": len(self.replies) - calls,
                "tracebacks": self.folder.logs().count("Traceback"),
            }
        )
