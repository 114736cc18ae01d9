"""`ctx.plan`: where a job stands in its plan, and the moves that it can make."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from redraft.errors import Conflict
from redraft.session.plan import Frame, Move, Plan, PlanStep, push


class PlanView:
    """`ctx.plan`: the session's plan, and the moves that a job can make on it.

    A move takes effect when this attempt is committed, in place of the retry or the advance.

    One that is not possible raises `Conflict` at once.
    """

    def __init__(self, plan: Plan, moves: list[Move] | None) -> None:
        self._plan = self._after = plan
        self._moves = moves

    @property
    def current_step_text(self) -> str:
        """The text of the step that this attempt is for."""
        return self._plan.current.text

    @property
    def position(self) -> int:
        """The current step's place among all the steps, from 0."""
        return self._plan.position

    @property
    def steps(self) -> list[PlanStep]:
        """Every step of the plan, in order."""
        return list(self._plan.steps)

    @property
    def frames(self) -> list[Frame]:
        """The stack of workflows. The last is the current one."""
        return self._plan.frames

    @property
    def context(self) -> Any:
        """The current workflow's context."""
        return self._plan.workflows[self._plan.current.path[-1]].context

    @property
    def outputs(self) -> list[Any]:
        """The best draft of each earlier step that ran, as JSON values."""
        return [step.output for step in self._plan.scored(stop=self._plan.position)]

    def advance(self) -> None:
        """Go to the next step, whatever this draft scores."""
        self._move(Move(kind="advance"))

    def back(self) -> None:
        """Run the previous step again, and then this one."""
        self._move(Move(kind="back"))

    def push(self, name: str, steps: Iterable[str], context: Any = None) -> None:
        """Run a nested workflow next. If this step does not pass, it runs again afterwards."""
        self._move(push(name, steps, context))

    def break_out(self) -> None:
        """Skip the rest of the current workflow."""
        self._move(Move(kind="break_out"))

    def restart(self) -> None:
        """Run the plan again from its first step, as the planner made it."""
        self._move(Move(kind="restart"))

    def _move(self, move: Move) -> None:
        if self._moves is None:
            raise Conflict("Only a job's generator and its scorers can move its plan.")
        self._after = self._after.moved(move)
        self._moves.append(move)
