"""Loading and steering batches."""

from __future__ import annotations

import asyncio
import json
import os
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from typing import Any, NamedTuple

from sqlalchemy import Column, ColumnElement, and_

from redraft.batches import queries
from redraft.batches.models import BatchStatus, batch_status, funds_of, stages_of
from redraft.batches.options import BatchOptions, Terms
from redraft.batches.sample import Sample
from redraft.core.attempt import cap_in_nanos
from redraft.core.change import Change, Update
from redraft.core.errors import Conflict, NotFound, Superseded, Unavailable
from redraft.core.ids import random_id
from redraft.core.progress import Funds
from redraft.core.record import Record
from redraft.core.status import OPEN, Reason, Status
from redraft.core.validation import Frozen
from redraft.reruns.rules import RowUpdate
from redraft.reruns.submit import Specs
from redraft.storage import counters
from redraft.storage.redis.changes import change_arguments, update_arguments
from redraft.storage.redis.scripts import Argument, as_dict, milliseconds
from redraft.storage.sql.sessions import MOST_BYTES, MOVING, counted
from redraft.storage.sql.tables import batch_rows, row_hashes
from redraft.storage.store import Store

_FILTER_REACH, _MOST_DELIVERING, _NAMES_LOOKED_AT = 2000, 5000, 200
_APPLYING_MILLISECONDS = 3000
"""A submit whose process has not been heard of for so long is taken over."""
_DAY_IN_MICROSECONDS = 86_400_000_000


def _terms_arguments(terms: Terms) -> dict[str, Argument]:
    at = terms.deadline.timestamp() if isinstance(terms.deadline, datetime) else None
    within = None if isinstance(terms.deadline, datetime) else terms.deadline
    return {
        "max_tokens": terms.budget_tokens,
        "max_cost": cap_in_nanos(terms.budget_cost),
        "deadline_at": milliseconds(at),
        "deadline_in": milliseconds(within),
        "renew_budget": terms.renew_budget,
    }


@dataclass(frozen=True)
class Load:
    """What every row of one submit shares."""

    id: str
    name: str
    source: str | None
    job: str
    job_file: str | None
    template: str
    queue: str
    overrides: Mapping[str, Any]
    trace: str | None
    sample: bool
    """Only its rows may run."""
    append: bool
    trusted: bool
    tenant: str | None

    @property
    def adds_only(self) -> bool:
        """Whether the batch's other rows stay, and keep their order."""
        return self.sample or self.append


class Submit(Frozen):
    """All that it takes to apply a submit's staged rows, so that any process can."""

    load: Load
    number: int
    listing: int
    """The number under which the batch's rows are listed: its own, unless it only adds rows."""
    first_position: int
    existed: bool
    wanted: Specs
    sample: Sample | None
    stage: tuple[str, str, str] | None = None
    """For the run of a pipeline's row, which writes one stage: that stage, the row's id and its lease."""

    @cached_property
    def arguments(self) -> dict[str, Argument]:
        """Those of lib/rows.lua."""
        load = self.load
        stage, row_id, row_token = self.stage or (None, None, None)
        return {
            "stage": stage,
            "row_id": row_id,
            "row_token": row_token,
            "batch": load.id,
            "epoch": self.number,
            "job": load.job,
            "queue": load.queue,
            "overrides": json.dumps(load.overrides) if load.overrides else None,
            "trace": load.trace,
            "sample": self.number if load.sample else None,
            "trusted": load.trusted,
            "tenant": load.tenant,
            "template": load.template or None,
        }


class NewRow(NamedTuple):
    """A row to start, in the order of the words that lib/rows.lua reads."""

    id: str
    position: int
    origin: str
    input: str
    key: str
    fingerprint: str
    error: str
    previous: str
    earlier_work: str


