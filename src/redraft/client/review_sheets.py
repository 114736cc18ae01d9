"""Writes the inbox to a sheet, and carries out the decisions that come back in one."""

from __future__ import annotations

import asyncio
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Protocol

from pydantic import BaseModel, Field

from redraft.errors import BrokenChecks, Conflict, InvalidInput, NotFound
from redraft.session.decisions import PAST_TENSE, changed_since
from redraft.session.fields import Fields
from redraft.session.inbox import as_in_inbox, failed_gates
from redraft.session.result import Result
from redraft.session.text import as_object
from redraft.tables.review_sheet import SheetRow, fields_of, read_sheet, typed_texts, write_sheet

_WORDS = {
    "approve": ("approve", "approved", "accept", "accepted", "edit", "edited", "ok", "yes", "y"),
    "overrule": ("overrule", "overruled"),
    "retry": ("retry", "redo", "again"),
    "reject": ("reject", "rejected", "no", "n"),
    "answer": ("answer", "answered"),
}


class RowLeft(BaseModel):
    """A row of a sheet whose decision was not carried out, and why."""

    origin: str
    """Where it stands in the file, such as "row 7"."""
    session_id: str
    key: str | None = None
    why: str


class Applied(BaseModel):
    """What became of the rows of a review sheet. Each is counted once."""

    done: dict[str, int] = Field(default_factory=dict)
    """How many were approved, edited and approved, sent back, rejected or answered."""
    already: int = 0
    """Rows whose decision had been carried out before, as when a file is applied twice."""
    undecided: int = 0
    changed: list[RowLeft] = Field(default_factory=list)
    """Rows that someone else has decided, or that have changed, since the sheet was written."""
    refused: list[RowLeft] = Field(default_factory=list)
    """Rows with something to put right in the sheet."""
    overruled: list[RowLeft] = Field(default_factory=list)
    """Those of the approved edits that break a check."""


class Reviewer(Protocol):
    """What a sheet needs of a client."""

    async def get(self, id: str) -> Result:
        """The session as it is now."""

    async def draft_schema(self, id: str) -> dict[str, Any]:
        """The JSON Schema that an edit must fit."""


async def write(client: Reviewer, inbox: AsyncIterator[Result], path: Path) -> int:
    """Write the sheet, unless that would overwrite a reviewer's work. Gives the row count."""
    if unapplied := await _unapplied(client, path):
        raise InvalidInput(
            f"{path} has decisions, notes or edits that have not been applied, as in {unapplied}. "
            "Apply it first, or choose another name."
        )
    rows = []
    async for result in inbox:
        with suppress(NotFound, Conflict):  # it has gone meanwhile, or cannot be decided on
            rows.append((result, await _fields(client, result)))
    await asyncio.to_thread(write_sheet, rows, path)
    return len(rows)


async def apply(client: Any, rows: Sequence[SheetRow], by: str | None) -> Applied:
    """Carry out each row's decision. One that cannot be holds up no other."""
    applied, done = Applied(), Counter[str]()
    said = defaultdict(set)
    for row in rows:
        if row.text("decision"):
            said[row.text("session_id")].add(repr(sorted(row.cells.items())))
    for row in rows:
        id = row.text("session_id")

        def left(why: object, row: SheetRow = row, id: str = id) -> RowLeft:
            return RowLeft(
                origin=row.origin, session_id=id, key=row.text("key") or None, why=str(why)
            )

        try:
            if len(said[id]) > 1:
                raise InvalidInput("The sheet has this row more than once, with different cells.")
            outcome = await _apply_row(client, row, by)
        except (Conflict, NotFound) as error:
            applied.changed.append(left(error))
        except BrokenChecks as error:
            applied.refused.append(left(f"{error} To approve it all the same, write 'overrule'."))
        except InvalidInput as error:
            applied.refused.append(left(error))
        else:
            if isinstance(outcome, str):
                setattr(applied, outcome, getattr(applied, outcome) + 1)
                continue
            last = outcome.interactions[-1]
            done[PAST_TENSE[last.kind]] += 1
            if last.overruled:
                applied.overruled.append(left(f"The edit breaks {', '.join(last.overruled)}."))
    applied.done = dict(done)
    return applied


