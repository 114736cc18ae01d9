"""A plan and the moves on it.

A plan is kept as one list of steps with a cursor, and its stack of frames is read off that list.
Popping a frame therefore destroys nothing, which is what lets `back` and `restart` restore it.
"""

from __future__ import annotations

import operator
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Annotated, Any, Literal

from pydantic import Field, ValidationError

from redraft.core.errors import Conflict, InvalidInput, explain
from redraft.core.progress import Best
from redraft.core.validation import MAX_PLAN_STEPS, Frozen, Replaceable, TooLarge, clip

StepState = Literal["todo", "passed", "approved", "below_bar", "skipped"]


class Workflow(Frozen):
    """Named steps to run in order, with any JSON `context` that they share."""

    name: Annotated[str, Field(min_length=1)]
    steps: list[Annotated[str, Field(min_length=1)]]
    context: Any = None


class Frame(Frozen):
    """A workflow on the stack, and how far it has come."""

    name: str
    steps: list[str]
    current_step: int
    context: Any = None


class PlanStep(Frozen):
    """One step, with its best draft once it has run."""

    text: str
    path: tuple[int, ...]
    """Positions in `Plan.workflows` of its workflow and those around it, outermost first."""
    state: StepState = "todo"
    output: Any = None
    score: float | None = None
    attempt: int | None = None
    skipped: str | None = None
    """Why it was skipped."""
    set_aside: Best | None = Field(None, repr=False)
    used: int = Field(0, repr=False)
    """Its best attempt and the attempts that it had used, when another step went ahead."""
    seen_done: bool = Field(False, repr=False, exclude_if=operator.not_)
    """The job's progress check last found its work there."""
    feedback: str | None = Field(None, repr=False, exclude_if=operator.not_)
    """What a rerun found wrong with the draft that is set aside."""
    held: str | None = Field(None, repr=False, exclude_if=operator.not_)
    """Why a person must look again at its text, which they had approved before a rerun."""
    applied: bool = Field(False, repr=False, exclude_if=operator.not_)
    """The job's effect has run on its output."""

    def cleared(self) -> PlanStep:
        """The step as it was before it ran. It is to run again, so its old work is no news."""
        return PlanStep(text=self.text, path=self.path, seen_done=True)


class Move(Frozen):
    """A request to change a plan's position. `push` carries the workflow to insert."""

    kind: Literal["advance", "back", "push", "break_out", "restart"]
    workflow: Workflow | None = None


