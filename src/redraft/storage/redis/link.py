"""One connection that all the calls of an event loop share.

Calls made while a pipeline is in flight leave together in the next, and neighbours that run the
same script become one command. A pipeline that gets no reply is sent again on a new connection,
which is safe because every script can be replayed.
"""

from __future__ import annotations

import asyncio
import logging
import time
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from contextvars import Context
from dataclasses import dataclass
from itertools import groupby
from operator import attrgetter
from typing import Any

import hiredis
from redis import exceptions
from redis.asyncio.connection import AbstractConnection

from redraft.core.errors import NeedsRepair, RedraftError, Unavailable
from redraft.storage.redis.address import Address
from redraft.storage.redis.failover import FailoverGuard

log = logging.getLogger("redraft.store")

REPLY_SECONDS = 4.0
PATIENCE_SECONDS = 5.0
"""A producer gives up at the first failure after this long, so always within ten seconds."""
_MOST_CALLS, _MOST_BYTES = 500, 4 * 1024 * 1024
pack: Callable[[Any], bytes] = hiredis.pack_command
Word = str | int | float
BROKEN = (exceptions.RedisError, OSError, TimeoutError)

_UNCLAIMED = "UNCLAIMED"
_TRANSIENT = (
    *("OOM command not allowed", "when used memory > 'maxmemory'", "BUSY ", "MISCONF"),
    *("READONLY", "read only replica", "MASTERDOWN", "NOREPLICAS", _UNCLAIMED),
)
_MEANINGS = {
    ("MISCONF",): "it cannot write to its disk. Free some space there",
    ("no permissions", "user executing the script can't", "acl failure in script"): (
        "its user lacks a right. `redraft doctor` lists what to grant"
    ),
    ("undeclared key", "without any input keys", "non local key", "not hash to the same slot"): (
        "it refuses scripts that name their own keys. Use a Redis or Valkey server with no cluster"
    ),
}


@dataclass(slots=True)
class _Call:
    command: Sequence[Word]
    source: str | None
    request: bytes
    """The words that follow a script's command, as they are sent."""
    words: int
    reply: asyncio.Future[Any]
    since: float
    is_replayed: bool = False

    def mark_as_replayed(self) -> None:
        """Tell its script that it may have run before."""
        if self.source and not self.is_replayed:
            self.request = _packed(("replayed", 1)) + self.request
            self.words, self.is_replayed = self.words + 2, True


