"""Training data from results: passed rows as chat examples, and their drafts as preference pairs."""

from __future__ import annotations

import logging
import re
from collections.abc import Iterable, Iterator, Sequence
from difflib import SequenceMatcher
from typing import Any, Literal

from redraft.checks.spec import TEXT_ONLY
from redraft.core.attempt import Attempt
from redraft.core.calls import ModelCall, Turn
from redraft.core.errors import InvalidInput
from redraft.core.images import PROMPT_IMAGES, images_in, references, short_name
from redraft.core.result import Result
from redraft.core.text import as_text, loose_name

Form = Literal["results", "chat", "pairs"]
Messages = list[dict[str, Any]]
log = logging.getLogger("redraft.export")
_COMPARED = 400


class _NotKept(Exception):
    """A row's prompt is not known."""


def examples(results: Iterable[Result], form: Form) -> Iterator[dict[str, Any]]:
    """The lines of a "chat" or a "pairs" export. Rows whose prompts were not kept are left out."""
    made = missing = 0
    for result in results:
        try:
            lines = [*(_chat_examples if form == "chat" else _preference_pairs)(result)]
        except _NotKept:
            lines, missing = [], missing + 1
        made += len(lines)
        yield from lines
    said = f"{missing:,} of the passed rows ran without keep_calls, so their prompts were not kept."
    if missing and not made:
        raise InvalidInput(f"{said} Run the batch with --keep-calls from its start.")
    if missing:
        log.warning("%s They are left out.", said)


def _chat_examples(result: Result) -> Iterator[dict[str, Any]]:
    """A passed row as `messages` that end with its output. A plan gives one for each step."""
    for prompt, working, output, _ in _tasks(result):
        yield {"messages": [*prompt, *working, _answer(output)]}


def _preference_pairs(result: Result) -> Iterator[dict[str, Any]]:
    """A `prompt` with the `chosen` output of a passed row, for each of its `rejected` drafts."""
    for prompt, _, output, attempts in _tasks(result):
        # A cut-off or filtered reply says nothing of what the model should prefer.
        failed = (
            as_text(each.draft)
            for each in attempts
            if not each.passed and each.flaw not in ("empty", "cut_off", "broken_off", "filtered")
        )
        for draft in dict.fromkeys(failed):
            if draft.strip() and draft != as_text(output):
                yield {"prompt": prompt, "chosen": [_answer(output)], "rejected": [_answer(draft)]}


def _tasks(result: Result) -> Iterator[tuple[Messages, Messages, Any, Sequence[Attempt]]]:
    """Each output with its prompt, the turns that led from that to it, and its attempts.

    The prompt is the first attempt's, which has no feedback in it.
    """
    if not result.passed:
        return
    steps = enumerate(result.plan.steps) if result.plan else ()
    done = [(n, step.output, step.attempt) for n, step in steps if step.attempt]
    images = {short_name(each): each for each in images_in(result.input)}
    for step, output, best in done if result.plan else [(None, result.output, result.best_attempt)]:
        attempts = [each for each in result.attempts if each.step == step]
        said = {each.number: _conversation(result, each) for each in attempts}
        opening, working = said.get(best or 0, ((), ()))
        opening = (attempts and said[attempts[0].number][0]) or opening or _own_prompt(result)
        if opening:
            prompt, rest = (
                [_message(turn, images) for turn in each] for each in (opening, working)
            )
            yield prompt, rest, output, attempts


def _conversation(result: Result, attempt: Attempt) -> tuple[Sequence[Turn], Sequence[Turn]]:
    """The request that opened the conversation in which a draft was written, and the turns after it.

    A generator may make other calls too, so that is the one with the reply most like the draft.
    """
    calls = [c for c in result.calls if c.caller == "generator" and c.attempt == attempt.number]
    if len(calls) < 2:
        return calls[0].messages if calls else (), ()
    draft = as_text(attempt.draft)[:_COMPARED]

    def likeness(call: ModelCall) -> float:
        replies = [call.reply, *(str(each["function"]["arguments"]) for each in call.tool_calls)]
        ends = (part for each in replies for part in (each[:_COMPARED], each[-_COMPARED:]))
        return max(SequenceMatcher(None, draft, each, autojunk=False).ratio() for each in ends)

    turns = max(reversed(calls), key=likeness).messages
    opening = next(c.messages for c in calls if turns[: len(c.messages)] == c.messages)
    return opening, turns[len(opening) :]


def _own_prompt(result: Result) -> Sequence[Turn]:
    """For a row with no kept call. That of `generate` has its prompt in its input."""
    if result.job != "generate":
        if result.usage.calls and not result.calls:
            raise _NotKept
        return ()
    given = {loose_name(name): cell for name, cell in result.input.items()}
    said = [("system", given.get("system")), ("user", given["prompt"])]
    images = tuple(map(short_name, references(result.input.get(PROMPT_IMAGES))))
    return [
        Turn(role=role, content=str(text), images=images * (role == "user"))
        for role, text in said
        if text
    ]


def _message(turn: Turn, images: dict[str, str]) -> dict[str, Any]:
    message = turn.model_dump(exclude={"images"})
    if turn.role == "user":  # a model that learns from this should need no such reminder
        message["content"] = re.sub(rf"\n+{re.escape(TEXT_ONLY)}$", "", turn.content)
    if turn.images:
        shown = [{"type": "image_url", "image_url": {"url": images.get(n, n)}} for n in turn.images]
        message["content"] = [*shown, {"type": "text", "text": message["content"]}]
    return message


def _answer(draft: Any) -> dict[str, str]:
    return {"role": "assistant", "content": as_text(draft)}
