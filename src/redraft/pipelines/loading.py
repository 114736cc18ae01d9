"""A pipeline's submit. It goes through each row's stages without writing, to find the rows that need a run."""

from __future__ import annotations

import json
import os
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from redraft.batches.applying import Planned, plan
from redraft.batches.earlier_work import with_earlier_work, with_hashes
from redraft.batches.forecast import Forecast, has_work_left
from redraft.batches.loading import Loader
from redraft.batches.models import Submitted, funds_of
from redraft.batches.options import BatchOptions
from redraft.batches.rows import ReadRow, StageNews
from redraft.builtin.jobs import BUILT_IN
from redraft.checks.draft_schema import DraftSchema
from redraft.checks.spec import CHECK_FIELDS
from redraft.core.attempt import NANO
from redraft.core.change import Change, NewInput, Queue
from redraft.core.errors import InvalidInput
from redraft.core.fleet import PIPELINE_JOB, PRIVATE_QUEUE, is_job_file, job_names
from redraft.core.job_spec import JobSpec
from redraft.core.policy import check_overrides
from redraft.core.record import Record, readable
from redraft.core.stages import Line, StageResult, item_column
from redraft.core.status import Status
from redraft.core.text import loose_name, source_column
from redraft.files.rows import Row, Table
from redraft.jobs import job_file
from redraft.jobs.inputs import ignored_fields
from redraft.jobs.job import Job
from redraft.jobs.job_file import Stage
from redraft.jobs.requests import AnyJob
from redraft.pipelines.definition import Definition, Node, Pipeline, about, stored_pipeline
from redraft.pipelines.rules import PipelineRow, Seen, Walk
from redraft.pipelines.running import ROW_SPEC, as_row, reruns_of
from redraft.pipelines.validation import RowChecker, StageSchemas
from redraft.reruns.rules import RowUpdate
from redraft.reruns.submit import Specs, specs_for
from redraft.storage.connection import Connection
from redraft.storage.redis.scripts import Argument
from redraft.storage.sql.sessions import copies

_USUAL_TEXT = "word " * 120
"""Stands in an estimate for what an earlier stage has yet to write."""
_FIRST_MARGIN = 10
"""Until a whole row has shown its cost, it may be this many times the estimate."""


def loader_for(connection: Connection, job: AnyJob, rows: Any, options: BatchOptions) -> Loader:
    """What takes the rows of a submit. Its job may be the path of a job file."""
    if connection.trusts_inputs and is_job_file(job):
        rows, policy = job_file.for_rows(job, rows, options.policy)
        job, options = BUILT_IN["generate"], options.model_copy(update={"policy": policy})
    if isinstance(rows, Table) and rows.stages:
        return PipelineLoader(connection, rows, options)
    return Loader(connection, job, rows, options)


@dataclass
class Preview:
    """What a submit would do to the stages of one row."""

    row: PipelineRow
    stored: Record | None
    is_due: bool = False
    has_new: bool = False
    is_changed: bool = False
    found_in: str | None = None
    """The id of a batch from which it takes over work."""
    hashes: Sequence[tuple[int, str]] = ()


