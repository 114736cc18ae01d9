"""Loading and steering batches."""

from __future__ import annotations

import json
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any, NamedTuple

from redraft.batches.models import BatchStatus, batch_status, funds_of
from redraft.batches.options import BatchOptions, Terms
from redraft.batches.sample import Sample
from redraft.core.attempt import cap_in_nanos
from redraft.core.change import Change, Update
from redraft.core.errors import Conflict, NotFound, Superseded, Unavailable
from redraft.core.ids import random_id
from redraft.core.progress import Funds
from redraft.core.record import Record
from redraft.core.status import Reason, Status
from redraft.reruns.rules import RowUpdate
from redraft.storage.redis.changes import change_arguments, update_arguments
from redraft.storage.redis.scripts import Argument, ScriptRunner, as_dict, milliseconds
from redraft.storage.redis.sessions import MEMORY_IS_SHORT

_FILTER_REACH = 2000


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
    queue: str
    overrides: Mapping[str, Any]
    trace: str | None
    sample: bool = False
    trusted: bool = False


class StoredRow(NamedTuple):
    """One row, in the order of the words that lua/add_rows.lua reads."""

    id: str
    position: int
    origin: str
    input: str
    """Empty for a row that is there already, and is to stay."""
    key: str
    fingerprint: str
    error: str
    earlier: str


