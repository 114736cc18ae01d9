"""The run of a pipeline's row: it gives each stage that is ready its input, and retires those that are not."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from redraft.batches.applying import Applier, plan
from redraft.batches.rows import ReadRow
from redraft.batches.store import BatchStore, Load, Submit
from redraft.core.change import Change, Finish
from redraft.core.ids import stage_id
from redraft.core.job_spec import JobSpec
from redraft.core.policy import Policy
from redraft.core.record import Record
from redraft.core.stages import LIVE
from redraft.core.status import Reason, Status
from redraft.core.validation import MAX_KEY_LENGTH
from redraft.jobs.job import Job
from redraft.pipelines.definition import Node, Pipeline, stored_pipeline
from redraft.pipelines.rules import PipelineRow, Seen, Visit, Walk
from redraft.reruns.submit import Reruns
from redraft.storage.redis.leases import Lease
from redraft.storage.store import Store

ROW_SPEC = JobSpec(version="1", policy=Policy())
"""That of a pipeline's rows. They make nothing themselves, so it never changes."""


def reruns_of(pipeline: Pipeline, node: Node, jobs: Mapping[str, Job[Any, Any]]) -> Reruns:
    """The rules by which a stage's sessions are kept or redone."""
    job = node.stage.job
    return Reruns(jobs.get(job, job), pipeline.definition.specs[job], node.stage.policy)


def as_row(row: PipelineRow, visit: Visit) -> ReadRow:
    """A stage of a row, as a submit would have read it."""
    key = row.key and f"{row.key}{visit.path}"[-MAX_KEY_LENGTH:]
    earlier = row.earlier_work.get(visit.label)
    if earlier is None and "" in row.earlier_work:
        earlier = stage_id(row.earlier_work[""], visit.node.stage.job, visit.label)
    return ReadRow(visit.id, row.position, row.origin, key, visit.input, "", earlier_work=earlier)


async def run_stages(
    store: Store, jobs: Mapping[str, Job[Any, Any]], record: Record, lease: Lease
) -> Change:
    """Bring a row's stages into line, and give the change for the row itself."""
    batch = await store.of(BatchStore).fields(record.batch or "")
    if "pipeline" not in batch:
        failed = Finish(Status.FAILED, Reason.INVALID_INPUT)
        return Change(failed, error="Its batch is no pipeline.")
    change = await _RowRun(store, jobs, record, lease, batch).run()
    return replace(change, stamp=None if record.stamp else ROW_SPEC.stamp({}))


class _RowRun:
    def __init__(
        self,
        store: Store,
        jobs: Mapping[str, Job[Any, Any]],
        record: Record,
        lease: Lease,
        batch: Mapping[str, str],
    ) -> None:
        self._store, self._jobs, self._record, self._lease = store, jobs, record, lease
        self._batch, self._pipeline = batch, stored_pipeline(batch["pipeline"])
        self._row = PipelineRow(
            record.id,
            record.key or "",
            record.input,
            int(record.position or 0),
            record.origin or "",
            record.trusted,
            json.loads(record.stored.fields.get("earlier_work", "{}")),
        )

    async def run(self) -> Change:
        record, given = self._record, set[tuple[str, str]]()
        if not record.unchecked:
            await self._read(record.stage_ids)
        while due := (walk := await self._walk()).due:
            by_stage = defaultdict(list)
            for visit in due:
                if (visit.id, visit.input.fingerprint) in given:  # this loop would never end
                    raise RuntimeError(f"The stage '{visit.node.name}' has not taken its input.")
                given.add((visit.id, visit.input.fingerprint))
                by_stage[visit.node].append(as_row(self._row, visit))
            for node, rows in by_stage.items():
                await self._write(node, rows)
            await self._read([each.id for each in due])
        submit = self._submit(next(iter(self._pipeline.nodes.values())))
        for id in {*record.stage_ids, *(id for id, _ in given)} - walk.visits.keys():
            await self._store.of(BatchStore).place(submit, id, leaves=True)
        return walk.change()

    async def _walk(self) -> Walk:
        walk = Walk(self._pipeline, self._row, self._store.settings.max_bytes)
        record, lease = self._record, self._lease
        if "target" in self._batch:
            asking = walk.without_a_place(record.stages, afresh=record.unchecked)
            live = sum(line.status in LIVE for line in walk.lines)
            if asking:
                granted = await self._store.scripts.run(
                    "pipelines/claim_lines", id=lease.id, token=lease.token, wanted=live
                )
                asking.sort(key=lambda line: line.status is Status.WAITING)
                walk.hold_back(asking[max(0, granted - live + len(asking)) :])
        return walk

    async def _read(self, ids: Sequence[str]) -> None:
        for record in await self._store.sessions.read_many(ids, previous=False):
            if not record.retired:
                self._row.seen[record.id] = Seen.of(record, record.stage or "")

    async def _write(self, node: Node, rows: list[ReadRow]) -> None:
        reruns = reruns_of(self._pipeline, node, self._jobs)
        planned = await plan(self._store, reruns, rows, existed=True)
        submit = self._submit(node, trusted=rows[0].input.trusted)
        await Applier(self._store, submit, reruns).write(planned)
        listed = self._record.stage_ids
        for row, stored, *_ in planned:
            if stored and not stored.retired and row.id not in listed:  # Redis has lost the list
                await self._store.of(BatchStore).place(
                    submit, row.id, position=row.position, origin=row.origin
                )

    def _submit(self, node: Node, *, trusted: bool = False) -> Submit:
        record, batch = self._record, self._batch
        load = Load(
            id=record.batch or "",
            name=batch["name"],
            source=None,
            job=node.stage.job,
            job_file=None,
            template=node.defaults.hash,
            queue=batch["queue"],
            overrides=node.stage.policy,
            trace=record.traceparent,
            sample=record.sampled,
            append=True,
            trusted=trusted,
            tenant=record.tenant,
        )
        return Submit(
            load=load,
            number=int(record.stored.fields.get("sampled", 0)),
            listing=0,
            first_position=0,
            existed=True,
            wanted=self._pipeline.definition.specs[node.stage.job],
            sample=None,
            stage=(node.name, record.id, self._lease.token),
        )
