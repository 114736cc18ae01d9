"""`AsyncClient`, and its handles on one session and on one tenant."""

from __future__ import annotations

import builtins
import json
import os
from collections.abc import AsyncIterable, AsyncIterator, Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, Self, Unpack, overload

from redraft.batches import loading, queries as batch_queries
from redraft.batches.models import BatchStatus
from redraft.batches.names import name_for
from redraft.batches.options import BatchOptions, takes_fields_of, typed_by
from redraft.batches.store import BatchStore
from redraft.client import searching
from redraft.client.batches import AsyncBatch
from redraft.compare.candidates import submit_of
from redraft.compare.loading import loader_for
from redraft.core import client_actions
from redraft.core.attempt import Usage
from redraft.core.errors import Conflict, InvalidInput, OtherJobFile, no_session
from redraft.core.fleet import is_job_file
from redraft.core.ids import MESSAGES_KEY
from redraft.core.plan import Move, push
from redraft.core.policy import Overrides
from redraft.core.result import Event, EventLog, Page, Result, result_of
from redraft.core.status import Status
from redraft.core.validation import check_name, encode
from redraft.files.rows import Table
from redraft.history.api import AsyncHistory, Moment
from redraft.jobs import job_file
from redraft.jobs.requests import (
    AnyJob,
    DraftT,
    InputT,
    OnChange,
    SubmitOptions,
    check_limit,
    id_of,
    name_of,
    submission,
    typed_result,
)
from redraft.limits.tenants import Period, TenantBudget, TenantStatus, TenantStore
from redraft.llm.request import Message
from redraft.pipelines.one_row import names_for, one_row
from redraft.reports import troubles
from redraft.reports.overview import Overview, read_overview
from redraft.reports.troubles import Trouble
from redraft.review import api
from redraft.review.api import AsyncPeople
from redraft.schedules.api import AsyncSchedules
from redraft.storage.backup import back_up, restore
from redraft.storage.connection import Connection
from redraft.storage.recovery import claim
from redraft.telemetry import submit_span
from redraft.users.api import AsyncUsers

if TYPE_CHECKING:
    from redraft.compare.report import Comparison
    from redraft.core.settings import Settings
    from redraft.jobs.job import Job


class AsyncSession(Generic[DraftT]):
    """A handle on one session. `created` is False if the submit found it already there."""

    def __init__(
        self, connection: Connection, id: str, job: AnyJob = "", created: bool = False
    ) -> None:
        self.id = check_name(id, "session id")
        self.created = created
        self._connection, self._job = connection, job

    def __repr__(self) -> str:
        return f"<AsyncSession {self.id}>"

    async def get(self) -> Result[DraftT]:
        """The session as it is now."""
        return typed_result(
            self._job, await self._connection.store.sessions.read(self.id, drafts=True)
        )

    async def wait(self, timeout: float | None = None) -> Result[DraftT]:
        """Returns when the session is final or paused. Raises `TimeoutError` after `timeout`."""
        return typed_result(self._job, await self._connection.settled(self.id, timeout))

    async def cancel(self) -> Result[DraftT]:
        """Stop the session, keeping its best draft. A final one stays as it is."""
        await self._connection.store.sessions.cancel(self.id)
        return await self.get()

    def events(self, after: int = 0, *, through_pauses: bool = False) -> AsyncIterator[Event]:
        """Each event after the one numbered `after`, until the session is final or paused."""
        return self._connection.events(self.id, after, through_pauses=through_pauses)

    async def log(self, after: int = 0) -> EventLog:
        """The events after the one numbered `after` that are there now. It does not wait."""
        return await self._connection.store.sessions.events(self.id, after)

    async def messages(self) -> builtins.list[Message]:
        """The generator's conversation in the latest run. It is wiped when the session ends."""
        checkpoints = await self._connection.store.sessions.checkpoints(self.id)
        turns = json.loads(checkpoints.get(MESSAGES_KEY, "null"))
        return [Message(turn["role"], turn["content"]) for turn in turns or ()]


