"""Finds the output limit that a reasoning model needs. Its thinking mostly counts towards that limit."""

from __future__ import annotations

import re
from collections import Counter

from redraft.llm.billing import Billed
from redraft.llm.replies import ModelOutput
from redraft.llm.request import Reply

HIGHEST = 32_768
_FACTOR, _FEW = 4, 3
_THINKS_BEYOND_THE_LIMIT, _UNTIL_IT_IS_SEEN = re.compile("grok|^xai:"), 8192
_NAMES_THE_LIMIT = re.compile("max_?(completion|output|new)?_?tokens", re.IGNORECASE)
_NAMES_THE_INPUT = re.compile("context|prompt|input tokens|messages", re.IGNORECASE)


def thinking_used_it_up(reply: Reply, outcome: ModelOutput) -> bool:
    """Whether a reply was cut off because most of its tokens went into reasoning."""
    usage = reply.usage
    if outcome.flaw != "cut_off":
        return False
    if not outcome.text or usage.reasoning > usage.output / 2:
        return True
    if len(outcome.text) < len(reply.text) / 2:  # the rest was reasoning in tags
        return True
    # A token of text is about four characters, so far fewer mean that the rest was not text.
    return reply.reasoned and len(outcome.text) < usage.output


def too_low(model: str, limit: int) -> str:
    """What to tell a person whose model only thinks."""
    return (
        f"The model '{model}' uses up its output limit of {limit:,} tokens on thinking, before it answers. "
        "Raise --max-output-tokens (REDRAFT_MAX_OUTPUT_TOKENS, or the call's max_tokens), or use another model."
    )


class OutputLimits:
    """What one process has learned of its models' thinking."""

    def __init__(self) -> None:
        self._needed: dict[str, int] = {}
        self._highest: dict[str, int] = {}
        self._beyond: dict[str, int] = {}
        self._starved: Counter[tuple[str, int]] = Counter()
        self._answered: Counter[tuple[str, int]] = Counter()

    def start(self, model: str, default: int) -> int:
        """The limit for a call that has set none of its own."""
        return max(default, min(self._needed.get(model, 0), self._highest.get(model, HIGHEST)))

    def beyond(self, model: str) -> int:
        """The tokens to reserve on top of the limit, for a provider whose limit leaves out thinking."""
        if model in self._beyond:
            return 2 * self._beyond[model]
        return _UNTIL_IT_IS_SEEN if _THINKS_BEYOND_THE_LIMIT.search(model) else 0

    def note(self, model: str, usage: Billed, limit: int) -> None:
        """Learn from a reply how far the model's thinking may go beyond its limit."""
        if usage.output > limit or model in self._beyond or _THINKS_BEYOND_THE_LIMIT.search(model):
            self._beyond[model] = max(
                self._beyond.get(model, 0), usage.reasoning, usage.output - limit
            )

    def raise_above(self, model: str, limit: int) -> bool:
        """Give this model's calls more than `limit` from now on. False if there is no more to give."""
        self._needed[model] = max(self._needed.get(model, 0), limit * _FACTOR)
        return limit < self._highest.get(model, HIGHEST)

    def rejected(self, model: str, limit: int, said: str) -> int:
        """The limit to try after a rejection. Other calls keep to it, unless this one's input is to blame."""
        if _NAMES_THE_LIMIT.search(said) and not _NAMES_THE_INPUT.search(said):
            self._highest[model] = min(self._highest.get(model, HIGHEST), limit // 2)
        return limit // 2

    def is_too_low(self, model: str, limit: int, *, starved: bool) -> bool:
        """Note whether thinking `starved` a call at its final limit. True once it does nearly all of them."""
        key = model, limit
        if not starved:
            self._answered[key] += 1
            return False
        self._starved[key] += 1
        return self._starved[key] >= _FEW * max(1, self._answered[key])
