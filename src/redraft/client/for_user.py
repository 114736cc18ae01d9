"""The client of one request to the server. It keeps to its user's tenant, and records what they do.

The API and the console both go through it, so neither can forget a filter or a name.
"""

from __future__ import annotations

import builtins
import functools
from collections.abc import Callable, Coroutine, Mapping
from contextlib import suppress
from typing import Any, TypeVar, cast

from redraft.batches.models import BatchStatus, batch_id
from redraft.batches.store import BatchStore
from redraft.client.asynchronous import AsyncClient, AsyncTenant
from redraft.client.batches import AsyncBatch
from redraft.core.errors import Conflict, Forbidden, NotFound, no_session
from redraft.core.fleet import DEFAULT_QUEUE
from redraft.core.policy import check_overrides
from redraft.core.result import Result
from redraft.jobs.requests import AnyJob
from redraft.limits.tenants import TenantStatus
from redraft.reports.formatting import money
from redraft.reports.overview import Overview
from redraft.reports.troubles import Trouble
from redraft.reruns.submit import specs_for
from redraft.review.edits import DraftRules
from redraft.schedules.api import AsyncSchedules
from redraft.schedules.models import ScheduleStatus
from redraft.storage.connection import Connection
from redraft.users.api import AsyncUsers
from redraft.users.models import Role, User

Method = TypeVar("Method", bound=Callable[..., Coroutine[Any, Any, Any]])


def _in_the_tenant(method: Method) -> Method:
    """A method with a `tenant` argument, which becomes the user's own."""

    @functools.wraps(method)
    async def call(self: UserClient, /, *args: Any, **kwargs: Any) -> Any:
        kwargs["tenant"] = self.own_tenant(kwargs.get("tenant"))
        return await method(self, *args, **kwargs)

    return cast(Method, call)


def _on_a_session(method: Method) -> Method:
    """A method that acts on the session with an id, and is recorded."""

    @functools.wraps(method)
    async def call(self: UserClient, id: str, /, *args: Any, **kwargs: Any) -> Any:
        before = await self.get(id)
        outcome = await method(self, id, *args, **kwargs)
        await self.record(method.__name__, before)
        return outcome

    return cast(Method, call)


def _on_the_batch(method: Method) -> Method:
    """A batch's method that is recorded, and keeps within the batch's budget."""

    @functools.wraps(method)
    async def call(self: _UserBatch, /, *args: Any, **kwargs: Any) -> Any:
        before = await self.status()
        self.client.check_budget(before, kwargs)
        await self.client.check_models(kwargs)
        outcome = await method(self, *args, **kwargs)
        await self.client.record(method.__name__, before, _budget_in(kwargs))
        return outcome

    return cast(Method, call)


