"""A pipeline's stages in the order in which they can run, and the input that each gets."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import lru_cache
from graphlib import CycleError, TopologicalSorter
from typing import Any

from pydantic import Field

from redraft.checks.prose import list_items, list_marks_removed
from redraft.checks.spec import BUILT_IN_JOBS, as_row_fields, with_text_as_data
from redraft.core.errors import InvalidInput
from redraft.core.images import PROMPT_IMAGES
from redraft.core.stages import ITEM
from redraft.core.text import as_object, column_name, is_empty, loose_name, source_column
from redraft.core.validation import Frozen
from redraft.files.rows import Row
from redraft.files.templates import Defaults, Template
from redraft.jobs.job_file import Stage
from redraft.reruns.submit import Specs

MOST_STAGES = 20
MOST_ITEMS = 200
"""For one row, in all its lists together. Each run of the row reads all of its stages."""


class Definition(Frozen):
    """All that a worker needs of a pipeline. Its batch stores it."""

    stages: tuple[Stage, ...]
    specs: dict[str, Specs] = Field(default_factory=dict)
    """By the name of a job."""
    folder: str = ""
    """That of the input, from which the path of an image is taken."""
    all_text: bool = False
    hidden: str | None = None
    """The loose name of a column that no stage may see."""


@contextmanager
def about(stage: Stage) -> Iterator[None]:
    """Adds the stage's name to a mistake."""
    try:
        yield
    except InvalidInput as error:
        raise InvalidInput(f"The stage '{stage.name}': {error}") from None


class Node:
    """A stage with its templates, and its place among the others. `key` is how a placeholder names it."""

    def __init__(self, stage: Stage, definition: Definition) -> None:
        self.stage, self.name, self.key = stage, stage.name, column_name(stage.name)
        self._all_text = definition.all_text
        fields = as_row_fields(stage.job, stage.fields)
        self.defaults = Defaults(stage.prompt, fields, definition.folder)
        self._input = {name: Template(text) for name, text in stage.input.items()}
        self.each = None if stage.each is None else Template(stage.each)
        if self.each and not self.each.only_column:
            raise InvalidInput('each must be one placeholder for a list, such as "{questions}".')
        own = [*self._input.values()]
        if self.each:
            own.append(self.each)
        self.required = self.defaults.required.union(*(each.columns for each in own))
        """The placeholders that must be filled."""
        self.named = self.defaults.used | self.required
        sources = {*map(source_column, self.named)}
        specs = definition.specs.get(stage.job)
        spec = specs and (specs.own or next(iter(specs.fleet), None))
        self.reads = spec.reads if spec else None
        is_read = self.reads is None or definition.hidden in self.reads
        self._hidden = definition.hidden if is_read else None
        self.needs: set[str] = set()
        for key in (column_name(each.name) for each in definition.stages):
            is_a_field = not self.is_built_in and loose_name(key) in (self.reads or ())
            if key in sources or (is_a_field and key != self.key):
                self.needs.add(key)
        self.depth = 0
        """How many lists lie between a row and one of its sessions."""

    @property
    def is_built_in(self) -> bool:
        """Whether its job takes a prompt and checks as its input."""
        return self.stage.job in BUILT_IN_JOBS

    @property
    def is_first(self) -> bool:
        """Whether it runs on the row alone, as it would outside a pipeline."""
        return not (self.needs or self.depth)

    @property
    def list_source(self) -> str:
        """The column, the stage or the item that has the list which its `each` goes over."""
        assert self.each and self.each.only_column
        return source_column(self.each.only_column)

    def input_for(self, cells: Mapping[str, Any], values: Mapping[str, Any]) -> Row:
        """Its job's input, from a row's `cells` and the `values` of the item and the earlier stages.

        A row's own checks are about its first stages. They would hardly fit a translation.
        """
        if self._hidden:
            cells = {name: each for name, each in cells.items() if loose_name(name) != self._hidden}
        known = {**cells, **values}
        given = dict(cells) if self.is_first or not self.is_built_in else {}
        if not self.is_built_in:
            given |= {key: values[key] for key in sorted(self.needs)}
            if self.depth:
                given[ITEM] = values[ITEM]
        elif self._all_text:
            given = with_text_as_data(given)
        try:
            given |= {name: template.value(known) for name, template in self._input.items()}
            return self.defaults.applied(Row(given), known)
        except KeyError as error:
            return Row(given, error=f"{error.args[0]}: the template needs this field.")
        except InvalidInput as error:
            return Row(given, error=str(error))


