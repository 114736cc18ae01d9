"""`App`: the jobs that a fleet of workers runs, or that run in the caller's own process."""

from __future__ import annotations

from collections.abc import Callable, Coroutine, Iterator, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, Protocol, TypeVar, Unpack, overload

from redraft.builtin.jobs import builtin_jobs
from redraft.core.errors import InvalidInput
from redraft.core.fleet import DEFAULT_QUEUE, is_job_file, job_names
from redraft.core.policy import Policy
from redraft.core.settings import Settings
from redraft.engine.context import Context
from redraft.jobs.code_hashes import is_interactive, redefines
from redraft.jobs.job import Job
from redraft.worker.scheduled_job import tick_job

if TYPE_CHECKING:
    from celery import Celery

    from redraft.client.batches import AsyncBatch
    from redraft.client.synchronous import Batch
    from redraft.compare.report import Comparison
    from redraft.core.result import Result
    from redraft.jobs.requests import SubmitOptions
    from redraft.worker.local import LocalRunner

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
        self.jobs: dict[str, Job[Any, Any]] = {}
        self._builtin: list[Job[Any, Any]] = [*builtin_jobs(), tick_job(self.jobs)]
        self.jobs |= {job.name: job for job in self._builtin}

    def configure(self, **settings: Any) -> None:
        """Lay settings over those that the app was made with, as a command's flags do."""
        self._given |= settings
        for derived in ("settings", "_runner"):
            self.__dict__.pop(derived, None)

    @cached_property
    def settings(self) -> Settings:
        """The app's settings, read when they are first needed."""
        return Settings.load(**self._given)

    @cached_property
    def celery(self) -> Celery:
        """For stock Celery tools: `celery -A workers.app:celery worker`."""
        from redraft.worker.celery_guest import MissingCelery, can_use_celery

        if not can_use_celery():
            return MissingCelery()
        from redraft.worker.celery_app import Host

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
        """Add jobs that were made elsewhere.

        One may take the name of a built-in job, or of itself from an earlier run of a notebook's cell.
        """
        for job in jobs:
            taken = self.jobs.get(job.name, job)
            new, old = job.generator.fn, taken.generator.fn
            is_redefinition = redefines(new, old) or (is_interactive(new) and is_interactive(old))
            if not (taken is job or is_redefinition or taken in self._builtin):
                raise InvalidInput(f"The app already has a job named '{job.name}'.")
            self.jobs[job.name] = job

    def run(
        self,
        job: Job[InputT, DraftT] | str,
        input: InputT,
        *,
        timeout: float | None = None,
        **options: Unpack[SubmitOptions],
    ) -> Result[DraftT]:
        """Run one session in this process, with no worker to start, until it is final or paused.

        It takes the options of `Client.submit`. With a `key`, calling it again resumes the session
        or gives its result. Without one, Ctrl-C or the `timeout` cancels the session.
        """
        from redraft.client.synchronous import wait_to_the_end
        from redraft.worker.local import check_may_block

        check_may_block("run")
        return wait_to_the_end(self.arun(job, input, timeout=timeout, **options))

    async def arun(
        self,
        job: Job[InputT, DraftT] | str,
        input: InputT,
        *,
        timeout: float | None = None,
        **options: Unpack[SubmitOptions],
    ) -> Result[DraftT]:
        """`run`, for async code."""
        if not is_job_file(job):
            return await self._runner.run(self._ready(job), input, timeout, options)
        from redraft.jobs.job_file import for_input, read_job_file

        file = read_job_file(str(job))
        if file.stages:
            return await self._runner.run_pipeline(file, input, timeout, options)
        job, input, options["policy"] = for_input(file, input, options.get("policy"))
        return await self._runner.run(self._ready(job), input, timeout, options, file.path)

    def map(self, job: Job[Any, DraftT] | str, rows: Any, **options: Any) -> Batch[DraftT]:
        """Run every row in this process, with a progress bar, and give the batch when it has ended.

        `rows` are inputs, a frame, a dataset or a file's path, and the job may be a job file's path.
        It takes the options of `submit_batch`, and also `concurrency`, `progress` and `timeout`.
        Calling it again resumes the batch, and runs only what a change touches.
        """
        from redraft.client.synchronous import Batch, wait_to_the_end
        from redraft.worker.local import check_may_block

        check_may_block("map")
        job, rows = _job_and_rows(job, rows, options)
        return Batch(wait_to_the_end(self.amap(job, rows, **options)))

    async def amap(
        self, job: Job[Any, DraftT] | str, rows: Any, **options: Any
    ) -> AsyncBatch[DraftT]:
        """`map`, for async code."""
        job, rows = _job_and_rows(job, rows, options)
        return await self._runner.map(self._ready(job), rows, **options)

    def compare(self, jobs: Any, rows: Any, **options: Any) -> Comparison:
        """Run each job on each of the `models` in this process, and give a table of how they did.

        It takes the arguments of `Client.compare`, and also `concurrency` and `progress`.
        """
        from redraft.client.synchronous import wait_to_the_end
        from redraft.worker.local import check_may_block

        check_may_block("compare")
        rows = [*rows] if isinstance(rows, Iterator) else rows
        return wait_to_the_end(self.acompare(jobs, rows, **options))

    async def acompare(
        self,
        jobs: Any,
        rows: Any,
        *,
        models: Sequence[str] = (),
        gold: str | None = None,
        **options: Any,
    ) -> Comparison:
        """`compare`, for async code."""
        from redraft.compare.candidates import submit_of

        for job in jobs if isinstance(jobs, list | tuple) else [jobs]:
            if not is_job_file(job):
                self._ready(job)
        table, options = submit_of(jobs, rows, models, gold, options)
        batch = await self._runner.map(self._ready("generate"), table, **options)
        return await batch.comparison()

    @cached_property
    def _runner(self) -> LocalRunner:
        from redraft.worker.local import LocalRunner
        from redraft.worker.local_workers import InProcessWorker

        return LocalRunner(self.settings, self.jobs, InProcessWorker(self.jobs, self.settings))

    def _ready(self, job: Job[Any, Any] | str) -> Job[Any, Any]:
        if isinstance(job, Job):
            self.include(job)
        elif not isinstance(job, str):
            raise InvalidInput("Give a job or its name. @app.job makes a job of a function.")
        elif job in self.jobs:
            job = self.jobs[job]
        else:
            raise InvalidInput(f"The app has no job '{job}'. It has: {job_names(self.jobs)}.")
        job.note_edits()
        return job


def _job_and_rows(job: Any, rows: Any, options: dict[str, Any]) -> tuple[Any, Any]:
    """The job and rows that can be read twice. A job file's policy goes into `options`."""
    from redraft.jobs.job_file import for_rows
    from redraft.worker.local import rereadable

    if is_job_file(job):
        rows = [*rows] if isinstance(rows, Iterator) else rows
        rows, options["policy"] = for_rows(job, rows, options.get("policy"))
        job = "generate"
    return job, rereadable(rows)
