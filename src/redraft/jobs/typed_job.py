"""The half of `Job` that turns inputs and drafts into stored JSON and back, by the generator's types."""

from __future__ import annotations

from functools import cached_property
from typing import Any, Generic, TypeVar, cast

from pydantic import TypeAdapter, ValidationError

from redraft.errors import InvalidInput, explain
from redraft.jobs.functions import UserFunction, adapter
from redraft.jobs.values import plain, plain_with_pictures, typed
from redraft.session.pictures import with_bytes
from redraft.session.result import Result
from redraft.session.shape import closed
from redraft.tables.cells import fit

InputT = TypeVar("InputT")
DraftT = TypeVar("DraftT")


class TypedJob(Generic[InputT, DraftT]):
    """A named generator, whose annotations type its input and its draft."""

    name: str
    generator: UserFunction

    @cached_property
    def input_type(self) -> TypeAdapter[InputT]:
        """The type of the job's input."""
        return adapter(self.generator.input_type)

    @cached_property
    def _draft_schema(self) -> dict[str, Any]:
        try:
            return closed(self.generator.returns.json_schema())
        except Exception:  # a type with no JSON Schema allows any edit
            return {}

    def text_as_draft(self, text: Any) -> Any:
        """The text of a reply that was not usable, if the job's drafts are text. Else None."""
        try:
            return plain(self.generator.returns, text) if text else None
        except ValidationError:
            return None

    def plain_input(self, input: InputT) -> Any:
        """The input, validated, as JSON values. Raises `InvalidInput`."""
        try:
            return plain_with_pictures(self.input_type, input)
        except ValidationError as error:
            raise self._invalid_input(error) from None

    def typed_input(self, stored: Any, *, row: bool) -> InputT:
        """A stored input in the job's own type. A `row`'s cells are fitted to the fields first."""
        try:
            value: InputT = typed(self.input_type, fit(stored, self.input_type) if row else stored)
        except ValidationError as error:
            raise self._invalid_input(error) from None
        return cast(InputT, with_bytes(value))

    def typed_draft(self, stored: Any) -> Any:
        """A stored draft in the job's own type. One from before the type changed stays as it is."""
        try:
            return None if stored is None else typed(self.generator.returns, stored)
        except ValidationError:
            return stored

    def typed_result(self, result: Result) -> Result[DraftT]:
        """The result with its output in the job's own type."""
        if result.plan:
            return result.model_copy(
                update={"output": [*map(self.typed_draft, result.output or ())]}
            )
        return result.model_copy(update={"output": self.typed_draft(result.output)})

    def _invalid_input(self, error: ValidationError) -> InvalidInput:
        return InvalidInput(f"The input does not fit the job '{self.name}': {explain(error)}.")
