"""What a command works with: its settings, the user's App and a client."""

from __future__ import annotations

import importlib
import os
import sys
import traceback
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from redraft.cli.options import collected, settings_flags
from redraft.core.errors import Conflict, InvalidInput, RedraftError

if TYPE_CHECKING:
    from redraft.app import App
    from redraft.client.synchronous import Client
    from redraft.core.settings import Settings
    from redraft.jobs.job import Job


class _CannotLoad(RedraftError):
    """The app's module could not be imported."""


def load_settings() -> Settings:
    """The command's settings: the app's if there is one, with the flags over them."""
    from redraft.core.settings import Settings

    app = app_at_hand()
    return app.settings if app else Settings.load(**settings_flags())


def app_at_hand() -> App | None:
    """The user's App, or None if none is named or it is not installed here.

    The App may name its own Redis or namespace. A producer's machine need not have its code.
    """
    from redraft.core.settings import Settings

    try:
        return load_app() if Settings.load(**settings_flags()).app else None
    except _CannotLoad:
        if "app" in collected("settings"):
            raise
    return None


def jobs_at_hand() -> list[Job[Any, Any]]:
    """The jobs of `app_at_hand`, by whose own code a reviewer's edit is checked."""
    app = app_at_hand()
    return [*app.jobs.values()] if app else []


def connect() -> Client:
    """A client that is closed when the command ends."""
    from redraft.client.synchronous import Client

    client = Client(settings=load_settings(), jobs=jobs_at_hand())
    return click.get_current_context().with_resource(client)


def session_named(
    client: Client,
    text: str,
    *,
    tenant: str | None = None,
    batch: str | None = None,
    job: str | None = None,
) -> str:
    """The id of the session that an id, its start or a key names, in any batch or job that is given."""
    results = client.find(text, tenant=tenant)
    found = [r.session_id for r in results if batch in (None, r.batch) and job in (None, r.job)]
    if len(found) > 1 and text not in found:
        raise Conflict(
            f"{text!r} names several sessions. Give --batch, or one of: {', '.join(found[:10])}"
        )
    return found[0] if len(found) == 1 else text


def load_app() -> App:
    """The user's App, or one with only the built-in jobs. Flags win over its own settings."""
    from redraft.app import App
    from redraft.core.settings import Settings

    name = Settings.load(**settings_flags()).app
    found = _import(name) if name else App()
    if not isinstance(found, App):
        raise InvalidInput(f"{name} is a {type(found).__name__}, not a redraft App.")
    found.configure(**settings_flags())
    return found


def _import(name: str) -> Any:
    module, _, attribute = name.partition(":")
    if module.endswith(".py"):
        sys.path.insert(0, str(Path(module).resolve().parent))
        module = Path(module).stem
    sys.path.insert(0, os.getcwd())
    try:
        if os.environ.get("DJANGO_SETTINGS_MODULE"):  # so that the app's module can import models
            importlib.import_module("django").setup()
        return getattr(importlib.import_module(module), attribute or "app")
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        own = [f for f in frames if f.name == "<module>" and not f.filename.startswith("<")]
        where = f" ({own[-1].filename}, line {own[-1].lineno})" if own else ""
        raise _CannotLoad(
            f"Cannot load the app {name}: {type(error).__name__}: {error}{where}"
        ) from None


def job_named(app: App, name: str) -> Job[Any, Any]:
    """One of the app's jobs, or an error that lists them."""
    if name not in app.jobs:
        from redraft.core.fleet import job_names

        known = job_names(app.jobs)
        advice = "Name your app with --app."
        if os.path.isfile(f"{name}.toml"):
            advice = f"For the job file, write {name}.toml."
        raise InvalidInput(f"There is no job '{name}'. The jobs are: {known}. {advice}")
    return app.jobs[name]
