"""Calls a user's function, async or plain, and converts values by its annotations."""

from __future__ import annotations

import asyncio
import contextvars
import functools
import inspect
import json
import sys
import typing
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from pydantic import TypeAdapter, ValidationError
from typing_extensions import Format, get_annotations

from redraft.core.errors import InvalidInput, explain
from redraft.core.images import images_in
from redraft.jobs import django_connections
from redraft.llm.json_replies import json_in
from redraft.llm.replies import UnusableReply

event_loop: contextvars.ContextVar[asyncio.AbstractEventLoop] = contextvars.ContextVar("event_loop")
"""Set in the thread of a plain function: the loop that its run is on."""


def running_loop() -> asyncio.AbstractEventLoop | None:
    """This thread's event loop, or None if it runs none."""
    try:
        return asyncio.get_running_loop()
    except RuntimeError:
        return None


class _Threads:
    """Runs plain functions, and remembers those that were given up on but still run."""

    def __init__(self) -> None:
        # A worker's concurrency bounds the threads, so no call ever queues here.
        self._pool = ThreadPoolExecutor(100_000, thread_name_prefix="redraft-job")
        self.abandoned: dict[object, contextvars.Context] = {}

    async def run(self, fn: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        context = contextvars.copy_context()
        context.run(event_loop.set, asyncio.get_running_loop())
        call = self._pool.submit(context.run, _in_thread, fn, args, kwargs)
        try:
            return await asyncio.wrap_future(call)
        finally:
            if not call.done():
                self.abandoned[call] = context
                call.add_done_callback(self.abandoned.pop)


def _in_thread(fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    try:
        with django_connections.managed():
            return fn(*args, **kwargs)
    except StopIteration as error:  # a future cannot carry this one, and would never resolve
        raise RuntimeError("The function raised StopIteration.") from error


threads = _Threads()


async def call(fn: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Call a user's function: here if it is async, else in a thread.

    Whatever `fn` raises comes out as an error of its session, never as a signal to the worker.
    """
    try:
        if inspect.iscoroutinefunction(fn):
            try:
                return await fn(*args, **kwargs)
            except Exception as error:
                await django_connections.after_async_error(error)
                raise
        value = await threads.run(fn, *args, **kwargs)
        return await value if inspect.isawaitable(value) else value
    except (SystemExit, KeyboardInterrupt, asyncio.CancelledError) as error:
        task = asyncio.current_task()
        if isinstance(error, asyncio.CancelledError) and task and task.cancelling():
            raise
        raise RuntimeError(f"The function raised {type(error).__name__}.") from error


class UserFunction:
    """A function that redraft calls with `names` as arguments. It may leave off the last ones."""

    def __init__(self, fn: Callable[..., Any], role: str, names: tuple[str, ...]) -> None:
        self.fn = fn
        self.name: str = getattr(fn, "__name__", type(fn).__name__)
        if sys.version_info >= (3, 14):
            signature = inspect.signature(fn, annotation_format=Format.FORWARDREF)
        else:
            signature = inspect.signature(fn)
        counts = range(len(names), -1, -1)
        arity = next((n for n in counts if _accepts(signature, n)), None)
        if arity is None:
            raise InvalidInput(f"The {role} '{self.name}' must take ({', '.join(names)}).")
        self.arity = arity
        self._first = next(iter(signature.parameters), "")

    async def __call__(self, *args: Any) -> Any:
        """Call it with as many of the arguments as it takes."""
        return await call(self.fn, *args[: self.arity])

    @functools.cached_property
    def input_type(self) -> Any:
        """The annotation of its first parameter."""
        return hint(self.fn, self._first)

    @functools.cached_property
    def returns(self) -> TypeAdapter[Any]:
        """The type that it is annotated to return."""
        return return_adapter(self.fn)


def _accepts(signature: inspect.Signature, count: int) -> bool:
    try:
        signature.bind(*range(count))
    except TypeError:
        return False
    return True


def hint(fn: Callable[..., Any], name: str) -> Any:
    """One annotation. The others are not resolved, so `ctx` may name a type-checking import."""
    while isinstance(fn, functools.partial):
        fn = fn.func
    fn = inspect.unwrap(fn)
    # From Python 3.14, reading annotations evaluates them all unless it is told otherwise.
    annotations = get_annotations(fn, format=Format.FORWARDREF) if inspect.isroutine(fn) else {}
    annotation = annotations.get(name, Any)
    if annotation is Any:
        return Any

    def only() -> None: ...

    only.__annotations__ = {name: annotation}
    try:
        hints = typing.get_type_hints(only, getattr(fn, "__globals__", {}), include_extras=True)
    except NameError as error:
        raise InvalidInput(
            f"Cannot resolve the annotations of '{fn.__name__}': {error}. "
            "Define the type at the top level of the module."
        ) from None
    return hints[name]


def return_adapter(fn: Callable[..., Any]) -> TypeAdapter[Any]:
    """The type that a function is annotated to return."""
    return adapter(hint(fn, "return"))


def adapter(annotation: Any) -> TypeAdapter[Any]:
    """A type's adapter. Building one takes milliseconds, so the most recent are kept."""
    try:
        hash(annotation)
    except TypeError:
        return TypeAdapter(annotation)
    return _cached_adapter(annotation, repr(annotation))


@functools.lru_cache(1024)
def _cached_adapter(annotation: Any, written: str) -> TypeAdapter[Any]:
    """Unions and literals compare equal in any order, but the order as `written` changes the schema."""
    return TypeAdapter(annotation)


def plain(adapter: TypeAdapter[Any], value: Any) -> Any:
    """`value` as JSON types. Raises `ValidationError` if it does not fit."""
    return adapter.dump_python(
        adapter.validate_python(value), mode="json", by_alias=True, round_trip=True
    )


def plain_with_images(adapter: TypeAdapter[Any], value: Any) -> Any:
    """Like `plain`, but images stay as they are for `encode`. As JSON, pydantic takes bytes for text."""
    checked = adapter.validate_python(value)
    mode: Any = "python" if images_in(checked) else "json"
    return adapter.dump_python(checked, mode=mode, by_alias=True, round_trip=True)


def typed(adapter: TypeAdapter[Any], value: Any) -> Any:
    """The reverse of `plain`. It goes through JSON so that strict types accept their own dumps."""
    if isinstance(value, str) and adapter.core_schema["type"] in ("str", "any"):
        return adapter.validate_python(value)
    return adapter.validate_json(json.dumps(value), by_alias=True, by_name=True)


def parse_reply(adapter: TypeAdapter[Any], text: str) -> Any:
    """A typed value from a model's text. One that is not an object may come as {"value": ...}."""
    try:
        value = json_in(text)
    except ValueError as error:
        value, fault = text.strip(), f"The reply is not valid JSON: {error}."
    else:
        fault = ""
    try:
        return typed(adapter, value)
    except ValidationError as error:
        problem = error
    if isinstance(value, dict) and value.keys() == {"value"}:
        try:
            return typed(adapter, value["value"])
        except ValidationError as error:
            problem = error
    raise UnusableReply(
        "malformed", fault or f"The reply does not fit the required type: {explain(problem)}.", text
    )
