"""A link for the soak that can be cut: a forwarder of UDP and TCP on loopback."""

import asyncio
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from machine import HOST


class _Datagrams(asyncio.DatagramProtocol):
    def __init__(self, on_datagram: Callable[[bytes, Any], None]) -> None:
        self._on_datagram = on_datagram

    def datagram_received(self, data: bytes, addr: Any) -> None:
        self._on_datagram(data, addr)


class Wire:
    """Forwards one dialler's traffic from `port` to `target`.

    While the wire is cut, datagrams are silently dropped, and a TCP connection is closed as soon as it
    carries any data. With `holds_data`, that data waits instead, and arrives late when the wire is mended.
    """

    def __init__(self, name: str, port: int, target: int, *, holds_data: bool = False) -> None:
        self.name, self.port, self._target = name, port, target
        self.is_cut, self._holds_data = False, holds_data
        self._dialler: Any = None

    async def run(self) -> None:
        def forth(datagram: bytes, source: Any) -> None:
            self._dialler = source
            if not self.is_cut:
                far.sendto(datagram)

        def back(datagram: bytes, _: Any) -> None:
            if not self.is_cut:
                near.sendto(datagram, self._dialler)

        endpoint = asyncio.get_running_loop().create_datagram_endpoint
        far, _ = await endpoint(lambda: _Datagrams(back), remote_addr=(HOST, self._target))
        near, _ = await endpoint(lambda: _Datagrams(forth), local_addr=(HOST, self.port))
        await (await asyncio.start_server(self._connect, HOST, self.port)).serve_forever()

    async def _connect(self, near: asyncio.StreamReader, to_near: asyncio.StreamWriter) -> None:
        with suppress(OSError, asyncio.CancelledError):
            far, to_far = await asyncio.open_connection(HOST, self._target)
            await asyncio.gather(self._copy(near, to_far), self._copy(far, to_near))
        to_near.close()

    async def _copy(self, source: asyncio.StreamReader, sink: asyncio.StreamWriter) -> None:
        with suppress(OSError):
            while (chunk := await source.read(1 << 16)) and await self._carries():
                sink.write(chunk)
                await sink.drain()
        await self._carries()
        sink.close()

    async def _carries(self) -> bool:
        while self.is_cut and self._holds_data:
            await asyncio.sleep(0.01)
        return not self.is_cut


@contextmanager
def carrying(wires: list[Wire]) -> Iterator[None]:
    """Runs the wires on a thread of their own."""
    over = threading.Event()

    async def run() -> None:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(wire.run()) for wire in wires]
            await asyncio.to_thread(over.wait)
            for task in tasks:
                task.cancel()

    thread = threading.Thread(target=lambda: asyncio.run(run()))
    thread.start()
    try:
        yield
    finally:
        over.set()
        thread.join()
