"""The commands that keep running, `worker`, `flower` and `serve`, and the probe for them."""

from __future__ import annotations

import importlib
import json
import os
import socket
import time
from collections.abc import Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import TYPE_CHECKING

import click

from redraft.cli import loading, options
from redraft.cli.output.terminal import say
from redraft.core.errors import InvalidInput, RedraftError, Unavailable, import_extra

if TYPE_CHECKING:
    from redraft.worker.supervisor import Standby, Supervisor

_FLOWER_SETTINGS = Path("config/flower.py")
_SHARED_MODULES = ("redraft.app", "redraft.worker.local_workers", "genai_prices.data")
_WORKER_MODULES = ("redraft.llm.direct",)


def supervisor(
    processes: int,
    queues: Sequence[str],
    log_level: str,
    drain: float,
    standby: Standby | None = None,
) -> Supervisor:
    """A supervisor of worker processes that have this command's settings."""
    from redraft.worker.supervisor import Supervisor

    flags = {options.INHERITED_FLAGS: json.dumps(options.settings_flags())}
    arguments = ["worker-process", log_level, *queues]
    return Supervisor(arguments, os.environ | flags, processes, drain, standby)


def standby_worker() -> Standby | None:
    """A worker process that gets ready while this command does. Call it before loading the app."""
    from redraft.worker.supervisor import fork

    context = click.get_current_context()
    for module in _SHARED_MODULES:
        importlib.import_module(module)
    standby = fork(context.obj, _WORKER_MODULES)
    return context.with_resource(closing(standby)) if standby else None


@click.command()
@options.app
@options.flag(
    "settings",
    "--concurrency",
    type=click.IntRange(1),
    help="Attempts at once in each process.  [default: 1000]",
)
@click.option(
    "--processes", type=click.IntRange(1), default=1, show_default=True, help="Worker processes."
)
@click.option(
    "--queues",
    multiple=True,
    metavar="NAMES",
    callback=options.comma_separated,
    help="Comma-separated.  [default: those of the app's jobs]",
)
@click.option(
    "--log-level",
    type=options.LEVELS,
    default="warning",
    show_default=True,
    help="At info, a line for each attempt.",
)
@options.models
@options.redis
def worker(processes: int, queues: list[str], log_level: str) -> None:
    """Run workers, and restart any that dies. SIGTERM or Ctrl-C drains them."""
    from redraft.client.synchronous import Client
    from redraft.core.fleet import job_names
    from redraft.core.validation import check_name
    from redraft.schedules.api import read_schedules
    from redraft.worker import logs

    app = loading.load_app()
    names = [check_name(name, "queue name") for name in queues]
    if app.settings.schedules.is_file():
        read_schedules(app.settings.schedules)
    # A wrong setting stops the start. Workers wait for a server that is only down.
    with Client(settings=app.settings) as client:
        address = client.address
        with suppress(Unavailable):
            client.database()
    jobs = job_names(app.jobs)
    logs.configure(app.settings, log_level)
    noun = "process" if processes == 1 else "processes"
    logs.announce(f"Starting {processes} worker {noun} on {address} for: {jobs}.")
    workers = supervisor(processes, names, log_level, app.settings.drain_seconds)
    try:
        while True:
            workers.restart_dead()
            time.sleep(0.2)
    except KeyboardInterrupt:
        logs.announce("Draining. Press Ctrl-C again to hand the running attempts back at once.")
    finally:
        workers.stop()


@click.command("worker-process", hidden=True)
@click.argument("log_level")
@click.argument("queues", nargs=-1)
def worker_process(log_level: str, queues: tuple[str, ...]) -> None:
    """Run one worker process. Its supervisor starts it with this command."""
    from redraft import telemetry
    from redraft.core.fleet import PRIVATE_QUEUE
    from redraft.core.validation import RUN_DRAIN_SECONDS
    from redraft.jobs.job import queues_of
    from redraft.worker import logs
    from redraft.worker.celery_guest import can_use_celery
    from redraft.worker.supervisor import stop_with_parent

    app = loading.load_app()
    stop_with_parent()
    telemetry.configure()  # a missing extra should stop the start, not crash it over and over
    is_private = len(queues) == 1 and queues[0].startswith(PRIVATE_QUEUE)
    if not is_private and can_use_celery():
        from redraft.worker.celery_app import work

        work(app.celery, app.settings, queues, log_level)
    else:
        from redraft.worker.local_workers import serve_alone

        logs.configure(app.settings, log_level)
        drain = RUN_DRAIN_SECONDS if is_private else app.settings.drain_seconds
        serve_alone(app.jobs, app.settings, queues or queues_of(app.jobs.values()), drain)


