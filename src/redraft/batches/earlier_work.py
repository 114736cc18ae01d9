"""Finds work that has been paid for under another batch's name, as after a file was renamed.

Each row has two hashes. One is of all its cells. The other is of what its drafts are made from, with
its key and its job. Each is numbered among the rows that share it, so a row that is repeated on
purpose never gets the draft of its twin.
"""

from __future__ import annotations

import filecmp
import json
import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import lru_cache

from redraft.batches import queries
from redraft.batches.queries import Match
from redraft.batches.row_ids import RowIds
from redraft.batches.rows import ReadRow
from redraft.batches.store import BatchStore, Load
from redraft.core.job_spec import content_hash, hash_number, plain_number
from redraft.core.policy import Policy
from redraft.core.stages import CANDIDATE
from redraft.core.status import Status
from redraft.reruns.submit import Reruns
from redraft.storage.store import Store


def with_hashes(row: ReadRow, load: Load, reruns: Reruns, ids: RowIds, stage: str = "") -> ReadRow:
    """The row with its hashes, unless it is a bad one. Each `stage` numbers its twins apart."""
    if row.error:
        return row
    input = json.loads(row.input.json)
    job_file = os.path.basename(load.job_file or "")  # its folder may be moved
    source = hash_number(load.job, job_file, reruns.spec.source_of(input), plain_number(row.key))
    content = content_hash(load.job, input)
    if row.key:  # no other row has it
        return row._replace(hashes=(content + 1, source + 1))
    content += ids.count(f"{stage} {content}" if stage else content)
    source += ids.count(f"{stage} {source}" if stage else source)
    return row._replace(hashes=(content, source))


async def with_earlier_work(
    store: Store,
    rows: Sequence[ReadRow],
    load: Load,
    reruns: Reruns,
    ids: RowIds,
    *,
    has_news: bool,
    stage: str = "",
) -> list[ReadRow]:
    """The rows, each with the stored row whose work it should take over, if there is one.

    A row that the batch has already takes over only a later decision or a comparison's work. It is
    looked for only if another batch `has_news` of that kind.
    """
    there = await store.sql.read(queries.decided, [row.id for row in rows])
    sought = {row.id for row in rows if row.hashes and (has_news or row.id not in there)}
    hashes = [each for row in rows if row.id in sought for each in row.hashes]
    matches = await store.sql.read(queries.matches, hashes) if hashes else []
    batches = {id: await store.of(BatchStore).fields(id) for id in {m.batch for m in matches}}
    shared = {id for id, fields in batches.items() if _may_share(load, id, fields)}
    by_hash = defaultdict(list)
    for match in matches:
        if match.batch in shared:
            by_hash[match.hash].append(match)

    def is_current(match: Match) -> bool:
        return match.stamp in reruns.stamps or "migrated" in batches[match.batch]

    def is_compared(match: Match) -> bool:
        return "comparison" in batches[match.batch]

    def candidates(row: ReadRow) -> list[Match]:
        content, source = row.hashes
        # The same cells under another model or policy may well be another job's.
        same_cells = [match for match in by_hash[content] if is_current(match)]
        same_source = [match for match in by_hash[source] if match.stamp]
        if same_cells and not row.key:  # rather than its twin's
            own = {match.id for match in by_hash[content]}
            same_source = [match for match in same_source if match.id in own]
        found = [match for match in (*same_cells, *same_source) if not ids.has_given(match.id)]
        if stage.startswith(CANDIDATE):
            # A decision keeps a row under any model and checks, so it must have been made with these.
            found = [m for m in found if not m.reviewed or m in same_cells]
        else:
            found = [m for m in found if not (m.reviewed and is_compared(m))]
        if row.id in there:
            decided = [m for m in found if m.has_a_decision and m.decided > there[row.id]]
            decided = [m for m in decided if m.stamp in reruns.stamps]
            found = decided or [m for m in found if is_compared(m) and m.batch != load.id]

        def merit(match: Match) -> tuple[object, ...]:
            is_decided = match.reviewed or match.has_a_decision
            fits = is_decided or _first_model(match.policy) in (None, reruns.model)
            counts = is_decided or is_current(match)
            recency = not is_compared(match), match.decided
            has_passed = match.status == Status.PASSED
            return fits, counts, recency, is_current(match), match in same_cells, has_passed

        return sorted(found, key=merit, reverse=True)

    def found_for(row: ReadRow) -> ReadRow:
        for match in candidates(row):
            if ids.count(f"{stage}work of {match.id}") == 1:
                return row._replace(earlier_work=match.id)
        return row

    return [found_for(row) if row.id in sought else row for row in rows]


@lru_cache(256)
def _first_model(policy: str | None) -> str | None:
    """None if a stored policy names no model."""
    with suppress(ValueError):
        return Policy.model_validate_json(policy or "{}").model(1)
    return None


def _may_share(load: Load, id: str, batch: Mapping[str, str]) -> bool:
    """Not with another tenant's batch, or another job file's.

    A job file that has gone, or a copy in another project, is the same job.
    """
    if id == load.id:
        return not load.adds_only
    if batch.get("tenant") != load.tenant:
        return False
    if "migrated" in batch:  # earlier releases kept the results of all job files in one batch
        return True
    own, other = load.job_file, batch.get("job_file")
    if not (own and other) or own == other or not os.path.isfile(other):
        return True
    return batch.get("source") != load.source and filecmp.cmp(own, other, shallow=False)
