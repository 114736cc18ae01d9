"""A job file as a form, and back. What the form has no control for stays TOML, so nothing of a file is lost."""

from __future__ import annotations

import copy
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import tomli_w
from starlette.datastructures import FormData

from redraft.core.errors import InvalidInput
from redraft.core.policy import Policy
from redraft.core.text import unix_lines
from redraft.files.decoding import parse_toml


class Control(NamedTuple):
    """The control for one key of a job file."""

    label: str
    kind: Literal["text", "line", "lines", "number"]
    hint: str = ""
    table: str | None = None
    """The table that the key is in, if it is not at the top."""


CONTROLS = {
    "prompt": Control("Prompt", "text", "a column's name in braces stands for each row's cell"),
    "system": Control("Standing instructions", "text", "optional, such as a tone of voice"),
    "contains": Control("Must have", "lines", "a word or a {column} on each line"),
    "excludes": Control("Must not have", "lines", "one on each line"),
    "choices": Control("Must be one of", "lines", "for labels, one on each line"),
    "min_words": Control("Fewest words", "number"),
    "max_words": Control("Most words", "number"),
    "max_chars": Control("Most characters", "number"),
    "language": Control("Language", "line", "such as de"),
    "numbers_from": Control("No numbers but those in", "line", "a {column}"),
    "keeps": Control("Keeps the links, tags and numbers of", "line", "a {column}"),
    "rubric": Control("What a judge should look for", "text", "a second call scores each draft"),
    "max_attempts": Control("Attempts for a row", "number", "3 if left empty", "policy"),
}
PART_LIMITS = ("max_words", "max_chars")


@dataclass
class JobForm:
    """The texts of the controls. `parts` has the name and the limits of each field of the output."""

    texts: dict[str, str] = field(default_factory=dict)
    parts: list[tuple[str, ...]] = field(default_factory=list)
    model: str = ""
    reviews: bool = True
    other: str = ""
    is_pipeline: bool = False

    @classmethod
    def of_keys(cls, given: Mapping[str, Any]) -> JobForm:
        """The form that shows a job file."""
        keys = copy.deepcopy(dict(given))
        form = cls(reviews=False, is_pipeline="stages" in keys)
        for name, control in CONTROLS.items():
            if control.table or not form.is_pipeline:
                form.texts[name] = _take(_table(keys, control.table), name, control)
        policy = _table(keys, "policy")
        match policy.get("models"):
            case [str(model)]:
                form.model = model
                del policy["models"]
        if policy.get("review_below") == _threshold(policy):
            form.reviews = bool(policy.pop("review_below"))
        fields = _table(keys, "fields")
        for name, checks in [*fields.items()]:
            if isinstance(checks, dict):
                form.parts.append((name, *(_take(checks, e, CONTROLS[e]) for e in PART_LIMITS)))
            if checks == {}:
                del fields[name]
        form.other = as_toml({name: value for name, value in keys.items() if value != {}})
        return form

    @classmethod
    def of_sent(cls, sent: FormData) -> JobForm:
        """The form as a person has filled it in."""
        columns = [map(str, sent.getlist(f"part_{name}")) for name in ("name", *PART_LIMITS)]
        return cls(
            texts={name: unix_lines(str(sent.get(name, ""))) for name in CONTROLS},
            parts=[each for each in zip(*columns, strict=False) if any(map(str.strip, each))],
            model=str(sent.get("model", "")),
            reviews="reviews" in sent,
            other=unix_lines(str(sent.get("other", ""))),
            is_pipeline="is_pipeline" in sent,
        )

    def keys(self) -> dict[str, Any]:
        """The job file that it means. Raises `InvalidInput`."""
        other = parse_toml(self.other.encode(), "the other settings")
        keys: dict[str, Any] = {"policy": {}, "fields": {}}
        for name, control in CONTROLS.items():
            if (text := self.texts.get(name, "")).strip():
                _table(keys, control.table)[name] = _value(text, control)
        for name, *limits in self.parts:
            if not name.strip() or name.strip() in keys["fields"]:
                raise InvalidInput("Give each part of the text a name of its own.")
            given = zip(PART_LIMITS, limits, strict=True)
            keys["fields"][name.strip()] = {
                k: _value(v, CONTROLS[k]) for k, v in given if v.strip()
            }
        if self.model:
            keys["policy"]["models"] = [self.model]
        if self.reviews:
            keys["policy"]["review_below"] = _threshold(_table(other, "policy"))
        return _merged({name: value for name, value in keys.items() if value != {}}, other)


def as_toml(keys: Mapping[str, Any]) -> str:
    """A job file's text."""
    return tomli_w.dumps(keys, multiline_strings=True)


def in_the_forms_words(message: str) -> str:
    """A mistake in a job file, with each key that has a control called by its label."""
    names = "|".join(name for name in CONTROLS if "_" in name)
    said = re.sub(rf"(?<!['{{])\b({names})\b", lambda key: f"“{CONTROLS[key[1]].label}”", message)
    return said.replace("The policy is not valid: ", "").replace(": Input should", " should")


def _table(keys: dict[str, Any], name: str | None) -> dict[str, Any]:
    found = keys.get(name) if name else keys
    return found if isinstance(found, dict) else {}


def _threshold(policy: Mapping[str, Any]) -> Any:
    return policy.get("threshold", Policy.model_fields["threshold"].default)


def _take(table: dict[str, Any], name: str, control: Control) -> str:
    """A key's text, and the key is removed, if that text would give its value back."""
    value = table.get(name)
    text = "\n".join(map(str, value)) if isinstance(value, list) else str(value)
    fits = control.kind != "line" or "\n" not in text
    fits = fits and (control.kind != "number" or text.isdecimal())
    if name in table and fits and text.strip() and _value(text, control) == value:
        del table[name]
        return text
    return ""


def _value(text: str, control: Control) -> Any:
    if control.kind == "lines":
        return [line.strip() for line in text.split("\n") if line.strip()]
    if control.kind != "number":
        return text
    if not text.strip().isdecimal() or len(text) > 12:
        raise InvalidInput(f"“{control.label}” must be a whole number.")
    return int(text)


def _merged(keys: dict[str, Any], other: Mapping[str, Any]) -> dict[str, Any]:
    for name, value in other.items():
        if name not in keys:
            keys[name] = value
        elif isinstance(keys[name], dict) and isinstance(value, dict):
            _merged(keys[name], value)
        else:
            raise InvalidInput(f"'{name}' is set in the form and in the other settings. Keep one.")
    return keys