class Link:
    """A pipelined connection to Redis that reconnects by itself.

    A `patient` link, a worker's, waits out any outage. Otherwise calls raise `Unavailable`.
    `claim` makes Redis ready when a script finds that it is new or has been emptied.
    """

    def __init__(
        self,
        address: Address,
        *,
        patient: bool,
        quiet: bool = False,
        claim: Callable[[], Awaitable[object]] | None = None,
    ) -> None:
        self._claim = claim
        self.address = address
        self._patient = patient
        self._level = logging.WARNING if patient and not quiet else logging.DEBUG
        self._loop = asyncio.get_running_loop()
        self._connection: AbstractConnection | None = None
        self._guard: FailoverGuard | None = None
        self._calls: deque[_Call] = deque()
        self._sender: asyncio.Task[None] | None = None
        self._failures = 0

    def send(
        self, command: Sequence[Word], source: str | None = None, request: Sequence[Word] = ()
    ) -> asyncio.Future[Any]:
        """Queue a command, and give the future of its reply. Calls run in the order sent.

        A script's command comes with its `source`, to load if Redis has lost it, and a `request`.
        """
        reply = self._loop.create_future()
        packed = _packed(request) if request else b""
        self._calls.append(_Call(command, source, packed, len(request), reply, time.monotonic()))
        if self._sender is None:
            # It serves every session, so it must not inherit the context of this one.
            self._sender = self._loop.create_task(self._drain(), context=Context())
        return reply

    async def close(self) -> None:
        """Drop the connection, and cancel the calls that are waiting."""
        if self._sender:
            self._sender.cancel()
            await asyncio.wait([self._sender])
        await self._drop()

    async def _drain(self) -> None:
        pipeline: list[_Call] = []
        try:
            while self._calls:
                pipeline = self._take()
                try:
                    await self._exchange(pipeline)
                except BROKEN as error:
                    self._calls.extendleft(reversed([c for c in pipeline if self._is_owed(c)]))
                    if self._claim and _UNCLAIMED in str(error):
                        await self._make_ready(self._claim)
                        continue
                    for call in pipeline:
                        call.mark_as_replayed()
                    await self._recover(error)
        except BaseException:
            # Replies may still be on their way, and must not reach the next pipeline.
            await self._drop()
            for call in (*pipeline, *self._calls):
                call.reply.cancel()
            self._calls.clear()
            raise
        finally:
            self._sender = None

    def _is_owed(self, call: _Call) -> bool:
        """Whether to send it again. A worker's is, even if its run has timed out: it may hold a paid reply."""
        return not call.reply.done() or (self._patient and call.reply.cancelled())

    def _take(self) -> list[_Call]:
        pipeline: list[_Call] = []
        size = 0
        while self._calls and len(pipeline) < _MOST_CALLS and size < _MOST_BYTES:
            pipeline.append(self._calls.popleft())
            size += len(pipeline[-1].request)
        return pipeline

    async def _exchange(self, pipeline: list[_Call]) -> None:
        async with asyncio.timeout(REPLY_SECONDS) as patience:
            if self._connection is None:
                self._connection = self.address.connection()
                await self._connection.connect()  # type: ignore[no-untyped-call]
                if self.address.sentinel:
                    self._guard = FailoverGuard(self.address, self._connection)
            connection = self._connection
            groups = _grouped(pipeline)
            await connection.send_packed_command(b"".join(map(_command_of, groups)), False)
            unserved: list[_Call] = []
            served: list[tuple[_Call, Any]] = []
            unloaded, trouble = set(), None
            for group in groups:
                try:
                    replies = _replies_in(await connection.read_response(), group)
                except exceptions.NoScriptError:
                    unloaded.add(group[0].source)
                    replies = []
                except exceptions.ResponseError as error:
                    replies = [error] * len(group)
                unserved += group[len(replies) :]
                if group is not groups[-1]:
                    patience.reschedule(self._loop.time() + REPLY_SECONDS)
                served += zip(group, replies, strict=False)
            if self._guard:
                await self._guard.confirm()
            for call, reply in served:
                failed = isinstance(reply, exceptions.ResponseError)
                if failed and _is_transient(reply):
                    trouble = reply
                elif not call.reply.done():
                    self._answer(call, reply, failed=failed)
            for source in unloaded:
                await connection.send_command("SCRIPT", "LOAD", source, check_health=False)
                await connection.read_response()
        if trouble:
            raise trouble
        self._calls.extendleft(reversed(unserved))
        if self._failures:
            log.log(self._level, "Redis is back.")
            self._failures = 0

    def _answer(self, call: _Call, reply: Any, *, failed: bool) -> None:
        if not failed:
            call.reply.set_result(reply)
        elif call.source and (why := _explained(reply)):
            call.reply.set_exception(self._unavailable(why))
        else:
            call.reply.set_exception(reply)

    def _unavailable(self, cause: str) -> Unavailable:
        if self.address.problem:
            return NeedsRepair(self.address.problem)
        return Unavailable(f"Redis at {self.address} is unavailable: {cause.rstrip('.')}.")

    async def _make_ready(self, claim: Callable[[], Awaitable[object]]) -> None:
        try:
            await claim()
        except RedraftError as error:
            if self._patient:
                if not self._failures:
                    log.log(self._level, "%s Retrying.", error)
                self._failures += 1
                await asyncio.sleep(0.5)
                return
            while self._calls:
                if not (reply := self._calls.popleft().reply).done():
                    reply.set_exception(error)

    async def _recover(self, error: BaseException) -> None:
        await self._drop()
        if isinstance(error, exceptions.ConnectionError):
            self.address.revive()
        cause = _explained(error) or str(error) or f"no reply in {REPLY_SECONDS:g} s"
        if not self._failures:
            log.log(self._level, "%s Retrying.", self._unavailable(cause))
        if not self._patient:
            self._give_up(cause, at_once=isinstance(error, exceptions.AuthenticationError))
        self._failures += 1
        if self._failures > 1 and self._calls:
            await asyncio.sleep(min(0.02 * self._failures, 0.25))

    def _give_up(self, cause: str, *, at_once: bool) -> None:
        cutoff = time.monotonic() - (0 if at_once else PATIENCE_SECONDS)
        for call in self._calls:
            if call.since <= cutoff and not call.reply.done():
                call.reply.set_exception(self._unavailable(cause))
        self._calls = deque(call for call in self._calls if not call.reply.done())

    async def _drop(self) -> None:
        connection, self._connection = self._connection, None
        if connection:
            with suppress(*BROKEN):
                await connection.disconnect(nowait=True)


def _packed(words: Sequence[Word]) -> bytes:
    """Words in Redis's protocol, without the count that opens a command."""
    return pack(tuple(words)).partition(b"\n")[2]


def _grouped(pipeline: list[_Call]) -> list[list[_Call]]:
    """The calls that can share a command. Starting a script costs Redis as much as most do after."""
    groups: list[list[_Call]] = []
    for _, alike in groupby(pipeline, attrgetter("command")):
        calls = [*alike]
        if calls[0].source:
            groups.append(calls)
        else:
            groups += [[call] for call in calls]
    return groups


def _command_of(group: list[_Call]) -> bytes:
    command = group[0].command
    count = b"*%d\r\n" % (len(command) + sum(call.words for call in group))
    return b"".join([count, _packed(command), *(call.request for call in group)])


def _replies_in(response: Any, group: list[_Call]) -> list[Any]:
    """Each call's own reply or error. lua/lib/prelude.lua says how a script gives them."""
    if not group[0].source:
        return [response]
    replies, errors = response
    for number, error in zip(errors[::2], errors[1::2], strict=True):
        replies[number - 1] = exceptions.ResponseError(error)
    return list(replies)


def _is_transient(error: BaseException) -> bool:
    """Whether the same command may work later, with no change on our side."""
    return any(sign in str(error) for sign in _TRANSIENT)


def _explained(error: BaseException) -> str | None:
    """The cause and the cure, for an error that an operator can mend."""
    said = str(error).lower()
    for signs, meaning in _MEANINGS.items():
        if any(sign.lower() in said for sign in signs):
            return (
                f"{meaning} (Redis says: {str(error).partition(' script: ')[0].rstrip('.')[:200]})"
            )
    return None
