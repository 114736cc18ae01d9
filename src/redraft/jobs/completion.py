"""A job's own completion rule: a pure function of the attempts, in place of the policy's."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from typing import Any

from redraft.errors import InvalidInput
from redraft.session.attempt import Attempt
from redraft.session.progress import Ruling
from redraft.session.setbacks import Fail

_SAYS: dict[Any, Ruling] = {
    **{word: word for word in ("pass", "retry", "stop", "review")},
    True: "pass",
    False: "retry",
    None: "policy",
}


class CompletionRule:
    """Asks the user's function, and holds it to the answers that the rules know."""

    def __init__(self, fn: Callable[[list[Attempt]], Any]) -> None:
        if inspect.iscoroutinefunction(fn):
            raise InvalidInput(
                "A completion rule is a plain function: it reads scores and awaits nothing."
            )
        self.fn = fn

    def __call__(self, attempts: Sequence[Attempt]) -> Ruling:
        """Drafts are left out, because a rerun asks again when they have been wiped."""
        try:
            said = self.fn([each.model_copy(update={"draft": None}) for each in attempts])
        except Exception as error:
            raise Fail(f"The completion rule raised {type(error).__name__}: {error}") from error
        if not (isinstance(said, str | bool | None) and said in _SAYS):
            raise Fail(
                f"The completion rule gave {said!r}. It must give 'pass', 'retry', 'stop', 'review' or None."
            )
        return _SAYS[said]
