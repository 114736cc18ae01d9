"""Works out what a submit does to each row that is there already, by the rules in reruns/rules.py."""

from __future__ import annotations

import asyncio
import json
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any, NoReturn

from redraft.checks.spec import BUILT_IN_FIELDS
from redraft.core.change import NewInput
from redraft.core.errors import Conflict
from redraft.core.fleet import PRIVATE_QUEUE
from redraft.core.job_spec import JobSpec
from redraft.core.policy import Policy
from redraft.core.progress import Funds
from redraft.core.record import Record
from redraft.core.result import has_text
from redraft.core.status import Status
from redraft.core.validation import Frozen
from redraft.jobs.requests import AnyJob, name_of
from redraft.llm.images import hash_of
from redraft.reruns.comparison import Difference, Wanted, compare
from redraft.reruns.rules import RowUpdate, revise
from redraft.storage.connection import Connection
from redraft.storage.redis.fleet import JobWorker
from redraft.unique.api import is_held_unique

UNREADABLE = (Conflict, ValueError, KeyError, IndexError)
"""What a damaged row raises when it is compared with its input. Such a row starts afresh."""
_IMAGES_AT_ONCE = 32
_KEPT = RowUpdate("kept")
_NOT_PLAIN = ("pictures", "plan", "rescore", "has_previous")
_POLL_SECONDS = 0.1


class _NeedsWorker(Exception):
    """A scorer that is not free, or a completion rule, has to run."""


class Specs(Frozen):
    """The job specs that a submit holds its rows to, with what else decides about them."""

    fleet: tuple[JobSpec, ...]
    own: JobSpec | None
    """That of the job at hand."""
    recheck: bool
    funds: Funds


class Reruns:
    """One submit's view of its job: the job specs, and the job's own code if that is at hand."""

    def __init__(self, job: AnyJob, given: Specs, overrides: Mapping[str, Any]) -> None:
        specs, own, recheck, funds = given.fleet, given.own, given.recheck, given.funds
        self._job, self._own, self._specs = job, own, specs
        self._recheck = recheck
        self._makes_checks = not isinstance(job, str) and job.makes_checks
        self._kept_kinds: set[tuple[str | None, ...]] = set()
        self.spec = next(iter(specs), own) or JobSpec(
            version="1", policy=Policy(), **BUILT_IN_FIELDS.get(name_of(job), {})
        )
        """One that says which fields the job reads, also when no worker has described the job."""
        self._wanted = [
            Wanted(each, overrides, recheck, funds, inputs_only=not specs)
            for each in specs or [self.spec]
        ]
        self.stamps = {each.stamp for each in self._wanted}
        self.policy = self._wanted[0].policy
        self.model = self._wanted[0].made.model(1)
        """The model of a first attempt. A policy that does not fit the job's has raised by now."""

    @property
    def notes(self) -> list[str]:
        """What a submitter should know, if the rows cannot be held to one job spec."""
        if not self._specs:
            return ["No worker has described this job yet, so only the rows' inputs were compared."]
        if len(self._wanted) > 1:
            return [
                "The workers do not all run the same version, model, policy or checks. A row that "
                "agrees with any of them is kept, so submit again once the deploy is over."
            ]
        return []

    def is_by_other_code(self, record: Record) -> bool:
        """Whether a row's drafts were written before the job's generator was edited."""
        written_by = record.made and record.made.generator_code
        present = {each.generator_code for each in self._specs} - {None}
        return bool(written_by and present and written_by not in present)

    def source_to_look_for(self, record: Record, row: NewInput) -> dict[str, str | None]:
        """A row's id and its new source, if a change touches it, so that a previous result may do."""
        closest = self._closest(record, row)
        if not any(closest.distance):
            return {}
        return {record.id: closest.wanted.spec.source_of(json.loads(row.json))}

    def work_for(self, record: Record, row: NewInput) -> Record | None:
        """The present or a previous result of a row, if it is paid for and would be kept for this input."""
        closest = self._closest(record, row)
        base = closest.base
        if closest.needs_drafts or not (base.attempt_count or base.best_json or base.unscored_json):
            return None
        if base is record:
            return record.model_copy(update={"earlier": ()})
        names = record.stored.fields.keys() & {"job", "batch", "stage", "version", "created"}
        own = {name: record.stored.fields[name] for name in names}
        return Record.of(
            record.id, record.now, base.stored._replace(fields={**own, **base.stored.fields})
        )

    def keeps_drafts(self, record: Record, row: NewInput) -> bool:
        """Whether a stored row has drafts, and would not be generated again for this input."""
        return has_text(record) and not self._closest(record, row).needs_drafts

    def _closest(self, record: Record, row: NewInput) -> Difference:
        return min(
            (compare(record, row, each) for each in self._wanted),
            key=lambda each: (each.distance, each.base.stamp != each.wanted.stamp),
        )

    async def revision(self, record: Record, row: NewInput, *, joins: bool) -> RowUpdate:
        """What to write to a stored row, which `joins` the batch if it was retired or is a copy."""
        kind = None if joins else self._kind_of(record, row)
        if kind in self._kept_kinds:
            return _KEPT
        closest = self._closest(record, row)
        revision = await self._revision(record, row, closest)
        if kind and revision == _KEPT:
            self._kept_kinds.add(kind)
        is_new = joins or record.status is not Status.PASSED or revision.snapshot is not None
        if is_new and revision.status_of(record) is Status.PASSED and is_held_unique(closest.base):
            return revise(record, row, closest._replace(checks=True))  # by a worker
        return revision

    def _kind_of(self, record: Record, row: NewInput) -> tuple[str | None, ...] | None:
        """For a plainly passed row with the same input, all else that its revision depends on.

        Most rows of a rerun are of a few such kinds, so each kind is worked out once.
        """
        fields = record.stored.fields
        if fields["status"] != Status.PASSED or record.fingerprint != row.fingerprint:
            return None
        if record.progress.interactions or not fields.keys().isdisjoint(_NOT_PLAIN):
            return None
        if record.made is None or self._makes_checks:
            return None
        return tuple(map(fields.get, ("made", "policy", "overrides", "stamp", "attempts")))

    async def _revision(self, record: Record, row: NewInput, closest: Difference) -> RowUpdate:
        """Free checks run here, if the job is at hand."""
        job, base = self._job, closest.base
        is_same_job = self._own and self._own.checks == closest.wanted.spec.checks
        has_drafts_to_check = base.policy and not (closest.needs_drafts or base.rescore)
        if isinstance(job, str) or not (is_same_job and has_drafts_to_check):
            return revise(record, row, closest)
        # No hash vouches for these, so the checks are made for each row and compared.
        unsure = self._makes_checks or (base.made is None and job.name not in BUILT_IN_FIELDS)
        if closest.checks or unsure:
            return await self._with_free_checks(record, row, closest)
        return revise(record, row, closest)

    async def _with_free_checks(
        self, record: Record, row: NewInput, closest: Difference
    ) -> RowUpdate:
        from redraft.reruns.rescoring import Rescorer  # a producer with no job code needs none

        job, base = self._job, closest.base
        assert not isinstance(job, str)
        given = base.input if base.fingerprint == row.fingerprint else json.loads(row.json)
        try:
            input = job.typed_input(given, row=True)
            rescorer = Rescorer(job, base, input, closest.judge, everything=self._recheck)
            closest = closest._replace(checks=closest.checks or rescorer.has_other_rules)
            if job.completion_rule and closest.checks:
                raise _NeedsWorker
            scores = await rescorer.scores(_refuse, _refuse) if closest.checks else None
        except Exception:  # the worker runs what is not free, and reports what is wrong with a row
            return revise(record, row, closest)
        return revise(record, row, closest, scores, rescorer.rules)


