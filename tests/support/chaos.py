"""Runs sessions through a seeded series of faults, and judges the outcome by an outside ledger."""

import random
import sqlite3
import time
from collections import Counter, defaultdict
from contextlib import closing, suppress
from dataclasses import dataclass, field

import redis

from redraft import Unavailable
from tests.support.basics import until
from tests.support.redis_server import leaks

LEASE = 2
FAULTS = (
    "kill",
    "freeze",
    "terminate",
    "restart_redis",
    "flush_scripts",
    "cut_connections",
    "delete_queue",
    "duplicate_messages",
    "kill_before_a_commit",
    "kill_after_a_commit",
    "freeze_before_a_commit",
    "kill_database",
    "freeze_database",
)


@dataclass
class Verdict:
    sessions: int
    faults: Counter
    calls: int = 0
    repeated: int = 0
    in_flight_at_faults: int = 0
    problems: Counter = field(default_factory=Counter)


class Chaos:
    def __init__(self, fleet, server, seed, env=None, postgres=None):
        self.postgres, self.purged = postgres, set()
        self.fleet, self.server, self.random, self.env = fleet, server, random.Random(seed), env
        fleet.set(lease_seconds=LEASE, concurrency=12, drain_seconds=0.1)
        fleet.env["STOPS_IN_HAND_OVERS"] = "1"
        self.queue = f"{fleet.namespace}:celery:default"
        self.workers = [fleet.worker(env=env, wait=False) for _ in range(3)]
        self.sessions, self.hits = {}, []

    def run(self, sessions, faults, kinds=FAULTS, patience=120):
        rounds = -(-faults // len(kinds))
        plan = [kind for _ in range(rounds) for kind in self.random.sample(kinds, len(kinds))]
        for number, kind in enumerate(plan):
            for worker in self.workers:
                self.fleet.await_worker(worker)
            # Sessions arrive all along, so that every fault meets work in flight.
            calls = self.fleet.ledger.count("call")
            while len(self.sessions) < sessions * (number + 1) // len(plan):
                self.submit()
            until(lambda calls=calls: self.fleet.ledger.count("call") > calls + 10)
            time.sleep(self.random.uniform(0, 0.2))
            getattr(self, kind)()
        self.settle(patience)
        return self.judge(Counter(plan))

    def settle(self, patience):
        """Waits for every session to end, or for `patience` seconds in which no call is made."""
        calls = None
        while calls != (calls := self.fleet.ledger.count("call")):
            with suppress(AssertionError):
                until(self.all_final, patience)
                return

    def submit(self):
        passes_at = self.random.randint(2, 5)
        key, client = str(len(self.sessions)), self.fleet.client

        def submitted():
            with suppress(Unavailable):
                return client.submit("chaotic", passes_at, key=key)

        self.sessions[until(submitted).id] = passes_at

    def all_final(self):
        with suppress(Unavailable):
            counts = self.fleet.client.overview().sessions
            return not counts["queued"] + counts["running"] + counts["waiting"]

    def hit(self, action):
        """Strikes one worker, and notes when, so that its calls in flight can be counted."""
        position = self.random.randrange(len(self.workers))
        worker, began = self.workers[position], time.time()
        action(worker)
        self.hits.append((worker.pid, began, time.time()))
        if worker.poll() is not None:
            self.workers[position] = self.fleet.worker(env=self.env, wait=False)

    def kill(self):
        self.hit(lambda worker: (worker.kill(), worker.wait()))

    def terminate(self):
        self.hit(lambda worker: (worker.terminate(), worker.wait()))

    def freeze(self):
        self.hit(
            lambda worker: (
                worker.suspend(),
                time.sleep(LEASE + 1),
                worker.resume(),
                time.sleep(0.5),
            )
        )

    def restart_redis(self):
        self.server.kill()
        time.sleep(self.random.uniform(0, 1.5 * LEASE))
        self.server.start()

    def kill_before_a_commit(self):
        self.in_a_hand_over("before", lambda worker: (worker.kill(), worker.wait()))

    def kill_after_a_commit(self):
        self.in_a_hand_over("after", lambda worker: (worker.kill(), worker.wait()))

    def freeze_before_a_commit(self):
        self.in_a_hand_over("before", lambda worker: (worker.resume(), time.sleep(0.5)))

    def in_a_hand_over(self, point, action):
        """A worker stops itself there, with sessions in its hands. Those are purged before it goes on."""
        trap, began = self.fleet.folder / f"stop-{point}", time.time()
        earlier = self.fleet.ledger.count("stopped")
        trap.touch()
        while self.fleet.ledger.count("stopped") == earlier:
            self.submit()
            time.sleep(0.1)
        pid, *ids = self.fleet.ledger.lines("stopped")[-1]
        position = [each.pid for each in self.workers].index(int(pid))
        for id in ids[:3]:
            self.purged.add(id)
            until(lambda id=id: self.purge(id))
        action(worker := self.workers[position])
        self.hits.append((worker.pid, began, time.time()))
        if worker.poll() is not None:
            self.workers[position] = self.fleet.worker(env=self.env, wait=False)

    def purge(self, id):
        with suppress(Unavailable):
            return self.fleet.client.purge(id, force=True) or True

    def kill_database(self):
        if not self.postgres:  # SQLite has no process of its own, and dies with each worker
            return self.kill()
        self.postgres.kill()
        time.sleep(self.random.uniform(0, 1.5 * LEASE))
        return self.postgres.start()

    def freeze_database(self):
        seconds = self.random.choice([LEASE + 1, LEASE + 1, 11])
        if self.postgres:
            self.postgres.freeze()
            time.sleep(seconds)
            self.postgres.thaw()
            return
        with closing(sqlite3.connect(self.fleet.client.database(), timeout=60)) as holder:
            holder.execute("BEGIN IMMEDIATE")
            time.sleep(seconds)

    def flush_scripts(self):
        self.server.db.script_flush()

    def cut_connections(self):
        for kind in ("normal", "pubsub"):
            self.server.db.client_kill_filter(_type=kind, skipme=True)

    def delete_queue(self):
        self.server.db.delete(self.queue)

    def duplicate_messages(self):
        with suppress(redis.ResponseError):  # an empty queue has nothing to repeat
            self.server.db.lpush(self.queue, *self.server.db.lrange(self.queue, 0, -1) * 2)

    def judge(self, faults):
        # Results first: a session that ended after the ledger was read would seem invented.
        results = {id: self.fleet.client.get(id) for id in self.sessions.keys() - self.purged}
        verdict, calls = Verdict(len(self.sessions), faults), defaultdict(list)
        for id, attempt, name, receipt, at in self.fleet.ledger.lines("call"):
            calls[id, int(attempt), name].append((receipt, float(at)))
        verdict.calls = sum(map(len, calls.values()))
        verdict.repeated = verdict.calls - len(calls)
        verdict.in_flight_at_faults = self.in_flight_at_faults()
        problems = verdict.problems
        for id in self.purged:
            kinds = {each.kind for each in self.fleet.client.history(id)}
            problems["brought back"] += bool(self.fleet.client.find(id) or kinds - {"call"})
        for id, result in results.items():
            passes_at = self.sessions[id]
            if not result.done:
                problems["lost"] += 1
                continue
            endings = [
                event
                for event in self.fleet.client.session(id).events()
                if event.status and event.status.final
            ]
            problems["finished twice"] += len(endings) != 1
            problems["wrong verdict"] += result.status != (
                "passed" if passes_at <= 4 else "exhausted"
            )
            problems["gaps or repeats"] += [a.number for a in result.attempts] != list(
                range(1, min(passes_at, 4) + 1)
            )
            problems["invented"] += not all(
                said in dict(calls.get((id, a.number, name), ()))
                for a in result.attempts
                for name, said in (("write", a.draft), ("judge", a.feedback))
            )
            traced = [(each.kind, each.text) for each in self.fleet.client.history(id)]
            drafts = [("draft", each.draft) for each in result.attempts]
            problems["history lost or doubled"] += traced != [*drafts, ("result", None)]
        problems["miscounted"] += sum(self.fleet.client.overview().sessions.values()) != len(
            results
        )
        problems["leaked keys"] += len(leaks(self.server.db, self.fleet.namespace))
        problems["paid twice"] += max(0, verdict.repeated - verdict.in_flight_at_faults)
        verdict.problems = +problems
        return verdict

    def in_flight_at_faults(self):
        """Calls that a struck worker had begun, and whose checkpoint it had not seen confirmed."""
        saved = {receipt: float(at) for receipt, at in self.fleet.ledger.lines("saved")}
        return sum(
            any(
                receipt.startswith(f"{pid}-")
                and float(at) <= ended
                and saved.get(receipt, ended) >= began
                for pid, began, ended in self.hits
            )
            for *_, receipt, at in self.fleet.ledger.lines("call")
        )
