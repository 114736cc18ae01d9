"""Finds the rights that a Redis user lacks, without running a command.

Redis checks a command's rights when it is queued in a transaction, which is then dropped. That
works on every version, and needs no right to read the ACL.
"""

from __future__ import annotations

import asyncio
import re
from collections.abc import Sequence
from contextlib import suppress

from redis import exceptions
from redis.asyncio.connection import AbstractConnection

from redraft.core.errors import Unavailable
from redraft.storage.redis.address import Address
from redraft.storage.redis.link import BROKEN, REPLY_SECONDS, pack
from redraft.storage.redis.scripts import PACKAGE

_OF_CELERY = ("BRPOP", "LLEN", "LPUSH", "PING", "SADD", "SMEMBERS", "SREM", "UNSUBSCRIBE")
_MOST_ARGUMENTS = 4


async def missing_rights(address: Address, namespace: str) -> list[str]:
    """What to add with `ACL SETUSER`, such as `+evalsha` or `allchannels`."""
    connection = address.connection()
    try:
        async with asyncio.timeout(REPLY_SECONDS):
            return await _missing(connection, namespace, address.sentinel)
    except BROKEN as error:
        cause = str(error) or "no reply"
        raise Unavailable(f"Redis at {address} is unavailable: {cause}") from None
    finally:
        await connection.disconnect(nowait=True)


async def _missing(
    connection: AbstractConnection, namespace: str, behind_sentinel: bool
) -> list[str]:
    if any(await _refusals(connection, [["MULTI"]])):
        return ["+@transaction"]
    key, missing = f"{namespace}:nothing", set[str]()
    trials: list[Sequence[str]] = [("SCRIPT", "LOAD", ""), ("EVALSHA", "0", "0")]
    trials += [("PUBLISH", key, ""), ("SUBSCRIBE", key), ("PSUBSCRIBE", f"{key}:*")]
    if behind_sentinel:
        trials.append(("WAIT", "0", "0"))
    # Redis looks at the number of arguments first, so each number is tried.
    arguments = [[key] * count for count in range(_MOST_ARGUMENTS + 1)]
    trials += [(name, *some) for name in _commands() for some in arguments]
    for trial, refusal in zip(trials, await _refusals(connection, trials), strict=True):
        if "channel" in refusal:
            missing.add("allchannels")
        elif "to run" in refusal:
            missing.add(f"+{'script|load' if trial[0] == 'SCRIPT' else trial[0].lower()}")
        elif "key" in refusal:
            missing.add(f"~{namespace}:*")
    return sorted(missing)


def _commands() -> list[str]:
    """Each word in capitals that a script quotes. Redis ignores those that are no command."""
    scripts = "".join(path.read_text("utf-8") for path in PACKAGE.rglob("*.lua"))
    return sorted({*re.findall(r"'([A-Z]{3,})'", scripts), *_OF_CELERY})


async def _refusals(connection: AbstractConnection, commands: Sequence[Sequence[str]]) -> list[str]:
    """Why the user may not send each command, or nothing if it may."""
    await connection.send_packed_command([pack(tuple(each)) for each in commands], False)
    refusals = []
    for _ in commands:
        refusal = ""
        with suppress(exceptions.ResponseError):
            try:
                await connection.read_response()
            except exceptions.NoPermissionError as error:
                refusal = str(error).partition("permissions")[2]
        refusals.append(refusal)
    return refusals
