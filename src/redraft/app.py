"""`App`: the jobs that a fleet of workers runs."""

from __future__ import annotations

from collections.abc import Callable, Coroutine
from functools import cached_property
from typing import TYPE_CHECKING, Any, Protocol, TypeVar, overload

from redraft.builtin.jobs import builtin_jobs
from redraft.context.context import Context
from redraft.errors import InvalidInput
from redraft.jobs.job import Job
from redraft.schedules.job import tick_job
from redraft.session.fleet import DEFAULT_QUEUE
from redraft.session.policy import Policy
from redraft.settings import Settings

if TYPE_CHECKING:
    from celery import Celery

InputT = TypeVar("InputT")
DraftT = TypeVar("DraftT")
Async = Coroutine[Any, Any, DraftT]


class JobDecorator(Protocol):
    """What `app.job(...)` gives: a decorator that keeps the function's input and draft types."""

    @overload
    def __call__(
        self, fn: Callable[[InputT, Context], Async[DraftT]], /
    ) -> Job[InputT, DraftT]: ...
    @overload
    def __call__(self, fn: Callable[[InputT], Async[DraftT]], /) -> Job[InputT, DraftT]: ...
    @overload
    def __call__(self, fn: Callable[[InputT, Context], DraftT], /) -> Job[InputT, DraftT]: ...
    @overload
    def __call__(self, fn: Callable[[InputT], DraftT], /) -> Job[InputT, DraftT]: ...


class App:
    """Holds jobs. Keyword arguments are settings, and win over the `REDRAFT_*` variables."""

    def __init__(self, redis_url: str | None = None, **settings: Any) -> None:
        self._given = {"redis_url": redis_url, **settings}
        self._builtin: list[Job[Any, Any]] = [*builtin_jobs(), tick_job()]
        self.jobs: dict[str, Job[Any, Any]] = {job.name: job for job in self._builtin}

    def configure(self, **settings: Any) -> None:
        """Lay settings over those that the app was made with, as a command's flags do."""
        self._given |= settings
        self.__dict__.pop("settings", None)

    @cached_property
    def settings(self) -> Settings:
        """The app's settings, read when they are first needed."""
        return Settings.load(**self._given)

    @cached_property
    def celery(self) -> Celery:
        """For stock Celery tools: `celery -A workers.app:celery worker`."""
        from redraft.runtime.celery_app import Host

        return Host(self.jobs, lambda: self.settings).celery

    @overload
    def job(self, fn: Callable[[InputT, Context], Async[DraftT]], /) -> Job[InputT, DraftT]: ...
    @overload
    def job(self, fn: Callable[[InputT], Async[DraftT]], /) -> Job[InputT, DraftT]: ...
    @overload
    def job(self, fn: Callable[[InputT, Context], DraftT], /) -> Job[InputT, DraftT]: ...
    @overload
    def job(self, fn: Callable[[InputT], DraftT], /) -> Job[InputT, DraftT]: ...
    @overload
    def job(
        self,
        /,
        *,
        name: str | None = None,
        policy: Policy | None = None,
        version: str | int = 1,
        queue: str = DEFAULT_QUEUE,
    ) -> JobDecorator: ...
    def job(
        self,
        fn: Any = None,
        /,
        *,
        name: str | None = None,
        policy: Policy | None = None,
        version: str | int = 1,
        queue: str = DEFAULT_QUEUE,
    ) -> Any:
        """Make a job of a function of `(input, ctx)` that gives a draft.

        Its annotations type the input and the draft. Change `version` when its finished batch rows
        should run again.
        """
        if fn is not None and not callable(fn):
            raise InvalidInput("Give a job's options by name, as in @app.job(name='describe').")

        def add(fn: Callable[..., Any]) -> Job[Any, Any]:
            job: Job[Any, Any] = Job(fn, name=name, policy=policy, version=version, queue=queue)
            self.include(job)
            return job

        return add if fn is None else add(fn)

    def include(self, *jobs: Job[Any, Any]) -> None:
        """Add jobs that were made elsewhere. One may take the name of a built-in job."""
        for job in jobs:
            taken = self.jobs.get(job.name, job)
            if taken is not job and taken not in self._builtin:
                raise InvalidInput(f"The app already has a job named '{job.name}'.")
            self.jobs[job.name] = job
