"""Runs the async client's coroutines for plain code, on one background event loop."""

from __future__ import annotations

import asyncio
import functools
import gc
import os
import threading
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator
from typing import Any, Concatenate, ParamSpec, TypeVar, cast

P = ParamSpec("P")
T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])
_END: Any = object()


class _Background:
    """A forked child has none of its parent's threads, so it starts its own."""

    def __init__(self) -> None:
        self._reset()
        os.register_at_fork(after_in_child=self._after_fork)

    def _after_fork(self) -> None:
        if self._loop:
            gc.freeze()  # collecting the parent's tasks here would close the parent's connections
        self._reset()

    def _reset(self) -> None:
        self._loop: asyncio.AbstractEventLoop | None = None
        self._lock = threading.Lock()

    def loop(self) -> asyncio.AbstractEventLoop:
        with self._lock:
            if self._loop is None:
                self._loop = asyncio.new_event_loop()
                threading.Thread(
                    target=self._loop.run_forever, name="redraft-client", daemon=True
                ).start()
            return self._loop


_background = _Background()


def wait_for(coroutine: Coroutine[Any, Any, T]) -> T:
    """Run a coroutine on the background loop, and give its value."""
    future = asyncio.run_coroutine_threadsafe(coroutine, _background.loop())
    try:
        return future.result()
    except BaseException:  # Ctrl-C must not leave the call running
        future.cancel()
        raise


def wait_to_the_end(coroutine: Coroutine[Any, Any, T]) -> T:
    """Like `wait_for`, but after Ctrl-C it lets the coroutine tidy up. A second Ctrl-C does not wait."""
    begun, ended = threading.Event(), threading.Event()

    async def noting_its_end() -> T:
        begun.set()
        try:
            return await coroutine
        finally:
            ended.set()

    try:
        return wait_for(noting_its_end())
    finally:
        if begun.is_set():
            ended.wait()


def blocking(
    method: Callable[Concatenate[Any, P], Coroutine[Any, Any, T]],
) -> Callable[Concatenate[Any, P], T]:
    """The same method, for a class that keeps the async object as `_async`."""

    @functools.wraps(method)
    def call(self: Any, /, *args: P.args, **kwargs: P.kwargs) -> T:
        return wait_for(method(self._async, *args, **kwargs))

    return call


def documented_as(method: Callable[..., Any]) -> Callable[[F], F]:
    """A decorator with which `help` shows the async method's arguments and docstring."""
    return cast(Callable[[F], F], functools.wraps(method, assigned=["__doc__"]))


def takes_arguments_of(
    method: Callable[Concatenate[Any, P], Any],
) -> Callable[[Callable[..., T]], Callable[Concatenate[Any, P], T]]:
    """Like `documented_as`, and type checkers also see the async method's arguments."""
    return documented_as(method)


def iterate(items: AsyncIterator[T]) -> Iterator[T]:
    """An async iterator's items, for plain code."""

    async def step() -> T:
        return await anext(items, _END)

    while (item := wait_for(step())) is not _END:
        yield item