async def _apply_row(client: Any, row: SheetRow, by: str | None) -> Result | str:
    """The session after the row's decision, or the name of the count that the row belongs in."""
    id, seen, note = row.text("session_id"), row.text("revision"), row.text("note") or None
    if row.error:
        raise InvalidInput(f"It cannot be read: {row.error}")
    action = _action(row.text("decision"))
    if not (id and seen):
        if action or note:
            raise InvalidInput("Its session_id or its revision is empty.")
        return "undecided"
    result = as_in_inbox(await client.get(id))
    if result.revision != seen:
        return _after_a_change(row, result, action, await _fields(client, result))
    fields = await _fields(client, result)
    edit = _edit(row, fields)
    if result.question:
        if edit is None and action is None:
            return "undecided"
        if edit is None or action in ("retry", "reject"):
            raise InvalidInput("This row asks a question. Write the answer in place of the draft.")
        answered: Result = await client.answer(id, result.question.id, edit, by=by, seen=seen)
        return answered
    if action in (None, "answer"):
        if edit is None and note is None and action is None:
            return "undecided"
        raise InvalidInput("It has an edit or a note, but no decision: approve, retry or reject.")
    given = {"edit": edit, "note": note, "by": by, "seen": seen}
    if action in ("approve", "overrule"):
        # The sheet has said which checks the draft fails. Only others are news to the reviewer.
        action, given["overrule"] = "approve", action == "overrule" or failed_gates(result)
    decided: Result = await getattr(client, str(action))(id, **given)
    return decided


def _after_a_change(row: SheetRow, result: Result, action: str | None, fields: Fields) -> str:
    """For a row that is no longer as the sheet shows it, which may be this very sheet's doing."""
    seen = row.text("revision")
    first = next((each for each in result.interactions if each.seen == seen), None)
    if first and first.kind == "answer":
        return "already"
    if action is None and not row.text("note"):
        return "undecided"
    kinds = ("approve", "edit") if action in ("approve", "overrule") else (action,)
    if first and first.kind in kinds and first.note == (row.text("note") or None):
        with suppress(InvalidInput):
            if first.kind not in ("approve", "edit") or result.plan or _edit(row, fields) is None:
                return "already"
    raise Conflict(changed_since(result, seen))


def _edit(row: SheetRow, fields: Fields) -> Any:
    """What the row makes of the draft or the answer, or None if it leaves it as it is."""
    if fields[0].path and (whole := row.text("output")):
        return None if as_object(whole) == fields.value else as_object(whole)
    return fields.edited(typed_texts(row, fields))


def _action(decision: str) -> str | None:
    word = decision.casefold().rstrip(".!")
    for action, words in _WORDS.items():
        if word in words:
            return action
    if word:
        raise InvalidInput(f"The decision {decision!r} is not approve, retry, reject or overrule.")
    return None


async def _fields(client: Reviewer, result: Result) -> Fields:
    return fields_of(
        result, {} if result.question else await client.draft_schema(result.session_id)
    )


async def _unapplied(client: Reviewer, path: Path) -> str | None:
    """Where an earlier sheet at this path has work on a row that still waits for it."""
    try:
        rows = await asyncio.to_thread(read_sheet, path) if path.is_file() else []
    except InvalidInput:  # it is no review sheet
        return None
    for row in rows:
        try:
            result = as_in_inbox(await client.get(row.text("session_id")))
            fields = await _fields(client, result)
        except (NotFound, Conflict, InvalidInput):
            continue
        if result.revision == row.text("revision"):
            with suppress(InvalidInput):
                if not (row.text("decision") or row.text("note") or _edit(row, fields) is not None):
                    continue
            return row.origin
    return None
