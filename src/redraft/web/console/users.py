"""The page on users."""

from __future__ import annotations

from typing import Annotated, Any

from fastapi import APIRouter, Form, Request, Response

from redraft.client.for_user import UserClient
from redraft.core.errors import Conflict, InvalidInput
from redraft.users.models import ROLES, Role
from redraft.web.access import Api, needs
from redraft.web.console.rendering import back_to, page, stops_all_work
from redraft.web.console.sign_in import cookie_of_user, signed_in_with
from redraft.web.problems import explained

router = APIRouter()


@router.get("/users")
@needs("admin")
async def users(request: Request, client: Api) -> Response:
    """The users, and the form that adds one."""
    return await _users_page(request, client)


@router.post("/users")
@needs("admin")
async def add_user(
    request: Request,
    client: Api,
    name: Annotated[str, Form()],
    role: Annotated[Role, Form()],
    tenant: Annotated[str, Form()] = "",
) -> Response:
    """Add a user, and show their token once. The first ends the open access, so whoever adds them becomes them."""
    is_first = _is_open(request)
    try:
        if is_first and (role != "admin" or tenant.strip()):
            raise InvalidInput("The first user is yourself, as an admin with no tenant.")
        token = await client.users.add(name, role, tenant=tenant.strip() or None)
    except (InvalidInput, Conflict) as error:
        typed = {"name": name, "role": role, "tenant": tenant}
        return await _users_page(request, client, explained(error)[0], mistake=error, typed=typed)
    response = await _users_page(request, client, added=name, token=token, is_open=False)
    if is_first and (cookie := await cookie_of_user(client, token)):
        signed_in_with(cookie, request, response)
    return response


@router.post("/users/remove")
@needs("admin")
async def remove_user(client: Api, name: Annotated[str, Form()]) -> Response:
    """Remove a user."""
    await client.users.remove(name)
    return back_to("/users")


def _is_open(request: Request) -> bool:
    return not (request.state.visitor.is_signed_in or request.app.state.settings.api_token)


async def _users_page(
    request: Request, client: UserClient, status: int = 200, **values: Any
) -> Response:
    usual: dict[str, Any] = {"mistake": None, "token": None, "typed": {}, "roles": ROLES}
    usual |= {"users": await client.users.list(), "is_open": _is_open(request)}
    return await page(request, "users.html", status, concerns=stops_all_work, **usual | values)