async def present_images(records: Iterable[Record]) -> dict[str, str]:
    """The hash that each of these rows' images has now. One that cannot be read is left out."""
    opened: dict[str, str] = {}
    for record in records:
        with suppress(ValueError, TypeError):  # a damaged row starts afresh
            for snapshot in (record, *record.earlier):
                opened |= snapshot.images
    names, found = [*opened], dict[str, str]()
    for start in range(0, len(names), _IMAGES_AT_ONCE):
        some = names[start : start + _IMAGES_AT_ONCE]
        hashes = await asyncio.gather(*map(hash_of, some))
        found |= {name: hash for name, hash in zip(some, hashes, strict=True) if hash}
    return found


async def _refuse(*arguments: Any) -> NoReturn:
    raise _NeedsWorker


async def specs_for(
    connection: Connection, job: AnyJob, queue: str, *, settle: bool
) -> list[JobSpec]:
    """The job specs that may run a batch: the workers' or, for a local run, that of the job at hand.

    With `settle`, workers that disagree are given a heartbeat's time to show that they are alive.
    """
    name, fleet = name_of(job), connection.store.fleet
    own = None if isinstance(job, str) else job.spec(connection.settings)
    if own and queue.startswith(PRIVATE_QUEUE):
        return [own]
    last, workers = await fleet.specs(name, queue)
    if settle and len({each.spec for each in workers}) > 1:
        workers = await _still_beating(connection, name, queue, workers)
    if workers:
        return [*dict.fromkeys(each.spec for each in workers)]
    return [last] if last else []


async def _still_beating(
    connection: Connection, job: str, queue: str, workers: list[JobWorker]
) -> list[JobWorker]:
    """A dead worker stays listed until its heartbeat expires, so wait for the next one."""
    seen = {each.name: each.alive_until for each in workers}
    deadline = time.monotonic() + max(each.seconds_left for each in workers) / 3 + 0.5
    while True:
        await asyncio.sleep(_POLL_SECONDS)
        _, workers = await connection.store.fleet.specs(job, queue)
        beating = [each for each in workers if each.alive_until != seen.get(each.name)]
        all_are_alive = {each.spec for each in beating} == {each.spec for each in workers}
        if all_are_alive or time.monotonic() > deadline:
            return beating or workers
