"""Calls models through pydantic-ai, with one client for each and the SDKs' own retries off."""

from __future__ import annotations

import copy
import json
import re
import warnings
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, cast

from dotenv import load_dotenv
from pydantic_ai import direct, exceptions, messages
from pydantic_ai.models import Model, ModelRequestParameters, infer_model
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.output import OutputObjectDefinition
from pydantic_ai.profiles.openai import OpenAIModelProfile
from pydantic_ai.providers import Provider, infer_provider, infer_provider_class
from pydantic_ai.providers.openai_compatible import OpenAICompatibleProvider
from pydantic_ai.settings import ModelSettings

from redraft.errors import RedraftError
from redraft.llm.request import LOCAL, Reply, Request
from redraft.session.identity import digest
from redraft.session.setbacks import NamedFailure
from redraft.session.status import Reason

if TYPE_CHECKING:
    from redraft.llm.local import LocalModel
    from redraft.settings import Settings


_ABOUT_THE_SCHEMA = re.compile("schema|response_format|grammar|structured output", re.IGNORECASE)


@dataclass
class _Endpoint:
    model: Model
    takes_schema: bool
    new_limit_field: bool = False
    rejected_schemas: set[str] = field(default_factory=set)

    def takes(self, request: Request) -> bool:
        """Whether the server should be asked to hold the reply to the request's schema."""
        return (
            bool(request.schema)
            and self.takes_schema
            and _schema_id(request) not in self.rejected_schemas
        )

    @cached_property
    def with_think_tags(self) -> Model:
        """The model, but leaving <think> in the text.

        pydantic-ai drops a tag that is never closed, and the reasoning then looks like the answer.
        """
        model, profile = copy.copy(self.model), self.model.profile
        if "profile" in vars(model) and profile.get("thinking_tags") == ("<think>", "</think>"):
            vars(model)["profile"] = {**profile, "thinking_tags": ("<\0>", "</\0>")}
        return model


def _schema_id(request: Request) -> str:
    return digest(json.dumps(request.schema))


class Providers:
    """Every model that this process has called, by name."""

    def __init__(self, settings: Settings) -> None:
        load_dotenv(".env")  # providers read their own keys, such as OPENAI_API_KEY
        warnings.filterwarnings("ignore", ".*max_retries", exceptions.UnsupportedSettingWarning)
        self._settings = settings
        self._key = settings.api_key.get_secret_value() if settings.api_key else None
        self._endpoints: dict[str, _Endpoint] = {}
        self._local: dict[str, LocalModel] = {}

    def check(self, name: str) -> None:
        """Raises `NamedFailure` if this model cannot be called, as far as that shows without a call."""
        if name.startswith(LOCAL):
            self._local_model(name)
        else:
            self._endpoint(name)

    async def complete(self, request: Request) -> Reply:
        """Make one call. A provider's error is raised as it comes."""
        if request.model.startswith(LOCAL):
            return await self._local_model(request.model).complete(request)
        while True:
            endpoint = self._endpoint(request.model)
            native = endpoint.takes(request)
            try:
                return await _call(endpoint, request, native=native)
            except (exceptions.ModelRequestRejectedError, exceptions.UserError) as error:
                # Servers differ in two ways that only a rejection shows. Each is learnt once.
                if (
                    self._settings.base_url
                    and "max_completion_tokens" in str(error)
                    and not endpoint.new_limit_field
                ):
                    model = self._compatible(request.model, new_limit_field=True)
                    self._endpoints[request.model] = replace(
                        endpoint, model=model, new_limit_field=True
                    )
                elif native and _ABOUT_THE_SCHEMA.search(str(error)):
                    endpoint.rejected_schemas.add(_schema_id(request))
                else:
                    raise

    def _endpoint(self, name: str) -> _Endpoint:
        if name not in self._endpoints:
            try:
                model = self._compatible(name) if self._settings.base_url else self._named(name)
            except (exceptions.UserError, ImportError, ValueError) as error:
                message = f"The model '{name}' cannot be used: {str(error).splitlines()[0]}"
                raise NamedFailure(Reason.BAD_MODEL, message) from None
            takes_schema = bool(model.profile.get("supports_json_schema_output"))
            self._endpoints[name] = _Endpoint(model, takes_schema)
        return self._endpoints[name]

    def _compatible(self, name: str, *, new_limit_field: bool = False) -> Model:
        # Some servers silently ignore `max_completion_tokens`, which would void the budget.
        profile = OpenAIModelProfile(openai_chat_supports_max_completion_tokens=new_limit_field)
        provider = OpenAICompatibleProvider(
            "compatible", base_url=str(self._settings.base_url), api_key=self._key, profile=profile
        )
        return OpenAIChatModel(name, provider=provider)

    def _named(self, name: str) -> Model:
        def provider(kind: str) -> Provider[Any]:
            # The key belongs to the main model's provider, and must not go to any other.
            if self._key and kind == (self._settings.model or name).partition(":")[0]:
                return cast(Any, infer_provider_class(kind))(api_key=self._key)  # type: ignore[no-any-return]
            return infer_provider(kind)

        return infer_model(name, provider_factory=provider)

    def _local_model(self, name: str) -> LocalModel:
        from redraft.llm.local import LocalModel

        if name not in self._local:
            try:
                self._local[name] = LocalModel(name.removeprefix(LOCAL))
            except RedraftError as error:
                raise NamedFailure(Reason.BAD_MODEL, str(error)) from None
        return self._local[name]