class BatchStore:
    """The scripts in lua/, and the queries that go with them."""

    def __init__(self, store: Store) -> None:
        self._run, self._sql, self._sessions = store.scripts.run, store.sql, store.sessions

    # A submit

    async def begin(self) -> int:
        """The number for a new submit. It also drops what killed ones staged more than a day ago."""
        number = int(await self._run("batches/begin"))
        for id, old in await self._sql.read(queries.submits_before, number - _DAY_IN_MICROSECONDS):
            await self.withdraw(id, old)
        return number

    async def withdraw(self, id: str, number: int) -> None:
        """Drop a submit's staged rows, unless it has been accepted and they have yet to be applied."""
        fields = await self.fields(id)
        if "pending" not in fields or fields["epoch"] != str(number):
            await self._sql.write(queries.drop_staged, id, number)

    async def accept(
        self,
        submit: Submit,
        options: BatchOptions,
        columns: Mapping[str, str],
        *,
        staged: int,
        follows: str | None,
        holds_rows: bool,
        examples: bool,
        pipeline: Mapping[str, Argument],
    ) -> None:
        """Make a submit take effect, unless the batch has had another since the epoch that it `follows`."""
        load = submit.load
        if await self._sql.read(queries.count_staged, load.id, submit.number) != staged:
            raise _superseded(load)
        outcome = await self._run(
            "batches/accept",
            id=load.id,
            epoch=submit.number,
            follows=follows,
            pending=submit.model_dump_json(),
            listing=submit.listing,
            lease=_APPLYING_MILLISECONDS,
            holds_rows=holds_rows,
            name=load.name,
            source=load.source or "",
            job=load.job,
            tenant=load.tenant,
            job_file=load.job_file or "",
            queue=load.queue,
            key=None if options.key == "id" else options.key,
            breaker=options.breaker,
            first_wave=options.first_wave,
            examples=examples,
            target=options.target,
            columns=json.dumps(columns),
            **_terms_arguments(options),
            **pipeline,
        )
        if outcome == "superseded":
            raise _superseded(load)

    async def take_over(self, id: str) -> tuple[Submit, int] | str:
        """A submit that was cut off, and the last position that it applied. Else "done" or "busy"."""
        reply = await self._run("batches/take_over", id=id, lease=_APPLYING_MILLISECONDS)
        if isinstance(reply, str):
            return reply
        return Submit.model_validate_json(reply[0]), int(reply[1])

    async def keep_applying(self, submit: Submit) -> None:
        """Keep others from taking a submit over, until this is cancelled."""
        while True:
            await asyncio.sleep(1)
            with suppress(Unavailable):
                await self._run("batches/extend", lease=_APPLYING_MILLISECONDS, **submit.arguments)

    async def add(self, submit: Submit, rows: Sequence[NewRow], after: int, through: int) -> None:
        """Start the new rows of the chunk that lies between two positions."""
        outcome = await self._run(
            "batches/add_rows",
            after=after,
            through=through,
            rows=[word for row in rows for word in row],
            **submit.arguments,
        )
        _check_pending(outcome, submit)

    async def place(self, submit: Submit, id: str, **how: Argument) -> None:
        """Move, retire or replace a row that is there already. lua/place_row.lua says `how`."""
        outcome = await self._sessions.run_on(id, "batches/place_row", **how, **submit.arguments)
        _check_pending(outcome, submit)

    async def revise(
        self, submit: Submit, row: Record | NewRow, revision: RowUpdate, copy_of: str | None = None
    ) -> bool:
        """Write what a rerun makes of a row. False if the row has moved on since it was read."""
        update, snapshot = revision.update or Update(), revision.snapshot
        which: dict[str, Argument] = {}
        if isinstance(row, Record):
            which |= {"version": row.version, "was": row.status.value}
        else:
            which["row"] = row
        write = change_arguments(update) if isinstance(update, Change) else update_arguments(update)
        outcome = await self._sessions.run_on(
            row.id,
            "batches/revise_row",
            **which,
            copy_of=copy_of,
            request=random_id(8),
            replace=snapshot is not None,
            snapshot=snapshot and snapshot.fields,
            attempts=snapshot and snapshot.attempts,
            drafts=snapshot and snapshot.drafts,
            **submit.arguments,
            **write,
        )
        _check_pending(outcome, submit)
        return bool(outcome == "ok")

    async def seal(self, submit: Submit, after: int, unchanged: float) -> None:
        """End a submit. What the batch has learned counts only as far as its rows are `unchanged`."""
        picked = submit.sample.model_dump_json() if submit.sample else None
        outcome = await self._run(
            "batches/seal", after=after, picked=picked, unchanged=unchanged, **submit.arguments
        )
        _check_pending(outcome, submit)

    # Reading

    async def fields(self, id: str) -> dict[str, str]:
        """A batch's stored fields, which are none if there is no such batch."""
        found = await self._run("batches/read", id=id)
        return as_dict(found[0][1]) if found else {}

    async def status(self, id: str, name: str | None = None) -> BatchStatus:
        """One batch's status. Raises `NotFound`, which calls it `name`."""
        if fields := await self.fields(id):
            return batch_status(id, fields)
        hint = "`redraft batch ls` lists them."
        if name and (full := await self.name_of_file(name)):
            hint = f"That of a file goes by its full path, as {full!r}."
        raise NotFound(f"There is no batch {name or id!r}. {hint}")

    async def name_of_file(self, name: str) -> str | None:
        """The name of a recent batch whose file is called `name`."""
        names = (each.name for each in await self.recent(_NAMES_LOOKED_AT))
        return next((each for each in names if each.endswith(os.sep + name)), None)

    async def funds_to_offer(self, id: str) -> Funds | None:
        """The batch's funds, if any of its rows has ever given up for the lack of them."""
        fields = await self.fields(id)
        return funds_of(fields) if "short_of_funds" in fields else None

    async def sample(self, id: str) -> Sample | None:
        """The sample that the batch's latest submit picked, if it was of one."""
        stored = (await self.fields(id)).get("sample")
        return Sample.model_validate_json(stored) if stored else None

    async def recent(self, limit: int = 0) -> list[BatchStatus]:
        """The most recently submitted batches or, with no `limit`, all."""
        found = await self._run("batches/read", limit=limit)
        return [batch_status(id, as_dict(fields)) for id, fields in found]

    async def rows(
        self, id: str, cursor: str | None, limit: int, statuses: Collection[Status] = ()
    ) -> tuple[list[str], str | None]:
        """A page of row ids in input order, and the cursor for the next.

        With `statuses`, a page may come back short.
        """
        position, _, listing = (cursor or "").partition("-")
        listing = listing or (await self.fields(id)).get("listing", "0")
        reach = max(limit, _FILTER_REACH) if any(each in MOVING for each in statuses) else limit
        if statuses:
            await self._sql.hand_over()
        found = await self._sql.read(
            queries.in_order, id, int(listing), int(position or -1), reach + 1, statuses
        )
        if found is None:
            raise Conflict(
                "The batch was purged or submitted several times while it was being read."
            )
        ids, onward = await self._sessions.page_of(found, reach, limit, statuses)
        return ids, None if onward is None else f"{onward}-{listing}"

    # Steering

    async def recount(self, id: str) -> bool:
        """Rebuild the counters from the rows. False if rows moved meanwhile, so that it could not."""
        # The first try may mend rows, and so move them.
        return await self._recount(id) or await self._recount(id)

    async def _recount(self, id: str) -> bool:
        names = counters.of_a_batch(await self.fields(id))
        mark = await self._run("batches/recount", id=id, names=names)
        await self._sessions.copy_open(batch_id=id)
        groups = await self._sql.read(counted, counters.GROUPS, batch_id=id)
        counts = counters.counters_of(groups)[f"batch:{id}"]
        outcome = await self._run(
            "batches/recount",
            id=id,
            names=names,
            mark=mark,
            counts=[counts[name] for name in names],
        )
        return bool(outcome == "done")

    async def note_audit(self, id: str) -> None:
        """Note the time of an audit's draw."""
        await self._run("batches/note_audit", id=id)

    async def pause(self, id: str, reason: Reason | None = None, why: str | None = None) -> None:
        """Let no more model calls start. Without a `reason`, it is an operator's wish."""
        await self._run("batches/pause", id=id, reason=reason and reason.value, why=why)

    async def resume(self, id: str, terms: Terms) -> None:
        """Let the batch run again, under these terms."""
        outcome = await self._run(
            "batches/resume", id=id, request=random_id(8), **_terms_arguments(terms)
        )
        if outcome == "stopping":
            raise Conflict("The batch is being stopped. Wait for that, then submit it again.")

    async def move(self, id: str, from_queue: str, to_queue: str) -> None:
        """Hand the batch to another queue, if it is still in `from_queue`."""
        await self._run("batches/move", id=id, to=to_queue, **{"from": from_queue})

    async def cancel(self, id: str) -> bool:
        """Cancel every open row. False if a submit has to be applied first."""
        if await self._run("batches/cancel", id=id) == "pending":
            return False
        await self.close_rows(id)
        return True

    async def close_rows(self, id: str) -> None:
        """End the open rows of a batch that has been cancelled, or has reached its deadline."""
        fields = await self.fields(id)
        if fields.get("state") != "stopping" or int(fields.get("wrapping", 0)) > _MOST_DELIVERING:
            return
        stop = {"batch": id, "epoch": fields["epoch"]}
        async for part in self._sessions.listed(batch_id=id):
            ids = [each.id for each in part if each.status in OPEN]
            await asyncio.gather(
                *(self._sessions.run_on(i, "batches/close_row", **stop) for i in ids)
            )
            await self._sql.hand_over()
            # A row stays in Redis until its post steps have run. A worker goes on when they have.
            if int((await self.fields(id)).get("wrapping", 0)) > 2 * _MOST_DELIVERING:
                return
        await self._run("batches/close_row", **stop)
        await self._sql.hand_over()

    async def fetch_spilled(self, id: str) -> None:
        """Stock Redis with the next rows of the backlog, if the database has any that are due soon."""
        rows, spare, under = await self._run("batches/read_window", id=id)
        bar = None if under is None else int(float(under))
        if bar is not None and not await self._sql.read(queries.spilled, id, bar, 1, 0):
            return
        # Each row will also have a draft, and is in Redis's buffers as it is sent.
        room = MOST_BYTES if spare is None else min(MOST_BYTES, spare // 4)
        ids = await self._sql.read_fresh(queries.spilled, id, bar, rows, room)
        await asyncio.gather(*(self._sessions.run_on(each, "batches/fetch_row") for each in ids))
        await self._sql.hand_over()

    async def purge(self, id: str) -> int:
        """Delete the batch and its rows. Gives how many rows."""
        began = int(await self._run("batches/begin"))
        stages = [each.name for each in stages_of(await self.fields(id))]
        await self._run("batches/purge", id=id)
        purged = await self._sessions.purge_all(batch_id=id)
        await self._sql.write(queries.forget, id)
        await self._drop(row_hashes.c.hash, queries.is_purged(row_hashes, began))
        await self._run("batches/purge", id=id, is_empty=True, stages=stages)
        await self._sql.erase_deleted()
        return purged

    async def unlist_purged(self, id: str, listing: int) -> None:
        """Take the rows that were purged one by one out of a batch's order, so that they can be added again."""
        c = batch_rows.c
        is_listed = and_(c.batch_id == id, c.submit == listing)
        await self._drop(c.position, and_(is_listed, queries.is_purged(batch_rows)))

    async def _drop(self, column: Column[int], where: ColumnElement[bool]) -> None:
        """The rows are found apart from their deletion, so that no write waits for the search."""
        after = None
        while values := await self._sql.read(queries.next_values, column, after, where):
            await self._sql.write(queries.drop_values, column, values, where)
            after = values[-1]


def _check_pending(outcome: str, submit: Submit) -> None:
    if outcome == "over":
        raise _superseded(submit.load)


def _superseded(load: Load) -> Superseded:
    return Superseded(
        f"The batch {load.name!r} was stopped, purged or submitted again while it was loading."
    )
