"""Adds, lists and removes users, and finds the one whom a token belongs to."""

from __future__ import annotations

import builtins
import secrets
import unicodedata
from datetime import UTC
from hashlib import sha256
from typing import Any, NamedTuple

from sqlalchemy import Connection as SqlConnection, delete, insert, select, update

from redraft.core.errors import Conflict, InvalidInput, NotFound
from redraft.core.validation import check_name
from redraft.storage.connection import Connection
from redraft.storage.sql.tables import deployment, users, utc_now
from redraft.users.models import LONGEST_NAME, ROLES, Role, User

TOKEN_PREFIX = "rdu_"


class Account(NamedTuple):
    """A user, with the key that signs their cookies."""

    user: User
    cookie_key: str


def proof_of(token: str) -> str:
    """What a cookie holds in place of a token. It opens no API, and the database has only its hash."""
    return _hash(f"console {token}")


class AsyncUsers:
    """The users of the HTTP API and the console, as `client.users`."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    async def add(self, name: str, role: Role, *, tenant: str | None = None) -> str:
        """Add a user, and give their token. It cannot be read again."""
        name = tidy_name(name)
        if not (0 < len(name) <= LONGEST_NAME and name.isprintable()) or "/" in name:
            raise InvalidInput(f"A user's name must be 1 to {LONGEST_NAME} characters, with no /.")
        if role not in ROLES:
            raise InvalidInput(f"The role must be one of {', '.join(ROLES)}, not {role!r}.")
        token = TOKEN_PREFIX + secrets.token_urlsafe(32)
        row = {
            "name": name,
            "role": role,
            "tenant": None if tenant is None else check_name(tenant, "tenant name"),
            "token_hash": _hash(proof_of(token)),
            "cookie_key": secrets.token_hex(32),
            "created_at": utc_now(),
        }
        await self._connection.store.sql.write(_add, row)
        return token

    async def list(self) -> builtins.list[User]:
        """Every user, by name."""
        return await self._connection.store.sql.read(_all)

    async def get(self, name: str) -> User:
        """One of those, by name in any case. Raises `NotFound`."""
        found = named(await self.list(), name)
        if found is None:
            raise NotFound(f"There is no user {name!r}.")
        return found

    async def remove(self, name: str) -> None:
        """Remove a user. Their token and their sign-ins end at once, and their history stays."""
        await self._connection.store.sql.write(_remove, (await self.get(name)).name)

    async def account(self, proof: str) -> Account | None:
        """The user whose token has this proof, if there is one."""
        return await self._connection.store.sql.read(_account, _hash(proof))

    async def exist(self) -> bool:
        """Whether there is any user."""
        return await self._connection.store.sql.read(_exist)


def tidy_name(name: str) -> str:
    """A person's name with single spaces, in one Unicode form."""
    return " ".join(unicodedata.normalize("NFC", name).split())


def named(people: list[User], name: str) -> User | None:
    """The user with this name, in any case."""
    wanted = tidy_name(name).casefold()
    return next((each for each in people if each.name.casefold() == wanted), None)


def _hash(secret: str) -> str:
    """A token is random and long, so it needs no slow hash."""
    return sha256(secret.encode(errors="replace")).hexdigest()


def _user(row: Any) -> User:
    created_at = row.created_at.replace(tzinfo=UTC)
    return User(name=row.name, role=row.role, tenant=row.tenant, created_at=created_at)


def _add(db: SqlConnection, row: dict[str, Any]) -> None:
    db.execute(update(deployment).values(id=deployment.c.id))  # two at once take turns
    if found := named(_all(db), row["name"]):
        raise Conflict(
            f"There is a user {found.name!r} already. For a new token or role, remove them first."
        )
    db.execute(insert(users).values(row))


def _all(db: SqlConnection) -> list[User]:
    return sorted(map(_user, db.execute(select(users))), key=lambda each: each.name.casefold())


def _remove(db: SqlConnection, name: str) -> None:
    db.execute(delete(users).where(users.c.name == name))


def _account(db: SqlConnection, token_hash: str) -> Account | None:
    row = db.execute(select(users).where(users.c.token_hash == token_hash)).first()
    return Account(_user(row), row.cookie_key) if row else None


def _exist(db: SqlConnection) -> bool:
    return db.scalar(select(users.c.name).limit(1)) is not None
