"""Turns one Redis URL into connections for the store, and a broker URL for Celery."""

from __future__ import annotations

import asyncio
import inspect
import re
import socket
from contextlib import suppress
from dataclasses import dataclass, field
from ipaddress import ip_address
from pathlib import Path
from typing import Any
from urllib.parse import parse_qs, quote, unquote, urlsplit

from redis import RedisError
from redis.asyncio import ConnectionPool
from redis.asyncio.connection import AbstractConnection, SSLConnection, parse_url, to_bool
from redis.asyncio.sentinel import Sentinel, SentinelConnectionPool

from redraft.core.errors import InvalidInput
from redraft.core.ids import digest

CONNECT_SECONDS = 3.0
_OPTIONS: dict[str, Any] = {
    "protocol": 2,
    "decode_responses": True,
    "encoding_errors": "replace",
    "socket_connect_timeout": CONNECT_SECONDS,
    "socket_timeout": None,  # the link times whole pipelines, which is far cheaper
}
# No CLIENT SETINFO. A service's own Celery may hold redis-py at a version with the older names.
if "driver_info" in inspect.signature(AbstractConnection).parameters:
    _OPTIONS["driver_info"] = None
else:
    _OPTIONS |= {"lib_name": None, "lib_version": None}
_FORMS = (
    "redis://host:6379/0, rediss://..., unix:///path or sentinel://host:26379,host:26379/master"
)


@dataclass(frozen=True)
class Broker:
    """What Celery needs to reach the same Redis."""

    url: str = field(repr=False)
    options: dict[str, Any] = field(repr=False)
    ssl: dict[str, Any] | None = None