class Pipeline:
    """The stages as a graph. Making one raises `InvalidInput` if it cannot run."""

    def __init__(self, definition: Definition) -> None:
        self.definition = definition
        if len(definition.stages) > MOST_STAGES:
            raise InvalidInput(f"A pipeline can have at most {MOST_STAGES} stages.")
        self.nodes: dict[str, Node] = {}
        for stage in definition.stages:
            with about(stage):
                self._add(Node(stage, definition))
        self.nodes = {key: self.nodes[key] for key in self._in_order()}
        self.lists: list[Node] = []
        """For each depth from 1 on, a stage whose `each` leads there."""
        for node in self.nodes.values():
            with about(node.stage):
                self._place(node)

    def _add(self, node: Node) -> None:
        if node.key in (ITEM, "prompt") or node.key in self.nodes:
            raise InvalidInput("Its name is taken. Give it another.")
        self.nodes[node.key] = node

    def _in_order(self) -> list[str]:
        """As in the file, except that each comes after those that it needs."""
        try:
            TopologicalSorter({key: node.needs for key, node in self.nodes.items()}).prepare()
        except CycleError as error:
            names = [self.nodes[key].name for key in reversed(error.args[1])]
            if len(names) == 2:
                raise InvalidInput(
                    f"The stage '{names[0]}' needs itself, which is a circle. If {{{names[0]}}} is "
                    "a column, give the stage another name."
                ) from None
            circle = " needs ".join(f"'{name}'" for name in names)
            raise InvalidInput(f"The stages form a circle: {circle}.") from None
        order: list[str] = []
        while len(order) < len(self.nodes):
            left = (key for key in self.nodes if key not in order)
            order.append(next(key for key in left if self.nodes[key].needs <= {*order}))
        return order

    def _place(self, node: Node) -> None:
        node.depth = max((self.nodes[key].depth for key in node.needs), default=0)
        if node.each:
            source = self.nodes.get(node.list_source)
            depth = source.depth + 1 if source else 1
            if depth > len(self.lists):
                self.lists.append(node)
            other = self.lists[depth - 1]
            is_another_list = other.each and other.each.only_column != node.each.only_column
            if is_another_list or node.depth > depth:
                raise InvalidInput(
                    f"It and the stage '{other.name}' go over different lists, so an export could have "
                    "no line for each item. Use the same list, a list within it, or two pipelines."
                )
            node.depth = depth
        if node.stage.job == "generate" and node.stage.prompt is None and not node.is_first:
            raise InvalidInput("It needs a prompt.")
        images = Defaults(None, {PROMPT_IMAGES: node.stage.fields.get(PROMPT_IMAGES, [])})
        written = set(self.nodes)
        if any(each.needs for each in self.lists[: node.depth]):
            written.add(ITEM)
        if {*map(source_column, images.used)} & written:
            raise InvalidInput("An image must come from a column, and not from what a model wrote.")

    def values_for(self, node: Node) -> list[str]:
        """What a stage's placeholders can name besides the row's cells."""
        return [*self.nodes, ITEM] if node.depth else [*self.nodes]

    def columns_of(self, node: Node, placeholders: set[str]) -> set[str]:
        """Those of a stage's placeholders that stand for the row's own cells."""
        others = self.values_for(node)
        return {each for each in placeholders if source_column(each) not in others}

    def items_of(self, depth: int, known: Mapping[str, Any]) -> Sequence[Any]:
        """The items of the list that leads to a depth. Raises `InvalidInput` if it is no list."""
        node = self.lists[depth - 1]
        assert node.each
        try:
            value = as_object(node.each.value(known))
        except KeyError:
            value = None
        if isinstance(value, str) and node.list_source in self.nodes:
            value = [list_marks_removed(line).strip() for line in list_items(value)]
        if not isinstance(value, list):
            raise InvalidInput(f'{node.each.text} is no list. In a cell, write one as ["a", "b"].')
        items = [each for each in value if not is_empty(each)]
        if not items:
            raise InvalidInput(f"{node.each.text} has no items.")
        return items


@lru_cache(32)
def stored_pipeline(stored: str) -> Pipeline:
    """From a batch's field."""
    return Pipeline(Definition.model_validate_json(stored))
