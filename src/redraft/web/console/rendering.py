"""Renders the console's pages. Jinja escapes every value, so a draft is always shown as text."""

from __future__ import annotations

import difflib
import re
from pathlib import Path
from typing import Any

from fastapi import Request
from fastapi.responses import HTMLResponse

from redraft.report.formatting import lost_calls, overruns
from redraft.report.page import environment
from redraft.session.limits import clip
from redraft.session.result import draft_under_review
from redraft.session.text import as_text

HERE = Path(__file__).parent
_MOST_DIFF_WORDS = 4000


def shown(value: Any) -> str:
    """A value as the pages show it."""
    return as_text(value, indent=2, none="null")


def diff(old: Any, new: Any) -> list[tuple[str, str]]:
    """Runs of words, each "same", "del" or "ins"."""
    before, after = (re.findall(r"\s+|\S+", shown(draft)) for draft in (old, new))
    if max(len(before), len(after)) > _MOST_DIFF_WORDS:  # comparing takes quadratic time
        return [("same", shown(new))]
    runs = []
    for kind, a, b, c, d in difflib.SequenceMatcher(str.isspace, before, after).get_opcodes():
        if kind == "equal":
            runs.append(("same", "".join(after[c:d])))
        else:
            runs += [("del", "".join(before[a:b])), ("ins", "".join(after[c:d]))]
    return [run for run in runs if run[1]]


_pages = environment(HERE / "templates")
_pages.filters |= {"text": shown, "clip": clip, "under_review": draft_under_review}
_pages.globals |= {"diff": diff, "lost_calls": lost_calls, "overruns": overruns}


def page(request: Request, template: str, status: int = 200, **values: Any) -> HTMLResponse:
    """A template as a response."""
    settings = request.app.state.settings
    html = _pages.get_template(template).render(settings=settings, path=request.url.path, **values)
    return HTMLResponse(clip(html, len(html)), status)