class Address:
    """Where Redis is. Its text form never shows the password."""

    problem: str | None = None
    """Why `revive` has last failed, until it works."""
    is_embedded = False
    is_in_memory = False
    """It is the stand-in for a missing redis-server, and ends with its process."""

    def __init__(self, url: str) -> None:
        self.url = url
        self._sentinels: list[tuple[str, int]] = []
        try:
            self._parts = urlsplit(url)
            self._options: dict[str, Any] = (
                self._parse_sentinel() if self.sentinel else dict(parse_url(url))
            )
            self._tls = self._parse_tls()
        except ValueError:
            raise InvalidInput(f"The Redis URL is not valid. Use {_FORMS}.") from None
        try:
            Address.connection(self)
        except (TypeError, RedisError) as error:
            name = re.search(r"argument '(\w+)'", str(error))
            cause = f"it has no option {name[1]}" if name else error
            raise InvalidInput(f"The Redis URL is not valid: {cause}.") from None

    def revive(self) -> None:
        """Start the server again if it is ours to start. It returns at once."""

    def rewrite_log(self) -> None:
        """Have the append-only file written anew, if the server is ours. It returns at once."""

    def keep_a_copy(self) -> Path | None:
        """Copy the server's files if they are ours, and give their folder."""
        return None

    @property
    def identity(self) -> str:
        """What its database knows this Redis by."""
        return re.sub(
            r"(//|,)(localhost|\[::1\])\b", r"\g<1>127.0.0.1", str(self).removesuffix("/0")
        )

    def database_file(self, data_dir: Path, namespace: str) -> Path | None:
        """Where its SQLite file is by default. A Redis on another host has none."""
        hosts = [host for host, _ in self._sentinels] or [self._options.get("host", "localhost")]
        if not all(map(_is_this_machine, hosts)):
            return None
        return data_dir / f"{namespace}-{digest(self.identity, 4)}.sqlite"

    @property
    def sentinel(self) -> bool:
        """Whether the master is found through Sentinel."""
        return self._parts.scheme == "sentinel"

    def __str__(self) -> str:
        return f"{self._parts.scheme}://{self._hosts}{self._parts.path}"

    def connection(self) -> AbstractConnection:
        """A new connection, not yet open. Through Sentinel it finds the master as it opens."""
        options = self._options | _OPTIONS
        if not self.sentinel:
            if self._tls:
                options |= {"connection_class": SSLConnection, **self._tls}
            return ConnectionPool(**options).make_connection()  # type: ignore[no-any-return,no-untyped-call]
        pool = SentinelConnectionPool(self._master, self._watchers(), **options, **self._secure)  # type: ignore[no-untyped-call]
        connection: AbstractConnection = pool.make_connection()  # type: ignore[no-untyped-call]
        connection.pool = pool  # type: ignore[attr-defined]  # it holds its pool only weakly
        return connection

    async def is_master(self, connection: Any) -> bool:
        """Whether the sentinels that answer still want a connection's server as the master."""
        asked = map(self._opinion_of, self._watchers().sentinels)
        opinions = [each for each in await asyncio.gather(*asked) if each]
        if any("failover_in_progress" in each["flags"] for each in opinions):
            return False
        if not opinions:
            return True
        latest = max(opinions, key=lambda each: each["config-epoch"])
        return bool(latest["ip"] == connection.host and latest["port"] == connection.port)

    async def _opinion_of(self, sentinel: Any) -> dict[str, Any] | None:
        try:
            return dict(await sentinel.sentinel_master(self._master))
        except (RedisError, OSError):
            return None
        finally:
            await sentinel.aclose()

    def _watchers(self) -> Sentinel:
        asked = {"socket_timeout": 1, "socket_connect_timeout": 1, "retry": None}
        return Sentinel(self._sentinels, sentinel_kwargs=asked | self._to_sentinels)

    def broker(self, namespace: str) -> Broker:
        """Celery's settings for this address, with its keys inside the namespace."""
        options: dict[str, Any] = {"global_keyprefix": f"{namespace}:celery:"}
        user, password = (
            quote(self._options.get(k) or "", safe="") for k in ("username", "password")
        )
        login = f"{user}:{password}@" if password else ""
        db = self._options.get("db", 0)
        if self.sentinel:
            options |= {"master_name": self._master, "sentinel_kwargs": self._to_sentinels}
            urls = (f"sentinel://{login}{host}:{port}/{db}" for host, port in self._sentinels)
            return Broker(";".join(urls), options, self._tls or None)
        if self._parts.scheme == "unix":
            return Broker(
                f"redis+socket://{login}{quote(self._options['path'])}?virtual_host={db}", options
            )
        scheme = "rediss" if self._tls else "redis"
        return Broker(f"{scheme}://{login}{self._hosts}/{db}", options, self._tls or None)

    @property
    def _secure(self) -> dict[str, Any]:
        return {"ssl": True, **self._tls} if self._tls else {}

    @property
    def _to_sentinels(self) -> dict[str, Any]:
        return self._sentinel_login | self._secure

    @property
    def _hosts(self) -> str:
        return self._parts.netloc.rpartition("@")[2]

    def _parse_tls(self) -> dict[str, Any]:
        """The TLS options, if `rediss://`, `ssl=true` or any such option asks for it."""
        query = parse_url(f"redis://?{self._parts.query}")
        given = {name: value for name, value in query.items() if name.startswith("ssl_")}
        asked = to_bool(query.get("ssl"))
        self._options.pop("ssl", None)
        wanted = self._parts.scheme == "rediss" or asked or given
        return {"ssl_cert_reqs": "required"} | given if wanted else {}

    def _parse_sentinel(self) -> dict[str, Any]:
        for place in self._hosts.split(","):
            parts = urlsplit(f"//{place}")
            self._sentinels.append((parts.hostname or "localhost", parts.port or 26379))
        self._master, _, db = self._parts.path.strip("/").partition("/")
        if not self._master:
            raise ValueError("no master name")
        secret = parse_qs(self._parts.query).get("sentinel_password")
        self._sentinel_login: dict[str, Any] = {"password": secret[0]} if secret else {}
        return {
            "db": int(db or 0),
            "username": unquote(self._parts.username or "") or None,
            "password": unquote(self._parts.password or "") or None,
        }


def _is_this_machine(host: str) -> bool:
    with suppress(ValueError):
        return ip_address(host).is_loopback
    return host in ("localhost", socket.gethostname())
