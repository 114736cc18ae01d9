"""`ctx.ask`: the answer is a checkpoint that a person fills."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from pydantic import TypeAdapter, ValidationError

from redraft.core.change import Update
from redraft.core.errors import explain
from redraft.core.ids import digest
from redraft.core.interruptions import Asked, Expired
from redraft.core.progress import Interaction, Question
from redraft.core.record import moment
from redraft.core.status import Reason
from redraft.core.validation import check_seconds, clip, encode
from redraft.engine.checkpoints import Checkpoint
from redraft.jobs.functions import plain, typed

if TYPE_CHECKING:
    from redraft.engine.state import SessionState

NO_DEFAULT: Any = object()


async def answer_to(
    session: SessionState,
    key: str,
    text: str,
    adapter: TypeAdapter[Any],
    timeout: float | None,
    default: Any,
) -> Any:
    """The stored answer. Without one, this raises `Asked`, which parks the session."""
    if default is not NO_DEFAULT:
        default = plain(adapter, default)
    encode(text, "The question", session.checkpoints.max_bytes)
    progress, now = session.progress, session.now
    if key not in session.checkpoints and progress.question and progress.answer_key == key:
        question = progress.question
        if question.deadline is None or now < question.deadline.timestamp():
            raise Asked(question, key)
        if default is NO_DEFAULT:
            raise Expired(Reason.UNANSWERED)
        await _take_default(session, key, question, default)
    if key in session.checkpoints:
        try:
            return typed(adapter, session.checkpoints[key])
        except ValidationError as error:
            # A validator of the type's own can be stricter than its JSON Schema.
            text = f"{text}\n(The last answer did not fit: {clip(explain(error), 500)}.)"
            session.checkpoints.blamed.append(key)
    await session.checkpoints.save(Update(checkpoints=session.checkpoints.take_call_entries(key)))
    deadline = None if timeout is None else moment(now + check_seconds(timeout, "timeout"))
    # The id differs in each generation, so that an old answer cannot land in a new one.
    id = f"q{len(progress.interactions) + 1}-{digest(session.record.order + key, 3)}"
    raise Asked(
        Question(id=id, text=text, json_schema=adapter.json_schema(), deadline=deadline), key
    )


async def _take_default(session: SessionState, key: str, question: Question, default: Any) -> None:
    taken = Interaction(
        kind="default",
        question_id=question.id,
        question=question.text,
        answer=default,
        at=moment(session.now),
    )

    async def take() -> Checkpoint:
        session.note_default(taken)
        return Checkpoint(default, update=Update(progress=session.progress))

    await session.checkpoints.once(key, "The default answer", take)
