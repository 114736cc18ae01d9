"""Serves a file that the client writes, under a name that a person can tell."""

from __future__ import annotations

import os
import re
import tempfile
from collections.abc import Awaitable, Callable, Iterator
from pathlib import Path
from urllib.parse import quote

from fastapi.responses import StreamingResponse

from redraft.batches.models import short_name

MEDIA_TYPES = {
    "jsonl": "application/x-ndjson",
    "csv": "text/csv",
    "tsv": "text/tab-separated-values",
    "xlsx": "application/vnd.openxmlformats-officedocument.spreadsheetml.sheet",
    "parquet": "application/vnd.apache.parquet",
}


def file_stem(name: str) -> str:
    """A batch's or a job's name, as far as it can be part of a file's."""
    stem = re.sub(
        r"\.(csv|tsv|xlsx|parquet|jsonl?|ndjson)$", "", short_name(name), flags=re.IGNORECASE
    )
    return re.sub(r"[^\w.]+", "-", stem).strip("-.")[:80] or "batch"


async def download(write: Callable[[Path], Awaitable[object]], name: str) -> StreamingResponse:
    """What `write` puts into a file, whose format is that of `name`."""
    format = name.rpartition(".")[2]
    with tempfile.TemporaryDirectory() as folder:
        await write(path := Path(folder) / f"export.{format}")
        file = path.open("rb")  # it outlives its name, so a dropped download leaves nothing behind

    def blocks() -> Iterator[bytes]:
        with file:
            yield from iter(lambda: file.read(1 << 16), b"")

    headers = attachment(name) | {"Content-Length": str(os.fstat(file.fileno()).st_size)}
    return StreamingResponse(blocks(), media_type=MEDIA_TYPES[format], headers=headers)


def attachment(name: str) -> dict[str, str]:
    """The header that has a browser save a response under a name."""
    named = f'filename="{name}"' if name.isascii() else f"filename*=UTF-8''{quote(name)}"
    return {"Content-Disposition": f"attachment; {named}"}
