"""One model's batch API, through pydantic-ai's `Model.batch_*`."""

from __future__ import annotations

import re
from collections.abc import AsyncIterator, Mapping, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from typing import Any, Literal, NamedTuple

from pydantic import TypeAdapter
from pydantic_ai import exceptions
from pydantic_ai.direct import _break_special_tokens
from pydantic_ai.models.batch import Batch, BatchRequest, BatchResult, EncodedBatchRequest

from redraft.llm import sdk_transport
from redraft.llm.billing import billed_in
from redraft.llm.delivery import BATCH, QUEUE_IS_FULL
from redraft.llm.errors import ErrorReply, classify_error
from redraft.llm.providers import SdkClient, prepared, reply_of
from redraft.llm.quirks import Quirks
from redraft.llm.request import Reply, Request

Handle = dict[str, Any]
"""pydantic-ai's `Batch`, as JSON."""

_HANDLE = TypeAdapter(Batch)
# pydantic-ai reads its own input file back with `splitlines`, which also splits at these.
_LINE_BREAKS = {each: f"\\u{each:04x}" for each in (0x85, 0x2028, 0x2029)}
_CLOCKS_MAY_DIFFER_BY = 3600
_GOOGLE_CANCELLED, _GOOGLE_EXPIRED = 499, 504
_STATUS_OF_RPC_CODE = {3: 400, 5: 404, 7: 403, 8: 429, 9: 400, 16: 401}
_ANTHROPIC_COUNTS = ("processing", "succeeded", "errored", "canceled", "expired")
_OUR_ENDPOINT, _OUR_NAME = "/v1/responses", "pydantic-ai-batch"
_RUNNING = re.compile(
    "validating|in_progress|finalizing|cancel+ing|pending|queued|running", re.IGNORECASE
)


class Results(NamedTuple):
    """What an ended batch holds, by the ids of its requests."""

    by_id: Mapping[str, BatchResult]
    others: Literal["expired", "canceled", "not run"] = "expired"
    """What became of the requests that it does not list. "not run" is for the fault of another."""
    queue_was_full: str | None = None
    """The provider's words, if it ran none of them for that reason."""
    failure: Exception | None = None
    """Why it ran none of them, if it names no request as the cause."""


class _Listed(NamedTuple):
    """A batch in the account's list. Its size is 0 if that is not known."""

    id: str
    created: datetime
    size: int
    state: str
    could_be_ours: bool = True


