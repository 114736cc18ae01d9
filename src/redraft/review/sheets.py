"""Writes the inbox to a sheet, and carries out the decisions that come back in one."""

from __future__ import annotations

import asyncio
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal, Protocol

from pydantic import BaseModel, Field

from redraft.checks.fields import Fields
from redraft.core.errors import BrokenChecks, Conflict, InvalidInput, NotFound
from redraft.core.result import Result
from redraft.core.text import as_object, as_text
from redraft.review.decisions import PAST_TENSE, changed_since
from redraft.review.inbox import as_in_inbox
from redraft.review.sheet_format import (
    SheetRow,
    check_belongs,
    check_has_columns,
    fields_of,
    has_text_in,
    read_sheet,
    texts_as_they_stand,
    typed_new_draft,
    typed_texts,
    write_sheet,
)

_LONGEST_LABEL = 20
_WORDS = {
    "approve": ("approve", "approved", "accept", "accepted", "edit", "edited", "ok", "yes", "y"),
    "overrule": ("overrule", "overruled"),
    "retry": ("retry", "redo", "again"),
    "reject": ("reject", "rejected", "no", "n"),
    "answer": ("answer", "answered"),
}


_Skipped = Literal["already", "undecided"]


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
    notes: list[str] = Field(default_factory=list)
    """What was guessed or skipped in reading the file."""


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
            "Apply it or move it away first, or choose another name."
        )
    rows = []
    async for result in inbox:
        with suppress(NotFound, Conflict):  # it has gone meanwhile, or cannot be decided on
            rows.append((result, fields_of(result, await client.draft_schema(result.session_id))))
    await asyncio.to_thread(write_sheet, rows, path)
    return len(rows)


async def apply(client: Any, rows: Sequence[SheetRow], by: str | None) -> Applied:
    """Carry out each row's decision. One that cannot be holds up no other."""
    applied, done = Applied(), Counter[str]()
    moved = await _moved_drafts(client, rows)
    said = defaultdict(set)
    for row in rows:
        if row.text("decision"):
            said[row.text("session_id")].add(repr(sorted(row.cells.items())))
    for row in rows:
        try:
            if len(said[row.text("session_id")]) > 1:
                raise InvalidInput("The sheet has this row more than once, with different cells.")
            outcome = await _apply_row(client, row, by, moved)
        except (Conflict, NotFound) as error:
            applied.changed.append(_left(row, str(error)))
        except BrokenChecks as error:
            why = f"{error} To approve it all the same, write 'overrule'."
            applied.refused.append(_left(row, why))
        except InvalidInput as error:
            applied.refused.append(_left(row, str(error)))
        else:
            if outcome == "already":
                applied.already += 1
            elif outcome == "undecided":
                applied.undecided += 1
            else:
                last = outcome.interactions[-1]
                done[PAST_TENSE[last.kind]] += 1
                if last.overruled:
                    why = f"The edit breaks {', '.join(last.overruled)}."
                    applied.overruled.append(_left(row, why))
    applied.done = dict(done)
    return applied


def _left(row: SheetRow, why: str) -> RowLeft:
    id, key = row.text("session_id"), row.text("key")
    return RowLeft(origin=row.origin, session_id=id, key=key or None, why=why)


async def _moved_drafts(client: Reviewer, rows: Sequence[SheetRow]) -> dict[str, str]:
    """Each draft that is gone from its own row, with that row. Labels are too alike to tell."""
    moved = {}
    for row in rows:
        with suppress(NotFound, Conflict, InvalidInput):
            id = row.text("session_id")
            fields = fields_of(as_in_inbox(await client.get(id)), await client.draft_schema(id))
            if len(as_text(fields.value)) > _LONGEST_LABEL and _edit(row, fields) is not None:
                moved[repr(fields.value)] = row.origin
    return moved


async def _apply_row(
    client: Any, row: SheetRow, by: str | None, moved: Mapping[str, str]
) -> Result | _Skipped:
    """The session after the row's decision, or the name of the count that the row belongs in."""
    id = row.text("session_id")
    seen = row.text("revision")
    note = row.text("note") or None
    if row.error:
        raise InvalidInput(f"It cannot be read: {row.error}")
    action = _action(row.text("decision"))
    if not (id and seen):
        if action or note:
            raise InvalidInput("Its session_id or its revision is empty.")
        return "undecided"
    result = await client.get(id)
    schema = await client.draft_schema(id)
    if result.revision != seen:
        return _after_a_change(row, result, schema, by)
    result = as_in_inbox(result)
    fields = fields_of(result, schema)
    check_belongs(row, result, fields)
    if action:
        check_has_columns(row, result, fields)
    edit = _edit_in(row, result, fields, is_final=action not in ("retry", "reject"))
    if repr(edit) in moved:
        raise InvalidInput(
            f"Its text is the draft of {moved[repr(edit)]}, which no longer has it. If only some columns were "
            "sorted, take the sort back or start from a new sheet."
        )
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
    if action == "overrule":
        action = "approve"
        given["overrule"] = True
    decided: Result = await getattr(client, str(action))(id, **given)
    return decided


