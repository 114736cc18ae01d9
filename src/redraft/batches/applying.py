"""Applies a submit that has been accepted: starts its new rows, and updates the stored ones.

All its rows are in the database by then, so if its process is killed, a worker or whoever next
reads the batch goes on from where it had come.
"""

from __future__ import annotations

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from redraft.batches import queries
from redraft.batches.forecast import Forecast
from redraft.batches.rows import ReadRow
from redraft.batches.store import BatchStore, NewRow, Submit
from redraft.core.change import Change, NewInput, Queue
from redraft.core.errors import Superseded
from redraft.core.record import Record
from redraft.core.status import INTERRUPTED, Reason, Status
from redraft.reruns.rules import RerunAction, RowUpdate, copy_of, replacing
from redraft.reruns.submit import UNREADABLE, Reruns, present_images
from redraft.storage.redis.changes import stored_previous
from redraft.storage.store import Store

_POLL_SECONDS = 0.1
_MAY_HAVE_MORE = (Status.QUEUED, *INTERRUPTED)
"""A pipeline's row with one of these may have stages to start, so it waits its turn."""


class Planned(NamedTuple):
    """A row of a submit, and what is stored for it."""

    row: ReadRow
    stored: Record | None = None
    """The session that has its id."""
    record: Record | None = None
    """The work that it goes on from, which is that session's or another batch's."""
    revision: RowUpdate | None = None
    previous: str = ""
    """For a bad row, the result of the good one that it stands in for, to show as outdated."""
    is_by_other_code: bool = False

    @property
    def is_a_copy(self) -> bool:
        """Whether it has yet to take over another row's work."""
        return bool(self.record and self.record.id != self.row.id)

    def count_in(self, forecast: Forecast) -> None:
        """Add it to a submit's counts."""
        if not self.row.leaves:
            forecast.add(self.row.input, self.row.error, self.record, self.revision)
            forecast.by_other_code += self.is_by_other_code
        elif self.stored and self.row.leaves == "for_good":
            with suppress(ValueError, KeyError):
                if self.stored.reason is not Reason.INVALID_INPUT:
                    forecast.add_retired(self.stored)


async def plan(
    store: Store, reruns: Reruns, rows: Sequence[ReadRow], *, existed: bool
) -> list[Planned]:
    """Compare rows with what is stored. Unless the batch `existed`, it has none of them."""
    if any(row.stages for row in rows):
        return await _plan_with_stages(store, reruns, rows, existed=existed)
    ids = [row.id for row in rows if existed or row.earlier_work]
    for row in rows:
        if existed and row.good_id:
            ids.append(row.good_id)
        if row.earlier_work:
            ids.append(row.earlier_work)
    records = {each.id: each for each in await store.sessions.read_many(ids, drafts=True)}
    may_open_images = any(row.input.trusted for row in rows)
    images = await present_images(records.values()) if may_open_images else {}
    sources: dict[str, str | None] = {}
    for row in rows:
        record = records.get(row.id) or records.get(row.earlier_work or "")
        with suppress(*UNREADABLE):
            if record and record.has_previous and not (row.error or row.leaves):
                sources |= reruns.source_to_look_for(record, replace(row.input, images=images))
    changed = await store.sessions.with_previous([records[id] for id in sources], sources)
    records |= {each.id: each for each in changed}
    if may_open_images:
        images |= await present_images(changed)

    planned = []
    for row in rows:
        stored = records.get(row.id)
        each = Planned(row, stored)
        input = replace(row.input, images=images)
        if good := records.get(row.good_id or ""):
            each = each._replace(previous=stored_previous(good.snapshot))
        elif not (row.error or row.leaves):
            with suppress(*UNREADABLE):
                other = records.get(row.earlier_work or "")
                if record := _to_go_on_from(stored, other, reruns, input):
                    joins = record.retired or row.is_copied
                    revision = await reruns.revision(record, input, joins=joins)
                    is_old = revision.snapshot is None and reruns.is_by_other_code(record)
                    each = each._replace(record=record, revision=revision, is_by_other_code=is_old)
        planned.append(each)
    return planned


