"""Puts the API, the console and the metrics on one FastAPI app."""

from __future__ import annotations

from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager
from typing import TYPE_CHECKING, Any

from fastapi import Depends, FastAPI, Request, Response, Security
from fastapi.dependencies.utils import get_flat_params
from fastapi.params import Query
from fastapi.responses import JSONResponse
from fastapi.security import HTTPBearer
from starlette.exceptions import HTTPException

from redraft.client.asynchronous import AsyncClient
from redraft.core.errors import InvalidInput, Unavailable
from redraft.web import metrics, problems
from redraft.web.access import check_access, needs
from redraft.web.api import batches, history, sessions, tenants, users
from redraft.web.console import (
    batches as batch_pages,
    pages,
    record,
    reviews,
    sessions as session_pages,
    sign_in,
    starting,
    users as user_pages,
)
from redraft.web.console.rendering import plain_page
from redraft.web.guard import Guard

if TYPE_CHECKING:
    from redraft.core.settings import Settings
    from redraft.jobs.job import Job

_CONSOLE = (pages, session_pages, batch_pages, reviews, record, starting, sign_in, user_pages)
_BODY_FACTOR = 4
_NOT_PAGES = ("/v1/", "/health", "/metrics", "/openapi.json")


def create_server(
    settings: Settings, jobs: Iterable[Job[Any, Any]] = (), *, is_local: bool = True
) -> FastAPI:
    """The whole web app, with a client of its own. Reviewers' edits are held to the code of `jobs`.

    Only a server that `is_local` is open while there is no user and no API token.
    """
    client = AsyncClient(settings=settings, jobs=jobs, trust_inputs=False)
    most_bytes = _BODY_FACTOR * settings.max_bytes

    @asynccontextmanager
    async def lifespan(server: FastAPI) -> AsyncIterator[None]:
        async with client:
            yield

    # FastAPI's documentation pages load scripts from other hosts, so only the schema is served.
    server = FastAPI(
        title="redraft",
        version="1",
        openapi_url=None,
        lifespan=lifespan,
        dependencies=[Depends(check_access)],
    )
    server.state.client, server.state.settings = client, settings
    server.state.most_bytes = most_bytes
    bearer = Security(HTTPBearer(auto_error=False))  # for the schema alone: Guard checks the token
    for api in (sessions, batches, tenants, history, users):
        server.include_router(
            api.router,
            prefix="/v1",
            responses=problems.DOCUMENTED,
            dependencies=[bearer, Depends(_refuse_unknown_query)],
            max_body_size=most_bytes,
        )
    for other in (metrics, *_CONSOLE):
        server.include_router(other.router, include_in_schema=False, max_body_size=most_bytes)
    server.add_api_route("/health", health, responses=problems.DOCUMENTED)
    server.add_api_route("/openapi.json", schema, include_in_schema=False)
    for kind in problems.HANDLED:
        server.add_exception_handler(kind, _explain)
    server.add_exception_handler(204, lambda *_: Response(status_code=204))
    server.add_middleware(
        Guard,
        settings=settings,
        client=client,
        most_bytes=most_bytes,
        is_local=is_local,
        explain=_explain,
    )
    return server


@needs("anyone")
async def health(request: Request) -> dict[str, str]:
    """200 while Redis answers. It needs no token."""
    try:
        await request.app.state.client.ping()
    except Unavailable:
        raise Unavailable("Redis is unavailable.") from None  # its address is not for strangers
    return {"status": "ok"}


@needs("viewer")
async def schema(request: Request) -> Response:
    """The OpenAPI schema."""
    return JSONResponse(request.app.openapi())


async def _refuse_unknown_query(request: Request) -> None:
    """A filter that was ignored would give rows that the caller has not asked for."""
    if not request.query_params:
        return
    taken = get_flat_params(request.scope["route"].dependant)
    known = [each.alias for each in taken if isinstance(each.field_info, Query)]
    for name in request.query_params:
        if name not in known:
            raise InvalidInput(
                f"There is no query parameter {name!r} here. It takes {', '.join(known) or 'none'}."
            )


async def _explain(request: Request, error: Exception) -> Response:
    status, message, headers = problems.explained(error)
    if isinstance(error, HTTPException) and status == 413:
        message = (
            f"A request, or a file in it, may have at most {request.app.state.most_bytes:,} bytes."
        )
    wants_a_page = "text/html" in request.headers.get("accept", "")
    if request.url.path.startswith(_NOT_PAGES) or not wants_a_page:
        return problems.problem(status, message, headers)
    return plain_page(request, "problem.html", status, message=message)