def _after_a_change(
    row: SheetRow, result: Result, schema: dict[str, Any], by: str | None
) -> _Skipped:
    """For a row that is no longer as the sheet shows it, which may be this very sheet's doing."""
    seen = row.text("revision")
    action = _action(row.text("decision"))
    note = row.text("note") or None
    first = next((each for each in result.interactions if each.revision == seen), None)

    def shows(value: Any, schema: dict[str, Any] = schema) -> bool:
        with suppress(InvalidInput):
            return _edit(row, Fields(schema, value)) is None
        return False

    if first and first.kind == "answer":
        if not has_text_in(row, Fields({}, first.answer)):
            return "undecided"
        is_done = shows(first.answer, {})
    elif not (action or note or (result.question and has_text_in(row, fields_of(result, {})))):
        return "undecided"
    elif first is None or first.note != note:
        is_done = False
    elif action in ("approve", "overrule"):
        drafts = (result.output or ()) if result.plan else [result.output]
        is_new_draft = as_object(row.text("new_draft")) == as_object(result.output)
        is_done = first.kind in ("approve", "edit") and (is_new_draft or any(map(shows, drafts)))
    elif first.kind != action:
        is_done = False
    elif first.edit is not None:
        is_done = shows(first.edit) or _has_all_of(row, first.edit)
    else:  # under another name it is the same decision too, unless this row has a text of its own
        drafts = [result.output, first.before, *(each.draft for each in result.attempts)]
        is_done = first.by == by or any(shows(each) for each in drafts if each is not None)
    if not is_done:
        raise Conflict(changed_since(result, seen))
    return "already"


def _has_all_of(row: SheetRow, edit: Any) -> bool:
    """Whether an edit that was kept as text, since it did not fit its type, is this row's."""
    cells = {cell.strip() for cell in row.cells.values()}
    parts = as_text(edit).split("\n\n")
    return all({part.strip(), part.partition(": ")[2].strip()} & cells for part in parts)


def _edit_in(row: SheetRow, result: Result, fields: Fields, *, is_final: bool) -> Any:
    """The edit in the draft's columns or under `new_draft`. Only a final one has to fit its type."""
    try:
        edit = _edit(row, fields)
    except InvalidInput:
        if is_final:
            raise
        edit = fields.unfinished(texts_as_they_stand(row, fields))
    rewritten = typed_new_draft(row, result)
    if rewritten is None:
        return edit
    if edit is not None:
        raise InvalidInput("Both its draft and its new_draft are edited. Keep one of the edits.")
    return as_object(rewritten) if fields[0].path else rewritten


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


async def _unapplied(client: Reviewer, path: Path) -> str | None:
    """Where an earlier sheet at this path has a decision or a text that is nowhere else."""
    if not path.is_file():
        return None
    try:
        rows, _ = await asyncio.to_thread(read_sheet, path)
    except InvalidInput:  # it is no review sheet
        return None
    for row in (each for each in rows if each.text("session_id")):
        id, seen = row.text("session_id"), row.text("revision")
        is_marked = bool(row.text("decision") or row.text("note"))
        try:
            result = await client.get(id)
            schema = await client.draft_schema(id)
            if result.revision != seen:
                by = next((each.by for each in result.interactions if each.revision == seen), None)
                _after_a_change(row, result, schema, by)
                continue
            if is_marked:
                return row.origin
            shown = as_in_inbox(result)
            if _edit_in(row, shown, fields_of(shown, schema), is_final=True) is not None:
                return row.origin
        except (NotFound, Conflict, InvalidInput) as error:
            if is_marked or not isinstance(error, NotFound):
                return row.origin
    return None


def applied_counts(applied: Applied) -> str:
    """What became of a review sheet's rows, in one line."""
    counts = applied.done | {
        "applied before": applied.already,
        "with no decision": applied.undecided,
        "changed meanwhile": len(applied.changed),
        "not applied": len(applied.refused),
    }
    return f"Rows: {', '.join(f'{n:,} {what}' for what, n in counts.items() if n) or 'none'}."