async def _plan_with_stages(
    store: Store, reruns: Reruns, rows: Sequence[ReadRow], *, existed: bool
) -> list[Planned]:
    """A pipeline's row has no drafts of its own, so it is only ever woken to look at its stages."""
    others = await plan(store, reruns, [row for row in rows if not row.stages], existed=existed)
    planned = {each.row.id: each for each in others}
    ids = [row.id for row in rows if row.stages and existed]
    records = {each.id: each for each in await store.sessions.read_many(ids)}
    for row in rows:
        if row.stages:
            planned[row.id] = _with_stages(row, records.get(row.id))
    return [planned[row.id] for row in rows]


def _with_stages(row: ReadRow, stored: Record | None) -> Planned:
    """What a submit does to a pipeline's row."""
    assert row.stages
    with suppress(*UNREADABLE):
        if stored and _is_sound(stored):
            if stored.version == row.stages.settled_at:
                return Planned(row, stored, stored, RowUpdate("kept"))
            is_under_way = stored.stored.fields.get("place") not in (None, "parked", "backlog")
            only_looks = not row.stages.is_changed and stored.status not in _MAY_HAVE_MORE
            change = Change(
                Queue(),
                input=row.input,
                stages=False if row.stages.is_changed else None,
                earlier_work=row.stages.earlier_work or None,
                unchecked=True,
                awake=None if stored.awake else is_under_way or only_looks,
            )
            action: RerunAction = "redone" if row.stages.is_changed else "kept"
            return Planned(row, stored, stored, RowUpdate(action, change))
    return Planned(row, stored)


def _to_go_on_from(
    stored: Record | None, other: Record | None, reruns: Reruns, input: NewInput
) -> Record | None:
    """A row's own session, or the work of an `other` one if it has none, or only an older one.

    A comparison's work takes the place only of drafts that would have to be bought.
    """
    if other is None or stored is None:
        is_wanted = True
    elif other.is_candidate:
        is_wanted = stored.decision != "edit" and not reruns.work_for(stored, input)
    else:
        is_wanted = other.decided > stored.decided and not _is_decided_alike(stored, other)
    if other and is_wanted:
        with suppress(*UNREADABLE):
            if _is_sound(other) and (work := reruns.work_for(other, input)):
                return work
    return stored if stored and _is_sound(stored) else None


def _is_decided_alike(one: Record, other: Record) -> bool:
    """Whether two copies have had the same verdict, as when one decision was carried out on both."""
    if not one.decision or one.work_id != other.work_id:
        return False
    return (one.decision, one.best_json) == (other.decision, other.best_json)


def _is_sound(record: Record) -> bool:
    return record.readable().reason is not Reason.CORRUPT


