"""The calls and batches that the stand-in in batch_provider.py holds."""

import time
from dataclasses import dataclass, field


@dataclass
class Call:
    id: str
    model: str
    body: dict
    half_price: bool = True
    outcome: object = None
    """Text, a Failure, or "expired" or "canceled" in `ending`."""
    ending: str = ""

    @property
    def text(self):
        """Everything that was asked."""
        parts = ("instructions", "input", "system", "messages", "systemInstruction", "contents")
        return " ".join(_texts([self.body.get(name) for name in parts]))

    @property
    def limit(self):
        config = self.body.get("generationConfig", {})
        return (
            self.body.get("max_output_tokens")
            or self.body.get("max_tokens")
            or config["maxOutputTokens"]
        )

    @property
    def tokens(self):
        return len(self.text.split()), min(len(self.outcome.split(" ")), self.limit)

    @property
    def said(self):
        words = self.outcome.split(" ")
        return " ".join(words[: self.limit]), len(words) > self.limit


def _texts(value):
    if isinstance(value, dict):
        value = [value.get(name) for name in ("content", "parts", "text")]
    if isinstance(value, list):
        return [text for each in value for text in _texts(each)]
    return [value] if value else []


@dataclass
class Batch:
    id: str
    key: str
    calls: list
    file: str = ""
    state: str = "in_progress"
    errors: list = field(default_factory=list)
    created: float = field(default_factory=time.time)
    polls: int = 0
