"""The iterator over the messages of a queue."""

from collections.abc import Callable, Generator
from contextlib import suppress
from typing import Any, Generic, Self, TypeVar

from .. import _native
from .._waiting import complete
from ..errors import Closed, Invalid, TimedOut

T = TypeVar("T")


class Consumer(Generic[T]):
    """The messages of a queue, one or one batch at a time. Several consumers of a queue share its messages.

    The consumer starts when it is awaited, entered or first iterated. Iteration continues across a restart
    of the agent. It ends at the consumer's `count` or `timeout`, or when it or its client is closed.
    """

    def __init__(
        self,
        start: Callable[[], _native.Operation[_native.Consumer]],
        size: int,
        wrap: Callable[[list[_native.Message]], T],
    ) -> None:
        if size < 1:
            raise Invalid("a batch must have room for at least one message")
        self._start = start
        # This is made at once, so that a wrong option raises here. A cancelled start needs another.
        self._starting: _native.Operation[_native.Consumer] | None = start()
        self._is_closed = False
        self._size = size
        self._wrap = wrap
        self._native: _native.Consumer | None = None

    @property
    def queue(self) -> str:
        """The name of the queue, which for a temporary queue is random."""
        if self._native is None:
            raise RuntimeError("the consumer has not started; await it first")
        return self._native.queue

    async def _started(self) -> _native.Consumer:
        if self._native is None:
            starting, self._starting = self._starting or self._start(), None
            self._native = await complete(starting)
            if self._is_closed:
                self._native.close()
        return self._native

    async def _read(self) -> list[_native.Message]:
        """The next messages, or none if iteration has ended."""
        consumer = await self._started()
        with suppress(TimedOut, Closed):
            return await complete(consumer.read(self._size))
        return []

    def close(self) -> None:
        """Ends iteration, in any task or thread, and returns prefetched messages to the queue."""
        self._is_closed = True
        if self._native is not None:
            self._native.close()

    def __await__(self) -> Generator[Any, None, Self]:
        return self.__aenter__().__await__()

    async def __aenter__(self) -> Self:
        await self._started()
        return self

    async def __aexit__(self, *_exception: object) -> None:
        self.close()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> T:
        if messages := await self._read():
            return self._wrap(messages)
        raise StopAsyncIteration
