"""A comparison's submit: a pipeline's, on a sample that is always the same, and with the gold kept out."""

from __future__ import annotations

import asyncio
import heapq
import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from redraft.batches.loading import Loader
from redraft.batches.options import BatchOptions
from redraft.batches.rows import ReadRow, Where
from redraft.compare.candidates import Setup
from redraft.core.errors import InvalidInput
from redraft.core.ids import digest
from redraft.core.policy import check_overrides
from redraft.core.text import is_empty, loose_name, source_column
from redraft.files.rows import Row, Table
from redraft.jobs.inputs import required_fields
from redraft.jobs.requests import AnyJob
from redraft.pipelines import loading
from redraft.pipelines.definition import Definition, Node
from redraft.pipelines.loading import PipelineLoader, Preview
from redraft.reruns.submit import Reruns
from redraft.storage.connection import Connection
from redraft.storage.redis.scripts import Argument

_UNATTENDED = {"review_below": None, "auto_retry": True}
"""Nobody is asked to review a candidate's drafts."""


def loader_for(connection: Connection, job: AnyJob, rows: Any, options: BatchOptions) -> Loader:
    """What takes the rows of any submit."""
    if isinstance(rows, Table) and rows.comparison:
        return ComparisonLoader(connection, rows, options)
    return loading.loader_for(connection, job, rows, options)


class ComparisonLoader(PipelineLoader):
    """Each candidate's rows get the hashes that a batch of their own would, so either finds the other's work."""

    def __init__(self, connection: Connection, table: Table, options: BatchOptions) -> None:
        if options.target or options.append:
            raise InvalidInput("A comparison takes no target and no append. Give it a sample.")
        self._setup: Setup = table.comparison
        self._hidden = self._setup.gold and loose_name(self._setup.gold)
        self._size_of_sample, self._policy = options.sample, check_overrides(options.policy)
        self._picked_positions: set[int] | None = None
        self._position, self._has_gold = -1, False
        # A candidate that never passes is a finding, and no reason to stop.
        own = {"sample": None, "allow_shrink": True, "breaker": False}
        own_policy = {"policy": self._policy | _UNATTENDED}
        super().__init__(connection, table, options.model_copy(update=own | own_policy))

    async def begin(self) -> None:
        """Also refuse what would make it unfair, and pick the sample."""
        await super().begin()
        for node, candidate in zip(
            self._pipeline.nodes.values(), self._setup.candidates, strict=True
        ):
            if self._needs_the_gold(node):
                raise InvalidInput(
                    f"{candidate.label} uses the column '{self._setup.gold}', which has the known "
                    "answers. They must not reach a model or a check."
                )
        self._check_judges()
        if self._size_of_sample:
            self._picked_positions = await asyncio.to_thread(self._sample, self._size_of_sample)

    def take(self, item: Any) -> bool:
        """Add a row, if it is in the sample."""
        self._position += 1
        if self._hidden and not self._has_gold:
            self._has_gold = gold_in(item.input, self._hidden) is not None
        if self._picked_positions is not None and self._position not in self._picked_positions:
            return False
        return super().take(item)

    def _sample(self, size: int) -> set[int]:
        """The rows with the lowest hashes. So a rerun picks the same, and a larger sample has a smaller one."""
        where = Where(self._options.where) if self._options.where else None
        hashed = (
            (self._hash_of(row), position)
            for position, row in enumerate(self._source)
            if not row.error and (where is None or where.picks(row))
        )
        return {position for _, position in heapq.nsmallest(size, hashed)}

    def _hash_of(self, row: Row) -> str:
        """Of its key or else its cells, so that a corrected answer leaves it in the sample."""
        cells = row.input.items() if isinstance(row.input, dict) else [("", row.input)]
        named = {loose_name(str(name)): str(cell) for name, cell in cells}
        named.pop(self._hidden or "", None)
        key = named.get(loose_name(self._options.key or ""))
        return digest(key or json.dumps(named, sort_keys=True), 8)

    def _use(self, definition: Definition) -> None:
        super()._use(definition)
        for stage in self._source.stages:  # a batch of its own has run under the job's own policy
            job, policy = self._jobs.get(stage.job, stage.job), stage.under(self._policy).policy
            as_given = Reruns(job, definition.specs[stage.job], policy)
            self._stage_reruns[stage.name].stamps |= as_given.stamps

    def _needs_the_gold(self, node: Node) -> bool:
        needed = {source_column(name) for name in node.named}
        if job := self._jobs.get(node.stage.job):
            needed |= required_fields(job.input_type) - ({"prompt"} if node.stage.prompt else set())
        return self._hidden in {*map(loose_name, needed)}

    def _check_judges(self) -> None:
        judges = set()
        for node in self._pipeline.nodes.values():
            reruns, job = self._stage_reruns[node.name], self._jobs.get(node.stage.job)
            if _has_a_judge(node.stage.fields) or (job and job.has_a_judge):
                judges.add(reruns.spec.judge_under(reruns.policy))
        if len(judges) > 1:
            raise InvalidInput(
                "Each model would judge its own drafts, so the scores would not compare. "
                "Name one judge, with --judge-model or REDRAFT_JUDGE_MODEL."
            )

    def _check_input(self) -> None:
        if self._hidden and not self._has_gold:
            columns = ", ".join(self._source.columns.values())[:300]
            raise InvalidInput(
                f"No row has a known answer in the column '{self._setup.gold}'. The columns are: {columns}."
            )
        super()._check_input()

    async def _pass_on(self, rows: Sequence[ReadRow]) -> None:
        """Work is shared stage by stage, since another comparison of the row has other candidates."""
        await super()._pass_on([row._replace(hashes=(), earlier_work=None) for row in rows])

    async def _find_earlier_work(self, previews: Sequence[Preview]) -> None:
        hashes: defaultdict[int, list[tuple[int, str]]] = defaultdict(list)
        for stage in await self._find_first_stages(previews):
            hashes[stage.position] += [(each, stage.id) for each in stage.hashes]
        for each in previews:
            each.hashes = hashes[each.row.position]

    async def _of_a_pipeline(self) -> Mapping[str, Argument]:
        return {**await super()._of_a_pipeline(), "comparison": self._setup.model_dump_json()}


def gold_in(cells: Any, column: str) -> Any:
    """A row's known answer, or None if it has none."""
    for name, cell in cells.items() if isinstance(cells, dict) else ():
        if loose_name(str(name)) == loose_name(column) and not is_empty(cell):
            return cell
    return None


def _has_a_judge(checks: Mapping[str, Any]) -> bool:
    inner = checks.get("fields") or {}
    has_own = checks.get("rubric") or checks.get("requirements")
    return bool(has_own) or any(_has_a_judge(dict(each)) for each in inner.values())