class ProviderBatches:
    """Sends, finds, reads and cancels the batches of one model."""

    def __init__(self, client: SdkClient) -> None:
        self._client, self._model = client, client.model

    async def encode(self, id: str, request: Request, quirks: Quirks) -> EncodedBatchRequest:
        """A request as the provider takes it. Raises what the request would have, if it cannot be sent."""
        encoded = await self._model.batch_encode(self._request(id, request, quirks))
        return replace(encoded, body=encoded.body.translate(_LINE_BREAKS))

    def first_batch(self, requests: Sequence[EncodedBatchRequest]) -> list[EncodedBatchRequest]:
        """As many of these as can go in one batch with the first."""
        model, taken, size = self._model, list[EncodedBatchRequest](), 0
        for request in (each for each in requests if each.group == requests[0].group):
            size += model.batch_request_size(request)
            if len(taken) == model.batch_max_requests or size > (model.batch_max_bytes or size):
                break
            taken.append(request)
        return taken

    async def create(self, requests: Sequence[EncodedBatchRequest]) -> Handle:
        """Make the batch. If this raises, the provider may have made it all the same."""
        return _stored(await self._model.batch_create(requests))

    async def status(self, handle: Handle) -> Handle:
        """The batch as it stands now."""
        return _stored(await self._model.batch_status(_HANDLE.validate_python(handle)))

    async def cancel(self, handle: Handle) -> Handle:
        """Ask the provider to run no more of it."""
        return _stored(await self._model.batch_cancel(_HANDLE.validate_python(handle)))

    async def results(self, handle: Handle) -> Results:
        """The results of a batch that has ended."""
        batch = _HANDLE.validate_python(handle)
        details = batch.provider_details or {}
        try:
            by_id = {each.custom_id: each for each in await self._model.batch_results(batch)}
        except exceptions.ModelHTTPError as error:
            if type(error).__name__ != "BatchJobError":  # Google's, for a job with no results
                raise
            if error.status_code == _GOOGLE_CANCELLED:
                return Results({}, "canceled")
            if error.status_code == _GOOGLE_EXPIRED:
                return Results({}, "expired")
            failure = await self._why_it_failed(batch) or error
            known = classify_error(failure)
            if known and known.cause == "rate_limit":
                return Results({}, queue_was_full=str(failure))
            return Results({}, failure=failure)
        if details.get("status") != "failed":
            cancelled = details.get("state") == "JOB_STATE_CANCELLED"
            return Results(by_id, "canceled" if cancelled else "expired")
        errors = details.get("errors") or ()
        full = next((each for each in errors if QUEUE_IS_FULL.search(str(each))), None)
        if full:
            return Results(by_id, queue_was_full=str(full.get("message") or full))
        # A failed batch has run none, and pydantic-ai gives each request the others' errors.
        if lines := {each.get("line") for each in errors} - {None}:
            named = {id: each for n, (id, each) in enumerate(by_id.items(), 1) if n in lines}
            return Results(named, "not run")
        said = errors[0] if errors else "It gave no reason."
        return Results(by_id, failure=ErrorReply(400, {"error": said}))

    def reply(self, result: BatchResult, request: Request, quirks: Quirks) -> Reply:
        """A result as a reply. Raises what the request would have raised on its own."""
        asked = self._request(result.custom_id, request, quirks)
        response = self._client.with_think_tags.batch_decode(result, asked)
        # pydantic-ai's own `cost` is an estimate, which would overrule the `prices` setting.
        return reply_of(response, billed_in(response.usage)._replace(cost=None, tier=BATCH))

    async def made_since(self, seconds: float, group: str, calls: int) -> list[Handle]:
        """The account's batches that may be one of so many `calls`, sent at about that time.

        One that has failed is left out. It ran nothing, so it does not matter whose it was.
        """
        found = []
        async for each in self._listed(seconds - _CLOCKS_MAY_DIFFER_BY):
            if (
                each.could_be_ours
                and each.size in (calls, 0)
                and "failed" not in each.state.lower()
            ):
                batch = Batch(
                    id=each.id,
                    model_name=self._model.model_name,
                    provider_name=self._model.system,
                    group=group,
                    status="in_progress",
                    created_at=each.created,
                    request_count=calls,
                )
                found.append(batch)
        found.sort(key=lambda batch: abs(batch.created_at.timestamp() - seconds))
        return [_stored(batch) for batch in found]

    async def any_running(self, since: float) -> bool:
        """Whether any batch that the account has made since then still takes room in its queue."""
        async for each in self._listed(since):
            if _RUNNING.search(each.state):
                return True
        return False

    async def _why_it_failed(self, batch: Batch) -> ErrorReply | None:
        """Google's SDK drops the error of a job, so it is read from the response itself."""
        with sdk_transport.listening() as heard:
            await self._model.batch_status(batch)
        error = heard.last_with("error").get("error")
        if not isinstance(error, dict):
            return None
        return ErrorReply(_STATUS_OF_RPC_CODE.get(error.get("code", 0), 500), {"error": error})

    async def _listed(self, since: float) -> AsyncIterator[_Listed]:
        async for each in self._newest_first():
            if each.created.timestamp() < since:
                return
            yield each

    async def _newest_first(self) -> AsyncIterator[_Listed]:
        """Only the SDKs can list batches."""
        client: Any = getattr(self._model, "client")  # noqa: B009
        kind = type(client).__module__.partition(".")[0]
        if kind == "anthropic":
            async for each in client.beta.messages.batches.list(limit=100):
                size = sum(getattr(each.request_counts, name) for name in _ANTHROPIC_COUNTS)
                yield _Listed(each.id, each.created_at, size, each.processing_status)
        elif kind == "google":
            async for each in await client.aio.batches.list(config={"page_size": 100}):
                if (each.model or "").endswith(self._model.model_name):
                    created = each.create_time or datetime.now(UTC)
                    is_named_so = each.display_name in (None, _OUR_NAME)
                    yield _Listed(each.name, created, 0, str(each.state), is_named_so)
        else:
            async for each in client.batches.list(limit=100):
                size = each.request_counts.total if each.request_counts else 0
                created = datetime.fromtimestamp(each.created_at, UTC)
                is_made_so = each.endpoint in (None, _OUR_ENDPOINT) and not each.metadata
                yield _Listed(each.id, created, size, str(each.status), is_made_so)

    def _request(self, id: str, request: Request, quirks: Quirks) -> BatchRequest:
        history, settings, parameters = prepared(self._model, request, quirks)
        settings.pop("timeout")
        return BatchRequest(
            custom_id=id,
            messages=_break_special_tokens(self._model, history),  # as a call on its own has it
            model_settings=settings,
            model_request_parameters=parameters,
        )


def _stored(batch: Batch) -> Handle:
    stored: Handle = _HANDLE.dump_python(batch, mode="json")
    return stored
