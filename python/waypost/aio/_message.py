"""Received messages, and the verdicts that settle them."""

import os
import pathlib
import secrets
from collections.abc import AsyncIterator, Iterable
from typing import Self

from .. import _native
from .._waiting import complete, off_loop
from ..types import Body, Content, Duration, Path
from ._bodies import prepare


class Message(_native.Message):
    """A reply, a retained value or a dead letter. A message from a queue is a `Delivery`."""

    __slots__ = ()

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.id}, {self.size} bytes>"

    async def chunks(self) -> AsyncIterator[bytes]:
        """Yields the body piece by piece. If `Damaged` is raised, discard the earlier pieces too."""
        download = self._download()
        while (piece := await complete(download.next())) is not None:
            yield piece

    async def save(self, path: Path) -> None:
        """Writes the body to a file, which appears or is replaced only once it is whole and on the disk."""
        target = pathlib.Path(path)
        partial = target.with_name(f".waypost-{secrets.token_hex(8)}")
        download = self._download()
        try:
            with partial.open("xb") as file:
                while (piece := await complete(download.next())) is not None:
                    await off_loop(file.write, piece)
                file.flush()
                await off_loop(os.fsync, file.fileno())
            partial.replace(target)
        finally:
            partial.unlink(missing_ok=True)
        await off_loop(_sync_folder, target.parent)


def _sync_folder(path: pathlib.Path) -> None:
    folder = os.open(path, os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)


def _verdict_after(error: BaseException) -> tuple[str, str]:
    """The verdict and its reason for work that `error` ended. Ctrl-C or a cancellation uses no attempt."""
    if not isinstance(error, Exception):
        return "interrupt", ""
    return "fail", f"{type(error).__name__}: {error}".encode(errors="replace").decode()


class Delivery(Message):
    """A message from a queue, which is delivered again unless it is acknowledged, answered or rejected.

    As a context manager, it is acknowledged at the end of the block, and nacked if the block raises.

    Each verdict waits until the agent has committed it, and raises `Lapsed` if the lease had ended.
    """

    __slots__ = ()

    async def ack(self, *, wait: bool = True, timeout: Duration | None = None) -> None:
        """Acknowledges the message. A request gets an empty reply.

        With `wait=False`, many acknowledgements share a commit, and closing the client waits for them.
        """
        confirmation = self._settle("ack", "", timeout)
        if wait:
            await complete(confirmation)

    async def reply(self, body: Body | Content, *, timeout: Duration | None = None) -> None:
        """Acknowledges the message and sends its reply, in one commit."""
        await complete(self._reply(await prepare(self._connection(), body, timeout), timeout))

    async def nack(self, *, timeout: Duration | None = None) -> None:
        """Reports that this attempt failed. The message is delivered again, after a pause that grows."""
        await complete(self._settle("nack", "", timeout))

    async def retry(self, *, timeout: Duration | None = None) -> None:
        """As `nack`, but with no pause, so that later messages do not overtake this one."""
        await complete(self._settle("retry", "", timeout))

    async def reject(self, reason: str, *, timeout: Duration | None = None) -> None:
        """Makes the message a dead letter at once. A request fails with this reason."""
        await complete(self._settle("reject", reason, timeout))

    async def release(self, *, timeout: Duration | None = None) -> None:
        """Returns a message on which no work was started to its queue. The attempt does not count."""
        await complete(self._settle("release", "", timeout))

    async def extend(self, time: Duration, *, timeout: Duration | None = None) -> None:
        """Makes the lease last for `time` from now, even if this process ends."""
        await complete(self._extend(time, timeout))

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, _class: object, error: BaseException | None, _traceback: object) -> None:
        await settle_after([self], error)


class Batch(list[Delivery]):
    """Messages that arrived together. As a context manager, it settles them as a `Delivery` does itself."""

    async def ack(self, *, timeout: Duration | None = None) -> None:
        """Acknowledges those of the messages that are not yet settled."""
        if self:
            await complete(self[0]._connection().settle_all(self, "ack", "", timeout))

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, _class: object, error: BaseException | None, _traceback: object) -> None:
        await settle_after(self, error)


async def settle_after(messages: Iterable[_native.Message], error: BaseException | None) -> None:
    """Acknowledges the messages that are not yet settled, or gives them back after an `error`."""
    if not (messages := list(messages)):
        return
    connection = messages[0]._connection()
    if error is None:
        await complete(connection.settle_all(messages, "ack", "", None))
    else:
        # The exception must not wait for an agent that may be away.
        connection.settle_all(messages, *_verdict_after(error), None)
