"""The ways in which servers differ, such as strict chat templates. Each is learnt once for a model."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from redraft.core.ids import digest
from redraft.llm.errors import classify_error
from redraft.llm.request import Message, Request, message

_ABOUT_THE_SCHEMA = re.compile("schema|response_format|grammar|structured output", re.IGNORECASE)
_ABOUT_THE_SYSTEM_ROLE = re.compile(
    "system role not supported|developer instruction is not enabled|roles must alternate",
    re.IGNORECASE,
)

_OPENING = Message("user", "Begin.")


@dataclass(frozen=True)
class Quirks:
    """What one model's server has refused."""

    new_limit_field: bool = False
    """It wants `max_completion_tokens`. Other servers ignore that, which would void the budget."""
    system_role: bool = True
    rejected_schemas: frozenset[str] = field(default_factory=frozenset)

    def takes_schema_of(self, request: Request) -> bool:
        """Whether the server should be asked to hold the reply to the request's schema."""
        if not request.schema:
            return False
        return not self.rejected_schemas or _schema_id(request) not in self.rejected_schemas

    def after(self, error: BaseException, request: Request) -> Quirks | None:
        """The quirks to try the request with again, or None if the error tells of none."""
        known, said = classify_error(error), str(error)
        is_rejection = known.cause == "bad_request" if known else _is_misuse(error)
        if not is_rejection:
            return None
        if "max_completion_tokens" in said and not self.new_limit_field:
            return self | Quirks(new_limit_field=True)
        if self.system_role and _ABOUT_THE_SYSTEM_ROLE.search(said):
            return self | Quirks(system_role=False)
        if self.takes_schema_of(request) and _ABOUT_THE_SCHEMA.search(said):
            return self | Quirks(rejected_schemas=frozenset({_schema_id(request)}))
        return None

    def __or__(self, other: Quirks) -> Quirks:
        return Quirks(
            self.new_limit_field or other.new_limit_field,
            self.system_role and other.system_role,
            self.rejected_schemas | other.rejected_schemas,
        )


def _is_misuse(error: BaseException) -> bool:
    """pydantic-ai itself refuses what it knows that a model cannot do, such as a schema."""
    return any(kind.__name__ == "UserError" for kind in type(error).__mro__)


def _schema_id(request: Request) -> str:
    return digest(json.dumps(request.schema))


def strict_turns(messages: Sequence[Message], *, system_role: bool = True) -> list[Message]:
    """One system message first, and then user and assistant in turn, starting with a user's.

    Without `system_role`, the system's text opens the first user message.
    """
    said = [each for each in messages if each.content.strip() or each.images]
    system = "\n\n".join(each.content for each in said if each.role == "system")
    others = [each for each in said if each.role != "system"]
    if system and not (system_role and others):
        system, others = "", [Message("user", system), *others]
    turns = [] if others and others[0].role == "user" else [_OPENING]
    for each in others:
        if turns and turns[-1].role == each.role:
            last = turns[-1]
            text = "\n\n".join(filter(None, [last.content, each.content]))
            turns[-1] = message(each.role, text, last.images + each.images)
        else:
            turns.append(each)
    return [Message("system", system), *turns] if system else turns
