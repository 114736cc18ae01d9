"""Training data from results: passed rows as chat examples, and their drafts as preference pairs."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, Literal

from redraft.errors import InvalidInput
from redraft.session.attempt import Attempt
from redraft.session.columns import loose_name
from redraft.session.pictures import PROMPT_IMAGES, pictures_in, references, short_name
from redraft.session.result import Result
from redraft.session.text import as_text
from redraft.session.transcript import Turn

Form = Literal["results", "chat", "pairs"]


def chat_examples(result: Result) -> Iterator[dict[str, Any]]:
    """A passed row as `messages` that end with its output. A plan gives one for each step."""
    for prompt, output, _ in _tasks(result):
        yield {"messages": [*prompt, _answer(output)]}


def preference_pairs(result: Result) -> Iterator[dict[str, Any]]:
    """A `prompt` with the `chosen` output of a passed row, for each of its `rejected` drafts."""
    for prompt, output, attempts in _tasks(result):
        # A cut-off or filtered reply says nothing of what the model should prefer.
        failed = (
            as_text(each.draft)
            for each in attempts
            if not each.passed and each.flaw in (None, "refused", "recited", "malformed")
        )
        for draft in dict.fromkeys(failed):
            if draft.strip() and draft != as_text(output):
                yield {"prompt": prompt, "chosen": [_answer(output)], "rejected": [_answer(draft)]}


def _tasks(result: Result) -> Iterator[tuple[list[dict[str, Any]], Any, Sequence[Attempt]]]:
    if not result.passed:
        return
    steps = enumerate(result.plan.steps) if result.plan else ()
    done = [(n, step.output, step.attempt) for n, step in steps if step.attempt]
    for step, output, best in done if result.plan else [(None, result.output, result.best_attempt)]:
        attempts = [each for each in result.attempts if each.step == step]
        if turns := _prompt(result, attempts[0].number if attempts else None, best):
            pictures = {short_name(each): each for each in pictures_in(result.input)}
            yield [_message(turn, pictures) for turn in turns], output, attempts


def _prompt(result: Result, first: int | None, best: int | None) -> Sequence[Turn]:
    """The first attempt's request has no feedback in it. One with earlier replies fits only its own draft."""
    asked = {call.attempt: call.messages for call in result.calls if call.caller == "generator"}
    turns = asked.get(first, ())
    if not turns or any(turn.role == "assistant" for turn in turns):
        turns = asked.get(best, turns)
    if not turns and result.job == "generate":
        given = {loose_name(name): cell for name, cell in result.input.items()}
        said = [("system", given.get("system")), ("user", given["prompt"])]
        images = tuple(map(short_name, references(result.input.get(PROMPT_IMAGES))))
        return [
            Turn(role=role, content=str(text), images=images * (role == "user"))
            for role, text in said
            if text
        ]
    if not turns and result.usage.calls and not result.calls:
        raise InvalidInput(
            f"The row {result.key or result.session_id} ran without keep_calls, so its prompt was "
            "not kept. Run the batch with --keep-calls from its start."
        )
    return turns


def _message(turn: Turn, pictures: dict[str, str]) -> dict[str, Any]:
    message = turn.model_dump(exclude={"images"})
    if turn.images:
        shown = [
            {"type": "image_url", "image_url": {"url": pictures.get(n, n)}} for n in turn.images
        ]
        message["content"] = [*shown, {"type": "text", "text": turn.content}]
    return message


def _answer(draft: Any) -> dict[str, str]:
    return {"role": "assistant", "content": as_text(draft)}
