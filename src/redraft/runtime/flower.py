"""Starts stock Flower on an app's broker."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path

import click
from celery import Celery
from celery.bin.base import CLIContext
from celery.bin.celery import celery as celery_command
from flower.command import flower

_COLUMNS = "name,args,state,result,received,runtime,worker,uuid"


def run_flower(
    celery: Celery, host: str, port: int | None, settings: Path, more: Sequence[str]
) -> None:
    """Run Flower until it is stopped. `more` are its own flags."""
    arguments = [f"--address={host}", *([f"--port={port}"] if port else [])]
    if settings.is_file():
        arguments.append(f"--conf={settings}")
    # Flower reads these first, so the settings file and the flags both win over them.
    os.environ.setdefault("FLOWER_TASKS_COLUMNS", _COLUMNS)
    if host in ("127.0.0.1", "localhost", "::1"):  # without its API, Flower cannot revoke
        os.environ.setdefault("FLOWER_UNAUTHENTICATED_API", "true")
    celery.set_current()
    context = CLIContext(app=celery, no_color=True, workdir=None, quiet=False)
    parent = click.Context(celery_command, obj=context)
    flower.main([*arguments, *more], "redraft flower", standalone_mode=False, parent=parent)
