"""A session in words: where it stands, and what it waits for."""

from __future__ import annotations

import json
import textwrap
from typing import TYPE_CHECKING, Any

from redraft.cli.output.terminal import (
    one_line,
    say,
    say_either,
    say_fact,
    say_facts,
    say_json,
    score,
    table,
)
from redraft.core.text import as_text
from redraft.reports.formatting import cost_of, lost_calls, overruns

if TYPE_CHECKING:
    from redraft.core.result import Result

_LABEL_WIDTH = 12
_WAITS_FOR = {
    "review": "a reviewer: redraft approve | retry | reject {id} --seen {revision}",
    "max_steps": "the same input to be submitted again, or: redraft plan advance {id}",
    "backoff": "its next attempt",
    "error": "another try after an error",
    "outage": "the model's provider",
    "retry_later": "the time that the job asked for",
    "rate_limit": "its turn under the fleet's rate limit",
    "budget": "room in its budget",
    "at_provider": "its call in a provider's batch, since {since}",
    "crash": "a worker that can run it apart from other crash suspects",
    "unknown_job": "a worker that knows its job",
}


def standing(result: Result) -> str:
    """A session's status, with its reason."""
    return f"{result.status} ({result.reason})" if result.reason else result.status


def say_standing(result: Result, as_json: bool) -> None:
    """Print a session's id and status, after a command has changed it."""
    say_either(as_json, result, f"{result.session_id}: {standing(result)}")


def say_result(result: Result, as_json: bool) -> None:
    """Print all that a result holds."""
    if as_json:
        say_json(result)
        return
    from redraft.review.inbox import as_in_inbox

    result = as_in_inbox(result)
    say_facts(_facts(result), _LABEL_WIDTH)
    for step, error in result.post_errors.items():
        say_fact("post step", f"{step} failed: {error}", _LABEL_WIDTH)
    for each in result.interactions:
        said = each.note or ""
        if each.question:
            said = f"{one_line(each.question)} → {one_line(each.answer)}"
        who = f"{each.by or 'nobody named'}, {each.at.astimezone():%Y-%m-%d %H:%M}"
        say_fact(each.kind, f"{said} ({who})", _LABEL_WIDTH)
    _say_tables(result)
    _say_drafts(result)


def _facts(result: Result) -> dict[str, object]:
    usage, plan = result.usage, result.plan
    facts: dict[str, object] = {
        "session": result.session_id,
        "job": result.job,
        "stage": result.stage,
        "key": result.key,
        "tenant": result.tenant,
        "status": standing(result),
        "revision": result.revision,
        "waits for": _waits_for(result),
    }
    if result.due_at:
        facts["due"] = f"{result.due_at.astimezone():%Y-%m-%d %H:%M:%S %Z}"
    if plan and not plan.finished:
        facts["step"] = f"{plan.position + 1} of {len(plan.steps)}: {plan.current.text}"
    if result.question:
        facts["question"] = result.question.text
        facts["answer type"] = json.dumps(result.question.json_schema)
    facts["error"] = result.error
    facts["delivery"] = result.delivery
    if result.outdated:
        facts["outdated"] = "the output is from before the row or its rules changed"
    if result.outdated_output:
        facts["was before"] = one_line(result.outdated_output, 300)
    facts["input"] = one_line(result.input, 300)
    if usage.calls:
        facts["usage"] = f"{usage.calls} calls, {usage.tokens:,} tokens, {cost_of(usage)}"
    facts["lost"] = lost_calls(usage)
    facts["overruns"] = overruns(usage)
    return facts


def _say_tables(result: Result) -> None:
    if result.plan:
        say()
        steps = (
            [i, s.state, score(s.score), one_line(s.text), s.skipped or ""]
            for i, s in enumerate(result.plan.steps, 1)
        )
        table(["STEP", "STATE", "SCORE", "TEXT", "SKIPPED"], steps)
    if result.stages:
        say()
        stages = (
            [label, each.status, score(each.score), each.session_id]
            for label, each in result.stages.items()
        )
        table(["STAGE", "STATUS", "SCORE", "SESSION"], stages)
    if result.attempts:
        say()
        header = ["ATTEMPT", "SCORE", "BAR", "FEEDBACK"]
        rows = [
            [a.number, score(a.score), score(a.threshold), one_line(a.feedback, 100)]
            for a in result.attempts
        ]
        if len({a.model for a in result.attempts}) > 1 or result.attempts[0].choice:
            header.insert(1, "MODEL")
            for row, attempt in zip(rows, result.attempts, strict=True):
                row.insert(1, attempt.model or "")
        table(header, rows)


def _say_drafts(result: Result) -> None:
    from redraft.review.inbox import draft_under_review, kept_drafts

    if result.decision == "edit":
        _say_draft("Draft, as a person edited it", result.output)
    else:
        _say_draft(f"Best draft (score {score(result.score)})", result.output)
    if result.reason == "review" and not (result.done or result.stages):
        for kept in kept_drafts(result):
            if kept.draft != draft_under_review(result):
                _say_draft(kept.label, kept.draft)
    _say_draft("Draft that was not scored", result.unscored_draft)
    _say_draft("Reply that was not usable", result.unusable_draft)


def _say_draft(title: str, draft: Any) -> None:
    if draft is not None:
        text = as_text(draft, indent=2)
        say(f"\n{title}:\n{textwrap.indent(text, '  ')}")


def _waits_for(result: Result) -> str | None:
    id = result.session_id
    if result.done:
        return None
    if result.stages:
        return "its stages"
    if result.reason == "stages":
        return "its row to look at a change"
    if result.question:
        return f"an answer: redraft answer {id} {result.question.id} VALUE --seen {result.revision}"
    if result.reason == "caller" and result.status == "paused":
        if result.plan and not result.plan.is_open:
            return f"the caller: redraft plan advance {id}"
        return (
            f"the caller's next draft or, without auto_retry: redraft retry | approve | reject {id}"
        )
    if result.reason == "caller":
        return "the delay that it was submitted with"
    if result.status == "queued":
        return "its batch's turn, and a worker" if result.batch else "a worker"
    since = result.updated_at and f"{result.updated_at.astimezone():%Y-%m-%d %H:%M:%S %Z}"
    return _WAITS_FOR.get(result.reason or "", "").format(
        id=id, since=since, revision=result.revision
    )
