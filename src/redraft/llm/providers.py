"""Calls models through pydantic-ai, with one client for each and the SDKs' own retries off."""

from __future__ import annotations

import copy
import warnings
from dataclasses import dataclass
from functools import cached_property
from typing import Any, cast

from openai import omit
from pydantic_ai import direct, exceptions, messages
from pydantic_ai.models import Model, ModelRequestParameters, infer_model
from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
from pydantic_ai.output import OutputObjectDefinition
from pydantic_ai.profiles.openai import OpenAIModelProfile
from pydantic_ai.providers import Provider, infer_provider, infer_provider_class
from pydantic_ai.providers.openai_compatible import OpenAICompatibleProvider
from pydantic_ai.settings import ModelSettings

from redraft.core.interruptions import NamedFailure
from redraft.core.status import Reason
from redraft.llm import sdk_transport
from redraft.llm.agent_requests import tool_calls_in
from redraft.llm.billing import Billed, billed_in, with_charges
from redraft.llm.connections import Connections
from redraft.llm.errors import ErrorReply, first_choice, has_only_an_ending, used_up_for
from redraft.llm.quirks import Quirks, strict_turns
from redraft.llm.request import Message, Reply, Request
from redraft.llm.routes import Route

_VERTEX_TIERS = {"ON_DEMAND_FLEX": "flex", "ON_DEMAND_PRIORITY": "priority"}


@dataclass
class SdkClient:
    """One model, as pydantic-ai calls it."""

    model: Model

    async def complete(self, request: Request, quirks: Quirks) -> Reply:
        """Make one call."""
        with sdk_transport.listening() as heard:
            try:
                response = await _response(self, request, quirks)
            except (exceptions.ModelAPIError, exceptions.UnexpectedModelBehavior) as error:
                if heard.status and 300 < heard.status < 400:  # pydantic-ai drops the address
                    raise ErrorReply(heard.status, "", heard.headers) from error
                # The SDK takes an error within a 200 for a reply of the wrong shape.
                if heard.status == 200 and (body := heard.last_with("error")):
                    raise ErrorReply(
                        200, body, heard.headers, midway=request.on_text is not None
                    ) from error
                choice = first_choice(heard.last_with("choices"), heard.headers)
                if heard.status != 200 or request.on_text or not has_only_an_ending(choice):
                    raise
                billed = billed_in(heard.last_with("usage").get("usage"))
                return Reply("", finish_reason=str(choice["finish_reason"]), billed=billed)
        chat = isinstance(self.model, OpenAIChatModel)
        details = response.provider_details or {}
        choice = first_choice(heard.last_with("choices"), heard.headers) if chat else {}
        ending = None
        # pydantic-ai takes a chat that names no ending, or a stream that just stops, for a finished one.
        if (
            request.on_text
            and "finish_reason" not in details
            and (chat or not response.finish_reason)
        ):
            ending = "incomplete"
        elif choice and not request.on_text:
            ending = str(choice.get("finish_reason") or "")
        billed = _billed(response, heard, chat=chat)
        wait = used_up_for(heard.headers, billed.input, billed.output)
        return reply_of(response, billed, ending=ending, wait=wait)

    @cached_property
    def with_think_tags(self) -> Model:
        """The model, but leaving <think> in the text.

        pydantic-ai drops a tag that is never closed, and the reasoning then looks like the answer.
        """
        model, profile = copy.copy(self.model), self.model.profile
        if "profile" in vars(model) and profile.get("thinking_tags") == ("<think>", "</think>"):
            vars(model)["profile"] = {**profile, "thinking_tags": ("<\0>", "</\0>")}
        return model


class Providers:
    """Every model that this process has called through pydantic-ai."""

    def __init__(self, connections: Connections) -> None:
        warnings.filterwarnings("ignore", ".*max_retries", exceptions.UnsupportedSettingWarning)
        self._connections = connections
        self._clients: dict[tuple[Route, bool], SdkClient] = {}

    def client(self, route: Route, quirks: Quirks) -> SdkClient:
        """The client of a model. Raises `NamedFailure` if there can be none."""
        key = route, quirks.new_limit_field
        if key not in self._clients:
            try:
                model = _compatible(route, quirks) if route.base_url else _named(route)
            except (exceptions.UserError, ImportError, ValueError) as error:
                message = f"The model '{route.name}' cannot be used: {str(error).splitlines()[0]}"
                raise NamedFailure(Reason.BAD_MODEL, message) from None
            # A provider has no public way to reach its HTTP client.
            if http := getattr(model.provider, "_own_http_client", None):
                sdk_transport.tap(http)
                sdk_transport.reroute(http, self._connections)
            if isinstance(model, OpenAIChatModel):
                _ = model.client.chat.completions  # the SDK takes a while to import these
            self._clients[key] = SdkClient(model)
        return self._clients[key]