class PipelineLoader(Loader):
    """Its rows stay as the input has them. Workers fill in the stages' templates."""

    _hidden: str | None = None

    def __init__(self, connection: Connection, table: Table, options: BatchOptions) -> None:
        super().__init__(
            connection, PIPELINE_JOB, table, options.model_copy(update={"policy": None})
        )
        policy = check_overrides(options.policy)
        self._stages: tuple[Stage, ...] = tuple(each.under(policy) for each in table.stages)
        self._source = table
        self._jobs: dict[str, Job[Any, Any]] = {**BUILT_IN, **connection.jobs}
        self._forecasts = {each.name: Forecast() for each in self._stages}
        self._found: Counter[str] = Counter()
        self._rows_to_run = 0
        self._lines: Counter[Status] = Counter()

    async def begin(self) -> None:
        """Also find the stages' jobs, and refuse a pipeline that cannot run."""
        await super().begin()
        specs, described = {}, {}
        for stage in self._stages:
            with about(stage):
                if stage.job not in specs:
                    specs[stage.job] = await self._specs_of(stage.job)
                    described[stage.job] = await self._draft_schema_of(stage.job)
                self._check_fields(stage)
        folder = os.path.dirname(self._source.path or "")
        self._use(Definition(stages=self._stages, specs=specs, folder=folder, hidden=self._hidden))
        self._schemas = StageSchemas(self._pipeline, described)
        self._schemas.check()
        self._lines_in_a_row = self._schemas.usual_lines(len(self._pipeline.lists))
        self._checker = RowChecker(self._pipeline)
        self._reader.spec = self._reruns.spec = self._row_spec()

    def _use(self, definition: Definition) -> None:
        self._pipeline = Pipeline(definition)
        self._stage_reruns = {}
        for node in self._pipeline.nodes.values():
            with about(node.stage):
                self._stage_reruns[node.name] = reruns_of(self._pipeline, node, self._jobs)

    async def _specs_of(self, name: str) -> Specs:
        connection, queue, job = self._connection, self._load.queue, self._jobs.get(name)
        fleet = await specs_for(connection, job or name, queue, settle=bool(self._before))
        if not job:
            workers = await connection.store.fleet.workers()
            known = {*self._jobs, *(each for worker in workers for each in worker.jobs)}
            if queue.startswith(PRIVATE_QUEUE) or (workers and name not in known):
                raise InvalidInput(f"There is no job '{name}'. The jobs are: {job_names(known)}.")
        return Specs(
            fleet=tuple(fleet),
            own=job and job.spec(connection.settings),
            recheck=self._options.recheck,
            funds=funds_of(self._stored, self._options),
        )

    async def _draft_schema_of(self, name: str) -> DraftSchema:
        if name in self._jobs:
            return self._jobs[name].draft_schema()
        described = await self._connection.store.fleet.draft_schema(name)
        return DraftSchema.model_validate_json(described or "{}")

    def _check_fields(self, stage: Stage) -> None:
        job = self._jobs.get(stage.job)
        given = [*stage.fields, *stage.input]
        if stage.prompt is not None:
            given.append("prompt")
        if job and (ignored := ignored_fields(job.input_type, given)):
            raise InvalidInput(f"The input of the job '{stage.job}' has no field '{ignored[0]}'.")

    def _row_spec(self) -> JobSpec:
        """Which cells a row reads. One without a key is known by those that its first stages read."""
        reads: set[str] = set()
        first: set[str] = set()
        not_text: set[str] = set()
        for node in self._pipeline.nodes.values():
            own = {loose_name(source_column(name)) for name in node.named}
            if not node.is_built_in:
                if node.reads is None:
                    return ROW_SPEC.model_copy(update={"not_text": ()})
                own |= {*node.reads}
                not_text |= {*(self._stage_reruns[node.name].spec.not_text or ())}
            reads |= own
            if not node.needs:
                first |= own
        later = {*CHECK_FIELDS, *reads} - first
        fields = {"reads": (*reads, *later), "check_fields": (*later,), "not_text": (*not_text,)}
        return ROW_SPEC.model_copy(update=fields)

    def _read(self, item: Any) -> ReadRow:
        if self._source.all_text != self._pipeline.definition.all_text:
            self._use(self._pipeline.definition.model_copy(update={"all_text": True}))
        return super()._read(self._checker.checked(item if isinstance(item, Row) else Row(item)))

    def _check_input(self) -> None:
        super()._check_input()
        self._checker.finish()
        if self._pipeline.lists:
            item = item_column(self._source.columns)
            self._source.columns = self._source.columns | {item: item}

    async def _pass_on(self, rows: Sequence[ReadRow]) -> None:
        good = [row for row in rows if not (row.error or row.leaves)]
        previews = await self._previews_of(good)
        ends = await self._go_through([*previews.values()])
        with_news = {}
        for row in good:
            news = self._news(previews[row.id], ends[row.id], row)
            with_news[row.id] = row._replace(earlier_work=None, stages=news)
        await super()._pass_on([with_news.get(row.id, row) for row in rows])

    async def _previews_of(self, rows: Sequence[ReadRow]) -> dict[str, Preview]:
        sessions = self._connection.store.sessions
        found = await sessions.read_many([row.id for row in rows if self._before])
        stored = {each.id: each for each in readable(found)}
        previews = {}
        for row in rows:
            record, cells = stored.get(row.id), json.loads(row.input.json)
            earlier = {"": row.earlier_work} if row.earlier_work else {}
            if record:
                earlier = json.loads(record.stored.fields.get("earlier_work", "{}"))
            own = PipelineRow(row.id, row.key, cells, row.position, row.origin, self._load.trusted)
            previews[row.id] = Preview(replace(own, earlier_work=earlier), record)
        await self._find_earlier_work([*previews.values()])
        if self._has_news and not self._options.fresh:
            await self._find_later_decisions([*previews.values()])
        return previews

    async def _find_later_decisions(self, previews: Sequence[Preview]) -> None:
        """A person may have decided on a stage's copy in another batch."""
        store, owners = self._connection.store, {}
        for each in previews:
            if each.stored and each.stored.stages:
                for label, stage in each.stored.stages.stages.items():
                    owners[stage.session_id] = (each.row, label)
        async for part in store.sessions.in_parts([*owners], previous=False):
            found = await store.sql.read(copies, [record.work_id for record in part])
            latest = {copy.work_id: copy for copy in found}
            for record in part:
                copy = latest.get(record.work_id)
                if copy and copy.decided > record.decided:
                    row, label = owners[record.id]
                    row.earlier_work = {**row.earlier_work, label: copy.id}

    @property
    def _jobs_of_drafts(self) -> list[str]:
        return [each.job for each in self._stages]

    async def _find_earlier_work(self, previews: Sequence[Preview]) -> None:
        """A first stage may have been paid for as a batch of its own, before there was a pipeline."""
        new = [each for each in previews if not (each.stored or each.row.earlier_work)]
        if not self._options.fresh:
            await self._find_first_stages(new)

    async def _find_first_stages(self, previews: Sequence[Preview]) -> list[ReadRow]:
        """Gives the first stages of these rows, with their hashes."""
        store, ids, stages = self._connection.store, self._placer.ids, []
        due = defaultdict(list)
        for row in (each.row for each in previews):
            for visit in self._walk(row).due:
                if visit.node.is_first:
                    due[visit.node].append((row, as_row(row, visit)._replace(earlier_work=None)))
        for node, pairs in due.items():
            file = node.stage.job_file or self._load.job_file
            load = replace(self._load, job=node.stage.job, job_file=file)
            reruns = self._stage_reruns[node.name]
            found = [with_hashes(stage, load, reruns, ids, node.name) for _, stage in pairs]
            if not self._options.fresh:
                found = await with_earlier_work(
                    store, found, load, reruns, ids, has_news=False, stage=node.name
                )
            for (row, _), stage in zip(pairs, found, strict=True):
                if stage.earlier_work:
                    row.earlier_work = {**row.earlier_work, node.name: stage.earlier_work}
            stages += found
        return stages

    def _walk(self, row: PipelineRow) -> Walk:
        return Walk(self._pipeline, row, self._connection.settings.max_bytes)

    async def _go_through(self, previews: Sequence[Preview]) -> dict[str, Walk]:
        """Plan one stage after another, as far as the outputs are known. Gives each row's last walk."""
        store, ends = self._connection.store, {}
        while previews:
            due = defaultdict(list)
            for each in previews:
                ends[each.row.id] = walk = self._walk(each.row)
                for visit in walk.due:
                    due[visit.node].append((each, as_row(each.row, visit)))
            previews = [each for each in previews if ends[each.row.id].due]
            for node, pairs in due.items():
                rows, reruns = [row for _, row in pairs], self._stage_reruns[node.name]
                planned = await plan(store, reruns, rows, existed=bool(self._before))
                for (preview, _), stage in zip(pairs, planned, strict=True):
                    self._note(preview, node, stage)
        return ends

    def _note(self, preview: Preview, node: Node, planned: Planned) -> None:
        row, stored, record, revision, *_ = planned
        planned.count_in(self._forecasts[node.name])
        update = revision and revision.update
        preview.has_new |= stored is None or stored.retired
        preview.is_changed |= bool(stored and (isinstance(update, Change) or not record))
        preview.is_due |= bool(update or planned.is_a_copy)
        if planned.is_a_copy and record:
            preview.found_in = record.batch
        preview.row.seen[row.id] = _expected(planned, node)._replace(
            fingerprint=row.input.fingerprint
        )

    def _news(self, preview: Preview, walk: Walk, row: ReadRow) -> StageNews:
        stored = preview.stored
        self._count_to_come(walk, is_changed=preview.is_changed)
        for line in walk.lines:
            self._lines[line.status] += self._lines_behind(line)
        if walk.stages.decisive.status is Status.WAITING:
            self._rows_to_run += 1
        if preview.found_in:
            self._found[preview.found_in] += 1
        earlier = json.dumps(preview.row.earlier_work) if preview.row.earlier_work else ""
        if stored is None:
            return StageNews(None, False, earlier, preview.hashes)
        is_the_same = stored.fingerprint == row.input.fingerprint
        has_others = bool({*stored.stage_ids} - walk.visits.keys())
        is_at_rest = stored.status.final or stored.status is Status.PAUSED
        has_more = preview.has_new and not (is_the_same and self._has_the_same_stages)
        is_changed = preview.is_changed or has_others or has_more
        is_settled = (
            is_at_rest
            and not (is_changed or preview.is_due or preview.has_new or stored.retired)
            and is_the_same
            and walk.stages == stored.stages
            and walk.stages.decisive.status is stored.status
        )
        return StageNews(
            stored.version if is_settled else None, is_changed, earlier, preview.hashes
        )

    @property
    def _has_the_same_stages(self) -> bool:
        stored = self._stored.get("pipeline")
        return bool(stored and stored_pipeline(stored).definition.stages == self._stages)

    def _lines_behind(self, line: Line) -> int:
        """How many lines it is likely to become, if it has yet to get its items."""
        if line.status is not Status.WAITING:
            return 1
        return self._lines_in_a_row // self._schemas.usual_lines(line.path.count("/"))

    def _towards_a_target(self) -> tuple[int, int]:
        return self._lines[Status.PASSED], self._lines[Status.WAITING]

    def _count_to_come(self, walk: Walk, *, is_changed: bool) -> None:
        """Stages whose input has yet to be written count in full, since it will most likely be new."""
        for node, depth in walk.to_come:
            prompt = (node.stage.prompt or "") + _USUAL_TEXT * len(node.needs)
            guess = {**node.stage.fields, "prompt": prompt} if node.stage.job == "generate" else {}
            revision = RowUpdate("redone", Change(Queue())) if is_changed else None
            times = self._schemas.usual_lines(node.depth) // self._schemas.usual_lines(depth)
            for _ in range(times):
                self._forecasts[node.name].add(NewInput(json.dumps(guess), ""), "", None, revision)

    async def _by_stage(self) -> dict[str, Submitted]:
        submitted = {}
        for node in self._pipeline.nodes.values():
            forecast, reruns = self._forecasts[node.name], self._stage_reruns[node.name]
            notes = reruns.notes if forecast.has_run_before else []
            cost = await self._unpriced_cost(forecast, reruns)
            submitted[node.name] = forecast.submitted(cost, notes=notes)
        return submitted

    @property
    def _shows_examples(self) -> bool:
        return any(each.policy.shows_examples for each in self._stage_reruns.values())

    async def _of_a_pipeline(self) -> Mapping[str, Argument]:
        tokens, cost = _total((await self._by_stage()).values())
        rows = max(1, self._rows_to_run)
        nodes = self._pipeline.nodes.values()
        shares = {name: each.unchanged for name, each in self._forecasts.items()}
        return {
            "pipeline": self._pipeline.definition.model_dump_json(exclude_defaults=True),
            "stages": json.dumps([[e.name, e.stage.job, e.depth > 0] for e in nodes]),
            "row_tokens": round((tokens or 0) / rows * _FIRST_MARGIN),
            "row_cost": round((cost or 0) * NANO / rows * _FIRST_MARGIN),
            "row_lines": self._lines_in_a_row,
            "faded": {name: str(share) for name, share in shares.items() if share < 1},
        }

    async def _submitted(self) -> Submitted:
        self._forecast.has_run_before = False  # its note would be about the rows' own job
        self._forecast.found = self._found
        whole, stages = await super()._submitted(), await self._by_stage()
        tokens, cost = _total(stages.values())
        notes = dict.fromkeys(note for each in (whole, *stages.values()) for note in each.notes)
        update = {"stages": stages, "tokens": tokens, "cost": cost, "notes": [*notes]}
        return whole.model_copy(update=update)


def _expected(planned: Planned, node: Node) -> Seen:
    """How a stage's session will stand once a worker has written what is planned, and before it runs."""
    record, revision = planned.record, planned.revision
    if record is None or revision is None or has_work_left(record, revision):
        at_work = StageResult(stage=node.name, session_id=planned.row.id, status=Status.WAITING)
        return Seen(at_work, None, None, "")
    change = revision.update
    if not isinstance(change, Change):
        return Seen.of(record, node.name)
    snapshot = record.stored if revision.snapshot is None else revision.snapshot
    fields = {**snapshot.fields, "status": change.to.status.value, "reason": str(change.to.reason)}
    if change.best:
        fields["best"] = change.best
    return Seen.of(Record.of(record.id, record.now, snapshot._replace(fields=fields)), node.name)


def _total(stages: Collection[Submitted]) -> tuple[int | None, float | None]:
    """The tokens and the cost of all stages. Each is None if it is for one of them."""
    tokens = [each.tokens for each in stages if each.tokens is not None]
    costs = [each.cost for each in stages if each.cost is not None]
    return (
        sum(tokens) if len(tokens) == len(stages) else None,
        round(sum(costs), 6) if len(costs) == len(stages) else None,
    )
