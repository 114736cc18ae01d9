"""Starting a batch from an uploaded file, and running it again with a newer file or other rules."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from fastapi import APIRouter, Request, Response
from starlette.datastructures import FormData, UploadFile

from redraft.batches.models import BatchStatus, Submitted
from redraft.client.for_user import UserClient
from redraft.core.errors import Conflict, Forbidden, InvalidInput, NotFound
from redraft.core.validation import MAX_SAMPLE, check_name, well_formed
from redraft.files.decoding import parse_toml
from redraft.files.read import SentFile
from redraft.uploads.api import Uploads
from redraft.uploads.models import MOST_ROWS, Setup, Upload
from redraft.uploads.rules import allowed_job
from redraft.web.access import Api, needs
from redraft.web.api.bodies import Id
from redraft.web.console.job_form import CONTROLS, JobForm, as_toml, in_the_forms_words
from redraft.web.console.rendering import back_to, page, stops_all_work
from redraft.web.console.staleness import check_unchanged, of_batch
from redraft.web.downloads import attachment, file_stem
from redraft.web.problems import explained

router = APIRouter()

_READING = ("sheet", "delimiter", "encoding")
_LONGEST_FILENAME = 120
# Controls of the page, and the values that it has at first.
_TYPED = {"name": "", "key": "", "tenant": "", "budget": "", "missing": "retire", "sample": "5"}


@router.get("/uploads")
@needs("editor")
async def choose_a_file(request: Request) -> Response:
    """The first step."""
    return await page(request, "upload.html", concerns=stops_all_work, most_rows=MOST_ROWS)


@router.post("/uploads")
@needs("editor")
async def upload(request: Request, client: Api) -> Response:
    """Store a file, and go on to its form."""
    file = await sent_file(await request.form(), "file")
    added = await Uploads(client).add(file.content, Setup(filename=file.name))
    return back_to(f"/uploads/{added.id}")


@router.get("/uploads/{id}")
@needs("editor")
async def form(request: Request, id: Id, client: Api) -> Response:
    """The file's columns, the form, and any sample's drafts."""
    upload = await Uploads(client).get(id)
    job = upload.setup.job
    shown = JobForm() if job is None else JobForm.of_keys(parse_toml(job.encode(), "the job file"))
    typed = {name: getattr(upload.setup, name, None) or usual for name, usual in _TYPED.items()}
    return await _form_page(request, client, upload, shown, typed, here=f"/uploads/{id}")


@router.post("/uploads/{id}")
@needs("editor")
async def send_form(request: Request, id: Id, client: Api) -> Response:
    """Do what the button says. A form that is refused comes back with its text."""
    uploads, sent = Uploads(client), await request.form()
    upload = await uploads.get(id)
    shown = JobForm.of_sent(sent)
    typed = {name: str(sent.get(name, usual)).strip() for name, usual in _TYPED.items()}
    try:
        action = _action_of(sent)
        if action != "download":
            batch = await _batch_of(client, upload)
            check_unchanged(str(sent.get("seen", "")), of_batch(batch), "The batch")
        if action == "load_job":
            file = await sent_file(sent, "job_file")
            keys = parse_toml(file.content, file.name)
            allowed_job(keys, await client.models())
            return await _form_page(request, client, upload, JobForm.of_keys(keys), typed)
        setup = _setup_of(upload, shown, typed)
        if action == "download":
            headers = attachment(f"{file_stem(setup.name or setup.filename)}.toml")
            return Response(setup.job, headers=headers, media_type="application/toml")
        if action in ("new_file", "read_again"):
            another = await _another(uploads, upload, setup, sent, is_new=action == "new_file")
            return back_to(f"/uploads/{another.id}")
        if action == "forecast":
            forecast = (await uploads.submit(upload, setup, dry_run=True)).submitted
            return await _form_page(request, client, upload, shown, typed, forecast=forecast)
        if action == "sample":
            await uploads.submit(upload, setup, sample=_sample_size(typed["sample"]))
            return back_to(f"/uploads/{id}#sample")
        if action == "run":
            started = await uploads.submit(upload, setup)
            return back_to(f"/batches/{started.id}")
        raise InvalidInput("The form did not say what to do.")
    except (InvalidInput, Conflict, Forbidden) as error:
        return await _form_page(request, client, upload, shown, typed, mistake=error)


def _action_of(sent: FormData) -> object:
    """A file that has been chosen is taken first, whichever button was pressed."""
    files = {"new_file": sent.get("file"), "load_job": sent.get("job_file")}
    chosen = [name for name, file in files.items() if getattr(file, "filename", None)]
    if len(chosen) > 1:
        raise InvalidInput("Neither file was used. Choose one, send it, and then choose the other.")
    return chosen[0] if chosen else sent.get("action")


async def sent_file(sent: FormData, name: str) -> SentFile:
    """The file in a form's control, under its own name without any folder."""
    file = sent.get(name)
    if not (isinstance(file, UploadFile) and file.filename):
        raise InvalidInput("Choose a file first.")
    called = re.split(r"[/\\]", well_formed(file.filename))[-1][-_LONGEST_FILENAME:]
    return SentFile("".join(filter(str.isprintable, called)) or "upload", await file.read())


