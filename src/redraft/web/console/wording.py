"""A session, a batch and a message as an editor reads them, with no internal name and no JSON."""

from __future__ import annotations

import difflib
import re
from collections.abc import Collection, Iterable
from typing import Any

from redraft.batches.models import BatchStatus
from redraft.checks.checks import Checks
from redraft.checks.spec import (
    BUILT_IN_JOBS,
    CHECK_COLUMNS,
    EXTRA_CHECKS,
    CheckSpec,
    extra_checks_in,
)
from redraft.core.fleet import INTERNAL_JOB
from redraft.core.progress import last_decision
from redraft.core.result import Result
from redraft.core.score import Tier
from redraft.core.status import Reason, Status
from redraft.core.text import as_object, as_text
from redraft.core.validation import clip
from redraft.history.models import HistoryEntry
from redraft.reports.formatting import words
from redraft.reports.wording import of_check
from redraft.review.decisions import PAST_TENSE
from redraft.review.inbox import best_attempt

_MOST_DIFF_WORDS = 4000
_JSON_PATH = re.compile(r"(?<!\S)\$\.(?=\w\S*: )")
_STOPPED = {
    Reason.MAX_ATTEMPTS: "It used all its attempts.",
    Reason.PLATEAU: "Its scores had stopped rising.",
    Reason.BUDGET: "Its own budget could not pay for another call.",
    Reason.NOT_WORTH_IT: "Another attempt was not worth its price.",
    Reason.DEADLINE: "Its batch reached its deadline.",
    Reason.MOVED_ON: "The plan moved on from a step that had not passed.",
}
# The library's messages are written for a terminal or for a model. tests/web/test_wording.py
# fails if one is reworded so that its entry no longer matches.
_IN_THE_CONSOLE = {
    "The JSON does not fit its schema: ": "",
    "String should match pattern '\\S'": "it is empty",
    " is a required property": " is missing",
    "'' should be non-empty": "fill it in",
    "with --encoding": "under “How it is read”",
    "with --delimiter": "under “How it is read”",
    "with --sheet": "under “How it is read”",
    "Give the template with --prompt, or send it as it is with --prompt '{prompt}'.": "Write a prompt.",
    "add --allow-shrink, or to keep them, --append": "or to keep them, say so under “Rows that this file lacks”",
    ", or submit it with --no-breaker": "",
    " from the first run on": "",
    "add --key ": "let the rows be named by ",
}
_DONE = PAST_TENSE | {
    "undo": "took back a decision on",
    "submit": "started",
    "sample": "tried a sample of",
    "review": "had a draft scored in",
    "pause": "paused",
    "resume": "resumed",
    "cancel": "cancelled",
    "reprocess": "ran rows again in",
    "audit": "drew an audit of",
    "recount": "recounted",
    "purge": "purged",
    "redeliver": "sent results again",
    "retry_failed": "tried the failed sessions again",
    "set_budget": "set the budget of",
    "purge_tenant": "purged",
    "run_schedule": "ran a schedule",
    "pause_schedule": "paused a schedule",
    "resume_schedule": "resumed a schedule",
    "add_user": "added a user",
    "remove_user": "removed a user",
    **dict.fromkeys(("advance", "back", "push", "break_out", "restart"), "moved the plan of"),
}


def plain(message: object) -> str:
    """Feedback or an error, without what means nothing in a browser."""
    text = _JSON_PATH.sub("", str(message))
    for written, shown in _IN_THE_CONSOLE.items():
        text = text.replace(written, shown)
    return text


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
            said.append(f"They overruled these checks: {'; '.join(map(of_check, last.overruled))}.")
        return " ".join([*said, _grounds(result)]).strip()
    if result.passed and result.plan:
        return "Each step that ran has passed."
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
    if best.tier is Tier.GATE_FAILED:
        faults = " ".join(plain(best.feedback or "").splitlines())
        return f"Attempt {best.number} breaks a check: {faults}"
    if best.score == 1:
        return f"Attempt {best.number} passed every check."
    return f"Attempt {best.number} scored {best.score:.2f}, and {best.threshold:.2f} is needed to pass."


