"""The part of `AsyncClient` that acts for people: the inbox, answers, decisions and supplied drafts."""

from __future__ import annotations

import asyncio
import json
import os
from collections.abc import AsyncIterator, Collection
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from redraft.batches.models import batch_id
from redraft.core import client_actions
from redraft.core.change import Change, Finish
from redraft.core.errors import BrokenChecks, Conflict, InvalidInput, NotFound
from redraft.core.ids import fingerprint
from redraft.core.record import Record, readable
from redraft.core.result import Page, Result, result_of
from redraft.core.status import Reason, Status
from redraft.core.validation import MAX_TEXT, check_key, check_name, encode
from redraft.jobs.requests import AnyJob, SubmitOptions, check_limit, id_of, name_of, submission
from redraft.review import decisions, queries
from redraft.review.decisions import DecisionRequest
from redraft.review.inbox import InboxCounts, as_in_inbox, best_attempt, waits_for_person
from redraft.storage.connection import Connection
from redraft.storage.sql.sessions import copies
from redraft.telemetry import submit_span
from redraft.unique.api import is_held_unique, remember

if TYPE_CHECKING:
    from redraft.checks.spec import CheckSpec
    from redraft.files.read import SentFile
    from redraft.review.edits import DraftRules
    from redraft.review.sheets import Applied