def _compatible(route: Route, quirks: Quirks) -> Model:
    profile = OpenAIModelProfile(openai_chat_supports_max_completion_tokens=quirks.new_limit_field)
    provider = OpenAICompatibleProvider(
        "compatible", base_url=str(route.base_url), api_key=route.api_key(), profile=profile
    )
    if route.is_endpoint:
        # The SDK reads these from the environment again for each copy of a client.
        taken = provider.client._custom_headers  # noqa: SLF001
        names = [
            name
            for name in (*taken, "OpenAI-Organization", "OpenAI-Project")
            if name.lower() != "authorization"
        ]
        provider.client._custom_headers = dict.fromkeys(names, omit) | provider.client.auth_headers  # noqa: SLF001
    return OpenAIChatModel(route.name, provider=provider)


def _named(route: Route) -> Model:
    def provider(kind: str) -> Provider[Any]:
        if route.key:
            return cast(Any, infer_provider_class(kind))(api_key=route.key)  # type: ignore[no-any-return]
        return infer_provider(kind)

    return infer_model(route.name, provider_factory=provider)


def reply_of(
    response: messages.ModelResponse,
    billed: Billed,
    *,
    ending: str | None = None,
    wait: float | None = None,
) -> Reply:
    """pydantic-ai's response as a reply. `wait` is for how long the rate limit is used up."""
    details = response.provider_details or {}
    refusal = details.get("refusal")
    if refusal:
        ending = "refusal"
    elif ending is None:
        ending = f"{response.finish_reason or ''} {details.get('finish_reason') or ''}".strip()
    return Reply(
        text=response.text or str(refusal or ""),
        finish_reason=ending,
        reasoned=response.thinking is not None,
        billed=billed,
        used_up_for=wait,
        tool_calls=tool_calls_in(response),
        response=response,
    )


def prepared(
    model: Model, request: Request, quirks: Quirks
) -> tuple[list[messages.ModelMessage], ModelSettings, ModelRequestParameters]:
    """A request in pydantic-ai's terms."""
    # The Responses API keeps each reply for a month unless it is told not to.
    unasked = {"openai_store": False} if isinstance(model, OpenAIResponsesModel) else {}
    fixed = {"max_tokens": request.max_tokens, "timeout": request.timeout, "max_retries": 0}
    settings = cast(ModelSettings, {**unasked, **request.settings, **fixed})
    parameters = ModelRequestParameters()
    if (
        request.schema
        and quirks.takes_schema_of(request)
        and model.profile.get("supports_json_schema_output")
    ):
        shape = OutputObjectDefinition(dict(request.schema), name="reply")
        parameters = ModelRequestParameters(output_mode="native", output_object=shape)
    # Not through `prepare_messages`, which adds paid text of its own that no reservation allows for.
    history = _history(strict_turns(request.messages, system_role=quirks.system_role))
    return history, settings, parameters


async def _response(client: SdkClient, request: Request, quirks: Quirks) -> messages.ModelResponse:
    model = client.model
    if agent := request.of_agent:
        fixed = {"max_tokens": request.max_tokens, "max_retries": 0}
        own = cast(ModelSettings, {"timeout": request.timeout, **request.settings, **fixed})
        return await model.request(agent.history, own, agent.parameters)
    history, settings, parameters = prepared(model, request, quirks)
    if request.on_text is None:
        return await direct.model_request(
            client.with_think_tags,
            history,
            model_settings=settings,
            model_request_parameters=parameters,
        )
    async with direct.model_request_stream(
        model, history, model_settings=settings, model_request_parameters=parameters
    ) as stream:
        async for event in stream:
            match event:
                case messages.PartStartEvent(part=messages.TextPart(content=text)):
                    request.on_text(text)
                case messages.PartDeltaEvent(delta=messages.TextPartDelta(content_delta=text)):
                    request.on_text(text)
        return stream.get()


def _billed(response: messages.ModelResponse, heard: sdk_transport.Wire, *, chat: bool) -> Billed:
    """Compatible servers each add to the usage in their own way, so theirs is read as it was sent."""
    body = heard.last_with("usage")
    details = response.provider_details or {}
    sent = billed_in(body.get("usage"))
    # pydantic-ai's own `cost` may be an estimate, which would overrule the `prices` setting.
    billed = sent if chat and body else billed_in(response.usage)._replace(cost=sent.cost)
    tier = (
        details.get("speed") or details.get("service_tier") or body.get("service_tier") or sent.tier
    )
    tier = tier or _VERTEX_TIERS.get(details.get("traffic_type", ""))
    return with_charges(billed, tier, heard.headers)


def _history(turns: list[Message]) -> list[messages.ModelMessage]:
    history: list[messages.ModelMessage] = []
    for message in turns:
        if message.role == "assistant":
            history.append(messages.ModelResponse([messages.TextPart(message.content)]))
            continue
        part: messages.ModelRequestPart
        if message.role == "system":
            part = messages.SystemPromptPart(message.content)
        elif message.images:
            content: list[Any] = [*map(messages.BinaryContent.from_data_uri, message.images)]
            if message.content:
                content.append(message.content)
            part = messages.UserPromptPart(content)
        else:
            part = messages.UserPromptPart(message.content)
        last = history[-1] if history else None
        if isinstance(last, messages.ModelRequest):
            last.parts = [*last.parts, part]
        else:
            history.append(messages.ModelRequest([part]))
    return history
