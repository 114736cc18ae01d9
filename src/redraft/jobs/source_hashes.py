"""A hash of a function's source, by which a rerun notices that a scorer or a generator was edited.

It covers what the function names in its own module, and in the user's modules that it imports. It is
the same on any machine and after any change of layout, comments or docstrings, because a false alarm
costs money. So it leaves out what only running the code would show, such as a file's content.
"""

from __future__ import annotations

import ast
import inspect
import linecache
import sys
import sysconfig
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache, partial
from importlib.util import resolve_name
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

from redraft.core.ids import digest

_LIBRARIES = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)


class _Module(NamedTuple):
    """A module's functions by their first line, and its statements by the names that they define."""

    functions: dict[int, list[ast.AST]]
    definitions: dict[str, list[ast.AST]]
    imports: dict[str, list[tuple[str, str]]]
    """For each name of a `from` import, and for "*": the module, and the name there."""


def source_hash(function: Any) -> str:
    """The hash, or nothing for a function that is redraft's or has no source file."""
    walk = _Walk()
    walk.add(function)
    return digest("\n".join(sorted(walk.parts)), 6) if walk.parts else ""


class _Walk:
    """Collects the code that a function reaches."""

    def __init__(self) -> None:
        self.parts: set[str] = set()
        self._seen: set[object] = set()
        self._package = ""

    def add(self, value: Any) -> None:
        if isinstance(value, partial):
            self._add_values(dict(enumerate(value.args)) | value.keywords)
            self.add(value.func)
        elif inspect.ismethod(value):
            self.add(value.__func__)
            self.add(type(value.__self__))
        elif isinstance(value, FunctionType):
            self._add_function(inspect.unwrap(value))
        elif isinstance(value, type):
            if module := inspect.getmodule(value):
                self._add_name(value.__name__, vars(module), set())
        elif callable(value):
            self.add(type(value))

    def _add_function(self, function: Any) -> None:
        if not isinstance(function, FunctionType) or function in self._seen:
            return
        self._seen.add(function)
        module = self._module_of(function.__globals__)
        if module is None:
            return
        for node in module.functions.get(function.__code__.co_firstlineno, ()):
            self._add_node(node, function.__globals__)
            inner = (each for each in ast.walk(node) if isinstance(each, ast.Nonlocal))
            assigned = {name for each in inner for name in each.names}
            cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
            for name, cell in cells:
                if name not in assigned:
                    with suppress(ValueError):  # it has yet to be assigned
                        self._add_values({name: cell.cell_contents})

    def _module_of(self, namespace: dict[str, Any]) -> _Module | None:
        """A module's source, unless it is installed and of another package than the function itself."""
        path, package = namespace.get("__file__"), str(namespace.get("__name__")).partition(".")[0]
        if not isinstance(path, str) or package == "redraft":
            return None
        self._package = self._package or package
        if path.startswith(_LIBRARIES) and package != self._package:
            return None
        linecache.checkcache(path)
        return _parsed("".join(linecache.getlines(path, namespace)))

    def _add_values(self, values: dict[Any, Any]) -> None:
        """Of what a function was made with, only that counts which cannot change as it runs."""
        for name, value in values.items():
            if isinstance(value, str | int | float):
                self.parts.add(f"{name} = {value!r}")
            elif isinstance(value, FunctionType):
                self._add_function(inspect.unwrap(value))

    def _add_node(self, node: ast.AST, namespace: dict[str, Any]) -> None:
        self.parts.add(ast.unparse(node))
        inner = [*ast.walk(node)]
        stored = (e for e in inner if isinstance(e, ast.Name) and not isinstance(e.ctx, ast.Load))
        own = {each.id for each in stored} | {e.arg for e in inner if isinstance(e, ast.arg)}
        attributes = {each.attr for each in inner if isinstance(each, ast.Attribute)}
        for name in {each.id for each in inner if isinstance(each, ast.Name)} - own:
            self._add_name(name, namespace, attributes)

    def _add_name(self, name: str, namespace: dict[str, Any], attributes: set[str]) -> None:
        module, value = self._module_of(namespace), namespace.get(name)
        if module is None:
            return
        if isinstance(value, ModuleType):
            for attribute in attributes & vars(value).keys():
                self._add_name(attribute, vars(value), set())
        elif (id(namespace), name) not in self._seen:
            self._seen.add((id(namespace), name))
            for node in module.definitions.get(name, ()):
                self._add_node(node, namespace)
            for source, original in (*module.imports.get(name, ()), *module.imports.get("*", ())):
                with suppress(ImportError, KeyError):  # it is imported only on some condition
                    origin = sys.modules[resolve_name(source, namespace.get("__package__"))]
                    self._add_name(name if original == "*" else original, vars(origin), attributes)
            if name not in module.definitions and isinstance(value, FunctionType | type):
                self.add(value)
            elif name not in module.definitions and isinstance(value, str | int | float):
                self._add_values({name: value})


@lru_cache(64)
def _parsed(source: str) -> _Module | None:
    try:
        tree = ast.parse(source)
    except SyntaxError:  # the file has been edited since it was imported
        return None
    module = _Module(defaultdict(list), defaultdict(list), defaultdict(list))
    for node in ast.walk(tree):
        if isinstance(node, (*_FUNCTIONS, ast.ClassDef)) and ast.get_docstring(node) is not None:
            del node.body[0]
        if isinstance(node, _FUNCTIONS):
            module.functions[min(each.lineno for each in (node, *node.decorator_list))].append(node)
            node.decorator_list = []  # they name the whole job
        elif isinstance(node, ast.Lambda):
            module.functions[node.lineno].append(node)
    for statement in _statements_in(tree):
        if isinstance(statement, ast.ImportFrom):
            source = "." * statement.level + (statement.module or "")
            for alias in statement.names:
                module.imports[alias.asname or alias.name].append((source, alias.name))
        for name in _names_defined_by(statement):
            module.definitions[name].append(statement)
    return module


def _statements_in(node: ast.AST) -> Iterator[ast.stmt]:
    """Those that run when a module is imported, also under an `if`, a `try` or a `with`."""
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.If) and "__name__" in ast.unparse(child.test):
            continue
        if isinstance(child, ast.If | ast.Try | ast.ExceptHandler | ast.With):
            yield from _statements_in(child)
        elif isinstance(child, ast.stmt):
            yield child


def _names_defined_by(statement: ast.stmt) -> list[str]:
    if isinstance(statement, (*_FUNCTIONS, ast.ClassDef)):
        return [statement.name]
    match statement:
        case ast.Expr(
            ast.Call(ast.Attribute(ast.Name(name), "add" | "append" | "extend" | "update"))
        ):
            return [name]
        case ast.Assign([ast.Subscript(ast.Name(name))]):
            return [name]
    if not isinstance(statement, ast.Assign | ast.AnnAssign | ast.AugAssign):
        return []
    names = (each for each in ast.walk(statement) if isinstance(each, ast.Name))
    return [each.id for each in names if isinstance(each.ctx, ast.Store)]
