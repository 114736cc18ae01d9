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

from redraft.batches import queries
from redraft.batches.queries import Match
from redraft.batches.row_ids import RowIds
from redraft.batches.rows import ReadRow
from redraft.batches.store import BatchStore, Load
from redraft.core.job_spec import content_hash, hash_number, plain_number
from redraft.core.status import Status
from redraft.reruns.submit import Reruns
from redraft.storage.store import Store


def with_hashes(row: ReadRow, load: Load, reruns: Reruns, ids: RowIds) -> ReadRow:
    """The row with its hashes, unless it is a bad one."""
    if row.error:
        return row
    input = json.loads(row.input.json)
    job_file = os.path.basename(load.job_file or "")  # its folder may be moved
    source = hash_number(load.job, job_file, reruns.spec.source_of(input), plain_number(row.key))
    content = content_hash(load.job, input)
    if row.key:  # no other row has it
        return row._replace(hashes=(content + 1, source + 1))
    return row._replace(hashes=(content + ids.count(content), source + ids.count(source)))


async def with_earlier_work(
    store: Store, rows: Sequence[ReadRow], load: Load, reruns: Reruns, ids: RowIds
) -> list[ReadRow]:
    """The rows, and for each new one the stored row whose work it can start from, if there is one."""
    there = await store.sql.read(queries.stored_among, [row.id for row in rows])
    hashes = [each for row in rows if row.id not in there for each in row.hashes]
    by_hash = defaultdict(list)
    matches = await store.sql.read(queries.matches, hashes) if hashes else []
    batches = {match.batch for match in matches}
    shared = {id for id in batches if _may_share(load, id, await store.of(BatchStore).fields(id))}
    for match in matches:
        if match.batch in shared:
            by_hash[match.hash].append(match)

    def merit(match: Match, is_same_content: bool) -> tuple[object, ...]:
        is_current = match.stamp in reruns.stamps
        has_passed = match.status == Status.PASSED
        return match.reviewed, is_current, is_same_content, has_passed, str(match.updated_at)

    def found_for(row: ReadRow) -> ReadRow:
        content, source = row.hashes
        # The same cells under another model or policy may well be another job's.
        ranked = [(merit(m, True), m) for m in by_hash[content] if m.stamp in reruns.stamps]
        ranked += [(merit(m, False), m) for m in by_hash[source] if m.stamp]
        if not row.key and any(each[0][2] for each in ranked):  # rather than its twin's
            same = {match.id for match in by_hash[content]}
            ranked = [each for each in ranked if each[1].id in same]
        for _, match in sorted(ranked, key=lambda each: each[0], reverse=True):
            if ids.count(f"work of {match.id}") == 1:
                return row._replace(earlier_work=match.id)
        return row

    return [found_for(row) if row.hashes and row.id not in there else row for row in rows]


def _may_share(load: Load, id: str, batch: Mapping[str, str]) -> bool:
    """Not with another job file's batch. One that has gone, or a copy in another project, is the same job."""
    if id == load.id:
        return not load.adds_only
    own, other = load.job_file, batch.get("job_file")
    if not (own and other) or own == other or not os.path.isfile(other):
        return True
    return batch.get("source") != load.source and filecmp.cmp(own, other, shallow=False)
