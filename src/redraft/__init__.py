"""Celery workers that generate, score and retry until a draft meets your quality bar.

Each name is imported when it is first used, so a producer loads no graph and no model SDK.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from redraft.app import App as App
    from redraft.builtin.checks import Checks as Checks
    from redraft.builtin.judge import judge as judge
    from redraft.builtin.progress_check import guess_progress as guess_progress
    from redraft.builtin.webhook import verify_webhook as verify_webhook
    from redraft.builtin.webhook import webhook as webhook
    from redraft.client.asynchronous import AsyncClient as AsyncClient
    from redraft.client.asynchronous import AsyncSession as AsyncSession
    from redraft.client.batches import AsyncBatch as AsyncBatch
    from redraft.client.synchronous import Batch as Batch
    from redraft.client.synchronous import Client as Client
    from redraft.client.synchronous import Session as Session
    from redraft.client.synchronous import Tenant as Tenant
    from redraft.client.tenants import AsyncTenant as AsyncTenant
    from redraft.context.context import Context as Context
    from redraft.errors import BrokenChecks as BrokenChecks
    from redraft.errors import Conflict as Conflict
    from redraft.errors import InvalidInput as InvalidInput
    from redraft.errors import NotFound as NotFound
    from redraft.errors import RedraftError as RedraftError
    from redraft.errors import Unavailable as Unavailable
    from redraft.jobs.job import Job as Job
    from redraft.llm.request import Message as Message
    from redraft.session.attempt import Attempt as Attempt
    from redraft.session.attempt import Usage as Usage
    from redraft.session.batch import BatchStatus as BatchStatus
    from redraft.session.plan import Workflow as Workflow
    from redraft.session.policy import Backoff as Backoff
    from redraft.session.policy import Plateau as Plateau
    from redraft.session.policy import Policy as Policy
    from redraft.session.policy import Relax as Relax
    from redraft.session.result import Event as Event
    from redraft.session.result import Page as Page
    from redraft.session.result import Result as Result
    from redraft.session.score import Score as Score
    from redraft.session.setbacks import Fail as Fail
    from redraft.session.setbacks import RetryLater as RetryLater
    from redraft.session.status import Reason as Reason
    from redraft.session.status import Status as Status
    from redraft.session.tenant import TenantStatus as TenantStatus
    from redraft.session.transcript import ModelCall as ModelCall
    from redraft.settings import Settings as Settings
    from redraft.tables.files import read_rows as read_rows

_EXPORTS = {
    "app": ["App"],
    "tables.files": ["read_rows"],
    "client.asynchronous": ["AsyncClient", "AsyncSession"],
    "client.batches": ["AsyncBatch"],
    "client.synchronous": ["Batch", "Client", "Session", "Tenant"],
    "client.tenants": ["AsyncTenant"],
    "errors": [
        "BrokenChecks",
        "Conflict",
        "InvalidInput",
        "NotFound",
        "RedraftError",
        "Unavailable",
    ],
    "builtin.checks": ["Checks"],
    "context.context": ["Context"],
    "jobs.job": ["Job"],
    "builtin.judge": ["judge"],
    "llm.request": ["Message"],
    "builtin.progress_check": ["guess_progress"],
    "builtin.webhook": ["verify_webhook", "webhook"],
    "session.attempt": ["Attempt", "Usage"],
    "session.batch": ["BatchStatus"],
    "session.plan": ["Workflow"],
    "session.policy": ["Backoff", "Plateau", "Policy", "Relax"],
    "session.result": ["Event", "Page", "Result"],
    "session.score": ["Score"],
    "session.setbacks": ["Fail", "RetryLater"],
    "session.status": ["Reason", "Status"],
    "session.tenant": ["TenantStatus"],
    "session.transcript": ["ModelCall"],
    "settings": ["Settings"],
}
_MODULE_OF = {name: module for module, names in _EXPORTS.items() for name in names}

if not TYPE_CHECKING:  # so that a type checker still reports a misspelt name
    __all__ = sorted(_MODULE_OF)

    def __getattr__(name: str) -> Any:
        if name not in _MODULE_OF:
            raise AttributeError(f"module 'redraft' has no attribute {name!r}")
        globals()[name] = value = getattr(import_module(f"redraft.{_MODULE_OF[name]}"), name)
        return value

    def __dir__() -> list[str]:
        return __all__