class BatchStore:
    """The scripts in lua/."""

    def __init__(self, scripts: ScriptRunner) -> None:
        self._scripts = scripts
        self._run = scripts.run

    async def open(self, load: Load, options: BatchOptions, columns: Mapping[str, str]) -> int:
        """Start loading a batch, and give the epoch under which to add its rows."""
        epoch = await self._run(
            "batches/open",
            id=load.id,
            name=load.name,
            source=load.source or "",
            job=load.job,
            queue=load.queue,
            request=random_id(8),
            key=None if options.key == "id" else options.key,
            breaker=options.breaker,
            first_wave=options.first_wave,
            packs=self._scripts.settings.pack_rows,
            columns=json.dumps(columns),
            **_terms_arguments(options),
        )
        return int(epoch)

    async def add(
        self, load: Load, epoch: int, start: int, rows: Sequence[StoredRow], starting: int
    ) -> None:
        """Add a chunk of rows, which `start` others came before. So many of them are `starting`."""
        outcome = await self._run(
            "batches/add_rows",
            id=load.id,
            epoch=epoch,
            start=start,
            starting=starting,
            job=load.job,
            queue=load.queue,
            overrides=json.dumps(load.overrides) if load.overrides else None,
            sample=load.sample,
            trusted=load.trusted,
            trace=load.trace,
            high_water=self._scripts.settings.memory_high_water,
            rows=[word for row in rows for word in row],
        )
        if outcome == "full":
            raise Unavailable(f"{MEMORY_IS_SHORT} The first {start:,} rows are in.")
        _check_current(outcome, load)

    async def revise(self, load: Load, epoch: int, record: Record, revision: RowUpdate) -> bool:
        """Write what a rerun makes of a row. False if the row has moved on since it was read."""
        update = revision.update or Update()
        edition = revision.edition
        outcome = await self._run(
            "batches/revise_row",
            id=record.id,
            batch=load.id,
            epoch=epoch,
            version=record.version,
            was=record.status.value,
            request=random_id(8),
            replace=edition is not None,
            job=load.job,
            queue=load.queue,
            trace=load.trace,
            edition=edition and edition.fields,
            attempts=edition and edition.attempts,
            drafts=edition and edition.drafts,
            **(
                change_arguments(update) if isinstance(update, Change) else update_arguments(update)
            ),
        )
        _check_current(outcome, load)
        return bool(outcome == "ok")

    async def seal(
        self,
        load: Load,
        epoch: int,
        columns: Mapping[str, str],
        sample: Sample | None = None,
        unchanged: float = 1,
    ) -> None:
        """End the loading. Unless it was of a `sample`, retire the rows that the input no longer has.

        What the batch has learned counts only as far as its stored rows are `unchanged`.
        """
        outcome = "more"
        headers = json.dumps(columns)
        picked = sample.model_dump_json() if sample else None
        while outcome == "more":
            outcome = await self._run(
                "batches/seal",
                id=load.id,
                epoch=epoch,
                columns=headers,
                sample=picked,
                unchanged=unchanged,
            )
            _check_current(outcome, load)
        cursor = None
        while cursor != "0":
            cursor = await self._run("batches/time_retired", id=load.id, cursor=cursor or "0")

    async def status(self, id: str, name: str | None = None) -> BatchStatus:
        """One batch's status. Raises `NotFound`, which calls it `name`."""
        for _, fields in await self._run("batches/read", id=id):
            return batch_status(id, as_dict(fields))
        raise NotFound(f"There is no batch {name or id!r}. `redraft batch ls` lists them.")

    async def funds(self, id: str, terms: Terms | None = None) -> Funds:
        """The batch's funds as they are, or as they will be under `terms`."""
        found = await self._run("batches/read", id=id)
        return funds_of(as_dict(found[0][1]) if found else {}, terms)

    async def funds_to_offer(self, id: str) -> Funds | None:
        """The batch's funds, if any of its rows has ever given up for the lack of them."""
        for _, stored in await self._run("batches/read", id=id):
            if "short_of_funds" in (fields := as_dict(stored)):
                return funds_of(fields)
        return None

    async def sample(self, id: str) -> Sample | None:
        """The sample that the batch's latest submit picked, if it was of one."""
        for _, fields in await self._run("batches/read", id=id):
            if stored := as_dict(fields).get("sample"):
                return Sample.model_validate_json(stored)
        return None

    async def recent(self, limit: int = 0) -> list[BatchStatus]:
        """The most recently submitted batches or, with no `limit`, all."""
        found = await self._run("batches/read", limit=limit)
        return [batch_status(id, as_dict(fields)) for id, fields in found]

    async def rows(
        self, id: str, cursor: str | None, limit: int, statuses: Collection[Status] = ()
    ) -> tuple[list[str], str | None]:
        """A page of row ids in input order, and the cursor for the next.

        With `statuses` it looks at a bounded number of rows, so a page may come back short.
        """
        after, _, last = (cursor or "").partition("-")
        reach = max(limit, _FILTER_REACH) if statuses else limit
        last, found = await self._run(
            "batches/list_rows",
            id=id,
            after=after or None,
            last=last or None,
            limit=reach + 1,
            statuses=bool(statuses),
        )
        matches = [row for row in found[:reach] if not statuses or row[2] in statuses]
        is_full = len(matches) > limit
        end = matches[limit - 1] if is_full else found[reach - 1] if len(found) > reach else None
        return [row[0] for row in matches[:limit]], end and f"{end[1]}-{last}"

    async def retired(self, id: str, cursor: str | None) -> tuple[list[str], str | None]:
        """Some ids of the rows that the input no longer has, and the cursor for more."""
        onward, ids = await self._run("batches/list_retired", id=id, cursor=cursor or 0)
        return ids, onward if int(onward) else None

    async def recount(self, id: str) -> bool:
        """Rebuild the counters from the rows. False if rows moved meanwhile, so that it could not."""
        reply = await self._run("batches/recount", id=id)
        while not isinstance(reply, str):
            after, mark, counts = reply
            reply = await self._run("batches/recount", id=id, after=after, mark=mark, counts=counts)
        return reply == "done"

    async def note_audit(self, id: str) -> None:
        """Note the time of an audit's draw."""
        await self._run("batches/note_audit", id=id)

    async def pause(self, id: str, reason: Reason | None = None, why: str | None = None) -> None:
        """Let no more model calls start. Without a `reason`, it is an operator's wish."""
        await self._run("batches/pause", id=id, reason=reason and reason.value, why=why)

    async def break_off(self, id: str, epoch: int, why: str) -> None:
        """Pause a batch whose submit has failed, unless another has begun since."""
        await self._run("batches/break_off", id=id, epoch=epoch, why=why)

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

    async def cancel(self, id: str) -> None:
        """Cancel every open row."""
        begin = True
        while await self._run("batches/cancel", id=id, begin=begin) == "more":
            begin = False

    async def purge(self, id: str) -> None:
        """Delete the batch and its rows."""
        while await self._run("batches/purge", id=id) == "more":
            pass


def _check_current(outcome: str, load: Load) -> None:
    if outcome == "superseded":
        raise Superseded(
            f"The batch {load.name!r} was stopped, purged or submitted again while it was loading."
        )
