"""The models of an agent's run: those that redraft looks up by name, and the meter around any."""

from __future__ import annotations

import copy
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any, Self

from pydantic_ai.exceptions import ModelAPIError
from pydantic_ai.messages import BinaryContent, ImageUrl, ModelMessage, ModelResponse, TextPart
from pydantic_ai.models import (
    CompletedStreamedResponse,
    Model,
    ModelRequestParameters,
    StreamedResponse,
)
from pydantic_ai.models.fallback import FallbackModel
from pydantic_ai.models.test import TestModel
from pydantic_ai.models.wrapper import WrapperModel
from pydantic_ai.settings import ModelSettings
from pydantic_ai.usage import RequestUsage

from redraft.agents.units import AgentRun
from redraft.core.interruptions import ModelDown, NamedFailure, Outage
from redraft.engine.chat import MeteredCall
from redraft.engine.own_calls import check_tokens
from redraft.llm import agent_requests
from redraft.llm.gateway import Gateway
from redraft.llm.images import LARGEST
from redraft.llm.request import LOCAL, AgentRequest, Request


class Named(WrapperModel):
    """A model that is called as `ctx.chat` would call it. It wraps pydantic-ai's for its profile."""

    def __init__(self, wrapped: Model, name: str) -> None:
        super().__init__(wrapped)
        self.name = name

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        """The process keeps the client, so one run must not close it."""


async def model_named(run: AgentRun, name: str) -> Model:
    """The model that a name leads to under the worker's settings."""
    models = run.invocation.services.models
    if not isinstance(models, Gateway) or name.startswith(LOCAL):
        return Named(TestModel(model_name=name), name)
    request = Request(name, (), 1, 1, main_model=run.session.policy.model(1))
    return Named(await models.sdk_model(request), name)


def metered(run: AgentRun, model: Model) -> Model:
    """The model with the meter around it or, since each has its own price, around each fallback."""
    if not isinstance(model, FallbackModel):
        return _Metered(model, run)
    model = copy.copy(model)
    model.models = [metered(run, each) for each in model.models]
    return model


class _Metered(WrapperModel):
    """Sends each request as a `MeteredCall`."""

    def __init__(self, wrapped: Model, run: AgentRun) -> None:
        super().__init__(wrapped)
        self._run = run

    async def request(
        self,
        messages: list[ModelMessage],
        model_settings: ModelSettings | None,
        model_request_parameters: ModelRequestParameters,
    ) -> ModelResponse:
        run = self._run
        settings = {**(self.wrapped.settings or {}), **(model_settings or {})}
        usual = run.invocation.services.settings
        own_limit = bool(settings.get("max_tokens")) or usual.fixes_output_limit
        request = await self._request(messages, settings, model_request_parameters)
        try:
            paid = await MeteredCall(run.invocation, run.request_key, False, own_limit).make(
                request
            )
        except (Outage, ModelDown, NamedFailure) as interruption:
            # The agent's own fallbacks go by pydantic-ai's errors.
            error = interruption.__cause__
            if not isinstance(error, ModelAPIError):
                error = ModelAPIError(request.model, str(interruption))
            run.interruptions.append((error, interruption))
            raise error from None
        await run.note_paid(paid, paid.outcome.model or request.model)
        if paid.reply and paid.reply.response:
            return paid.reply.response
        text = paid.outcome.usable_text(request.max_tokens)
        usage = RequestUsage()
        if paid.reply:
            used = paid.reply.usage
            usage = RequestUsage(input_tokens=used.input, output_tokens=used.output)
        return ModelResponse([TextPart(text)], usage=usage, model_name=request.model)

    @asynccontextmanager
    async def request_stream(
        self,
        messages: list[ModelMessage],
        model_settings: ModelSettings | None,
        model_request_parameters: ModelRequestParameters,
        run_context: Any = None,
    ) -> AsyncIterator[StreamedResponse]:
        yield CompletedStreamedResponse(
            await self.request(messages, model_settings, model_request_parameters),
            model_request_parameters=model_request_parameters,
            replay_events=True,
        )

    async def _request(
        self,
        history: list[ModelMessage],
        settings: dict[str, Any],
        parameters: ModelRequestParameters,
    ) -> Request:
        session, usual = self._run.session, self._run.invocation.services.settings
        if self._run.invocation.caller == "generator" and session.policy.temperature is not None:
            settings.setdefault("temperature", session.policy.temperature)
        turns = agent_requests.turns_in(history)
        others = agent_requests.other_tokens(history, parameters)
        model = None if isinstance(self.wrapped, Named) else self.wrapped
        return Request(
            self._name(),
            agent_requests.as_messages(turns),
            check_tokens(settings.pop("max_tokens", None) or usual.max_output_tokens, "max_tokens"),
            session.policy.time_limit,
            settings=settings,
            main_model=session.policy.model(1),
            image_sizes=await self._image_sizes(history),
            of_agent=AgentRequest(history, parameters, model, turns, others),
        )

    def _name(self) -> str:
        """The name that prices and rate limits go by: `provider:model`, or as the settings have it."""
        model, settings = self.wrapped, self._run.invocation.services.settings
        if isinstance(model, Named):
            return model.name
        listed = settings.prices.keys() | settings.rate_limits.keys()
        is_bare = model.model_id not in listed and (settings.base_url or model.model_name in listed)
        return model.model_name if is_bare else model.model_id

    async def _image_sizes(self, history: list[ModelMessage]) -> list[tuple[int, int]]:
        images, sizes = self._run.session.images, []
        for file in agent_requests.files_in(history):
            if not isinstance(file, BinaryContent):
                images.check_source(file.url)  # pydantic-ai fetches it for some providers
                if isinstance(file, ImageUrl):
                    sizes.append(LARGEST)
            elif file.is_image:
                sizes.append((await images.open(agent_requests.reference_of(file))).size)
        return sizes
