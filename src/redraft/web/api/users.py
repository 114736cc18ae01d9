"""The API's routes for users."""

from __future__ import annotations

from fastapi import APIRouter

from redraft.users.models import User
from redraft.web.access import Api, needs
from redraft.web.api import bodies

router = APIRouter(prefix="/users", tags=["users"])


@router.get("")
@needs("admin")
async def list_users(client: Api) -> list[User]:
    """Every user, by name."""
    return await client.users.list()


@router.post("", status_code=201)
@needs("admin")
async def add_user(body: bodies.NewUser, client: Api) -> bodies.Token:
    """Add a user. With the first, the server is no longer open without a token."""
    return bodies.Token(token=await client.users.add(**dict(body)))


@router.delete("/{name}", status_code=204)
@needs("admin")
async def remove_user(name: str, client: Api) -> None:
    """Remove a user, which ends their token and their sign-ins at once."""
    await client.users.remove(name)