class Applier:
    """Goes through one submit's staged rows. Two that work on the same submit do no harm."""

    def __init__(self, store: Store, submit: Submit, reruns: Reruns) -> None:
        self.forecast = Forecast()
        self._store, self._submit, self._reruns = store, submit, reruns
        self._batches, self._load = store.of(BatchStore), submit.load

    async def run(self, after: int = -1) -> None:
        """Apply the rows that follow a position, and seal the batch. Raises `Superseded`."""
        keeping = asyncio.create_task(self._batches.keep_applying(self._submit))
        try:
            await self._apply(after)
        finally:
            keeping.cancel()

    async def _apply(self, after: int) -> None:
        sql, load, submit = self._store.sql, self._load, self._submit
        saved = -1  # staged rows are dropped only when their sessions are surely in the database
        while staged := await sql.read(queries.staged, load.id, submit.number, after):
            rows = [ReadRow.read(each, load) for each in staged]
            planned = await plan(self._store, self._reruns, rows, existed=submit.existed)
            await self._list(planned, saved)
            for each in await self.write(planned, after, rows[-1].position):
                each.count_in(self.forecast)
            await sql.hand_over()  # so that Redis holds only a window of the rows
            saved, after = after, rows[-1].position
        if submit.existed:  # counters that were damaged would keep it from ever ending
            await self._batches.recount(load.id)
        await self._batches.seal(submit, after, self.forecast.unchanged)
        await sql.write(queries.tidy_up, load.id, submit.number)
        await sql.hand_over()

    async def _list(self, planned: Sequence[Planned], applied: int) -> None:
        positions, hashes = [], []
        for row, stored, *_ in planned:
            is_listed = self._load.adds_only and stored and not stored.retired
            if not (row.leaves or is_listed):
                positions.append((self._submit.first_position + row.position, row.id))
            hashes += [(each, row.id) for each in row.hashes]
            if row.stages:
                hashes += [(each, id) for each, id in row.stages.hashes]
        listing = self._load.id, self._submit.listing
        await self._store.sql.write(
            queries.list_rows, *listing, positions, hashes, (self._submit.number, applied)
        )

    async def write(
        self, planned: list[Planned], after: int = 0, through: int = 0
    ) -> list[Planned]:
        """Write the rows, and give each as it was planned in the end."""
        done = {each.row.id: each for each in planned}
        await asyncio.gather(*(self._place(each) for each in planned if self._must_be_placed(each)))
        while due := [e for e in planned if e.is_a_copy or (e.revision and e.revision.update)]:
            written = await asyncio.gather(*map(self._revise, due))
            again = [
                each.row._replace(earlier_work=None, is_copied=each.is_a_copy)
                for each, ok in zip(due, written, strict=True)
                if not ok
            ]
            planned = await plan(self._store, self._reruns, again, existed=True)
            for each in planned:
                before, done[each.row.id] = done[each.row.id], each
                # What a comparison has paid for counts as kept, though a worker has yet to announce it.
                if before.is_a_copy and before.record and before.record.is_candidate:
                    done[each.row.id] = before._replace(stored=each.stored)
        new = [each for each in done.values() if not (each.stored or each.row.leaves)]
        if new or not self._submit.stage:
            await self._batches.add(self._submit, [*map(_new_row, new)], after, through)
        return [*done.values()]

    def _must_be_placed(self, planned: Planned) -> bool:
        """A row that has ended, and stays as it is, is left at rest."""
        row, stored, record, revision, *_ = planned
        if stored is None:
            return False
        if row.leaves or stored.retired:
            return True
        if record is None:
            return not row.error or stored.error != row.error
        if planned.is_a_copy:
            return True
        if stored.status.final and not isinstance(revision and revision.update, Change):
            return False
        if stored.position != str(row.position) or stored.sampled or self._load.sample:
            return True
        stays_paused = stored.status is Status.PAUSED and stored.reason is not Reason.MAX_STEPS
        return not (stored.is_spilled or stays_paused or stored.status.final)

    async def _place(self, planned: Planned) -> None:
        row = planned.row
        if row.leaves:
            await self._batches.place(self._submit, row.id, leaves=True)
            if planned.stored and planned.stored.has_stages:  # only now can it start no more
                for id in (await self._store.sessions.read(row.id)).stage_ids:
                    await self._batches.place(self._submit, id, leaves=True)
        elif planned.record:
            await self._batches.place(
                self._submit, row.id, position=row.position, origin=row.origin
            )
        else:
            await self._batches.place(self._submit, row.id, row=_new_row(planned))

    async def _revise(self, planned: Planned) -> bool:
        """False if the row has to be planned again."""
        _, stored, record, revision, *_ = planned
        assert record and revision
        if not planned.is_a_copy:
            return await self._batches.revise(self._submit, record, revision)
        # A previous result has no place in the batch, and the checkpoints are not its own.
        is_open = "place" in record.stored.fields and not record.status.final
        checkpoints = await self._store.sessions.checkpoints(record.id) if is_open else {}
        copy = copy_of(record, checkpoints)
        if stored and record.is_candidate:
            copy = replacing(stored, self._reruns.spec, copy)
        await self._batches.revise(self._submit, stored or _new_row(planned), copy, record.id)
        self.forecast.found[record.batch or ""] += 1
        return False


def _new_row(planned: Planned) -> NewRow:
    row = planned.row
    return NewRow(
        row.id,
        row.position,
        row.origin,
        row.input.json,
        row.key,
        row.input.fingerprint,
        row.error,
        planned.previous,
        row.stages.earlier_work if row.stages else "",
    )


async def finish_submit(store: Store, id: str, *, wait: bool = True) -> None:
    """Apply the rest of a batch's submit that was cut off, or `wait` for one that is being applied."""
    while (left := await store.of(BatchStore).take_over(id)) != "done":
        if not isinstance(left, str):
            submit, applied = left
            reruns = Reruns(submit.load.job, submit.wanted, submit.load.overrides)
            # After Redis has lost data, rows may be applied again. Then they are there already.
            submit = submit.model_copy(update={"existed": True})
            with suppress(Superseded):
                await store.sql.hand_over()
                await Applier(store, submit, reruns).run(applied)
        elif wait:
            await asyncio.sleep(_POLL_SECONDS)
        else:
            return