class AsyncClient(AsyncPeople, AsyncHistory):
    """Submits sessions, reads them, and acts for the people in their loop. It needs no job code.

    Without `url` it uses `REDRAFT_REDIS_URL`, and without that the embedded Redis. With `jobs`,
    a reviewer's edit is also held to their validators and gates. Without `trust_inputs`, no worker
    opens a path or a URL as an image for what this client submits.
    """

    def __init__(
        self,
        url: str | None = None,
        *,
        namespace: str | None = None,
        settings: Settings | None = None,
        jobs: Iterable[Job[Any, Any]] = (),
        trust_inputs: bool = True,
    ) -> None:
        self._connection = Connection.of(url, namespace, settings, jobs, trust_inputs)

    @property
    def address(self) -> str:
        """Where Redis is, with no password. Asking starts the embedded Redis, if that is used."""
        return str(self._connection.address)

    @property
    def schedules(self) -> AsyncSchedules:
        """The schedules: `add`, `load`, `list`, `run`, `pause`, `resume` and `remove`."""
        return AsyncSchedules(self._connection)

    @property
    def users(self) -> AsyncUsers:
        """The users of the HTTP API and the console: `add`, `list` and `remove`."""
        return AsyncUsers(self._connection)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    async def close(self) -> None:
        """Close the connections. A later call opens them again."""
        await self._connection.close()

    @overload
    async def submit(
        self, job: Job[InputT, DraftT], input: InputT, **options: Unpack[SubmitOptions]
    ) -> AsyncSession[DraftT]: ...
    @overload
    async def submit(
        self, job: str, input: Any, **options: Unpack[SubmitOptions]
    ) -> AsyncSession[Any]: ...
    async def submit(
        self,
        job: AnyJob,
        input: Any,
        *,
        key: str | None = None,
        policy: Overrides | None = None,
        delay: float = 0,
        queue: str | None = None,
        session_id: str | None = None,
        on_change: OnChange = "conflict",
        rerun: bool = False,
        plan: Any = None,
        tenant: str | None = None,
        urgent: bool = False,
    ) -> AsyncSession[Any]:
        """Start a session, or find the one with the same job, `key` and input.

        Another input under that key raises `Conflict`, unless `on_change="restart"`. `rerun`
        starts a finished session afresh, and one that failed through no fault of its own goes on.
        `policy` is laid over the job's own. `plan` is what a planner would give, and takes the place
        of one. A `tenant` has its own keys and its own turn. An `urgent` session goes before
        the others of its tenant that wait.
        The job may be the path of a job file, whose template is filled from `input`.
        """
        file = self._job_file(job)
        if file and not file.stages:
            job, input, policy = job_file.for_input(file, input, policy)
        options = SubmitOptions(
            key=key,
            policy=policy,
            delay=delay,
            queue=queue,
            session_id=session_id,
            on_change=on_change,
            rerun=rerun,
            plan=plan,
            tenant=tenant,
            urgent=urgent,
        )
        if file and file.stages:
            row = await one_row(self._connection, file, input, options)
            await self.submit_batch("generate", row.table, **row.options)
            return AsyncSession(self._connection, row.id, created=row.is_new)
        return await submit_one(self._connection, job, input, options, file.path if file else None)

    def _job_file(self, job: AnyJob) -> job_file.JobFile | None:
        if self._connection.trusts_inputs and is_job_file(job):
            return job_file.read_job_file(str(job))
        return None

    def session(self, id: str) -> AsyncSession[Any]:
        """A handle on a session that was submitted earlier."""
        return AsyncSession(self._connection, id)

    def session_for(self, job: AnyJob, key: str, *, tenant: str | None = None) -> AsyncSession[Any]:
        """A handle on the session that was submitted to `job` under `key`."""
        file = self._job_file(job) if os.path.isfile(str(job)) else None
        if file and file.stages:
            return self.session(names_for(self._connection.settings, file, key, tenant)[1])
        if self._connection.trusts_inputs and is_job_file(job):
            job = "generate"
        return AsyncSession(
            self._connection, id_of(self._connection.settings, job, key, None, tenant), job
        )

    async def find(self, text: str, *, tenant: str | None = None) -> builtins.list[Result]:
        """Up to 50 sessions that `text` names: by key, by id or its start, or by a task's id in Flower.

        Each tenant has keys of its own, so one of those is found only with its `tenant`.
        """
        return [*map(result_of, await searching.find(self._connection, text, tenant))]

    async def search(self, text: str, *, tenant: str | None = None) -> builtins.list[Result]:
        """Up to 50 sessions: those that `find` gives, and then those with `text` in their key, input or output.

        Case makes no difference. It may read every session, so it is for people and not for programs.
        """
        return [*map(result_of, await searching.search(self._connection, text, tenant))]

    async def wait(self, id: str, timeout: float | None = None) -> Result:
        """Returns when the session is final or paused. Raises `TimeoutError` after `timeout`."""
        return await self.session(id).wait(timeout)

    async def cancel(self, id: str) -> Result:
        """Stop a session, keeping its best draft. A final one stays as it is."""
        return await self.session(id).cancel()

    async def purge(self, id: str, *, force: bool = False) -> bool:
        """Delete a finished session, or with `force` an open one. False if there was none."""
        return await self._connection.store.sessions.purge(
            check_name(id, "session id"), force=force
        )

    async def list(
        self,
        *,
        status: Status | str | None = None,
        job: AnyJob | None = None,
        tenant: str | None = None,
        delivery: str | None = None,
        limit: int = 50,
        cursor: str | None = None,
    ) -> Page[Result]:
        """A page of sessions, newest first. `delivery` is "behind" or "undelivered"."""
        return await searching.page(self._connection, status, job, tenant, limit, cursor, delivery)

    async def retry_failed(self, *, job: AnyJob | None = None, tenant: str | None = None) -> int:
        """Give the failed sessions outside batches the attempts that they have left. Gives how many.

        That includes those that expired while they waited for a provider.
        """
        sessions, reopened = self._connection.store.sessions, 0
        for status in (Status.FAILED, Status.EXPIRED):
            async for record in searching.every(self._connection, status, job, tenant):
                if not record.batch and (change := client_actions.try_again(record)):
                    reopened += await sessions.apply_change(record, change)
        return reopened

    async def redeliver(
        self,
        id: str | None = None,
        *,
        since: Moment | None = None,
        job: AnyJob | None = None,
        batch: str | None = None,
        tenant: str | None = None,
    ) -> int:
        """Run post steps again now, and give for how many sessions.

        That is for the session `id`, for all that have ended `since` a time, or else for all that
        are behind or undelivered. Where some steps have yet to succeed, only those run.
        """
        sessions = self._connection.store.sessions
        if id is None:
            owners = await self._owners(job, batch, tenant)
            if since is None:
                return await sessions.redeliver_late(**owners)
            sent = 0
            async for ids in self._ended_since(since, owners):
                sent += (await sessions.redeliver(ids)).count("ok")
            return sent
        if since or job or batch or tenant:
            raise InvalidInput("Give either a session's id, or which sessions to send again.")
        [reply] = await sessions.redeliver([check_name(id, "session id")])
        if reply == "missing":
            raise no_session(id)
        if reply == "open":
            raise Conflict(f"Session {id} has no result to deliver yet.")
        if reply == "none":
            raise Conflict(f"Session {id} has no post step to run.")
        return 1

    def tenant(self, name: str) -> AsyncTenant:
        """A handle on a tenant: its usage, its budget and its sessions."""
        return AsyncTenant(self._connection, name)

    async def overview(self) -> Overview:
        """Counts of sessions, the queues, the live workers and the running totals."""
        return await read_overview(self._connection.store)

    async def troubles(
        self, *, batch: str | None = None, tenant: str | None = None
    ) -> builtins.list[Trouble]:
        """What needs an operator, with the next step for each: all, or that of a `batch` or a `tenant`."""
        return await troubles.troubles(self._connection, batch, tenant)

    async def sign_out(self, sign_in_id: str, seconds: float) -> None:
        """End a sign-in to the console on every server, for the `seconds` that it had left."""
        await self._connection.store.fleet.revoke(check_name(sign_in_id, "sign-in id"), seconds)

    async def is_signed_out(self, sign_in_id: str) -> bool:
        """Whether `sign_out` has ended a sign-in."""
        return await self._connection.store.fleet.is_revoked(check_name(sign_in_id, "sign-in id"))

    async def ping(self) -> None:
        """Raises `Unavailable` unless Redis answers and runs redraft's scripts."""
        await self._connection.store.fleet.workers()

    async def server_info(self) -> dict[str, str]:
        """Redis's `INFO` and its `appendfsync` setting, as far as the server will tell."""
        return await self._connection.store.fleet.server()

    async def review(
        self,
        job: AnyJob,
        draft: Any,
        *,
        key: str,
        input: Any = None,
        policy: Overrides | None = None,
        queue: str | None = None,
        on_change: OnChange = "conflict",
        rerun: bool = False,
        timeout: float | None = None,
        tenant: str | None = None,
    ) -> Result:
        """Score your own `draft` with a job's scorers, as the next attempt under `key`.

        `input` is needed on the first call only. Sending the latest draft again spends nothing.
        """
        options = SubmitOptions(
            key=key, policy=policy, queue=queue, on_change=on_change, rerun=rerun, tenant=tenant
        )
        record = await api.review(self._connection, job, draft, input, options, timeout)
        return typed_result(job, record)

    async def advance(self, id: str) -> Result:
        """Move a plan to its next step."""
        return await self._act(id, client_actions.move, Move(kind="advance"))

    async def back(self, id: str) -> Result:
        """Move a plan to its previous step, which runs again."""
        return await self._act(id, client_actions.move, Move(kind="back"))

    async def push(self, id: str, name: str, steps: Iterable[str], context: Any = None) -> Result:
        """Run a nested workflow next."""
        move = push(name, steps, context)
        encode(move, "The workflow", self._connection.settings.max_bytes)
        return await self._act(id, client_actions.move, move, has_text=True)

    async def break_out(self, id: str) -> Result:
        """Skip the rest of a plan's current workflow."""
        return await self._act(id, client_actions.move, Move(kind="break_out"))

    async def restart(self, id: str) -> Result:
        """Run a plan again from its first step."""
        return await self._act(id, client_actions.move, Move(kind="restart"))

    @typed_by(BatchOptions)
    @takes_fields_of(BatchOptions)
    async def submit_batch(
        self, job: AnyJob, rows: Iterable[Any] | AsyncIterable[Any], **options: Any
    ) -> AsyncBatch:
        """Submit inputs, or a frame's rows, as one batch. Under the same `name` again, only changes run.

        A row without a `key` goes by its content. A budget covers the batch's whole life, unless it
        is renewed. The handle's `submitted` says what will run, and about what it costs.
        docs/reference.md explains each option.
        """
        name, submitted = await loading.load(
            loader_for(self._connection, job, rows, BatchOptions.of(**options))
        )
        return AsyncBatch(self._connection, name, submitted)

    async def compare(
        self,
        /,
        jobs: Sequence[AnyJob] | AnyJob,
        rows: Any,
        *,
        models: Sequence[str] = (),
        gold: str | None = None,
        timeout: float | None = None,
        **options: Any,
    ) -> Comparison:
        """Run each job on each of the `models`, on the same rows and under one budget, and wait for the table.

        `rows` is a file's path, a frame or a list of dicts. `gold` is a column of known answers. It
        takes the options of `submit_batch`. With `sample`, the same rows are picked each time.
        """
        table, options = submit_of(jobs, rows, models, gold, options)
        batch = await self.submit_batch("generate", table, **options)
        await batch.wait(timeout)
        return await batch.comparison()

    def batch(self, name: str) -> AsyncBatch:
        """A handle on a batch, by its name or its id."""
        return AsyncBatch(self._connection, name)

    async def batch_for(self, job: AnyJob, rows: Table, *, tenant: str | None = None) -> AsyncBatch:
        """A handle on the batch that a job has, or would get, for the file that `rows` are read from."""
        return self.batch(await name_for(self._connection, name_of(job), rows, tenant))

    async def backup(self, path: str | os.PathLike[str]) -> int:
        """Write all that is stored to one file, while workers run. Gives how many sessions it has."""
        return await back_up(self._connection.store, Path(path))

    async def restore(
        self, path: str | os.PathLike[str] | None = None, *, force: bool = False
    ) -> int:
        """Fill the database from a backup, and Redis from that. Gives how many sessions there are.

        With no `path`, it fills a new Redis from the database as that is. It needs `force` to replace data.
        """
        await self.close()
        connection = self._connection
        file = None if path is None else Path(path)
        return await restore(connection.address, connection.settings, file, force=force)

    async def migrate(self) -> int | None:
        """Bring over what releases 1.0 and 1.1 stored. Gives how many sessions, or None if there was no need."""
        return await claim(self._connection.address, self._connection.settings, migrates=True)

    async def database(self) -> str:
        """Where the database is, with no password. Raises `Unavailable` unless it takes results."""
        sql = self._connection.store.sql
        await sql.hand_over()
        await sql.check()
        return str(await sql.database())

    async def batches(
        self, *, limit: int = 50, tenant: str | None = None
    ) -> builtins.list[BatchStatus]:
        """The most recently submitted batches."""
        batches, limit = self._connection.store.of(BatchStore), check_limit(limit)
        if tenant is None:
            return await batches.recent(limit)
        return [each for each in await batches.recent() if each.tenant == tenant][:limit]


