"""Renders the console's pages. Jinja escapes every value, so a draft is always shown as text."""

from __future__ import annotations

import re
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any
from urllib.parse import urlencode

from fastapi import Request
from fastapi.responses import HTMLResponse, RedirectResponse

from redraft.batches.models import distinct_names, short_name
from redraft.client.asynchronous import AsyncClient
from redraft.core.errors import InvalidInput, NotFound
from redraft.core.progress import last_decision
from redraft.core.result import Result, why_not_passed
from redraft.core.validation import clip, well_formed
from redraft.reports import formatting
from redraft.reports.page import environment
from redraft.reports.troubles import Trouble
from redraft.review import inbox
from redraft.review.decisions import PAST_TENSE, changed_since
from redraft.review.sheets import applied_counts
from redraft.web.access import client_of
from redraft.web.console import staleness, wording

HERE = Path(__file__).parent
_OWN_PATH = re.compile(r"/(?!/)[\w./?=&%+:~,;@!$'()*#\[\]-]*", re.ASCII)
# A link carries only the name of its confirmation, so that nobody can put words into the console.
_CONFIRMATIONS = {
    "undo": "The decision has been taken back.",
    "too_late": "That decision cannot be taken back, because an attempt or another decision has followed it.",
    "run": "The run is queued.",
    "rerun": "Rows that will run again: {rows}.",
    "no_rerun": "No row will run again. Rows that are open, invalid, or decided by a person are left alone.",
    "audit": "Rows drawn at random: {rows}. Judge each as it stands. The batch's report has the outcome.",
    "no_audit": "No row is left that has a score, kept its gates, and has not been seen by a person.",
}


def url(path: str, **query: object) -> str:
    """A link, with those parts of its query that are not empty."""
    given = urlencode({name: value for name, value in query.items() if value not in (None, "")})
    return f"{path}{'&' if '?' in path else '?'}{given}" if given else path


def from_now(moment: datetime) -> str:
    """Such as "in 3 h" or "5 min ago"."""
    seconds = round((moment - datetime.now(UTC)).total_seconds())
    if seconds > 0:
        return f"in {formatting.duration(seconds)}"
    return f"{formatting.duration(-seconds)} ago"


_pages = environment(HERE / "templates")
_pages.filters |= {
    "readable": wording.readable,
    "structure": wording.structure,
    "plain": wording.plain,
    "job": wording.job_name,
    "megabytes": lambda size: f"{size / 2**20:.3g} MB",
    "clip": clip,
    "short": short_name,
    "from_now": from_now,
}
_pages.tests["can_run_again"] = inbox.can_run_again
_pages.globals |= {
    "url": url,
    "wording": wording,
    "staleness": staleness,
    "changed_since": changed_since,
    "distinct_names": distinct_names,
    "inbox": inbox,
    "why_not_passed": why_not_passed,
    "last_decision": last_decision,
    "past_tense": PAST_TENSE,
    "applied_counts": applied_counts,
}


def back_to(path: str) -> RedirectResponse:
    """Where a button ends, so that a reload repeats nothing. It never leads to another site."""
    return RedirectResponse(path if _OWN_PATH.fullmatch(path) else "/", 303)


def plain_page(request: Request, template: str, status: int = 200, **values: Any) -> HTMLResponse:
    """A template as a response, with nothing that needs Redis."""
    around: dict[str, Any] = {
        "here": None,
        "troubles": [],
        "waiting": 0,
        "decided": None,
        "confirmation": None,
    }
    visitor = getattr(request.state, "visitor", None)
    html = _pages.get_template(template).render(
        around | values,
        settings=request.app.state.settings,
        most_bytes=request.app.state.most_bytes,
        visitor=visitor,
        may=visitor.user.may if visitor else lambda role: False,
        path=(values.get("here") or request.url.path).partition("?")[0],
        query=request.query_params,
    )
    return HTMLResponse(well_formed(html), status)


def is_urgent(trouble: Trouble) -> bool:
    """Whether work has stopped or failed."""
    return trouble.urgent


def stops_all_work(trouble: Trouble) -> bool:
    """Whether it is urgent, and belongs to no one batch or schedule."""
    return trouble.urgent and not (trouble.batch or trouble.schedule)


def any_trouble(trouble: Trouble) -> bool:
    """For a page that is about all that it is given."""
    return True


async def page(
    request: Request,
    template: str,
    status: int = 200,
    *,
    batch: str | None = None,
    concerns: Callable[[Trouble], object] = is_urgent,
    counts: inbox.InboxCounts | None = None,
    **values: Any,
) -> HTMLResponse:
    """A page under the troubles that `concerns` takes, of those of its `batch` or else of all.

    With `here`, the address that shows it, the page keeps itself up to date. A page that has the
    inbox's `counts` already gives them.
    """
    client = await client_of(request)
    troubles = await client.troubles(batch=batch)
    counts = counts or await client.inbox_counts()
    query, decided = request.query_params, None
    if "done" in query:
        with suppress(InvalidInput, NotFound):
            decided = await client.get(query["done"])
    rows = query.get("rows", "")
    confirmation = _CONFIRMATIONS.get(query.get("did", ""), "")
    return plain_page(
        request,
        template,
        status,
        troubles=[each for each in troubles if concerns(each)],
        waiting=counts.total,
        served=await client.served_queues(),
        decided=decided,
        audit_is_over=decided and await _has_ended_an_audit(client, decided),
        confirmation=confirmation.format(rows=rows if rows.isdecimal() else ""),
        **values,
    )


async def _has_ended_an_audit(client: AsyncClient, decided: Result) -> bool:
    last = last_decision(decided)
    if not (last and last.audit):
        return False
    return not any(each.audit for each in await client.inbox(batch=decided.batch, limit=1))