async def _another(
    uploads: Uploads, upload: Upload, setup: Setup, sent: FormData, *, is_new: bool
) -> Upload:
    """A newer file, or the same one read in another way. The batch does not change until it is run."""
    if is_new:
        name, content = await sent_file(sent, "file")
        is_alike = name.rpartition(".")[2] == setup.filename.rpartition(".")[2]
        reading = {"sheet": setup.reading["sheet"]} if is_alike and "sheet" in setup.reading else {}
        setup = setup.replace(filename=name, reading=reading, missing="retire")
    else:
        content = await uploads.content(upload)
        setup = setup.replace(reading={e: str(sent[e]) for e in _READING if sent.get(e)})
    return await uploads.add(content, setup, upload)


def _setup_of(upload: Upload, shown: JobForm, typed: Mapping[str, str]) -> Setup:
    given: dict[str, Any] = {"job": as_toml(shown.keys()), "key": typed["key"]}
    given["budget"] = _dollars(typed["budget"])
    if not upload.batch_id:
        given["name"] = typed["name"]
        given["tenant"] = typed["tenant"] and check_name(typed["tenant"], "tenant name")
    elif typed["missing"] in ("retire", "retire_all", "keep"):
        given["missing"] = typed["missing"]
    return upload.setup.replace(**given)


def _dollars(text: str) -> float | None:
    if not text:
        return None
    with suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    raise InvalidInput("The budget must be an amount of dollars above 0, such as 2.50.")


def _sample_size(text: str) -> int:
    if not (text.isdecimal() and len(text) < 9 and 1 <= int(text) <= MAX_SAMPLE):
        raise InvalidInput(f"A sample must have from 1 to {MAX_SAMPLE:,} rows.")
    return int(text)


async def _batch_of(client: UserClient, upload: Upload) -> BatchStatus | None:
    if upload.batch_id:
        with suppress(NotFound):
            return await client.batch(upload.batch_id).status()
    return None


async def _form_page(
    request: Request,
    client: UserClient,
    upload: Upload,
    shown: JobForm,
    typed: Mapping[str, Any],
    *,
    here: str | None = None,
    forecast: Submitted | None = None,
    mistake: Exception | None = None,
) -> Response:
    batch = await _batch_of(client, upload)
    latest = await Uploads(client).latest_of(batch.id) if batch else None
    has_sample = batch and batch.sampled and latest == upload.id
    # Only a person who has been told of a change may go on over it.
    is_told = here or isinstance(mistake, Conflict)
    if batch and is_told:  # an admin may have raised it since
        typed = {**typed, "budget": batch.budget.cost or ""}
    return await page(
        request,
        "upload_form.html",
        explained(mistake)[0] if mistake else 200,
        here=here if batch and has_sample and not batch.settled else None,
        batch=batch.id if batch else None,
        concerns=lambda each: each.urgent and (bool(batch) or stops_all_work(each)),
        upload=upload,
        latest=latest,
        job=shown,
        controls=CONTROLS,
        typed=typed,
        models=await client.models(),
        shown=batch,
        batch_seen=of_batch(batch) if is_told else (await request.form()).get("seen", ""),
        sample=await client.batch(batch.id).projection() if batch and has_sample else None,
        forecast=forecast,
        mistake=mistake and in_the_forms_words(str(mistake)),
        is_stale=isinstance(mistake, Conflict),
    )