def missed_question(result: Result) -> str:
    """That the latest question was not answered in time, if so."""
    if result.reason is Reason.UNANSWERED:
        return "Nobody answered its question in time, so it has ended."
    asked = [each for each in result.interactions if each.question_id]
    if asked and asked[-1].kind == "default":
        question, answer = asked[-1].question, readable(asked[-1].answer)
        return f"Nobody answered “{question}” in time, so it went on with: {answer}"
    return ""


def waits_for(batch: BatchStatus, served: Collection[str]) -> str:
    """Why a batch that is meant to run does not, or else nothing."""
    if batch.sampled and batch.standing == "paused" and not batch.paused_by_operator:
        return "only a sample has run"
    if batch.state not in ("running", "stopping"):
        return ""
    if batch.queue not in served:
        return "waits for a worker"
    return "waits at the provider" if batch.at_provider and not batch.waiting_for else ""


def job_name(job: str) -> str:
    """A job's name. Those of redraft's own become "pipeline" and "schedule"."""
    return job.removeprefix(INTERNAL_JOB)


def row_name(result: Result, longest: int = 80) -> str:
    """Its key or, for a row with none, its first cell."""
    cells = cells_of(result) if result.batch else None
    first = next(iter(cells.values()), None) if isinstance(cells, dict) else None
    name = result.key or " ".join(as_text(first).split())
    return clip(name, longest) or result.session_id[:12]


def cells_of(result: Result) -> Any:
    """Its input without the checks, which `rules_of` puts into words."""
    has_checks = result.job in BUILT_IN_JOBS and result.reason is not Reason.INVALID_INPUT
    if not (has_checks and isinstance(result.input, dict)):
        return result.input
    given = {name: each for name, each in result.input.items() if name != EXTRA_CHECKS}
    checks = {*CHECK_COLUMNS, *extra_checks_in(given)}
    return {name: each for name, each in given.items() if name not in checks}


def rules_of(checks: Iterable[CheckSpec]) -> list[str]:
    """The rules as the model is told them, but for a schema, which the form's fields show."""
    return [rule for each in checks for rule in _without_schemas(each).rules()]


def _without_schemas(checks: CheckSpec) -> Checks:
    own: dict[str, Any] = {name: getattr(checks, name) for name in CheckSpec.model_fields}
    own["fields"] = {name: _without_schemas(each) for name, each in checks.fields.items()}
    own["json_schema"] = None
    return Checks.model_construct(**own)


def what_happened(entry: HistoryEntry) -> str:
    """An entry of the history as a verb, which its row or its batch follows."""
    if entry.action:
        return _DONE.get(entry.action) or words(entry.action)
    if entry.kind == "result":
        return f"gave the verdict “{entry.status}” on"
    return {
        "call": f"called {entry.model or 'a model'} for",
        "draft": f"wrote attempt {entry.attempt} of",
        "score": f"scored attempt {entry.attempt} again in",
        "replaced": "replaced the earlier result of",
        "copied": "took over another batch's work for",
    }[entry.kind]


def structure(value: Any) -> Any:
    """The object or the list in a text that is JSON, and any other value as it is."""
    found = as_object(value) if isinstance(value, str) and value.lstrip()[:1] in "{[" else value
    return found if isinstance(found, dict | list) else value


def readable(value: Any, indent: str = "") -> str:
    """A draft as text: an object as a line for each field, and a list as a line for each item."""
    value = value if indent else structure(value)
    if isinstance(value, bool):
        return "yes" if value else "no"
    if not isinstance(value, dict | list):
        return as_text(value, none="–")
    if isinstance(value, dict):
        items = [(f"{name}:", each) for name, each in value.items()]
    else:
        items = [("•", each) for each in value]
    lines = []
    for label, each in items:
        inner = readable(each, f"{indent}    ")
        is_nested = isinstance(each, dict | list) and bool(each)
        lines.append(f"{indent}{label}\n{inner}" if is_nested else f"{indent}{label} {inner}")
    return "\n".join(lines) or "–"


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
