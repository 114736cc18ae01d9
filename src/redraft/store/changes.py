"""Spells a `Change` as the arguments of lua/lib/apply.lua."""

import math

from redraft.session.change import Change
from redraft.session.limits import clip
from redraft.store.scripts import Argument, milliseconds


def arguments_of(change: Change) -> dict[str, Argument]:
    fields = {"error": clip(change.error or ""), **change.fields}
    progress, attempt = change.progress, change.attempt
    if progress:
        fields["progress"] = progress.model_dump_json(exclude_defaults=True)
    if change.plan:
        fields["plan"] = change.plan.model_dump_json(exclude_defaults=True)
    if change.best is not None:
        fields["best"] = change.best
    arguments: dict[str, Argument] = {
        "status": change.status.value,
        "reason": change.reason and change.reason.value,
        "delay": milliseconds(change.delay),
        "expires": change.expires and change.expires.value,
        "line": change.line,
        "score": progress.best.score if progress and progress.best else None,
        "ends_attempt": change.ends_attempt,
        "fields": fields,
        "journal": change.journal,
        "forget": change.forget,
    }
    if attempt:
        arguments |= {
            "attempt": attempt.model_dump_json(exclude_defaults=True),
            "draft": change.draft,
            "event": f'{{"type":"score","attempt":{attempt.number},"score":{attempt.score}}}',
            "bucket": math.ceil(round(attempt.score * 10, 9)),
            "millionths": round(attempt.score * 1e6),
        }
    return arguments