class UserClient(AsyncClient):
    """A client that acts as `user`. Without `is_signed_in`, their name is one that a request may override."""

    def __init__(self, client: AsyncClient, user: User, *, is_signed_in: bool) -> None:
        self._connection = client._connection  # noqa: SLF001  # it is of the same class
        self.user, self.is_signed_in = user, is_signed_in

    @property
    def connection(self) -> Connection:
        """For a feature that only the server has."""
        return self._connection

    # What they see

    def own_tenant(self, asked: str | None) -> str | None:
        """The tenant that a request is about. Raises `Forbidden` for one that is not the user's."""
        if self.user.tenant and asked not in (None, self.user.tenant):
            raise Forbidden(f"You can only work with the tenant {self.user.tenant!r}.")
        return self.user.tenant or asked

    def sees(self, tenant: str | None) -> bool:
        """Whether what belongs to a tenant, or to none, is theirs to see."""
        return self.user.tenant in (None, tenant)

    list = _in_the_tenant(AsyncClient.list)
    inbox = _in_the_tenant(AsyncClient.inbox)
    inbox_counts = _in_the_tenant(AsyncClient.inbox_counts)
    search = _in_the_tenant(AsyncClient.search)
    batches = _in_the_tenant(AsyncClient.batches)

    async def troubles(
        self, *, batch: str | None = None, tenant: str | None = None
    ) -> builtins.list[Trouble]:
        """What concerns the work that they may see."""
        if batch and self.user.tenant:
            await self.batch(batch).status()
        return await super().troubles(batch=batch, tenant=self.own_tenant(tenant))

    async def get(self, id: str) -> Result:
        """Another tenant's session is as one that does not exist."""
        result = await super().get(id)
        if not self.sees(result.tenant):
            raise no_session(id)
        return result

    async def draft_rules(self, result: Result) -> DraftRules | None:
        """A session's draft schema and checks. None if its record cannot be read."""
        with suppress(Conflict):
            record = await self._connection.store.sessions.read(result.session_id)
            return await DraftRules.of(self._connection, record.readable())
        return None

    async def has_batch(self, id: str) -> bool:
        """Whether there is such a batch, and they may see it."""
        stored = await self._connection.store.of(BatchStore).fields(id)
        return bool(stored) and self.sees(stored.get("tenant"))

    async def overview(self) -> Overview:
        """Its counts are of all tenants together."""
        if self.user.tenant:
            raise Forbidden(f"That covers all tenants. Yours is at /v1/tenants/{self.user.tenant}.")
        return await super().overview()

    async def served_queues(self) -> set[str]:
        """The queues that have a live worker."""
        workers = await self._connection.store.fleet.workers()
        return {queue for each in workers for queue in each.queues}

    async def models(self) -> builtins.list[str]:
        """The deployment's models: the workers' own first, and then those that the settings name."""
        settings = self._connection.settings
        specs = await specs_for(self._connection, "generate", DEFAULT_QUEUE, settle=False)
        named = [*(each.model for each in specs), settings.model, *settings.models]
        return [*dict.fromkeys(filter(None, [*named, *settings.prices]))]

    async def _owners(
        self, job: AnyJob | None, batch: str | None, tenant: str | None
    ) -> dict[str, str | None]:
        if batch is not None and self.user.tenant:
            await self.batch(batch).status()
        return await super()._owners(job, batch, self.own_tenant(tenant))

    def batch(self, name: str) -> AsyncBatch:
        """A handle on a batch that they may see."""
        return _UserBatch(self, name)

    def tenant(self, name: str) -> AsyncTenant:
        """A handle on a tenant that they may see."""
        return _UserTenant(self, self.own_tenant(name) or name)

    @property
    def schedules(self) -> AsyncSchedules:
        """The schedules that they may see."""
        return _UserSchedules(self)

    @property
    def users(self) -> AsyncUsers:
        """The users that they may see."""
        return _UserUsers(self)

    # What they do

    def _person(self, by: str | None) -> str | None:
        given = None if self.is_signed_in else super()._person(by)
        return given or self.user.name or None

    async def record(
        self,
        action: str,
        on: Result | BatchStatus | None = None,
        note: str | None = None,
        tenant: str | None = None,
    ) -> None:
        """Add an action to the history. What is purged leaves only its id there."""
        subject = {"tenant": tenant or self.user.tenant}
        if isinstance(on, Result):
            subject = {"tenant": on.tenant, "job": on.job, "id": on.session_id, "batch": on.batch}
            subject["key"] = None if action == "purge" else on.key
        elif on:
            subject = {"tenant": on.tenant, "job": on.job, "batch": on.id}
        await self._record_action(action, self._person(None), note, **subject)

    def check_budget(self, batch: BatchStatus, terms: Mapping[str, Any]) -> None:
        """Anyone who may start a batch may cap it, but only an admin may loosen a cap."""
        caps = {"budget_cost": batch.budget.cost, "budget_tokens": batch.budget.tokens}
        is_raised = any(cap and (terms.get(name) or 0) > cap for name, cap in caps.items())
        is_renewed = terms.get("renew_budget") and any(caps.values())
        if (is_raised or is_renewed) and not self.user.may("admin"):
            raise Forbidden("Only an admin can raise or renew a batch's budget.")

    async def check_models(self, options: Mapping[str, Any]) -> None:
        """A local model's name is a path or a download on the workers, which is an admin's to choose."""
        policy = check_overrides(options.get("policy"))
        for model in (*policy.get("models", ()), *policy.get("fallback", ()), options.get("model")):
            is_limited = model and model.startswith("local:") and not self.user.may("admin")
            if is_limited and model not in await self.models():
                raise Forbidden(f"Only an admin can have the workers load {model!r}.")

    cancel = _on_a_session(AsyncClient.cancel)
    purge = _on_a_session(AsyncClient.purge)
    advance = _on_a_session(AsyncClient.advance)
    back = _on_a_session(AsyncClient.back)
    push = _on_a_session(AsyncClient.push)
    break_out = _on_a_session(AsyncClient.break_out)
    restart = _on_a_session(AsyncClient.restart)

    async def submit(self, job: Any, input: Any, **options: Any) -> Any:
        """A program that has only the API token has no name to record."""
        if self.user.tenant and options.get("session_id"):
            raise Forbidden("Ids are shared by all tenants, so give a key and no session_id.")
        session = await super().submit(job, input, **await self._starting(options))
        if session.created and self.user.name:
            await self.record("submit", await self.get(session.id))
        return session

    async def review(self, job: AnyJob, draft: Any, **options: Any) -> Result:
        """Score a draft, in the user's tenant."""
        result = await super().review(job, draft, **await self._starting(options))
        if self.user.name:
            await self.record("review", result)
        return result

    async def submit_batch(self, job: AnyJob, rows: Any, **options: Any) -> AsyncBatch:
        """Names are shared by all tenants, so one that another has taken gets the tenant's added."""
        options = await self._starting(options)
        for stage in getattr(rows, "stages", ()):
            await self.check_models({"policy": stage.policy})
        if name := options.get("name"):
            options["name"], before = await self._own_batch(name)
            if before:
                self.check_budget(before, options)
        made = await super().submit_batch(job, rows, **options)
        if not options.get("dry_run"):
            action = "sample" if options.get("sample") else "submit"
            await self.record(action, await made.status(), _budget_in(options))
        return made

    async def retry_failed(self, *, job: AnyJob | None = None, tenant: str | None = None) -> int:
        """Try the failed sessions again that the user may see."""
        reopened = await super().retry_failed(job=job, tenant=self.own_tenant(tenant))
        await self.record("retry_failed", tenant=tenant)
        return reopened

    async def redeliver(self, id: str | None = None, **which: Any) -> int:
        """Send results again that the user may see."""
        session = await self.get(id) if id else None
        sent = await super().redeliver(id, **which)
        await self.record("redeliver", session, tenant=which.get("tenant"))
        return sent

    async def _starting(self, options: Mapping[str, Any]) -> dict[str, Any]:
        await self.check_models(options)
        return {**options, "tenant": self.own_tenant(options.get("tenant"))}

    async def _own_batch(self, name: str) -> tuple[str, BatchStatus | None]:
        batches, tenant = self._connection.store.of(BatchStore), self.user.tenant
        free = []
        for each in [name, f"{name} for {tenant}"] if tenant else [name]:
            id = batch_id(self._connection.settings, each)
            if not (stored := await batches.fields(id)):
                free.append(each)
            elif self.sees(stored.get("tenant")):
                return each, await batches.status(id)
        if not free:
            raise Conflict(f"The name {name!r} is taken. Use another.")
        return free[0], None


