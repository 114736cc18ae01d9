"""Keeps the rows that release 1.0 finished from cells which it read without their formats.

Today's reading gives such a row another input, and perhaps another key, so it would be paid for again.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress

from redraft.client.reruns import UNREADABLE, Reruns
from redraft.client.row_reading import ReadRow
from redraft.store.sessions import Sessions


class UnformattedRows:
    """Finds such rows among those of one submit."""

    def __init__(self) -> None:
        self._kept, self._first = 0, ""

    async def put_back(
        self, rows: Sequence[ReadRow], sessions: Sessions, reruns: Reruns
    ) -> list[ReadRow]:
        """The rows, with each that is stored in its earlier reading in that reading."""
        earlier = {row.unformatted.id: row.unformatted for row in rows if row.unformatted}
        kept = set()
        for record in await sessions.read_many([*earlier], drafts=True):
            with suppress(*UNREADABLE):
                if record.job_version is None and reruns.keeps_drafts(
                    record.readable(), earlier[record.id].input
                ):
                    kept.add(record.id)
        found = [
            row.unformatted if row.unformatted and row.unformatted.id in kept else row
            for row in rows
        ]
        for row in (new for new, old in zip(found, rows, strict=True) if new is not old):
            self._kept, self._first = self._kept + 1, self._first or row.origin
        return found

    @property
    def notes(self) -> list[str]:
        """What the submitter should know of them."""
        return [
            f"Release 1.0 wrote {self._kept:,} of the rows (the first is {self._first}) from cells as the file "
            "stores them, such as 0.25 for 25%, and not as the sheet shows them. They are kept. "
            "To pay for them again, purge those rows, or the batch."
        ] * bool(self._kept)
