"""Finds a pipeline's mistakes before any call: in what its stages take from each other, and from the rows."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import replace
from difflib import get_close_matches
from typing import Any

from redraft.checks.draft_schema import DraftSchema
from redraft.core.errors import InvalidInput
from redraft.core.stages import ITEM
from redraft.core.text import column_name, source_column
from redraft.files.rows import Row
from redraft.files.templates import Template
from redraft.pipelines.definition import MOST_ITEMS, Node, Pipeline, about

Schema = Mapping[str, Any]
_USUAL_ITEMS = 5


class StageSchemas:
    """What each stage gives, as a JSON Schema. Where that is not known, anything goes."""

    def __init__(self, pipeline: Pipeline, described: Mapping[str, DraftSchema]) -> None:
        self._pipeline, self._described = pipeline, described

    def check(self) -> None:
        """Raises `InvalidInput` for a field that a stage does not give, or an `each` over no list."""
        for node in self._pipeline.nodes.values():
            with about(node.stage):
                for placeholder in sorted(node.required):
                    self._at(placeholder, node)
                if not node.each:
                    continue
                listed = self._list_of(node)
                if listed.get("type", "array") != "array":
                    raise InvalidInput(
                        f"each needs a list, and {node.each.text} is none. Give that `items`."
                    )
                if listed.get("minItems", 0) > MOST_ITEMS:
                    raise InvalidInput(f"A row can have at most {MOST_ITEMS} items.")

    def usual_lines(self, depth: int) -> int:
        """About how many sessions a row has for a stage at a depth."""
        lines = 1
        for node in self._pipeline.lists[:depth]:
            lines *= max(1, self._list_of(node).get("maxItems", _USUAL_ITEMS))
        return min(lines, MOST_ITEMS)

    def _list_of(self, node: Node) -> Schema:
        assert node.each and node.each.only_column
        if node.list_source == ITEM and node.depth > 1:
            return {}
        return self._at(node.each.only_column, node)

    def _at(self, placeholder: str, user: Node) -> Schema:
        first, *steps = re.split(r"[.\[]", placeholder.replace("]", ""))
        schema: Schema = {}
        if first in self._pipeline.nodes:
            schema = self._of(self._pipeline.nodes[first])
        elif first == ITEM and user.depth and self._pipeline.lists[user.depth - 1].needs:
            each = self._pipeline.lists[user.depth - 1].each
            if each and each.only_column and source_column(each.only_column) != ITEM:
                schema = self._at(each.only_column, user).get("items", {})
        for step in steps:
            schema = _part_of(schema, step, placeholder)
        return schema

    def _of(self, node: Node) -> Schema:
        if node.is_built_in:
            return _implied_by(node.stage.fields, is_whole=True)
        described = self._described.get(node.stage.job, DraftSchema())
        if described.edit_schema.get("type") != "string":
            return described.edit_schema
        lists = [each for each in described.checks if each.items is not None]
        return _implied_by(dict(lists[0]) if lists else {}, is_whole=True)


def _implied_by(checks: Mapping[str, Any], *, is_whole: bool = False) -> Schema:
    """As `generate` asks for it. A whole draft with `fields` is one object, whatever its `items`."""
    count = checks.get("items")
    least, most = count if isinstance(count, list | tuple) else (count, count)
    counts = {} if count is None else {"minItems": least, "maxItems": most}
    if checks.get("json_schema") is not None:
        return {**checks["json_schema"], **counts}
    one: Schema = {"type": "string"}
    if fields := checks.get("fields"):
        one = {"type": "object", "properties": {n: _implied_by(dict(f)) for n, f in fields.items()}}
    if count is None or (fields and is_whole):
        return one
    return {"type": "array", "items": one, **counts}


def _part_of(schema: Any, step: str, placeholder: str) -> Schema:
    kind = schema.get("type")
    fields = {column_name(name): each for name, each in schema.get("properties", {}).items()}
    if kind == "array" and step.isdecimal():
        part = schema.get("items")
    elif step in fields:
        part = fields[step]
    elif not isinstance(kind, str) or (kind == "object" and not fields):
        part = None
    else:
        has = f"The fields are: {', '.join(fields)}." if fields else "It has no fields."
        raise InvalidInput(f"{{{placeholder}}} names a field '{step}' that is not there. {has}")
    return part if isinstance(part, dict) else {}


class RowChecker:
    """Holds each row of a submit to the pipeline. What is wrong with all of them is the pipeline's mistake."""

    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline = pipeline
        self._columns: dict[str, None] = {}
        self._needed = {
            (node, name): Template(f"{{{name}}}")
            for node in pipeline.nodes.values()
            for name in sorted(pipeline.columns_of(node, node.required | _own_prompt(node)))
        }
        self._filled: set[tuple[Node, str]] = set()
        self._found: set[tuple[Node, str]] = set()
        self._no_list: str | None = None
        self._has_a_list = False

    def checked(self, row: Row) -> Row:
        """The row, with an error if a stage could not run on it."""
        if row.error:
            return row
        if not isinstance(row.input, dict):
            return replace(row, error="a pipeline needs the row to be an object.")
        self._check_columns(row.input)
        faults = [*self._lacks(row.input), *self._faults_of_first_stages(row.input)]
        if not faults:
            return row
        node, fault = faults[0]
        return replace(row, error=f"the stage '{node.name}': {fault}")

    def finish(self) -> None:
        """Raises `InvalidInput` for a placeholder that no row can fill, or a column that has no list."""
        for node, name in self._needed if self._columns else ():
            with about(node.stage):
                if (node, name) not in self._found:
                    raise InvalidInput(self._unknown(name))
                in_the_prompt = name in Template(node.stage.prompt or "").columns
                if in_the_prompt and (node, name) not in self._filled:
                    raise InvalidInput(f"Its prompt uses '{name}', which is blank in every row.")
        if self._no_list and not self._has_a_list:
            with about(self._pipeline.lists[0].stage):
                raise InvalidInput(self._no_list)

    def _check_columns(self, cells: Mapping[str, Any]) -> None:
        if cells.keys() <= self._columns.keys():
            return
        self._columns |= dict.fromkeys(cells)
        nodes = self._pipeline.nodes
        for column in cells:
            if node := nodes.get(column_name(column)):
                raise InvalidInput(
                    f"The stage '{node.name}' is named like the column '{column}'. Rename one of them."
                )
        for node in nodes.values():
            with about(node.stage):
                names = (*self._columns, *self._pipeline.values_for(node))
                node.defaults.check_syntax(dict.fromkeys(names))

    def _lacks(self, cells: Mapping[str, Any]) -> list[tuple[Node, str]]:
        lacks = []
        for (node, name), template in self._needed.items():
            try:
                if not template.is_blank(cells):
                    self._filled.add((node, name))
                self._found.add((node, name))
            except KeyError:
                lacks.append((node, f"{name}: the template needs this field."))
        return lacks

    def _faults_of_first_stages(self, cells: Mapping[str, Any]) -> list[tuple[Node, str]]:
        pipeline = self._pipeline
        first = [node for node in pipeline.nodes.values() if node.is_first]
        faults = [(node, error) for node in first if (error := node.input_for(cells, {}).error)]
        if pipeline.lists and pipeline.lists[0].list_source not in pipeline.nodes:
            try:
                pipeline.items_of(1, cells)
                self._has_a_list = True
            except InvalidInput as error:
                self._no_list = str(error)
                faults.append((pipeline.lists[0], str(error)))
        return faults

    def _unknown(self, name: str) -> str:
        stages = [node.name for node in self._pipeline.nodes.values()]
        source = source_column(name)
        if source == ITEM:
            return (
                f'It has {{{name}}}, so it needs a list to go over, as in each = "{{questions}}".'
            )
        if name == "prompt":
            return "It needs a prompt, since the rows have no column of that name."
        if source in map(column_name, self._columns):
            return f"{{{name}}} names a field that the column '{source}' does not have."
        message = f"{{{name}}} names no stage and no column."
        if close := get_close_matches(source, [*stages, *self._columns], 1):
            message += f" Did you mean '{close[0]}'?"
        columns = ", ".join(self._columns)[:300]
        return f"{message} The stages are: {', '.join(stages)}. The columns are: {columns}."


def _own_prompt(node: Node) -> set[str]:
    needs_one = node.stage.job == "generate" and node.stage.prompt is None
    return {"prompt"} if needs_one and "prompt" not in node.stage.input else set()
