"""The one check in front of every route: the role that it names, and whose its id is."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from typing import Annotated, Any, Literal, TypeVar

from fastapi import Depends, Request

from redraft.client.for_user import UserClient
from redraft.core.errors import Forbidden
from redraft.uploads.api import Uploads
from redraft.users.models import Role

Endpoint = TypeVar("Endpoint", bound=Callable[..., Any])

ROLE_OF: dict[Callable[..., Any], Role | Literal["anyone"]] = {}
# By the first part of a path, what raises unless its id is of the user's own tenant.
_OWNER_CHECKS: dict[str, Callable[[UserClient, str], Awaitable[object]]] = {
    "sessions": lambda client, id: client.get(id),
    "batches": lambda client, id: client.batch(id).status(),
    "tenants": lambda client, name: client.tenant(name).status(),
    "schedules": lambda client, name: client.schedules.get(name),
    "uploads": lambda client, id: Uploads(client).get(id),
    "users": lambda client, name: client.users.get(name),
}


def needs(role: Role | Literal["anyone"]) -> Callable[[Endpoint], Endpoint]:
    """A decorator that opens a route to a role and those above it. Without it, a route is closed."""

    def note(endpoint: Endpoint) -> Endpoint:
        ROLE_OF[endpoint] = role
        return endpoint

    return note


async def check_access(request: Request) -> None:
    """Raises `Forbidden` for too low a role, and `NotFound` for another tenant's id."""
    role = ROLE_OF.get(request.scope["endpoint"])
    if role == "anyone":
        return
    if role is None:
        raise Forbidden("This route names no role, so it is closed.")
    client = await client_of(request)
    if not client.user.may(role):
        raise Forbidden(f"That needs the role {role}, and yours is {client.user.role}.")
    if client.user.tenant:
        kind = request.scope["path"].removeprefix("/v1").split("/")[1]
        for id in request.path_params.values():
            await _OWNER_CHECKS[kind](client, id)


async def client_of(request: Request) -> UserClient:
    """The client that acts as whoever sends the request."""
    visitor = request.state.visitor
    return UserClient(request.app.state.client, visitor.user, is_signed_in=visitor.is_signed_in)


Api = Annotated[UserClient, Depends(client_of)]
