"""A job's steps and their order, the conversation that they build, and its completion rule."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, get_args

from redraft.core.attempt import Attempt
from redraft.core.errors import InvalidInput
from redraft.core.ids import ATTEMPT_SCOPE, SESSION_SCOPE
from redraft.core.interruptions import Fail
from redraft.core.post_steps import PostEvent
from redraft.core.progress import Ruling
from redraft.core.text import as_text
from redraft.core.validation import Frozen
from redraft.jobs.code_hashes import redefines
from redraft.jobs.functions import UserFunction
from redraft.llm.request import Message, Role

Phase = Literal["pre", "init", "in", "observe", "post"]

_ORDER: dict[Phase, int] = {"pre": 0, "init": 1, "in": 2, "observe": 2, "post": 3}
_ROLES: dict[Phase, tuple[Role, ...]] = {
    "init": ("user", "system"),
    "observe": ("system", "user"),
}

_SAYS: dict[Any, Ruling] = {
    **{word: word for word in ("pass", "retry", "stop", "review")},
    True: "pass",
    False: "retry",
    None: "policy",
}


@dataclass(frozen=True)
class Step:
    """One function of a flow, with when it runs and how its output joins the conversation."""

    name: str
    phase: Phase
    after: tuple[str, ...]
    function: UserFunction
    once: bool
    optional: bool
    role: Role
    tries: int | None
    on: tuple[PostEvent, ...]
    sees: frozenset[str] = frozenset()
    """Every step that has finished before this one starts."""

    @property
    def key(self) -> str:
        """The key of its checkpoint."""
        return f"{SESSION_SCOPE if self.once else ATTEMPT_SCOPE}@step/{self.name}"

    def hears(self, events: Collection[str]) -> PostEvent | None:
        """The one of these events that a post step is to be called for, if any."""
        return next((each for each in self.on if each in events), None)


class Flow:
    """A job's steps, in the order in which they can run."""

    def __init__(self) -> None:
        self.steps: dict[str, Step] = {}
        """By phase, then in the order declared. Each comes after all that it waits for."""

    def __bool__(self) -> bool:
        return bool(self.steps)

    def phase(self, *phases: Phase) -> list[Step]:
        """The steps of these phases."""
        return [step for step in self.steps.values() if step.phase in phases]

    def add(
        self,
        name: str,
        function: UserFunction,
        phase: Phase,
        after: Iterable[str],
        *,
        once: bool,
        optional: bool,
        role: Role | None,
        tries: int | None,
        on: Iterable[PostEvent] | None,
    ) -> None:
        """Add a step, or raise `InvalidInput` if it cannot stand there."""
        if phase not in _ORDER:
            raise InvalidInput(
                f"Step '{name}': the phase must be one of {', '.join(get_args(Phase))}."
            )
        if name in self.steps and not redefines(function.fn, self.steps[name].function.fn):
            raise InvalidInput(f"There are two steps named '{name}'.")
        roles = _ROLES.get(phase, ("assistant",))
        if role not in (None, *roles):
            raise InvalidInput(
                f"Step '{name}': a step in phase '{phase}' cannot take the {role} role."
            )
        if (once or optional) and phase != "observe":
            raise InvalidInput(f"Step '{name}': only an observation can be `once` or `optional`.")
        if tries is not None and (phase != "post" or tries < 1):
            raise InvalidInput(f"Step '{name}': `tries` is for post steps, and at least 1.")
        if on is not None and phase != "post":
            raise InvalidInput(f"Step '{name}': `on` is for post steps.")
        once = once or phase in ("pre", "init", "post")
        events = _events(name, ["result"] if on is None else [*on])
        step = Step(
            name, phase, tuple(after), function, once, optional, role or roles[0], tries, events
        )
        self._check_waits(step)
        ordered = sorted((self.steps | {name: step}).values(), key=lambda each: _ORDER[each.phase])
        self.steps = {}
        for each in ordered:
            earlier = {s.name for s in self.steps.values() if _ORDER[s.phase] < _ORDER[each.phase]}
            waited = {seen for other in each.after for seen in (other, *self.steps[other].sees)}
            self.steps[each.name] = replace(each, sees=frozenset(earlier | waited))

    def _check_waits(self, step: Step) -> None:
        for other in step.after:
            if other == step.name:
                raise InvalidInput(f"Step '{step.name}' waits for itself, which is a cycle.")
            if other not in self.steps:
                raise InvalidInput(
                    f"Step '{step.name}' waits for '{other}', which is unknown. Define each step "
                    f"below those that it waits for; that also rules out a cycle. "
                    f"Steps so far: {', '.join(self.steps) or 'none'}."
                )
            if _ORDER[self.steps[other].phase] > _ORDER[step.phase]:
                raise InvalidInput(
                    f"Step '{step.name}' ({step.phase}) cannot wait for '{other}', "
                    f"which runs in a later phase ({self.steps[other].phase})."
                )


def _events(step: str, given: Collection[str]) -> tuple[PostEvent, ...]:
    known = get_args(PostEvent)
    if not given or any(each not in known for each in given):
        raise InvalidInput(f"Step '{step}': `on` takes one or more of {', '.join(known)}.")
    return tuple(each for each in known if each in given)


class StepOutput(Frozen):
    """A step's checkpoint: what it returned, and what it did to the history."""

    value: Any = None
    added: tuple[Message, ...] = ()
    replaced: bool = False
    """`added` takes the place of all the messages that the step was given."""


def conversation(
    steps: Iterable[Step], outputs: Mapping[str, StepOutput], seen: Collection[str]
) -> list[Message]:
    """The messages for a caller that has waited for the steps named in `seen`.

    It follows the order in which the steps were declared, not that in which they finished.
    """
    turns: list[tuple[str, Message]] = []
    for step in steps:
        if step.name not in seen or step.phase in ("pre", "post") or step.name not in outputs:
            continue
        output = outputs[step.name]
        added = [(step.name, message) for message in output.added]
        if output.replaced:
            turns = added + [turn for turn in turns if turn[0] not in step.sees]
        else:
            turns += added
        if text := as_text(output.value):
            prefix = f"[Observation from {step.name}]: " if step.phase == "observe" else ""
            turns.append((step.name, Message(step.role, prefix + text)))
    return [message for _, message in turns]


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
