"""The Celery app of an `App`: its settings, its one task, and the steps that start the engine."""

from __future__ import annotations

import os
import socket
import sys
import threading
import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

from celery import Celery, bootsteps, signals
from celery.exceptions import SecurityWarning

from redraft import telemetry
from redraft.core.errors import RedraftError
from redraft.core.fleet import DEFAULT_QUEUE
from redraft.core.status import Reason
from redraft.jobs.job import Job, queues_of
from redraft.storage.store import locate
from redraft.worker import logs
from redraft.worker.celery_internals import RUN_TASK, ConsumerLink, OwnCelery
from redraft.worker.pool import AsyncioPool, wait_in_task
from redraft.worker.supervisor import CANNOT_START

if TYPE_CHECKING:
    from redraft.core.settings import Settings
    from redraft.delivery.rules import Sent
    from redraft.worker.engine import Engine


class RunFailed(Exception):
    """Shows a run as a failure in Flower. It names the job's exception, but not its message."""


class Host:
    """Ties an app's jobs to the Celery worker of this process, if it turns out to be one."""

    def __init__(self, jobs: Mapping[str, Job[Any, Any]], settings: Callable[[], Settings]) -> None:
        self._jobs, self._settings = jobs, settings
        self._link: ConsumerLink | None = None
        self._queues: list[str] = []
        self.engine: Engine

    @cached_property
    def celery(self) -> Celery:
        """The Celery app, built when it is first needed."""
        celery = OwnCelery("redraft")
        celery.add_defaults(self._configuration)  # read when first needed, not at import
        host = self

        @celery.task(name=RUN_TASK, shared=False, throws=(RunFailed,))  # type: ignore[untyped-decorator]
        def run_session(job: str, session_id: str, seq: int) -> str:
            outcome = wait_in_task(self.engine, self.engine.runs.run(job, session_id, seq))
            if outcome.raised:
                raise RunFailed(outcome.summary)
            return outcome.summary

        class RunEngine(bootsteps.StartStopStep):  # type: ignore[misc]
            requires = ("celery.worker.components:Pool",)

            def start(self, worker: Any) -> None:
                host._start(worker)

            def stop(self, worker: Any) -> None:
                host.engine.drain(host.engine.settings.drain_seconds, host._flush_events)

            def terminate(self, worker: Any) -> None:
                host.engine.drain(0, host._flush_events)

        class TakeMessages(bootsteps.StartStopStep):  # type: ignore[misc]
            requires = ("celery.worker.consumer.tasks:Tasks",)

            def start(self, consumer: Any) -> None:
                host._connected(consumer)

        celery.steps["worker"].add(RunEngine)
        celery.steps["consumer"].add(TakeMessages)
        return celery

    def _configuration(self) -> dict[str, Any]:
        from kombu import Queue

        settings = self._settings()
        broker = locate(settings).broker(settings.namespace)
        queues = queues_of(self._jobs.values())
        # Lost messages are the due index's to recover. Celery's own ways of doing that deliver
        # late or twice, and kombu's emulated acks can end a worker when Redis restarts.
        transport = {"ack_emulation": False, "socket_timeout": 5, "socket_connect_timeout": 3}
        return {
            "broker_url": broker.url,
            "broker_use_ssl": broker.ssl,
            "broker_transport_options": broker.options | transport,
            "broker_connection_retry_on_startup": True,
            "broker_connection_max_retries": None,
            "broker_channel_error_retry": True,
            "task_default_queue": DEFAULT_QUEUE,
            "task_queues": [Queue(name, routing_key=name) for name in queues],
            "task_ignore_result": True,
            "worker_pool": "redraft.worker.pool:AsyncioPool",
            "worker_concurrency": settings.concurrency,
            "worker_cancel_long_running_tasks_on_connection_loss": True,  # no task here acks late
            "worker_disable_prefetch": True,
            "worker_send_task_events": True,
            "worker_enable_prefetch_count_reduction": False,
        }

    def _start(self, worker: Any) -> None:
        from redraft.worker.engine import Engine

        if type(worker.pool).__module__.rpartition(".")[2] in ("prefork", "gevent", "eventlet"):
            raise RedraftError("redraft brings its own pool. Start the worker without --pool.")
        settings = self._settings()
        logs.hide_secrets(settings)
        telemetry.configure()
        self._queues = sorted(worker.app.amqp.queues.consume_from)
        self.engine = Engine(
            self._jobs,
            settings,
            name=worker.hostname,
            concurrency=worker.pool.limit,
            limits=self._current_queues,
        )
        signals.task_revoked.connect(self._revoked)
        signals.worker_shutting_down.connect(self._shutting_down)

    def _connected(self, consumer: Any) -> None:
        self._link = self._link or ConsumerLink(consumer)
        self.engine.dispatcher.observer = self._show_in_flower
        if isinstance(consumer.pool, AsyncioPool):
            self._link.take_over()
            consumer.pool.consume(self.engine, self._link)

    def _show_in_flower(self, sent: Sent, owner: str, ending: str | None) -> None:
        """A provider batch is shown as a task that started when it was sent."""
        assert self._link
        if ending:
            event = "task-succeeded"
            timing = {"runtime": time.time() - sent.wall_clock}
        else:
            event = "task-started"
            timing = {"timestamp": sent.wall_clock}
        self._link.send_event(
            event,
            uuid=f"provider-batch-{sent.name}",
            name="provider batch",
            args=f"{owner}: {sent.calls:,} calls to {sent.model} in {sent.shown.id}",
            received=sent.wall_clock,
            result=ending or sent.problem or sent.shown.state,
            **timing,
        )

    def _current_queues(self) -> dict[str, None]:
        if self._link and (queues := self._link.queues()) is not None:
            self._queues = queues
        return dict.fromkeys(self._queues)

    def _revoked(self, request: Any, **details: Any) -> None:
        """Dropping the message alone would change nothing: the due index would send another."""
        if request.task == RUN_TASK:
            _, session_id, seq = request.args
            cancel = self.engine.store.sessions.cancel(session_id, Reason.REVOKED, seq)
            self.engine.main.start(cancel)

    def _shutting_down(self, **details: Any) -> None:
        self.engine.intake.stopping = True

    def _flush_events(self) -> None:
        if self._link:
            self._link.flush_events_now()


def work(celery: Celery, settings: Settings, queues: Sequence[str], log_level: str) -> None:
    """Run a worker until it is stopped, and exit with a code that its supervisor understands."""

    def set_up_logging(**details: Any) -> None:
        logs.configure(settings, log_level)

    signals.setup_logging.connect(set_up_logging, weak=False)
    warnings.simplefilter("ignore", SecurityWarning)  # about running as root, as containers do
    # Celery writes its shutdown notices here. Jobs still print through sys.stdout.
    sys.__stdout__ = open(os.devnull, "w")  # type: ignore[misc]  # noqa: SIM115
    ready = threading.Event()
    signals.worker_ready.connect(lambda **details: ready.set(), weak=False)
    try:
        code = _run(celery, queues)
    except Exception as error:
        raise RedraftError(f"The worker cannot start: {type(error).__name__}: {error}") from None
    # Starting it again would fail again, so the supervisor must not.
    sys.exit(CANNOT_START if code and not ready.is_set() else code)


def _run(celery: Celery, queues: Sequence[str]) -> Any:
    worker = celery.Worker(
        hostname=f"redraft-{os.getpid()}@{socket.gethostname()}",
        queues=list(queues) or None,
        quiet=True,
        redirect_stdouts=False,
        without_mingle=True,
        without_gossip=True,
    )
    worker.start()
    return worker.exitcode