@click.command(context_settings={"ignore_unknown_options": True})
@click.option("--port", type=click.IntRange(1, 65535), help="[default: 5555]")
@click.option("--host", default="127.0.0.1", show_default=True, help="The address to listen on.")
@click.argument("flower_options", nargs=-1, type=click.UNPROCESSED)
@options.app
@options.redis
def flower(port: int | None, host: str, flower_options: tuple[str, ...]) -> None:
    """Start Flower, with the settings in config/flower.py. Other options go to Flower itself."""
    import_extra("flower", "celery")
    from redraft.app import App
    from redraft.web.flower import run_flower

    celery = App(**dict(loading.load_settings())).celery
    try:
        run_flower(celery, host, port, _FLOWER_SETTINGS, flower_options)
    except OSError as error:
        raise RedraftError(
            f"Flower cannot listen on {host}: {error.strerror}. Try another --port."
        ) from None


@click.command()
@click.option("--port", type=click.IntRange(1, 65535), default=8000, show_default=True)
@click.option(
    "--host",
    default="127.0.0.1",
    show_default=True,
    help="Any but loopback needs a user or REDRAFT_API_TOKEN.",
)
@options.app
@options.redis
def serve(port: int, host: str) -> None:
    """Serve the HTTP API, the console and /metrics."""
    uvicorn = import_extra("uvicorn", "web")
    for name in ("fastapi", "itsdangerous", "prometheus_client"):
        import_extra(name, "web")
    from redraft import telemetry
    from redraft.client.synchronous import Client
    from redraft.web.guard import is_loopback
    from redraft.web.server import create_server
    from redraft.worker import logs

    settings = loading.load_settings()
    if not (is_loopback(host) or settings.api_token or loading.connect().users.list()):
        raise InvalidInput(
            f"Other machines could reach {host}, so set REDRAFT_API_TOKEN or add a user first: "
            "redraft user add NAME --role admin"
        )
    listener = listen(host, port)
    _ = Client(settings=settings).address  # an embedded Redis starts now, not at the first request
    logs.configure(settings, "warning")
    telemetry.configure()
    in_a_url = f"[{host}]" if ":" in host else host
    say(f"The console is at http://{in_a_url}:{port}/ and the API under /v1.", err=True)
    server = create_server(settings, loading.jobs_at_hand(), is_local=is_loopback(host))
    config = uvicorn.Config(server, log_config=None, timeout_graceful_shutdown=2)
    uvicorn.Server(config).run([listener])


@click.command()
@click.argument("url", required=False)
@options.app
@options.redis
def health(url: str | None) -> int:
    """The probe for a container. Exits 0 if a worker on this host is alive, or if URL answers."""
    from http.client import HTTPException

    try:
        if url:
            _fetch(url)
        else:
            hosts = {each.name.partition("@")[2] for each in loading.connect().overview().workers}
            if socket.gethostname() not in hosts:
                raise Unavailable("No worker on this host is alive.")
    except (RedraftError, OSError, ValueError, HTTPException) as error:
        say(f"unhealthy: {error}", err=True)
        return 1  # Docker keeps the code 2 for itself
    say("ok")
    return 0


def _fetch(url: str) -> None:
    from urllib.request import ProxyHandler, build_opener

    if not url.startswith(("http://", "https://")):
        raise InvalidInput("The URL must start with http:// or https://.")
    build_opener(ProxyHandler({})).open(url, timeout=5).close()


def listen(host: str, port: int) -> socket.socket:
    """A listening socket, opened before the server starts so that a taken port is one clear line."""
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family)
    except OSError as error:
        raise RedraftError(
            f"Cannot listen on {host}:{port}: {error.strerror}. Try another --port."
        ) from None
    # Connections inherit this. Without it, each body waits 40 ms for its headers to be acknowledged.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


COMMANDS = [worker, worker_process, flower, serve, health]