class AsyncPeople:
    """Each decision takes `seen`, the `revision` of the result that the person looked at.

    If the session has changed since, it raises `Conflict`. Sent twice, it is carried out once.
    Without `seen`, it raises `Conflict` if a resubmit or a rerun has replaced what first waited.
    """

    _connection: Connection

    async def inbox(
        self,
        *,
        job: AnyJob | None = None,
        batch: str | None = None,
        tenant: str | None = None,
        limit: int = 50,
        cursor: str | None = None,
        backwards: bool = False,
    ) -> Page[Result]:
        """A page of the sessions that wait for a person: an audit's rows, and then the worst first.

        With `backwards`, it is the page that ends at the cursor, last row first.
        """
        connection = self._connection
        name = name_of(job) if job else None
        within = batch_id(connection.settings, batch) if batch else None
        owner = None if tenant is None else check_name(tenant, "tenant name")
        after = check_key(cursor, "cursor") if cursor else ""
        which = {"batch_id": within, "tenant": owner, "job": name}
        members = await connection.store.sql.read_fresh(
            queries.waiting, which, after, check_limit(limit) + 1, backwards=backwards
        )
        ids = [id for _, id in members[:limit]]
        onward = None
        if len(members) > limit:
            onward, _ = members[limit if backwards else limit - 1]
        results = map(result_of, await connection.store.sessions.read_many(ids, drafts=True))
        items = [as_in_inbox(each) for each in results if waits_for_person(each)]
        return Page(items=items, cursor=onward)

    async def inbox_counts(self, *, tenant: str | None = None) -> InboxCounts:
        """How many sessions wait for a person: in all, by job and by batch."""
        owner = None if tenant is None else check_name(tenant, "tenant name")
        return await self._connection.store.sql.read_fresh(queries.counts, owner)

    async def answer(
        self,
        id: str,
        question_id: str,
        value: Any,
        *,
        by: str | None = None,
        seen: str | None = None,
    ) -> Result:
        """Answer a session's question and wake it. The same answer twice is harmless."""
        stored = encode(value, "The answer", self._connection.settings.max_bytes)
        return await self._act(
            id,
            decisions.answer,
            question_id,
            stored,
            self._person(by),
            _seen(seen),
            has_text='"' in stored,
        )

    async def approve(
        self,
        id: str,
        *,
        edit: Any = None,
        note: str | None = None,
        by: str | None = None,
        seen: str | None = None,
        attempt: int | None = None,
        overrule: bool | Collection[str] | None = None,
    ) -> Result:
        """Pass a session that waits for review, with its best draft, that of `attempt`, or `edit`.

        An edit that does not fit the job's type raises `InvalidInput`. One that breaks a check which
        the draft had met raises `BrokenChecks`, unless `overrule` is true or names that check; with
        `overrule=False`, so does any broken check. With `seen`, this also corrects a session that
        has ended.
        """
        if isinstance(overrule, str):
            overrule = [overrule]
        request = DecisionRequest(
            "approve", _seen(seen), self._person(by), _text(note), self._draft(edit), attempt
        )
        return await self._decide(id, request, overrule)

    async def retry(
        self,
        id: str,
        *,
        note: str | None = None,
        by: str | None = None,
        seen: str | None = None,
        edit: Any = None,
    ) -> Result:
        """Grant one more attempt to a session that waits for review. `note` is its feedback.

        An unfinished `edit` is kept for later. With `seen`, this also sends back one that has ended.
        Without `auto_retry`, it starts the next attempt of a session that waits for its caller.
        """
        request = DecisionRequest(
            "retry", _seen(seen), self._person(by), _text(note), self._draft(edit)
        )
        return await self._decide(id, request)

    async def reject(
        self,
        id: str,
        *,
        note: str | None = None,
        by: str | None = None,
        seen: str | None = None,
        edit: Any = None,
    ) -> Result:
        """End a session that waits for review as `rejected`. With `seen`, also one that has ended."""
        request = DecisionRequest(
            "reject", _seen(seen), self._person(by), _text(note), self._draft(edit)
        )
        return await self._decide(id, request)

    async def undo(self, id: str, *, seen: str | None = None, by: str | None = None) -> Result:
        """Take back the last decision on a session, unless an attempt or a rerun has followed it."""
        before = await self._connection.store.sessions.read(check_name(id, "session id"))
        result = await self._act(id, decisions.undo, _seen(seen), self._person(by))
        if result.reason is Reason.REVIEW:
            for copy in await self._copies_like(before):
                with suppress(Conflict, NotFound):
                    await self._act(copy.id, decisions.undo, copy.revision, self._person(by))
        return result

    async def draft_schema(self, id: str) -> dict[str, Any]:
        """The JSON Schema that an edit of this session must fit. It is empty if the job has no type."""
        record = await self._connection.store.sessions.read(check_name(id, "session id"))
        return (await self._rules(record.readable())).schema

    async def draft_checks(self, id: str) -> tuple[CheckSpec, ...]:
        """The ready-made checks that this session's drafts are held to."""
        record = await self._connection.store.sessions.read(check_name(id, "session id"))
        return (await self._rules(record.readable())).checks

    async def export_inbox(
        self,
        path: str | os.PathLike[str],
        *,
        job: AnyJob | None = None,
        batch: str | None = None,
        tenant: str | None = None,
    ) -> int:
        """Write all that waits to a .xlsx, .csv or .tsv file for a reviewer. Gives the row count."""
        from redraft.review import sheets

        return await sheets.write(
            self, self._whole_inbox(job=job, batch=batch, tenant=tenant), Path(path)
        )

    async def apply_inbox(
        self,
        path: str | os.PathLike[str] | SentFile,
        *,
        by: str | None = None,
        sheet: str | None = None,
        delimiter: str | None = None,
        encoding: str | None = None,
    ) -> Applied:
        """Carry out the decisions in a file from `export_inbox`, and say what became of each row."""
        from redraft.review import sheets
        from redraft.review.sheet_format import read_sheet

        rows, notes = await asyncio.to_thread(read_sheet, path, sheet, delimiter, encoding)
        applied = await sheets.apply(self, rows, self._person(by))
        return applied.model_copy(update={"notes": notes})

    async def get(self, id: str) -> Result:
        """The session as it is now. Raises `NotFound`."""
        sessions = self._connection.store.sessions
        return result_of(await sessions.read(check_name(id, "session id"), drafts=True))

    def _person(self, by: str | None) -> str | None:
        """The name to record a decision under."""
        return _text(by)

    async def _whole_inbox(self, **which: Any) -> AsyncIterator[Result]:
        cursor = None
        while True:
            page = await self.inbox(**which, limit=200, cursor=cursor)
            for result in page:
                yield result
            cursor = page.cursor
            if cursor is None:
                return

    async def _decide(
        self, id: str, request: DecisionRequest, overrule: bool | Collection[str] | None = None
    ) -> Result:
        """A verdict on a row that waits is also one on its copies that wait alike. A retry is paid for once."""
        before, result = await self._decide_on_one(id, request, overrule)
        if before.reason is Reason.REVIEW and request.action != "retry":
            for copy in await self._copies_like(before):
                with suppress(Conflict, NotFound, InvalidInput):
                    same = replace(request, seen=copy.revision)
                    await self._decide_on_one(copy.id, same, overrule)
        return result

    async def _copies_like(self, record: Record) -> list[Record]:
        """A row's copies in other batches that stand as it does, with the same text and the same scores."""
        store = self._connection.store
        if not record.batch or record.is_candidate:
            return []
        found = await store.sql.read_fresh(copies, [record.work_id])
        others = await store.sessions.read_many([e.id for e in found if e.id != record.id])
        shown = _as_shown(record)
        return [each for each in readable(others) if _as_shown(each) == shown]

    async def _decide_on_one(
        self, id: str, request: DecisionRequest, overrule: bool | Collection[str] | None
    ) -> tuple[Record, Result]:
        """Gives the session as it was, and as it is now."""
        sessions, most = self._connection.store.sessions, self._connection.settings.max_bytes
        while True:
            record = (await sessions.read(check_name(id, "session id"), drafts=True)).readable()
            if record.has_stages:
                id = _stage_to_decide_on(record, request)
                continue
            if decisions.was_carried_out(record, request):
                return record, result_of(record)
            decisions.check_open_to(record, request)
            fitted, broken = request, {}
            if request.action == "approve" and request.edit is not None:
                rules = await self._rules(record, request.attempt)
                edit = rules.fitted(json.loads(request.edit))
                fitted = replace(request, fitted=encode(edit, "The edit", most))
                broken = await rules.broken_by(edit)
                faults = broken if overrule is False else await rules.newly_broken_by(edit)
                if overrule is not True and faults.keys() - {*(overrule or ())}:
                    raise BrokenChecks(broken if overrule else faults)
            change = decisions.carried_out(record, fitted, (*broken,))
            has_text = bool(request.note or request.edit)
            if await sessions.apply_change(record, self._connection.marked(change, has_text)):
                return record, await self._decided(await sessions.read(id, drafts=True))

    async def _decided(self, record: Record) -> Result:
        """Under `unique`, later drafts must differ from a text that a person has passed."""
        result = result_of(record)
        if result.passed and record.batch and (result.decision == "edit" or is_held_unique(record)):
            await remember(self._connection.store, record, (await self._rules(record)).gates)
        return result

    async def _rules(self, record: Record, attempt: int | None = None) -> DraftRules:
        from redraft.review.edits import DraftRules  # a producer need not load the checks

        return await DraftRules.of(self._connection, record, attempt)

    async def _act(self, id: str, rule: Any, *arguments: Any, has_text: bool = False) -> Result:
        def change_for(record: Record) -> Change | None:
            change = rule(record, *arguments)
            return change and self._connection.marked(change, has_text)

        record = await self._connection.apply_change(check_name(id, "session id"), change_for)
        return await self._decided(record)

    def _draft(self, edit: Any) -> str | None:
        if edit is None:
            return None
        return encode(edit, "The edit", self._connection.settings.max_bytes)