class Plan(Replaceable):
    """Every step of a session, and the position of the current one."""

    workflows: list[Workflow]
    steps: list[PlanStep]
    position: int = 0
    planned: int
    """The first `planned` workflows are the planner's. The rest were pushed."""
    stretch: int = 0
    """Steps run since the last pause for `max_steps`."""
    looks: int = Field(0, repr=False, exclude_if=operator.not_)
    """How often it has resumed from a pause."""
    has_effect: bool = Field(False, repr=False, exclude_if=operator.not_)
    """The job has an effect, so a worker must see each step that passes before the plan goes on."""

    @classmethod
    def of(cls, workflows: Sequence[Workflow]) -> Plan:
        """A new plan, at the first step of the first workflow."""
        steps = [
            PlanStep(text=text, path=(index,))
            for index, workflow in enumerate(workflows)
            for text in workflow.steps
        ]
        return cls(workflows=list(workflows), steps=_bounded(steps), planned=len(workflows))

    @property
    def finished(self) -> bool:
        """Whether no step is left."""
        return self.position >= len(self.steps)

    @property
    def current(self) -> PlanStep:
        """The step at the present position."""
        return self.steps[self.position]

    @property
    def is_open(self) -> bool:
        """Whether it stands at a step that has yet to pass or be left."""
        return not self.finished and self.current.state == "todo"

    @property
    def frames(self) -> list[Frame]:
        """The stack, bottom first: workflows still to come lie under the current one."""
        open_ = dict.fromkeys(i for step in self.steps[self.position :] for i in step.path[::-1])
        passed = [step.path[-1] for step in self.steps[: self.position]]
        return [
            Frame(**dict(self.workflows[index]), current_step=passed.count(index))
            for index in reversed(open_)
        ]

    @property
    def unapplied(self) -> list[int]:
        """The positions of the steps that have passed or been approved, and await their effect."""
        if not self.has_effect:
            return []
        steps = enumerate(self.steps)
        return [i for i, step in steps if step.state in ("passed", "approved") and not step.applied]

    def scored(self, stop: int | None = None) -> list[PlanStep]:
        """The steps that have run, and so have a draft and a score: all, or those before `stop`."""
        return [step for step in self.steps[:stop] if step.score is not None]

    def recorded(self, state: StepState, **outcome: Any) -> Plan:
        """The plan with a state and an outcome on its current step."""
        held = self.current.held if state == "todo" else None
        return self.with_step(self.position, state=state, applied=False, held=held, **outcome)

    def with_step(self, position: int, **changes: Any) -> Plan:
        """The plan with these fields of one step changed."""
        steps = list(self.steps)
        steps[position] = steps[position].model_copy(update=changes)
        return self.replace(steps=steps)

    def having_seen(self, done: Collection[int]) -> Plan:
        """The plan with a note of which steps the progress check finds done."""
        steps = [
            step.model_copy(update={"seen_done": i in done}) for i, step in enumerate(self.steps)
        ]
        return self.replace(steps=steps)

    def looked_at_again(self, done: Mapping[int, str]) -> Plan:
        """The plan after a pause, when the progress check finds these steps `done`.

        Only what it sees differently counts. A check that cannot see a step's work does not undo
        that step, and a step that is to run again is not skipped for its old work.
        """
        plan = self
        for position, step in enumerate(self.steps):
            if step.state == "todo" and position in done and not (step.seen_done or step.held):
                by_hand = dict(step.cleared()) | {"state": "skipped", "skipped": done[position]}
                plan = plan.with_step(position, **by_hand)
            if not step.seen_done or position in done or step.state in ("todo", "below_bar"):
                continue
            if self.has_effect and step.state != "skipped":
                plan = plan.with_step(position, applied=False)  # its text is still here
            else:
                plan = plan.with_step(position, state="todo", skipped=None, used=0)
        return plan.having_seen(done)

    def skipping(self, why: Mapping[int, str]) -> Plan:
        """Skip those of the given positions that have not run."""
        steps = [
            step.model_copy(update={"state": "skipped", "skipped": why[position]})
            if position in why and step.state == "todo"
            else step
            for position, step in enumerate(self.steps)
        ]
        return self.replace(steps=steps)

    def onward(self) -> Plan:
        """Move to the first step that has yet to run."""
        todo = (position for position, step in enumerate(self.steps) if step.state == "todo")
        return self.replace(position=next(todo, len(self.steps)))

    def moved(self, move: Move) -> Plan:
        """The plan after `move`. Raises `Conflict` if the move is not possible."""
        if move.kind == "restart":
            plan = Plan.of(self.workflows[: self.planned])
            return plan.replace(has_effect=self.has_effect).having_seen(range(len(plan.steps)))
        if move.kind == "back":
            return self._back()
        if self.finished:
            raise Conflict(f"Cannot {move.kind.replace('_', ' ')}: the plan has no steps left.")
        if move.kind == "advance":
            return self.skipping({self.position: "advanced past"}).onward()
        if move.kind == "break_out":
            return self._break_out()
        if move.workflow is None or not move.workflow.steps:
            raise InvalidInput("A pushed workflow needs a name and at least one step.")
        return self._push(move.workflow)

    def _back(self) -> Plan:
        if self.position == 0:
            raise Conflict("Cannot go back: the plan is at its first step.")
        target = self.position - 1
        started = {index for step in self.steps[: target + 1] for index in step.path}
        # A workflow that was pushed after the target is dropped: running the target again may
        # push it again.
        ahead = [
            step.cleared() if position <= self.position else step
            for position, step in enumerate(self.steps[target:], target)
            if step.path[-1] < self.planned or step.path[-1] in started
        ]
        return self.replace(steps=[*self.steps[:target], *ahead], position=target)

    def _break_out(self) -> Plan:
        innermost = self.current.path[-1]
        why = f"broke out of '{self.workflows[innermost].name}'"
        rest = {i: why for i, step in enumerate(self.steps) if innermost in step.path}
        return self.skipping(rest).onward()

    def _push(self, workflow: Workflow) -> Plan:
        """Nested steps run next: after the current step if that is done, else before it."""
        at = self.position if self.current.state == "todo" else self.position + 1
        path = (*self.current.path, len(self.workflows))
        nested = [PlanStep(text=text, path=path) for text in workflow.steps]
        steps = _bounded([*self.steps[:at], *nested, *self.steps[at:]])
        return self.replace(workflows=[*self.workflows, workflow], steps=steps, position=at)


def push(name: str, steps: Iterable[str], context: Any = None) -> Move:
    """The move that runs a nested workflow next."""
    return Move(kind="push", workflow=_workflow(name, steps, context))


def as_workflows(planned: Any) -> list[Workflow]:
    """What a planner returned, as workflows. It may be step texts, or named lists of them."""
    if isinstance(planned, Mapping):
        return [_workflow(name, steps) for name, steps in planned.items()]
    if isinstance(planned, Workflow):
        return [planned]
    if isinstance(planned, list | tuple) and all(isinstance(item, Workflow) for item in planned):
        return list(planned)
    return [_workflow("main", planned)]


def _workflow(name: str, steps: Any, context: Any = None) -> Workflow:
    try:
        return Workflow(name=name, steps=steps, context=context)
    except ValidationError as error:
        raise InvalidInput(f"A workflow is a name and a list of texts: {explain(error)}.") from None


def _bounded(steps: list[PlanStep]) -> list[PlanStep]:
    if len(steps) > MAX_PLAN_STEPS:
        raise TooLarge(f"The plan has {len(steps):,} steps and the limit is {MAX_PLAN_STEPS:,}.")
    return steps


def skip_reasons(done: Collection[int | str] | None, steps: Sequence[str]) -> dict[int, str]:
    """Why each done step is skipped, by position, from what a job's progress check gave."""
    if isinstance(done, str):
        done = [done]
    why: dict[int, str] = {}
    for item in done or ():
        matches = [i for i, text in enumerate(steps) if item in (i, text)]
        if not matches or isinstance(item, bool):
            raise ValueError(
                f"The progress check gave {item!r}, which is no step's text or position."
            )
        reason = done[item] if isinstance(done, Mapping) else "already done"
        why |= dict.fromkeys(matches, clip(str(reason), 500))
    return why
