"""`Services`: what a worker process offers to every run."""

from __future__ import annotations

import asyncio
from collections import defaultdict
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from redraft.limits.pace import Latency
from redraft.llm.output_limits import OutputLimits

if TYPE_CHECKING:
    from redraft.core.settings import Settings
    from redraft.llm.prices import Prices
    from redraft.llm.request import Models
    from redraft.storage.store import Store


@dataclass
class Canary:
    """The outcome of a process's latest canary to one model, and until when that counts."""

    outcome: str | None = None
    valid_until: float = 0
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)


@dataclass(frozen=True)
class Experience:
    """What a process has learned from its own calls, by model."""

    output_limits: OutputLimits = field(default_factory=OutputLimits)
    latency: defaultdict[str, Latency] = field(default_factory=lambda: defaultdict(Latency))
    canaries: defaultdict[str, Canary] = field(default_factory=lambda: defaultdict(Canary))
    excess: dict[tuple[str, str], tuple[int, float]] = field(default_factory=dict)
    """By job and model, the most tokens and dollars that a job's own call has used beyond its reserve."""


@dataclass(frozen=True, kw_only=True)
class Services:
    """The settings, the store and the models. They last as long as the process."""

    settings: Settings
    store: Store
    models: Models
    prices: Prices
    run_agent: Callable[..., Awaitable[Any]]
    """Does the work of `ctx.run_agent`."""
    experience: Experience = field(default_factory=Experience)