class AsyncTenant:
    """A handle on one tenant. A tenant needs no setting up: a submit or a budget makes it."""

    def __init__(self, connection: Connection, name: str) -> None:
        self.name = check_name(name, "tenant name")
        self._connection = connection

    def __repr__(self) -> str:
        return f"<AsyncTenant {self.name}>"

    async def status(self) -> TenantStatus:
        """Its open sessions, its usage, and how much of its budget is spent."""
        return await self._connection.store.of(TenantStore).status(self.name)

    async def usage(self) -> Usage:
        """What all of its model calls have used."""
        return (await self.status()).usage

    async def set_budget(
        self, *, tokens: int | None = None, cost: float | None = None, period: Period | None = None
    ) -> TenantStatus:
        """Cap its `tokens`, its `cost` in dollars or both, for each period. With neither, lift the cap.

        `period` is "day", "month" or seconds. It stays as it was if left out, and is a month at first.
        The count starts with the first budget, and again when the period changes.
        """
        budget = TenantBudget.of(tokens=tokens, cost=cost, period=period)
        await self._connection.store.of(TenantStore).set_budget(self.name, budget)
        return await self.status()

    async def list(
        self,
        *,
        status: Status | str | None = None,
        job: AnyJob | None = None,
        limit: int = 50,
        cursor: str | None = None,
    ) -> Page[Result]:
        """A page of its sessions, newest first."""
        return await searching.page(self._connection, status, job, self.name, limit, cursor)

    async def purge(self, *, force: bool = False) -> int:
        """Delete its batches and its sessions, and give how many sessions and rows those were.

        Open ones need `force`. Its usage and its budget stay.
        """
        store, purged = self._connection.store, 0
        if not force:
            await store.of(TenantStore).check_at_rest(self.name)
        for batch in await store.of(BatchStore).recent():
            if batch.tenant == self.name:
                purged += await store.of(BatchStore).purge(batch.id)
        await store.sql.write(batch_queries.forget_uploads, self.name)
        purged += await store.sessions.purge_all(tenant=self.name)
        await store.sql.erase_deleted()
        return purged


async def submit_one(
    connection: Connection, job: AnyJob, input: Any, options: SubmitOptions, path: str | None
) -> AsyncSession[Any]:
    """Start a session or find it. `path` is that of the job file that made its input."""
    sessions = connection.store.sessions
    new = submission(connection.settings, job, input, options, trusted=connection.trusts_inputs)
    folder, name = os.path.split(path or "")
    if name:
        new = replace(new, start=replace(new.start, job_file=name))
    with submit_span(new.job) as trace:
        try:
            created = await sessions.submit(new, trace)
        except OtherJobFile as other:
            if os.path.isfile(os.path.join(folder, other.name)):
                raise
            # A file that is no longer beside this one may have been renamed, and counts as the same.
            created = await sessions.submit(replace(new, renamed_from=other.name), trace)
    if created:
        await connection.submitted(job, new.queue)
    return AsyncSession(connection, new.id, job, created)
