"""The part of `AsyncClient` that acts for people: the inbox, answers and decisions."""

from __future__ import annotations

import asyncio
import json
import os
from collections.abc import AsyncIterator, Collection
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from redraft.client.batches import batch_id
from redraft.client.connection import Connection
from redraft.client.requests import AnyJob, check_limit, name_of
from redraft.errors import BrokenChecks, InvalidInput
from redraft.session import amendments, decisions
from redraft.session.change import Change
from redraft.session.decisions import Request
from redraft.session.inbox import InboxCounts, as_in_inbox
from redraft.session.limits import MAX_TEXT, check_key, check_name, encode
from redraft.session.record import Record
from redraft.session.result import Page, Result, result_of

if TYPE_CHECKING:
    from redraft.client.edits import DraftRules
    from redraft.client.review_sheets import Applied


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
        limit: int = 50,
        cursor: str | None = None,
    ) -> Page[Result]:
        """A page of the sessions that wait for a person: an audit's rows, and then the worst first."""
        connection, name = self._connection, name_of(job) if job else None
        within = batch and batch_id(connection.settings, batch)
        after = cursor and check_key(cursor, "cursor")
        ids, onward = await connection.store.sessions.inbox(name, within, after, check_limit(limit))
        results = map(result_of, await connection.store.sessions.read_many(ids, drafts=True))
        items = [as_in_inbox(each) for each in results if name in (None, each.job)]
        return Page(items=items, cursor=onward)

    async def inbox_counts(self) -> InboxCounts:
        """How many sessions wait for a person: in all, by job and by batch."""
        store = self._connection.store
        return await store.sessions.inbox_counts(await store.fleet.jobs())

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
        return await self._amend(
            id,
            amendments.answer,
            question_id,
            stored,
            _text(by),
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
        request = Request(
            "approve", _seen(seen), _text(by), _text(note), self._draft(edit), attempt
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
        request = Request("retry", _seen(seen), _text(by), _text(note), self._draft(edit))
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
        request = Request("reject", _seen(seen), _text(by), _text(note), self._draft(edit))
        return await self._decide(id, request)

    async def undo(self, id: str, *, seen: str | None = None) -> Result:
        """Take back the last decision on a session, unless an attempt or a rerun has followed it."""
        return await self._amend(id, decisions.undo, _seen(seen))

    async def draft_schema(self, id: str) -> dict[str, Any]:
        """The JSON Schema that an edit of this session must fit. It is empty if the job has no type."""
        record = await self._connection.store.sessions.read(check_name(id, "session id"))
        return (await self._rules(record.readable())).schema

    async def export_inbox(
        self, path: str | os.PathLike[str], *, job: AnyJob | None = None, batch: str | None = None
    ) -> int:
        """Write all that waits to a .xlsx, .csv or .tsv file for a reviewer. Gives the row count."""
        from redraft.client import review_sheets

        return await review_sheets.write(self, self._whole_inbox(job, batch), Path(path))

    async def apply_inbox(
        self,
        path: str | os.PathLike[str],
        *,
        by: str | None = None,
        sheet: str | None = None,
        delimiter: str | None = None,
        encoding: str | None = None,
    ) -> Applied:
        """Carry out the decisions in a file from `export_inbox`, and say what became of each row."""
        from redraft.client import review_sheets
        from redraft.tables.review_sheet import read_sheet

        rows, notes = await asyncio.to_thread(read_sheet, Path(path), sheet, delimiter, encoding)
        applied = await review_sheets.apply(self, rows, _text(by))
        return applied.model_copy(update={"notes": notes})

    async def get(self, id: str) -> Result:
        """The session as it is now. Raises `NotFound`."""
        sessions = self._connection.store.sessions
        return result_of(await sessions.read(check_name(id, "session id"), drafts=True))

    async def _whole_inbox(self, job: AnyJob | None, batch: str | None) -> AsyncIterator[Result]:
        cursor = None
        while True:
            page = await self.inbox(job=job, batch=batch, limit=200, cursor=cursor)
            for result in page:
                yield result
            if (cursor := page.cursor) is None:
                return

    async def _decide(
        self, id: str, request: Request, overrule: bool | Collection[str] | None = None
    ) -> Result:
        sessions, most = self._connection.store.sessions, self._connection.settings.max_bytes
        while True:
            record = (await sessions.read(check_name(id, "session id"), drafts=True)).readable()
            if decisions.was_carried_out(record, request):
                return result_of(record)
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
            if await sessions.amend(record, self._connection.marked(change, has_text)):
                return await self.get(id)

    async def _rules(self, record: Record, attempt: int | None = None) -> DraftRules:
        from redraft.client.edits import DraftRules  # a producer need not load the checks

        return await DraftRules.of(self._connection, record, attempt)

    async def _amend(self, id: str, rule: Any, *arguments: Any, has_text: bool = False) -> Result:
        def change_for(record: Record) -> Change | None:
            change = rule(record, *arguments)
            return change and self._connection.marked(change, has_text)

        return result_of(await self._connection.amend(check_name(id, "session id"), change_for))

    def _draft(self, edit: Any) -> str | None:
        return (
            None if edit is None else encode(edit, "The edit", self._connection.settings.max_bytes)
        )


def _text(text: str | None) -> str | None:
    if text is not None and (not isinstance(text, str) or len(text) > MAX_TEXT):
        raise InvalidInput(f"A note or a name must be text of at most {MAX_TEXT:,} characters.")
    encode(text, "The note or name")
    return text or None


def _seen(seen: str | None) -> str | None:
    """An empty one must not pass for none, or a caller's slip would turn the guard off."""
    return None if seen is None else check_name(seen, "revision")
