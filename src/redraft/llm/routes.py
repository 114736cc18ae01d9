"""Where a model's name leads: to a named endpoint, to the server at `base_url`, or to a provider."""

from __future__ import annotations

import os
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from redraft.core.interruptions import NamedFailure
from redraft.core.status import Reason

if TYPE_CHECKING:
    from redraft.core.settings import Settings


@dataclass(frozen=True, slots=True)
class Route:
    """A model's name on its server. Without `base_url`, that is pydantic-ai's `provider:model`."""

    name: str
    base_url: str | None = None
    key: str | None = field(default=None, repr=False)
    key_variable: str | None = None
    is_endpoint: bool = False
    """It is one of `endpoints`, so none of the OPENAI_* variables is meant for it."""

    def api_key(self) -> str | None:
        """The key for this server and no other. Raises `NamedFailure` if its variable is not set."""
        if self.key_variable and not os.environ.get(self.key_variable):
            raise NamedFailure(
                Reason.BAD_KEY,
                f"REDRAFT_ENDPOINTS takes the key for '{self.name}' from {self.key_variable}, "
                "which is not set. Set it where the workers run.",
            )
        return os.environ[self.key_variable] if self.key_variable else self.key


def route_to(settings: Settings, model: str, main_model: str | None = None) -> Route:
    """The route of a model. `api_key` goes to `base_url` or else to the main model's provider."""
    prefix, _, name = model.partition(":")
    if name and (endpoint := settings.endpoints.get(prefix)):
        return Route(name, endpoint.base_url, key_variable=endpoint.api_key_env, is_endpoint=True)
    key = settings.api_key.get_secret_value() if settings.api_key else None
    if settings.base_url:
        return Route(model, settings.base_url, key)
    is_main = prefix == (settings.model or main_model or model).partition(":")[0]
    return Route(model, key=key if is_main else None)
