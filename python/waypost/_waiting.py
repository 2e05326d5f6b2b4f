"""The two ways to wait for the native module's operations.

The client's logic is written once, as the coroutines of `waypost.aio`, which wait only through `complete` and
`off_loop`. In an event loop those two suspend. Under `run` they block instead, so the same coroutine finishes
in one step and needs no event loop. That is all there is to the blocking client.
"""

import asyncio
import inspect
from collections.abc import Awaitable, Callable, Coroutine
from contextvars import ContextVar
from typing import Any, TypeVar, cast
from weakref import WeakKeyDictionary

from ._native import Operation, Wakeups

T = TypeVar("T")

_is_blocking = ContextVar("waypost_is_blocking", default=False)


class _Waiters:
    """The operations that the tasks of one event loop wait for."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._wakeups = Wakeups()
        self._waiting: dict[int, asyncio.Future[None]] = {}
        loop.add_reader(self._wakeups, self._wake)

    def _wake(self) -> None:
        for token in self._wakeups.take():
            if (future := self._waiting.get(token)) and not future.done():
                future.set_result(None)

    async def until_ready(self, operation: Operation[object]) -> None:
        token = id(operation)
        try:
            while not operation.poll(self._wakeups, token):
                self._waiting[token] = asyncio.get_running_loop().create_future()
                await self._waiting[token]
        except BaseException:
            operation.cancel()
            raise
        finally:
            self._waiting.pop(token, None)


_waiters: WeakKeyDictionary[asyncio.AbstractEventLoop, _Waiters] = WeakKeyDictionary()


async def complete(operation: Operation[T]) -> T:
    """Waits for an operation, and returns its result."""
    if not _is_blocking.get():
        loop = asyncio.get_running_loop()
        if loop not in _waiters:
            _waiters[loop] = _Waiters(loop)
        await _waiters[loop].until_ready(operation)
    return operation.wait()


async def off_loop(function: Callable[..., T | Awaitable[T]], *arguments: object) -> T:
    """Calls a function that does file I/O, without holding up the event loop."""
    result = function(*arguments) if _is_blocking.get() else await asyncio.to_thread(function, *arguments)
    return cast(T, await result if inspect.isawaitable(result) else result)


def run(coroutine: Coroutine[Any, Any, T]) -> T:
    """Runs one of the client's coroutines to its end, and blocks wherever it would wait."""
    previous = _is_blocking.set(True)
    try:
        coroutine.send(None)
    except StopIteration as finished:
        return cast(T, finished.value)
    finally:
        coroutine.close()
        _is_blocking.reset(previous)
    raise TypeError("the blocking client cannot read from an asynchronous source; use waypost.aio")