async def _call(endpoint: _Endpoint, request: Request, *, native: bool) -> Reply:
    fixed = {"max_tokens": request.max_tokens, "timeout": request.timeout, "max_retries": 0}
    settings = cast(ModelSettings, {**request.settings, **fixed})
    parameters = ModelRequestParameters()
    if request.schema and native:
        shape = OutputObjectDefinition(dict(request.schema), name="reply")
        parameters = ModelRequestParameters(output_mode="native", output_object=shape)
    history = endpoint.model.prepare_messages(_history(request))
    if request.on_text is None:
        response = await direct.model_request(
            endpoint.with_think_tags,
            history,
            model_settings=settings,
            model_request_parameters=parameters,
        )
    else:
        async with direct.model_request_stream(
            endpoint.model, history, model_settings=settings, model_request_parameters=parameters
        ) as stream:
            async for event in stream:
                match event:
                    case messages.PartStartEvent(part=messages.TextPart(content=text)):
                        request.on_text(text)
                    case messages.PartDeltaEvent(delta=messages.TextPartDelta(content_delta=text)):
                        request.on_text(text)
            response = stream.get()
    details, streamed = response.provider_details or {}, request.on_text is not None
    ending = f"{response.finish_reason or ''} {details.get('finish_reason', '')}"
    # pydantic-ai takes a chat stream that just stops for one that has finished.
    chat = isinstance(endpoint.model, OpenAIChatModel)
    unfinished = (
        streamed and "finish_reason" not in details and (chat or not response.finish_reason)
    )
    if refusal := details.get("refusal"):
        ending = "refusal"
    elif unfinished:
        ending = "incomplete"
    return Reply(
        text=response.text or str(refusal or ""),
        input_tokens=response.usage.input_tokens,
        output_tokens=response.usage.output_tokens,
        cached_tokens=response.usage.cache_read_tokens,
        finish_reason=ending,
        reasoned=response.thinking is not None,
    )


def _history(request: Request) -> list[messages.ModelMessage]:
    history: list[messages.ModelMessage] = []
    for message in request.messages:
        if message.role == "assistant":
            history.append(messages.ModelResponse([messages.TextPart(message.content)]))
            continue
        kind = messages.SystemPromptPart if message.role == "system" else messages.UserPromptPart
        last = history[-1] if history else None
        if isinstance(last, messages.ModelRequest):
            last.parts = [*last.parts, kind(message.content)]
        else:
            history.append(messages.ModelRequest([kind(message.content)]))
    return history
