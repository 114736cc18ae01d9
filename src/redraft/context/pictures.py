"""The pictures of one pass: which of them the worker may open, and which the generator was shown."""

from __future__ import annotations

import os
from dataclasses import replace

from redraft.context.journal import Journal
from redraft.errors import InvalidInput
from redraft.llm.pictures import Picture, is_url, open_picture
from redraft.llm.request import Request, message
from redraft.session.change import Update
from redraft.session.limits import clip
from redraft.session.record import Record
from redraft.session.setbacks import NamedFailure
from redraft.session.status import Reason
from redraft.session.text import as_text


class Pictures:
    """Opens each picture once, and stores its hash, by which a rerun tells that it has changed."""

    def __init__(self, record: Record, journal: Journal) -> None:
        self.shown = record.shown
        """The pictures that the generator sent for its latest draft."""
        self._record, self._journal = record, journal
        self._hashes = dict(record.pictures)
        self._open: dict[str, Picture] = {}

    async def filled_in(self, request: Request) -> Request:
        """The request with each picture's bytes in place of its name."""
        messages, sizes = [], [*request.picture_sizes]
        for turn in request.messages:
            pictures = [await self.open(each) for each in turn.images]
            messages.append(message(turn.role, turn.content, [each.url for each in pictures]))
            sizes += [each.size for each in pictures]
        return replace(request, messages=messages, picture_sizes=sizes)

    async def open(self, reference: str) -> Picture:
        """The picture. One that cannot be used fails the session."""
        if reference not in self._open:
            self.check_source(reference)
            try:
                picture = self._open[reference] = await open_picture(reference)
            except InvalidInput as error:
                raise NamedFailure(Reason.INVALID_INPUT, str(error)) from None
            if not reference.startswith("data:"):
                await self._note(reference, picture)
        return self._open[reference]

    def check_source(self, reference: str) -> None:
        """Refuse a path or a URL that a stranger may have chosen.

        Nothing tells what a job has built from a text. So that is any at all if the input is not
        trusted, and after later text that is not, any that is not in the input or opened already.
        """
        if reference.startswith("data:"):
            return
        record = self._record
        is_new = record.tainted and not (
            _name_of(reference) in self._hashes
            or as_text([reference])[1:-1] in as_text([record.input])
        )
        if is_new or not record.trusted:
            raise NamedFailure(
                Reason.INVALID_INPUT,
                f"The picture {clip(reference, 200)} was not opened: a worker opens no path or URL "
                "that may have come over HTTP. Send the picture itself, as a data URL.",
            )

    def note_shown(self, references: tuple[str, ...]) -> Update | None:
        """Keep a draft's pictures for its judge. Gives what to store, for a judge in a later pass."""
        self.shown = references
        fits = sum(map(len, references)) <= self._journal.max_bytes
        stored = references if fits else ()
        return None if stored == self._record.shown else Update(shown=stored)

    async def _note(self, reference: str, picture: Picture) -> None:
        """The first hash stays, or a change between two attempts would go unnoticed."""
        if (name := _name_of(reference)) not in self._hashes:
            self._hashes[name] = picture.hash
            await self._journal.save(Update(pictures=self._hashes))


def _name_of(reference: str) -> str:
    return reference if is_url(reference) else os.path.abspath(os.path.expanduser(reference))
