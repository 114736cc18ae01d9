"""The store's scripts against a small model, under any order of deliveries, crashes and replays."""

import asyncio
import json

import pytest
from hypothesis import HealthCheck, Phase, settings, strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from redraft import Conflict, Reason, Settings, Status
from redraft.core.change import Change, Finish, Pause, Queue, Submission, Timer, Update, Wait
from redraft.core.ids import random_id
from redraft.reports.overview import read_overview
from redraft.storage.redis.address import Address
from redraft.storage.redis.leases import Lease
from redraft.storage.redis.memory import MemoryAddress
from redraft.storage.redis.scripts import Clock
from redraft.storage.store import Store
from redraft.worker.heartbeat import run_due
from tests.support.basics import new_namespace
from tests.support.redis_server import leaks

LEASE = 1000
IDS = st.sampled_from(["a", "b"])
PICK = st.integers(0, 3)


class Machine(RuleBasedStateMachine):
    """The model: for each session its status, input, token, checkpoints and last committed value."""

    server = new_database = None

    def __init__(self):
        super().__init__()
        self.loop, self.clock, self.namespace = (
            asyncio.new_event_loop(),
            Clock(),
            new_namespace(),
        )
        address = Address(self.server.url) if self.server else MemoryAddress()

        async def open_store():
            store = Store(
                address,
                Settings(
                    namespace=self.namespace, lease_seconds=LEASE, database_url=self.new_database()
                ),
                clock=self.clock,
            )
            await store.scripts.run("fleet/announce", worker="w", jobs=["job", "{}", 0, "", ""])
            send = store.link.send

            def send_twice(command, source, request):
                """As after a lost reply. Taking messages or notices is not meant to be repeated."""
                if "Takes messages" not in source and "has come due" not in source:
                    send(command, source, request)
                    request = ["replayed", 1, *request]
                return send(command, source, request)

            store.link.send = send_twice
            return store

        self.do = self.loop.run_until_complete
        self.store = self.do(open_store())
        self.model, self.messages, self.leases = {}, [], []

    def owns(self, lease):
        return self.model.get(lease.id, {}).get("token") == lease.token

    @rule(id=IDS, input=st.sampled_from("12"), restart=st.booleans(), rerun=st.booleans())
    def submit(self, id, input, restart, rerun):
        old = self.model.get(id)
        has_begun = old and (
            old["status"] is Status.PAUSED or self.do(self.store.sessions.read(id)).attempt_count
        )
        submitting = self.store.sessions.submit(
            Submission(id, "job", input, input, "q", restart=restart, rerun=rerun)
        )
        afresh = not old or (rerun and old["status"].final) or (restart and old["input"] != input)
        if not afresh and (old["input"] != input or (rerun and has_begun)):
            with pytest.raises(Conflict):
                self.do(submitting)
        else:
            assert self.do(submitting) == afresh
        if afresh:
            self.model[id] = {"status": Status.QUEUED, "input": input, "journal": {}, "best": None}

    @rule()
    def pop(self):
        self.messages += [
            json.loads(json.loads(m)["body"])[0][1:]
            for m in self.do(self.store.queues.take(["q"], 999))
        ]

    @precondition(lambda self: self.messages)
    @rule(pick=PICK)
    def deliver_any_message_again(self, pick):
        id, seq = self.messages[-1 - pick % len(self.messages)]
        lease = Lease(id, f"w:{random_id(4)}")
        claim = self.do(self.store.leases.claim(lease, seq))
        if not isinstance(claim, str):
            assert (self.model[id]["status"], self.model[id]["journal"]) == (
                Status.QUEUED,
                claim.checkpoints,
            )
            self.model[id] |= {"status": Status.RUNNING, "token": lease.token}
            self.leases.append(lease)

    @rule()
    def pop_and_deliver(self):
        self.pop()
        if self.messages:
            self.deliver_any_message_again(0)

    @precondition(lambda self: self.leases)
    @rule(pick=PICK, name=st.sampled_from(["a/step", "s/once"]))
    def checkpoint(self, pick, name):
        lease = self.leases[-1 - pick % len(self.leases)]

        async def write():
            return await self.store.leases.checkpoint(
                lease, Update(checkpoints={name: lease.token})
            )

        assert (self.do(write()) == "ok") == self.owns(lease)
        if self.owns(lease):
            self.model[lease.id]["journal"][name] = lease.token

    @precondition(lambda self: self.leases)
    @rule(
        pick=PICK,
        to=st.sampled_from(
            [
                Queue(),
                Wait(Reason.BACKOFF, Timer(LEASE)),
                Pause(Reason.REVIEW),
                Finish(Status.PASSED, Reason.THRESHOLD),
            ]
        ),
    )
    def commit(self, pick, to):
        lease = self.leases[-1 - pick % len(self.leases)]
        change = Change(to, best=lease.token, ends_attempt=True)
        saved = self.do(self.store.leases.commit(lease, change))
        if self.owns(lease):
            kept = {k: v for k, v in self.model[lease.id]["journal"].items() if k.startswith("s/")}
            self.model[lease.id] |= {
                "status": to.status,
                "token": None,
                "best": lease.token,
                "journal": kept,
            }
            assert saved

    @rule(id=IDS)
    def cancel(self, id):
        self.do(self.store.sessions.cancel(id))
        if id in self.model and not self.model[id]["status"].final:
            self.model[id] |= {"status": Status.CANCELLED, "token": None}

    @rule(id=IDS)
    def wake(self, id):
        if self.model.get(id, {}).get("status") is Status.PAUSED:
            record = self.do(self.store.sessions.read(id))
            assert [
                self.do(self.store.sessions.apply_change(record, Change(Queue()))) for _ in "12"
            ] == [
                True,
                False,
            ]
            self.model[id]["status"] = Status.QUEUED

    @rule(id=IDS)
    def purge(self, id):
        self.do(self.store.sessions.purge(id, force=True))
        self.model.pop(id, None)

    @rule()
    def hand_over(self):
        self.do(self.store.sql.hand_over())

    @rule()
    def let_every_lease_and_timer_run_out(self):
        for seconds in (0, 2 * LEASE, 1.6):
            self.clock.offset += seconds
            self.do(run_due(self.store, "w"))
        for session in self.model.values():
            if session["status"] in (Status.RUNNING, Status.WAITING):
                session |= {"status": Status.QUEUED, "token": None}

    @invariant()
    def the_store_agrees_with_the_model(self):
        records = self.do(self.store.sessions.read_many(["a", "b"]))
        stored = {r.id: (r.status, str(r.input), r.best_json) for r in records}
        assert stored == {id: (s["status"], s["input"], s["best"]) for id, s in self.model.items()}
        counted = self.do(read_overview(self.store)).sessions
        assert counted == {
            status: [s["status"] for s in self.model.values()].count(status) for status in Status
        }

    def teardown(self):
        """Whatever happened, every queued session still gets a message, and then nothing leaks."""
        self.let_every_lease_and_timer_run_out()
        self.messages.clear()
        self.pop()
        for pick in range(len(self.messages)):
            self.deliver_any_message_again(pick)
        assert Status.QUEUED not in [session["status"] for session in self.model.values()]
        for id in self.model:
            self.cancel(id)
        self.do(run_due(self.store, "w"))
        self.hand_over()
        assert not self.server or leaks(self.server.db, self.namespace) == []
        self.do(self.store.close())
        self.loop.close()


@pytest.mark.parametrize("real", [True, False], ids=["redis", "fakeredis"])
def test_the_store_follows_its_model(shared_redis, new_database, real):
    machine = type("Machine", (Machine,), {"server": shared_redis if real else None})
    machine.new_database = staticmethod(new_database)
    options = settings(
        max_examples=15 if real else 3,
        stateful_step_count=40,
        deadline=None,
        phases=[Phase.generate],  # shrinking takes minutes on a real server
        suppress_health_check=list(HealthCheck),
    )
    run_state_machine_as_test(machine, settings=options)
