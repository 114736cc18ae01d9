"""The pages on the whole deployment: the overview and the schedules. Also the styles and scripts."""

from __future__ import annotations

import asyncio
from typing import Annotated, Literal

from fastapi import APIRouter, Form, Request, Response

from redraft.reports.page import TEMPLATES
from redraft.web.access import Api, needs
from redraft.web.api.bodies import Id
from redraft.web.console.rendering import HERE, any_trouble, back_to, page, url
from redraft.web.console.staleness import Seen, check_unchanged, of_schedule

router = APIRouter()


@router.get("/")
@needs("viewer")
async def overview(request: Request, client: Api) -> Response:
    """The fleet at a glance or, for a tenant's user, that tenant. Also everything that needs an operator."""
    recent, batches = await asyncio.gather(client.list(limit=8), client.batches(limit=5))
    tenant = client.user.tenant
    return await page(
        request,
        "overview.html",
        here="/",
        concerns=any_trouble,
        fleet=None if tenant else await client.overview(),
        tenant=await client.tenant(tenant).status() if tenant else None,
        recent=recent.items,
        batches=batches,
    )


@router.get("/schedules")
@needs("viewer")
async def schedules(request: Request, client: Api) -> Response:
    """Each schedule, with its next run and its past ones."""
    found = await client.schedules.list()
    batches = {each.name: client.batch(each.batch_name).id for each in found}
    existing = {name: id for name, id in batches.items() if await client.has_batch(id)}
    return await page(
        request,
        "schedules.html",
        here="/schedules",
        concerns=lambda each: each.batch.id in batches.values() if each.batch else each.urgent,
        schedules=found,
        batch_of=existing,
    )


@router.post("/schedules/{id}/steer")
@needs("admin")
async def steer_schedule(
    id: Id,
    client: Api,
    action: Annotated[Literal["run", "pause", "resume"], Form()],
    seen: Seen = "",
) -> Response:
    """Run a schedule now, pause it or resume it."""
    check_unchanged(seen, of_schedule(await client.schedules.get(id)), "The schedule")
    await getattr(client.schedules, action)(id)
    return back_to(url("/schedules", did="run" if action == "run" else None))


@router.get("/static/console.css")
@needs("anyone")
async def styles() -> Response:
    """The report's styles and the console's, as one sheet."""
    sheets = (TEMPLATES / "style.css", HERE / "static" / "console.css")
    return Response("".join(sheet.read_text("utf-8") for sheet in sheets), media_type="text/css")


@router.get("/static/console.js")
@needs("viewer")
async def script() -> Response:
    """The console's scripts, as one."""
    parts = (
        HERE / "static" / f"{name}.js" for name in ("controls", "name", "counts", "unsent", "live")
    )
    return Response(b"\n".join(part.read_bytes() for part in parts), media_type="text/javascript")
