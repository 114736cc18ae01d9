"""A tutor: explain a point, ask about it, then explain again, ask again or move on.

Each concept is a workflow, each of its points a step, and each turn with the student an attempt.
"""

from typing import Literal

from pydantic import BaseModel

from redraft import Backoff, Context, Policy, Score
from workers.app import app

TURNS_PER_POINT = 3
SCORES = {"understood": 1.0, "partial": 0.5, "confused": 0.0}


class Lesson(BaseModel):
    concepts: dict[str, list[str]]
    """Each concept, with the points to teach."""


class Check(BaseModel):
    comment: str
    verdict: Literal["understood", "partial", "confused"]


class Turn(BaseModel):
    explanation: str | None
    question: str
    answer: str
    check: Check


@app.job(policy=Policy(max_attempts=TURNS_PER_POINT, backoff=Backoff(initial=0), feedback="none"))
async def tutor(lesson: Lesson, ctx: Context) -> Turn:
    point = f"{ctx.plan.frames[-1].name}: {ctx.plan.current_step_text}"
    last: Turn | None = ctx.history[-1].draft if ctx.history else None
    so_far = f" The student said {last.answer!r}. {last.check.comment}" if last else ""
    explanation = None
    if last is None or last.check.verdict == "confused":
        explanation = await ctx.chat(f"Explain {'more simply ' * bool(last)}{point}.{so_far}")
    question = await ctx.chat(f"Ask one short question that tests {point}.{so_far}")
    answer = await ctx.ask("\n\n".join(filter(None, [explanation, question])))
    check = await ctx.chat(f"Check the student's answer: {answer!r}", output=Check)
    if ctx.attempt == TURNS_PER_POINT:
        ctx.plan.advance()  # one hard point should not end the lesson
    return Turn(explanation=explanation, question=question, answer=answer, check=check)


@tutor.planner
async def concepts(lesson: Lesson) -> dict[str, list[str]]:
    return lesson.concepts


@tutor.scorer
async def understanding(lesson: Lesson, turn: Turn) -> Score:
    return Score(SCORES[turn.check.verdict], turn.check.comment)
