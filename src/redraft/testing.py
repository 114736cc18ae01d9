"""Test your jobs with no server and no model: the real graph and the real Lua, on fakeredis."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, Self, Unpack, overload

from pydantic_core import to_json

from redraft.app import App
from redraft.batches.feeding import needs_the_database, serve_due_batch
from redraft.batches.store import BatchStore
from redraft.client.synchronous import Client, wait_for
from redraft.core.errors import RedraftError
from redraft.core.fleet import is_job_file
from redraft.core.ids import random_id
from redraft.core.interruptions import Fail
from redraft.core.result import Result
from redraft.core.settings import Settings
from redraft.core.status import Reason, Status
from redraft.delivery.dispatcher import Dispatcher
from redraft.engine.parallel import in_parallel
from redraft.engine.services import Experience
from redraft.jobs.job import Job, described
from redraft.jobs.requests import DraftT, InputT, SubmitOptions
from redraft.llm.gateway import Gateway
from redraft.llm.prices import Prices
from redraft.llm.quirks import Quirks
from redraft.llm.request import Reply, Request
from redraft.reports.overview import read_overview
from redraft.storage.connection import Connection, StandIn
from redraft.storage.redis.address import Address
from redraft.storage.redis.leases import Lease
from redraft.storage.redis.memory import MemoryAddress
from redraft.storage.redis.queues import run_of
from redraft.storage.redis.scripts import Clock
from redraft.worker.graph import run_session
from redraft.worker.heartbeat import run_due
from redraft.worker.run import Run, WorkerServices

__all__ = ["Harness", "ScriptedModel"]

_MOST_SKIPS = 5000
_PATIENCE_SECONDS = 600


class ScriptedModel:
    """Gives `replies` in order. `requests` has what it was asked.

    A reply is text, a value to send as JSON, an exception to raise, or a function of the request
    that gives one of those. `default` answers once the replies have run out. An agent with a
    model of its own is answered by that.
    """

    def __init__(self) -> None:
        self.replies: deque[Any] = deque()
        self.default: Any = None
        self.requests: list[Request] = []

    async def complete(self, request: Request) -> Reply:
        """Answer one call with the next reply."""
        self.requests.append(request)
        if request.of_agent and request.of_agent.model:
            from redraft.llm.providers import SdkClient

            return await SdkClient(request.of_agent.model).complete(request, Quirks())
        if not self.replies and self.default is None:
            raise AssertionError(
                f"The scripted model has no reply for call {len(self.requests)}: "
                f"{request.messages[-1].content[:200]!r}"
            )
        reply = self.replies.popleft() if self.replies else self.default
        reply = reply(request) if callable(reply) else reply
        if isinstance(reply, BaseException):
            raise reply
        if isinstance(reply, Reply):
            return reply
        text = reply if isinstance(reply, str) else to_json(reply).decode()
        if request.on_text:
            request.on_text(text)
        asked = sum(len(message.content.split()) for message in request.messages)
        return Reply(text, input_tokens=asked, output_tokens=len(text.split()))


class _GivenSettings(Settings):
    """Settings that come from their arguments alone."""

    @classmethod
    def settings_customise_sources(
        cls, settings_cls: Any, init_settings: Any, *others: Any, **more: Any
    ) -> tuple[Any, ...]:
        return (init_settings,)


class _HarnessClient(Client):
    def __init__(self, connection: Connection) -> None:
        self._use(connection)


class Harness:
    """One worker and one client in this process, with a clock that skips every wait.

    An exception in a job is raised to the test, unless `raise_errors` is False. `Fail` and
    `RetryLater` are not: they are the job's own decisions. Other arguments are settings; the
    `REDRAFT_*` variables and `.env` are ignored. In a `with` block, a plain `Client()` reaches its store.
    """

    def __init__(
        self, app: App | None = None, *, raise_errors: bool = True, **settings: Any
    ) -> None:
        settings.setdefault("model", "scripted")
        self.settings: Settings = _GivenSettings(**settings)
        self.raise_errors = raise_errors
        self.model = ScriptedModel()
        self._jobs = dict((app or App()).jobs)
        self._clock = Clock()
        self._errors: list[BaseException] = []
        url = self.settings.redis_url
        self._connection = Connection(
            self.settings, Address(url) if url else MemoryAddress(), self._clock
        )
        self._connection.jobs, self._connection.expects_workers = self._jobs, False
        self.client: Client = _HarnessClient(self._connection)
        """Acts on the same sessions. Nothing runs until `drain`, so call that and not `wait`."""
        self._prices, self._experience = Prices(self.settings), Experience()

    def __enter__(self) -> Self:
        self._outer = Connection.stand_in
        Connection.stand_in = StandIn(self._connection, partial(self._drain, skip_waits=True))
        return self

    def __exit__(self, *exception: object) -> None:
        Connection.stand_in = self._outer
        self.client.close()

    @overload
    def run(
        self,
        job: Job[InputT, DraftT],
        input: InputT,
        *,
        replies: Iterable[Any] = (),
        answers: Iterable[Any] = (),
        **options: Unpack[SubmitOptions],
    ) -> Result[DraftT]: ...
    @overload
    def run(
        self,
        job: str,
        input: Any,
        *,
        replies: Iterable[Any] = (),
        answers: Iterable[Any] = (),
        **options: Unpack[SubmitOptions],
    ) -> Result: ...
    def run(
        self,
        job: Any,
        input: Any,
        *,
        replies: Iterable[Any] = (),
        answers: Iterable[Any] = (),
        **options: Unpack[SubmitOptions],
    ) -> Result:
        """Submit, and run until the session is final or paused.

        `replies` are the model's and `answers` are a person's, each in order.
        """
        self._prepare(job, replies)
        session = self.client.submit(job, input, **options)
        self.drain()
        for answer in answers:
            result = session.get()
            if result.reason is not Reason.QUESTION or result.question is None:
                raise AssertionError(
                    f"The session is {result.status}, and never asked for {answer!r}."
                )
            self.client.answer(session.id, result.question.id, answer)
            self.drain()
        return session.get()

    def review(
        self, job: Any, draft: Any, *, replies: Iterable[Any] = (), **options: Any
    ) -> Result:
        """`Client.review`, with the scoring done here."""
        self._prepare(job, replies)
        while True:
            try:
                return self.client.review(job, draft, timeout=0, **options)
            except TimeoutError:
                options["rerun"] = False
                self.drain()

    def include(self, *jobs: Job[Any, Any]) -> None:
        """Let the worker run these jobs. `run` and `review` do this for the job that they get."""
        self._jobs |= {job.name: job for job in jobs}
        wait_for(self._announce())

    def drain(self) -> None:
        """Run everything that can run, skipping backoffs, until all is final or paused.

        A post step that keeps failing is tried for ten minutes of the clock, and is then left behind.
        """
        wait_for(self._drain(skip_waits=True))

    def advance(self, seconds: float) -> None:
        """Move the clock on, and run what has come due: a question's deadline, say."""
        self._clock.offset += seconds
        wait_for(self._drain(skip_waits=False))

    def _prepare(self, job: Any, replies: Iterable[Any]) -> None:
        if replies:  # a harness with real models has no such list
            self.model.replies.extend(replies)
        if isinstance(job, Job):
            self.include(job)
        elif job not in self._jobs and not is_job_file(job):
            raise RedraftError(f"The harness has no job '{job}'. Pass the job itself, or its App.")

    async def _drain(self, *, skip_waits: bool) -> None:
        store, skips = self._connection.store, 0
        patient_until = self._clock.offset + _PATIENCE_SECONDS
        services = WorkerServices(
            jobs=self._jobs,
            settings=self.settings,
            store=store,
            models=self.model,
            prices=self._prices,
            experience=self._experience,
            on_error=self._keep_error,
        )
        await self._announce()
        models: Any = self.model
        dispatcher = Dispatcher(services, models, tuple) if isinstance(models, Gateway) else None
        while skips < _MOST_SKIPS:
            work = await run_due(store, "harness")
            for id, fields in work.batches.items():
                if needs_the_database(fields):
                    await serve_due_batch(store, id, fields)
            if messages := await store.queues.take((), 50):
                await self._run(services, messages)
                continue
            polled, rest = await dispatcher.step() if dispatcher else (False, None)
            due = min((each for each in (work.next_due, rest) if each is not None), default=None)
            if polled or work.next_due == 0:
                continue
            await store.sql.hand_over()
            if not (
                skip_waits
                and due is not None
                and await self._has_work(work.next_due, patient_until)
            ):
                await store.sessions.purge_expired()
                return
            self._clock.offset += due + 0.001
            skips += 1
        raise AssertionError(f"Sessions are still waiting after {_MOST_SKIPS} skips of the clock.")

    async def _announce(self) -> None:
        await self._connection.store.fleet.announce(
            "harness", None, described(self._jobs, self.settings)
        )

    async def _run(self, services: WorkerServices, messages: list[str]) -> None:
        def run_for(message: str) -> Callable[[], Any]:
            job, session_id, seq = run_of(message)
            return lambda: run_session(
                Run(job, Lease(session_id, f"harness:{random_id(6)}"), seq), services
            )

        outcomes = await in_parallel([*map(run_for, messages)])
        errors, self._errors = self._errors, []
        for outcome in [*outcomes, *errors]:
            if isinstance(outcome, BaseException):
                raise outcome

    async def _has_work(self, next_due: float | None, patient_until: float) -> bool:
        """Whether anything waits for a timer or a provider. A pause's deadline or a schedule does not count."""
        store = self._connection.store
        overview = await read_overview(store)
        if self._clock.offset < patient_until:
            if overview.behind:
                return True
        elif overview.sessions["waiting"] and await self._all_wait_for_a_deploy():
            return False
        batches = await store.of(BatchStore).recent(1000)
        waiting = overview.sessions["waiting"]
        if next_due is None:  # a paused batch sends no deferred call
            waiting -= sum(each.counts[Status.WAITING] for each in batches if each.settled)
        away = any(not each.problem for each in overview.at_provider)
        return bool(waiting or overview.wrapping or away) or not all(b.settled for b in batches)

    async def _all_wait_for_a_deploy(self) -> bool:
        sessions = self._connection.store.sessions
        ids, _ = await sessions.ids(Status.WAITING, None, None, 1000)
        return all(each.reason is Reason.UNFIT_INPUT for each in await sessions.read_many(ids))

    def _keep_error(self, error: BaseException) -> None:
        if self.raise_errors and not isinstance(error, Fail):
            self._errors.append(error)
