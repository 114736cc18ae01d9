"""`Services`: what a worker process offers to every pass."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from redraft.llm.congestion import Congestion

if TYPE_CHECKING:
    from redraft.llm.prices import Prices
    from redraft.llm.request import Models
    from redraft.settings import Settings
    from redraft.store.store import Store


@dataclass(frozen=True, kw_only=True)
class Services:
    """The settings, the store and the models. They last as long as the process."""

    settings: Settings
    store: Store
    models: Models
    prices: Prices
    congestion: Congestion = field(default_factory=Congestion)
