"""Half-price delivery: which models offer it, and a deferred call and its result as they are stored."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

from pydantic_core import to_jsonable_python

from redraft.core.attempt import Flaw
from redraft.core.errors import InvalidInput
from redraft.core.status import Reason
from redraft.core.validation import Frozen
from redraft.llm.billing import Billed
from redraft.llm.prices import BUDGETING, WEIGHING, Prices, no_price
from redraft.llm.request import LOCAL, Reply, Request, message
from redraft.llm.routes import route_to

if TYPE_CHECKING:
    from redraft.core.settings import Settings

BATCH = "batch"
"""The tier that such a call is billed in."""
QUEUE_IS_FULL = re.compile("token_limit_exceeded|request_limit_exceeded|enqueued", re.IGNORECASE)
"""How a provider says that it has too much of an account's work waiting."""
_STORED = ("model", "max_tokens", "timeout", "schema", "settings", "main_model")


class CallTerms(NamedTuple):
    """What a call was asked with: its output limits, how often it may fail, and its model."""

    limit: int
    ceiling: int
    most_failures: int
    model: str
    asked: str
    """A hash of the request and, if it is one of the ladder's, its model."""


class Returned(Frozen):
    """What came back for a call: a reply, a flaw that left no reply, or a failure with its message."""

    terms: CallTerms
    granted: int
    """The output limit that it was sent with."""
    text: str = ""
    finish_reason: str | None = None
    reasoned: bool = False
    billed: Billed = Billed()
    flaw: Flaw | None = None
    failure: Reason | None = None

    @property
    def reply(self) -> Reply:
        """The reply, as a call that was made at once would have given it."""
        return Reply(
            self.text, finish_reason=self.finish_reason, reasoned=self.reasoned, billed=self.billed
        )

    def stored(self) -> str:
        """As JSON. Its text may hold half a surrogate pair, which pydantic would refuse."""
        return json.dumps(self.model_dump(exclude_defaults=True))


def could_be_too_large(refusal: str, most_tokens: int) -> bool:
    """Whether one call of up to so many tokens may be more than the queue that refused it can ever take."""
    if not re.search("enqueued|token_limit", refusal, re.IGNORECASE):
        return False
    limit = re.search(r"limit: (\d[\d,]*)", refusal, re.IGNORECASE)
    return not limit or most_tokens > int(limit[1].replace(",", ""))


def stored_request(request: Request) -> str:
    """A request as JSON, so that any worker can send it."""
    fields = {name: getattr(request, name) for name in _STORED}
    turns = [(each.role, each.content, each.images) for each in request.messages]
    return json.dumps(fields | {"messages": turns}, default=to_jsonable_python)


def read_request(stored: str, max_tokens: int) -> Request:
    """The reverse of `stored_request`, with the output limit that the call was granted."""
    fields = json.loads(stored)
    messages = [message(*each) for each in fields.pop("messages")]
    return replace(Request(messages=messages, **fields), max_tokens=max_tokens)


def no_batch_api(model: str) -> str:
    """The message for batch delivery on a model that has none."""
    return (
        f"The model '{model}' has no batch API. Batch delivery takes models that are named "
        "openai:, anthropic: or google:, with no base URL. Use one of those, or --delivery now."
    )


async def refusal(settings: Settings, prices: Prices, model: str, delivery: str) -> str | None:
    """Why a model cannot be used with this delivery. pydantic-ai may yet find that it has no batch API."""
    is_named = not (model.startswith(LOCAL) or route_to(settings, model).base_url)
    if delivery == "batch":
        return None if is_named else no_batch_api(model)
    if delivery != "flex":
        return None
    provider = model.partition(":")[0] if is_named else ""
    has_flex = await prices.has_flex(model)
    # The list of prices lacks Google's flex tier, and OpenAI's newest models.
    is_newest = has_flex is None and provider.startswith("openai")
    if has_flex or is_newest or provider.startswith("google"):
        return None
    return (
        f"The model '{model}' has no flex tier. Google's models have one, and some of OpenAI's, "
        "such as openai:gpt-5-mini. Use one of those, or --delivery batch or now."
    )


async def check_usable(settings: Settings, policy: Mapping[str, Any], has_budget: bool) -> None:
    """Refuse a model that lacks the delivery, or the price that a budget in dollars or a ladder needs."""
    prices, needed = Prices(settings), {}
    models = policy.get("models") or [settings.model]
    if delivery := policy.get("delivery"):
        for model in filter(None, models):
            if why := await refusal(settings, prices, model, str(delivery)):
                raise InvalidInput(why)
    if policy.get("max_cost_per_pass") or (policy.get("ladder") == "learned" and models[1:]):
        needed = dict.fromkeys(models, WEIGHING)
    if has_budget or policy.get("max_cost"):
        called = [*models, settings.judge_model, *policy.get("fallback", ())]
        needed |= dict.fromkeys(called, BUDGETING)
    for model, what in needed.items():
        if model and await prices.bound(model, 1) is None:
            raise InvalidInput(no_price(model, what))
