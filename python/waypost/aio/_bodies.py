"""Turns what an application gives as a body into content that can be sent, with an upload if it is large."""

import io
import os
import stat
from pathlib import Path

from .. import _native
from .._waiting import complete, off_loop
from ..types import Body, Content, Duration, Readable

# The bytes that are read from a file at a time.
_PIECE = 1 << 20


async def prepare(
    connection: _native.Connection, body: Body | Content, timeout: Duration | None
) -> _native.Content:
    if content := _native.Content.inline(body):
        return content
    if isinstance(body, Content):
        return (await prepare(connection, body.body, timeout)).described(body.headers, body.event_time)
    if isinstance(body, str | bytes | bytearray | memoryview):
        data = body.encode() if isinstance(body, str) else bytes(body)
        return _native.Content.inline(data) or await _upload(
            connection.upload(len(data), timeout), io.BytesIO(data)
        )
    if isinstance(body, os.PathLike):
        with Path(body).open("rb") as file:
            # With its size known, a file that cannot fit is refused at once, and one whose size changes
            # is an error. The size of a small file is not trusted, because those in /proc claim to be empty.
            status = os.fstat(file.fileno())
            size = status.st_size if stat.S_ISREG(status.st_mode) and status.st_size > _PIECE else None
            return await _upload(connection.upload(size, timeout), file)
    if hasattr(body, "read") and not isinstance(body, io.TextIOBase):
        return await _upload(connection.upload(None, timeout), body)
    raise TypeError(f"a body must be bytes, str, a Path or a binary file, and not {type(body).__name__}")


async def _upload(upload: _native.Upload, file: Readable) -> _native.Content:
    try:
        # A file that does not block returns None when it has no data yet. That is an error, and not its end.
        while (piece := await off_loop(file.read, _PIECE)) != b"":
            if not await complete(upload.write(piece)):
                break
        return await complete(upload.finish())
    finally:
        upload.abort()
