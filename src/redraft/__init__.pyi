from .app import App as App
from .batches.models import BatchStatus as BatchStatus
from .builtin.webhook import verify_webhook as verify_webhook, webhook as webhook
from .checks.checks import Checks as Checks
from .checks.judge import judge as judge
from .client.asynchronous import (
    AsyncClient as AsyncClient,
    AsyncSession as AsyncSession,
    AsyncTenant as AsyncTenant,
)
from .client.batches import AsyncBatch as AsyncBatch
from .client.synchronous import (
    Batch as Batch,
    Client as Client,
    Session as Session,
    Tenant as Tenant,
)
from .compare.report import Comparison as Comparison
from .core.attempt import Attempt as Attempt, Usage as Usage
from .core.calls import ModelCall as ModelCall
from .core.errors import (
    BrokenChecks as BrokenChecks,
    Conflict as Conflict,
    InvalidInput as InvalidInput,
    NotFound as NotFound,
    RedraftError as RedraftError,
    Unavailable as Unavailable,
)
from .core.interruptions import Fail as Fail, RetryLater as RetryLater
from .core.plan import Workflow as Workflow
from .core.policy import Backoff as Backoff, Plateau as Plateau, Policy as Policy, Relax as Relax
from .core.result import Event as Event, Page as Page, Result as Result
from .core.score import Score as Score
from .core.settings import Settings as Settings
from .core.status import Reason as Reason, Status as Status
from .engine.context import Context as Context
from .files.read import read_rows as read_rows
from .history.models import HistoryEntry as HistoryEntry, SpendLine as SpendLine
from .jobs.job import Job as Job
from .limits.tenants import TenantStatus as TenantStatus
from .llm.request import Message as Message
from .plans.progress_check import guess_progress as guess_progress
