"""Sessions whose drafts come from the caller, one pass for each call."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace
from typing import Any

from redraft.client.connection import Connection
from redraft.client.requests import AnyJob, SubmitOptions, id_of, submission
from redraft.errors import Conflict, InvalidInput, NotFound
from redraft.session import amendments
from redraft.session.change import Change, Finish
from redraft.session.identity import fingerprint
from redraft.session.limits import encode
from redraft.session.record import Record
from redraft.session.status import Reason
from redraft.telemetry import submit_span


async def review(
    connection: Connection,
    job: AnyJob,
    draft: Any,
    input: Any,
    options: SubmitOptions,
    timeout: float | None,
) -> Record:
    """Hand in a draft, starting the session if need be, and wait until it has been scored."""
    settings, sessions = connection.settings, connection.store.sessions
    stored = encode(draft, "The draft", settings.max_bytes)
    id, earlier = id_of(settings, job, options["key"], None, options["tenant"]), None
    with suppress(NotFound):
        earlier = await sessions.read(id)
    if input is None:
        if earlier is None:
            raise InvalidInput(f"The first review under the key {options['key']!r} needs an input.")
        input = earlier.input
    if earlier and earlier.overdue:  # no worker has noticed yet
        await sessions.amend(earlier, Change(Finish(*earlier.overdue)))
    new = submission(settings, job, input, options, trusted=connection.trusts_inputs)
    new = replace(new, start=replace(new.start, supplied=stored))
    with submit_span(new.job) as trace:
        created = await sessions.submit(new, trace)
    while not created:
        record = (await connection.settled(id, timeout)).readable()
        if not record.supplied:
            raise Conflict(
                f"The session with key {new.key!r} writes its own drafts. Use another key."
            )
        if record.supplied == fingerprint(stored):
            return record
        if record.reason is Reason.STALE:
            created = await sessions.submit(new, trace)
        else:
            created = await sessions.amend(
                record, connection.marked(amendments.supply(record, stored), True)
            )
    return await connection.settled(id, timeout)
