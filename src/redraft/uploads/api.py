"""Stores uploads, and submits one as `redraft batch submit` would its file."""

from __future__ import annotations

import asyncio
from datetime import timedelta
from typing import Any

from sqlalchemy import Connection, delete, insert, select, update

from redraft.batches.models import batch_id
from redraft.batches.rows import LIKE_A_KEY
from redraft.batches.store import BatchStore
from redraft.builtin.jobs import BUILT_IN
from redraft.client.batches import AsyncBatch
from redraft.client.for_user import UserClient
from redraft.core.errors import Conflict, InvalidInput, NotFound
from redraft.core.ids import random_id
from redraft.core.text import column_name
from redraft.files.decoding import parse_toml
from redraft.files.read import SentFile
from redraft.llm.delivery import check_usable
from redraft.storage.sql.tables import uploads, utc_now
from redraft.uploads.models import Preview, Setup, Upload
from redraft.uploads.rules import allowed_job, preview_of

_UNUSED_FOR = timedelta(days=1)
_WITHOUT_CONTENT = select(*uploads.c["id", "tenant", "batch_id", "setup", "preview"])


class Uploads:
    """The uploads that a user may see. Of a batch's, only the latest that was submitted keeps its content."""

    def __init__(self, client: UserClient) -> None:
        self._client, self._store = client, client.connection.store

    async def add(self, content: bytes, setup: Setup, earlier: Upload | None = None) -> Upload:
        """Store a file, also one that cannot be read yet. It may take the place of an `earlier` one."""
        preview = await asyncio.to_thread(
            preview_of, SentFile(setup.filename, content), setup.reading
        )
        batch = earlier.batch_id if earlier else None
        had_columns = earlier and earlier.preview and earlier.preview.columns
        if not (batch or had_columns):
            setup = setup.replace(key=_likely_key(preview))
        upload = Upload(id=random_id(12), batch_id=batch, setup=setup, preview=preview)
        tenant = self._client.own_tenant(setup.tenant or None)
        await self._store.sql.write(_add, upload, tenant, content)
        return upload

    async def get(self, id: str) -> Upload:
        """An upload that the user may see. Raises `NotFound`."""
        row = await self._store.sql.read(_first, _WITHOUT_CONTENT.where(uploads.c.id == id))
        if row is None or not self._client.sees(row.tenant):
            raise NotFound("There is no such upload. One that is not run is kept for a day.")
        preview = Preview.model_validate_json(row.preview) if row.preview else None
        setup = Setup.model_validate_json(row.setup)
        return Upload(id=row.id, batch_id=row.batch_id, setup=setup, preview=preview)

    async def latest_of(self, batch: str) -> str | None:
        """The id of the upload that a batch was last submitted from, if it was from one."""
        c = uploads.c
        query = select(c.id).where(c.batch_id == batch, c.submitted_at.is_not(None))
        row = await self._store.sql.read(_first, query.order_by(c.submitted_at.desc()).limit(1))
        return row.id if row else None

    async def content(self, upload: Upload) -> bytes:
        """The file as it was sent. Raises `Conflict` if it has gone."""
        query = select(uploads.c.content).where(uploads.c.id == upload.id)
        row = await self._store.sql.read_fresh(_first, query)
        if row is None or row.content is None:
            raise Conflict("This file is no longer kept. Upload it again.")
        return bytes(row.content)

    async def submit(
        self, upload: Upload, setup: Setup, *, sample: int | None = None, dry_run: bool = False
    ) -> AsyncBatch:
        """Submit its rows under `setup`, which is then kept with it unless this is a dry run."""
        client, settings = self._client, self._client.connection.settings
        keys = parse_toml((setup.job or "").encode(), "the job file")
        file = allowed_job(keys, await client.models())
        if settings.model:  # else the server has not been given the workers' settings
            for _, policy in file.policies("generate"):
                await check_usable(settings, policy, has_budget=bool(setup.budget))
        needed = [setup.key] if setup.key else []
        has_prompts = upload.preview is None or "prompt" in map(column_name, upload.preview.columns)
        if file.prompt is None and not (file.stages or has_prompts):
            raise InvalidInput("Write a prompt.")
        sent = SentFile(setup.filename, await self.content(upload))
        if not upload.batch_id:
            setup = setup.replace(name=await self._free_name(setup.name or setup.filename))
        batch = await client.submit_batch(
            BUILT_IN["generate"],
            file.rows(sent, require=needed, **setup.reading),
            name=setup.name,
            key=setup.key or "id",
            tenant=setup.tenant or None,
            policy=file.policy,
            budget_cost=setup.budget,
            append=setup.missing == "keep",
            allow_shrink=setup.missing == "retire_all",
            sample=sample,
            dry_run=dry_run,
        )
        if not dry_run:
            status = await batch.status()
            setup = setup.replace(name=status.name, tenant=status.tenant or "")
            await self._store.sql.write(_note_submit, upload.id, status.id, setup)
        return batch

    async def _free_name(self, wanted: str) -> str:
        """A new upload never takes the place of a batch that only has its name."""
        if tenant := self._client.user.tenant:  # or its number would tell of other tenants' batches
            wanted = f"{wanted} for {tenant}"
        batches, settings = self._store.of(BatchStore), self._client.connection.settings
        name, number = wanted, 1
        while await batches.fields(batch_id(settings, name)):
            number += 1
            name = f"{wanted} ({number})"
        return name


def _likely_key(preview: Preview) -> str:
    """The column that seems to tell the rows apart. It is empty if none does."""
    if "id" in preview.columns:
        return "id"
    return next((each for each in preview.columns if LIKE_A_KEY.fullmatch(column_name(each))), "")


def _first(db: Connection, query: Any) -> Any:
    return db.execute(query).first()


def _add(db: Connection, upload: Upload, tenant: str | None, content: bytes) -> None:
    c, now = uploads.c, utc_now()
    db.execute(delete(uploads).where(c.submitted_at.is_(None), c.created_at < now - _UNUSED_FOR))
    row = {"id": upload.id, "tenant": tenant, "batch_id": upload.batch_id, "created_at": now}
    row["setup"] = upload.setup.model_dump_json()
    row["preview"] = upload.preview.model_dump_json() if upload.preview else None
    db.execute(insert(uploads).values(**row, content=content))


def _note_submit(db: Connection, id: str, batch: str, setup: Setup) -> None:
    c = uploads.c
    earlier = (c.batch_id == batch, c.submitted_at.is_not(None), c.id != id)
    db.execute(update(uploads).where(*earlier).values(content=None, preview=None))
    own = {"batch_id": batch, "tenant": setup.tenant or None, "setup": setup.model_dump_json()}
    db.execute(update(uploads).where(c.id == id).values(**own, submitted_at=utc_now()))
