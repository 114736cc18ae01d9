"""The API's routes for the history, and for what was spent."""

from __future__ import annotations

from typing import Annotated, Any

from fastapi import APIRouter, Depends, Query

from redraft.core.result import Page
from redraft.history.models import HistoryEntry, Kind, SpendLine
from redraft.web.access import Api, needs
from redraft.web.api.bodies import Limit

router = APIRouter(tags=["history"])

Time = Annotated[str | None, Query(description="A day or a time, in UTC unless it names a zone.")]


def _filters(
    job: str | None = None,
    batch: str | None = None,
    tenant: str | None = None,
    since: Time = None,
    until: Time = None,
) -> dict[str, Any]:
    return {"job": job, "batch": batch, "tenant": tenant, "since": since, "until": until}


Filters = Annotated[dict[str, Any], Depends(_filters)]


@router.get("/history")
@needs("viewer")
async def history(
    client: Api,
    filters: Filters,
    session_id: str | None = None,
    by: Annotated[str | None, Query(description="The person who decided or acted.")] = None,
    kind: Kind | None = None,
    after: Annotated[str | None, Query(description="The `cursor` of the page before.")] = None,
    limit: Limit = 50,
) -> Page[HistoryEntry]:
    """A page of calls, drafts, scores, decisions and operators' actions, oldest first."""
    return await client.history(session_id, by=by, kind=kind, after=after, limit=limit, **filters)


@router.get("/spend")
@needs("viewer")
async def spend(
    client: Api,
    filters: Filters,
    by: Annotated[
        list[str] | None, Query(description="Any of tenant, job, batch, model, month and day.")
    ] = None,
) -> list[SpendLine]:
    """What model calls have cost, in one line or in one for each group."""
    groups: list[Any] = [name for each in by or () for name in each.split(",")]
    return await client.spend(groups, **filters)
