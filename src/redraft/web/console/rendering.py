"""Renders the console's pages. Jinja escapes every value, so a draft is always shown as text."""

from __future__ import annotations

import difflib
import re
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any
from urllib.parse import urlencode

from fastapi import Request
from fastapi.responses import HTMLResponse, RedirectResponse

from redraft.batches.models import short_name
from redraft.client.asynchronous import AsyncClient
from redraft.core.errors import InvalidInput, NotFound
from redraft.core.progress import last_decision
from redraft.core.result import Result
from redraft.core.status import Reason, Status
from redraft.core.text import as_text
from redraft.core.validation import clip, well_formed
from redraft.reports import formatting
from redraft.reports.page import environment
from redraft.reports.troubles import Trouble
from redraft.review import inbox
from redraft.review.decisions import PAST_TENSE, changed_since
from redraft.review.inbox import best_attempt, failed_gates
from redraft.review.sheets import applied_counts

_STOPPED = {
    Reason.MAX_ATTEMPTS: "It used all its attempts.",
    Reason.PLATEAU: "Its scores had stopped rising.",
    Reason.BUDGET: "Its own budget could not pay for another call.",
    Reason.NOT_WORTH_IT: "Another attempt was not worth its price.",
    Reason.DEADLINE: "Its batch reached its deadline.",
    Reason.MOVED_ON: "The plan moved on from a step that had not passed.",
}

HERE = Path(__file__).parent
_MOST_DIFF_WORDS = 4000
_OWN_PATH = re.compile(r"/(?!/)[\w./?=&%+:~-]*", re.ASCII)
# A link carries only the name of its confirmation, so that nobody can put words into the console.
_CONFIRMATIONS = {
    "undo": "The decision has been taken back.",
    "run": "The run is queued.",
    "rerun": "Rows that will run again: {rows}.",
    "no_rerun": "No row will run again. Rows that are open, invalid, or decided by a person are left alone.",
    "audit": "Rows drawn at random: {rows}. Judge each as it stands. The batch's report has the outcome.",
    "no_audit": "No row is left that has a score, kept its gates, and has not been seen by a person.",
}


def verdict(result: Result) -> str:
    """Who or what decided, and on which grounds. It is empty while nothing has been decided."""
    last = last_decision(result)
    if result.decision and last and result.done:
        said = [
            f"{last.by or 'A reviewer'} {PAST_TENSE[last.kind]} it on {last.at:%Y-%m-%d at %H:%M %Z}."
        ]
        if result.decision == "edit" and not result.plan:
            said.append("A person wrote this output.")
        if last.overruled:
            said.append(f"It breaks {', '.join(last.overruled)}, which they overruled.")
        return " ".join([*said, _grounds(result)]).strip()
    if result.passed and result.plan:
        return "Each step that ran reached the bar."
    if result.status is Status.PAUSED and result.reason is Reason.REVIEW:
        return f"It waits for a reviewer. {_grounds(result)}".strip()
    if result.status in (Status.PASSED, Status.EXHAUSTED) and result.reason:
        return f"{_STOPPED.get(result.reason, '')} {_grounds(result)}".strip()
    return ""


def _grounds(result: Result) -> str:
    best = None if result.plan and result.plan.finished else best_attempt(result)
    if best is None:
        return ""
    if best.flaw:
        return "No attempt gave a usable reply."
    if gates := failed_gates(result):
        return f"Attempt {best.number} fails {', '.join(gates)}."
    return f"Attempt {best.number} scored {best.score:.2f}, and its bar was {best.threshold:.2f}."


def shown(value: Any) -> str:
    """A value as the pages show it."""
    return as_text(value, indent=2, none="null")


def readable(value: Any) -> str:
    """A draft for reading: an object as a line for each field, and a list of texts as lines."""
    if isinstance(value, dict) and value:
        return "\n".join(f"{name}: {readable(each)}" for name, each in value.items())
    if isinstance(value, list) and value and all(isinstance(each, str) for each in value):
        return "".join(f"\n• {each}" for each in value)
    return as_text(value, none="–")


def diff(old: Any, new: Any) -> list[tuple[str, str]]:
    """Runs of words, each "same", "del" or "ins"."""
    before, after = (re.findall(r"\s+|\S+", readable(draft)) for draft in (old, new))
    if max(len(before), len(after)) > _MOST_DIFF_WORDS:  # comparing takes quadratic time
        return [("same", readable(new))]
    runs = []
    for kind, a, b, c, d in difflib.SequenceMatcher(str.isspace, before, after).get_opcodes():
        if kind == "equal":
            runs.append(("same", "".join(after[c:d])))
        else:
            runs += [("del", "".join(before[a:b])), ("ins", "".join(after[c:d]))]
    return [run for run in runs if run[1]]


def url(path: str, **query: object) -> str:
    """A link, with those parts of its query that are not empty."""
    given = urlencode({name: value for name, value in query.items() if value not in (None, "")})
    return f"{path}{'&' if '?' in path else '?'}{given}" if given else path


def from_now(moment: datetime) -> str:
    """Such as "in 3 h" or "5 min ago"."""
    seconds = round((moment - datetime.now(UTC)).total_seconds())
    return (
        f"in {formatting.duration(seconds)}"
        if seconds > 0
        else f"{formatting.duration(-seconds)} ago"
    )


_pages = environment(HERE / "templates")
_pages.filters |= {
    "text": shown,
    "compact": as_text,
    "readable": readable,
    "clip": clip,
    "short": short_name,
    "from_now": from_now,
}
_pages.globals |= {
    "url": url,
    "diff": diff,
    "verdict": verdict,
    "changed_since": changed_since,
    "inbox": inbox,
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
    html = _pages.get_template(template).render(
        around | values,
        settings=request.app.state.settings,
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
    client: AsyncClient = request.app.state.client
    troubles = await client.troubles(batch=batch)
    counts = counts or await client.inbox_counts()
    query, decided = request.query_params, None
    with suppress(InvalidInput, NotFound):
        decided = await client.get(query["done"]) if "done" in query else None
    rows = query.get("rows", "")
    return plain_page(
        request,
        template,
        status,
        troubles=[each for each in troubles if concerns(each)],
        waiting=counts.total,
        decided=decided,
        confirmation=_CONFIRMATIONS.get(query.get("did", ""), "").format(
            rows=rows * rows.isdecimal()
        ),
        **values,
    )