def _as_shown(record: Record) -> tuple[object, ...]:
    """What a person goes by when they decide on a row."""
    result = result_of(record)
    best = best_attempt(result)
    return result.status, result.reason, result.decision, result.output, best and best.scores


def _stage_to_decide_on(row: Record, request: DecisionRequest) -> str:
    """A decision on a pipeline's row is meant for its stage that waits, if there is just one."""
    stages = [*row.stages.stages.values()] if row.stages else []
    waiting = [each for each in stages if each.status is Status.PAUSED]
    if len(waiting) == 1 and request.seen is None:
        return waiting[0].session_id
    listed = ", ".join(f"{each.session_id} ({each.stage})" for each in (waiting or stages)[:20])
    raise Conflict(f"Session {row.id} is a pipeline's row. Decide on one of its stages: {listed}")


def _text(text: str | None) -> str | None:
    if text is not None and (not isinstance(text, str) or len(text) > MAX_TEXT):
        raise InvalidInput(f"A note or a name must be text of at most {MAX_TEXT:,} characters.")
    encode(text, "The note or name")
    return text or None


def _seen(seen: str | None) -> str | None:
    """An empty one must not pass for none, or a caller's mistake would turn the guard off."""
    return None if seen is None else check_name(seen, "revision")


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
        await sessions.apply_change(earlier, Change(Finish(*earlier.overdue)))
    new = submission(settings, job, input, options, trusted=connection.trusts_inputs)
    new = replace(new, start=replace(new.start, supplied=stored))
    with submit_span(new.job) as trace:
        created = await sessions.submit(new, trace)
    await connection.submitted(job, new.queue)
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
            created = await sessions.apply_change(
                record, connection.marked(client_actions.supply(record, stored), True)
            )
    return await connection.settled(id, timeout)
