"""The pages on the record: the history, and what was spent."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import Annotated, Literal

from fastapi import APIRouter, Query, Request, Response

from redraft.core.attempt import Usage
from redraft.history.models import Kind, SpendLine
from redraft.jobs.requests import MAX_PAGE
from redraft.web.access import Api, needs
from redraft.web.console.rendering import page, stops_all_work, url

router = APIRouter()

_SHOWN: dict[str, Sequence[Kind]] = {
    "people": ("decision", "action"),
    "drafts": ("draft",),
    "calls": ("call",),
    "all": (),
}
_MONTHS_IN_THE_CHART = 12


@router.get("/history")
@needs("viewer")
async def history(
    request: Request,
    client: Api,
    show: Literal["people", "drafts", "calls", "all"] = "people",
    by: str = "",
    batch: str = "",
    session: str = "",
    after: str = "",
) -> Response:
    """A page of the history, newest first."""
    wanted = {"show": show, "by": by.strip(), "batch": batch, "session": session}
    found = await client.history(
        session or None,
        kind=_SHOWN[show],
        by=wanted["by"] or None,
        batch=batch or None,
        after=after or None,
        newest_first=True,
    )
    return await page(
        request,
        "history.html",
        concerns=stops_all_work,
        entries=found.items,
        wanted=wanted,
        batches=await client.batches(limit=MAX_PAGE),
        more=found.cursor and url("/history", **wanted, after=found.cursor),
    )


@router.get("/spend")
@needs("viewer")
async def spend(
    request: Request, client: Api, month: Annotated[str, Query(pattern=r"^(\d{4}-\d\d)?$")] = ""
) -> Response:
    """What was spent in each month and, in one month or in all, on each job and each tenant."""
    lines = await client.spend(["month", "job", "tenant"])
    chosen = [each for each in lines if month in ("", each.month)]
    months = dict(sorted(_sums(lines, "month").items()))
    return await page(
        request,
        "spend.html",
        concerns=stops_all_work,
        month=month,
        months=months,
        charted=[*months][-_MONTHS_IN_THE_CHART:],
        total=sum(_sums(chosen, "month").values(), Usage()),
        jobs=_sums(chosen, "job"),
        tenants=_sums(chosen, "tenant"),
    )


def _sums(lines: Sequence[SpendLine], by: str) -> dict[str, Usage]:
    """The dearest first."""
    sums = defaultdict[str, Usage](Usage)
    for line in lines:
        sums[getattr(line, by) or ""] += Usage.model_validate(line.model_dump())
    return dict(sorted(sums.items(), key=lambda each: (-each[1].cost, -each[1].tokens)))