class _UserBatch(AsyncBatch):
    def __init__(self, client: UserClient, name: str) -> None:
        super().__init__(client.connection, name)
        self.client = client

    async def status(self) -> BatchStatus:
        """The usual message for a missing batch has a hint, which may name another tenant's."""
        if self.client.user.tenant and not await self.client.has_batch(self.id):
            raise NotFound(f"There is no batch {self.name!r}.")
        return await super().status()

    pause = _on_the_batch(AsyncBatch.pause)
    resume = _on_the_batch(AsyncBatch.resume)
    cancel = _on_the_batch(AsyncBatch.cancel)
    reprocess = _on_the_batch(AsyncBatch.reprocess)
    audit = _on_the_batch(AsyncBatch.audit)
    recount = _on_the_batch(AsyncBatch.recount)
    purge = _on_the_batch(AsyncBatch.purge)


class _UserTenant(AsyncTenant):
    def __init__(self, client: UserClient, name: str) -> None:
        super().__init__(client.connection, name)
        self._client = client

    async def set_budget(self, **budget: Any) -> TenantStatus:
        status = await super().set_budget(**budget)
        caps = {f"budget_{name}": each for name, each in budget.items()}
        await self._client.record("set_budget", None, _budget_in(caps) or "no budget", self.name)
        return status

    async def purge(self, *, force: bool = False) -> int:
        purged = await super().purge(force=force)
        await self._client.record("purge_tenant", tenant=self.name)
        return purged


class _UserSchedules(AsyncSchedules):
    def __init__(self, client: UserClient) -> None:
        super().__init__(client.connection)
        self._client = client

    async def list(self) -> builtins.list[ScheduleStatus]:
        return [each for each in await super().list() if self._client.sees(each.tenant)]

    async def run(self, name: str) -> str:
        return str(await self._steer(super().run, name))

    async def pause(self, name: str) -> None:
        await self._steer(super().pause, name)

    async def resume(self, name: str) -> None:
        await self._steer(super().resume, name)

    async def _steer(self, method: Callable[[str], Coroutine[Any, Any, Any]], name: str) -> Any:
        schedule = await self.get(name)
        outcome = await method(name)
        await self._client.record(f"{method.__name__}_schedule", None, name, schedule.tenant)
        return outcome


class _UserUsers(AsyncUsers):
    def __init__(self, client: UserClient) -> None:
        super().__init__(client.connection)
        self._client = client

    async def list(self) -> builtins.list[User]:
        return [each for each in await super().list() if self._client.sees(each.tenant)]

    async def add(self, name: str, role: Role, *, tenant: str | None = None) -> str:
        tenant = self._client.own_tenant(tenant)
        token = await super().add(name, role, tenant=tenant)
        await self._client.record("add_user", None, f"{name}, {role}", tenant)
        return token

    async def remove(self, name: str) -> None:
        user = await self.get(name)
        await super().remove(name)
        await self._client.record("remove_user", None, user.name, user.tenant)


def _budget_in(terms: Mapping[str, Any]) -> str | None:
    parts = []
    if terms.get("budget_cost"):
        parts.append(money(terms["budget_cost"]))
    if terms.get("budget_tokens"):
        parts.append(f"{terms['budget_tokens']:,} tokens")
    return f"budget {' and '.join(parts)}" if parts else None
