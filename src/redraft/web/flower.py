"""Starts Flower on an app's broker, closed to other web sites."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click
import flower.command
from celery import Celery
from celery.bin.base import CLIContext
from celery.bin.celery import celery as celery_command
from flower.app import Flower
from tornado.httputil import HTTPHeaders, HTTPServerRequest
from tornado.web import ErrorHandler, OutputTransform

from redraft.web.origins import is_from_another_site, url_part

_PUBLIC_NAME = re.compile(r".*\.(?!localhost$)[a-z][^.]*\.?")
_COLUMNS = "name,args,state,result,received,runtime,worker,uuid"


class _WithoutCors(OutputTransform):
    def transform_first_chunk(
        self, status_code: int, headers: HTTPHeaders, chunk: bytes, finishing: bool
    ) -> tuple[int, HTTPHeaders, bytes]:
        headers.pop("Access-Control-Allow-Origin", None)
        return status_code, headers, chunk


class _ClosedFlower(Flower):  # type: ignore[misc]
    """With no password, Flower would let any page that an operator visits list and revoke tasks."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.add_transform(_WithoutCors)

    def find_handler(self, request: HTTPServerRequest, **more: Any) -> Any:
        if self._refuses(request):
            return self.get_handler_delegate(request, ErrorHandler, {"status_code": 403})
        return super().find_handler(request, **more)

    def _refuses(self, request: HTTPServerRequest) -> bool:
        if self.options.basic_auth or self.options.auth:  # it then guards itself
            return False
        # A page elsewhere can point its own name at this machine, and then counts as this site.
        if _PUBLIC_NAME.fullmatch(url_part(f"//{request.host}", "hostname")):
            return True
        is_link = request.method == "GET" and request.headers.get("sec-fetch-dest") == "document"
        return is_from_another_site(request.headers) and not is_link


def run_flower(
    celery: Celery, host: str, port: int | None, settings: Path, more: Sequence[str]
) -> None:
    """Run Flower until it is stopped. `more` are its own flags."""
    arguments = [f"--address={host}"]
    if port:
        arguments.append(f"--port={port}")
    if settings.is_file():
        arguments.append(f"--conf={settings}")
    # Flower reads these first, so the settings file and the flags both win over them.
    os.environ.setdefault("FLOWER_TASKS_COLUMNS", _COLUMNS)
    if host in ("127.0.0.1", "localhost", "::1"):  # without its API, Flower cannot revoke
        os.environ.setdefault("FLOWER_UNAUTHENTICATED_API", "true")
    celery.set_current()
    context = CLIContext(app=celery, no_color=True, workdir=None, quiet=False)
    parent = click.Context(celery_command, obj=context)
    flower.command.Flower = _ClosedFlower
    flower.command.flower.main(
        [*arguments, *more], "redraft flower", standalone_mode=False, parent=parent
    )
