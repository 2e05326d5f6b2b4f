"""Sends and receives benchmark traffic with `send --lines` and `recv`, and checks every byte that arrives."""

import fcntl
import os
import subprocess
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from itertools import cycle
from typing import IO, NamedTuple

from machine import WAIT_LIMIT, BenchError, end
from mesh import Site

SIZE = 256
LINE = SIZE + 1
CHUNK_LINES = 1000

# A long run repeats its lines after this many chunks. That is 64 MB, more than a compressor's window.
CHUNKS = 250


def random_lines(count: int) -> bytes:
    """Lines of random bytes, without line ends or bytes that could start a byte order mark."""
    text = bytearray(os.urandom(count * LINE).translate(bytes.maketrans(b"\r\n\xef\xfe\xff", b"abcde")))
    text[SIZE::LINE] = b"\n" * count
    return bytes(text)


@cache
def _pool() -> list[bytes]:
    return [random_lines(CHUNK_LINES) for _ in range(CHUNKS)]


def _chunks(count: int) -> Iterator[bytes]:
    """The same `count` lines at every call. They are generated eagerly, so that is not timed."""
    starts = range(0, count, CHUNK_LINES)
    return (chunk[: (count - start) * LINE] for start, chunk in zip(starts, cycle(_pool())))


class Piped(NamedTuple):
    process: subprocess.Popen[bytes]
    pipe: IO[bytes]

    def finish(self) -> None:
        """Waits for the command, which must succeed."""
        with suppress(BrokenPipeError):
            self.pipe.close()
        if self.process.wait() != 0:
            raise BenchError(f"{self.process.args!r} ended with status {self.process.returncode}")


@contextmanager
def _piped(site: Site, arguments: str) -> Iterator[Piped]:
    """Runs `recv` with a pipe from its stdout, or `send` or `publish` with a pipe to its stdin."""
    ends = (subprocess.PIPE, subprocess.DEVNULL)
    stdin, stdout = ends[::-1] if arguments.startswith("recv") else ends
    process = subprocess.Popen(
        site.command(f"{arguments} --timeout {WAIT_LIMIT}s"), stdin=stdin, stdout=stdout
    )
    pipe = process.stdin or process.stdout
    assert pipe
    try:
        # A large pipe lets this script wake seldom, which leaves the cores to the agents.
        fcntl.fcntl(pipe, fcntl.F_SETPIPE_SZ, 1 << 20)
        yield Piped(process, pipe)
    finally:
        end(process)
        with suppress(BrokenPipeError):
            pipe.close()


def _feed(sender: Piped, chunks: Iterator[bytes]) -> None:
    # If the command has exited, `finish` reports its status, which says more than a broken pipe.
    with suppress(BrokenPipeError):
        sender.pipe.writelines(chunks)
    sender.finish()


def _check(receiver: Piped, chunks: Iterator[bytes]) -> float:
    """Reads and checks every chunk, and returns the time at which the last one arrived."""
    for place, chunk in enumerate(chunks):
        if receiver.pipe.read(len(chunk)) != chunk:
            raise BenchError(f"some message after the first {place * CHUNK_LINES} is missing or wrong")
    arrived = time.perf_counter()
    receiver.finish()
    return arrived


def fill(origin: Site, destination: Site, count: int) -> float:
    """Sends `count` messages to the queue `bulk`. Returns the messages stored per second at the origin."""
    chunks, start = _chunks(count), time.perf_counter()
    with _piped(origin, f"send bulk@{destination.name} --lines") as sender:
        _feed(sender, chunks)
    return count / (time.perf_counter() - start)


def drain(site: Site, count: int) -> float:
    """Receives what `fill` sent, and checks that nothing is left. Returns the messages per second."""
    chunks, start = _chunks(count), time.perf_counter()
    with _piped(site, f"recv bulk --count {count}") as receiver:
        seconds = _check(receiver, chunks) - start
    _check_empty(site)
    return count / seconds


def _check_empty(site: Site) -> None:
    if extra := site.queued("bulk"):
        raise BenchError(f"{extra} more messages arrived than were sent")


def stream(origin: Site, destination: Site, count: int, topic: str | None = None) -> float:
    """Sends and receives concurrently. Returns the messages per second, from first sent to last received.

    With a `topic` the messages are published, and the destination's queue `bulk` must subscribe to it.
    """
    command = f"publish {topic}" if topic else f"send bulk@{destination.name}"
    sent, expected = _chunks(count), _chunks(count)
    # The commands are killed before the thread is joined, so that the thread cannot stay blocked on a pipe.
    with ThreadPoolExecutor(1) as thread, ExitStack() as commands:
        receiver = commands.enter_context(_piped(destination, f"recv bulk --count {count}"))
        start = time.perf_counter()
        sender = commands.enter_context(_piped(origin, f"{command} --lines"))
        feeding = thread.submit(_feed, sender, sent)
        seconds = _check(receiver, expected) - start
        feeding.result()
    _check_empty(destination)
    return count / seconds


class Probe(NamedTuple):
    """A sender and a receiver that stay connected, and pass one message at a time."""

    sender: Piped
    receiver: Piped

    def send(self) -> bytes:
        message = random_lines(1)
        self.sender.pipe.write(message)
        self.sender.pipe.flush()
        return message

    def expect(self, message: bytes) -> None:
        if self.receiver.pipe.read(len(message)) != message:
            raise BenchError("a single message is missing or wrong")

    def latency_ms(self) -> float:
        start = time.perf_counter()
        self.expect(self.send())
        return (time.perf_counter() - start) * 1e3

    def latencies_ms(self, count: int) -> list[float]:
        return [self.latency_ms() for _ in range(count)]

    @contextmanager
    def trickle(self) -> Iterator[list[float]]:
        """Sends a message every 10 ms while the block runs, and at least one. Yields their latencies."""
        latencies: list[float] = []
        over = threading.Event()

        def drip() -> None:
            latencies.append(self.latency_ms())
            while not over.wait(0.01):
                latencies.append(self.latency_ms())

        with ThreadPoolExecutor(1) as thread:
            dripping = thread.submit(drip)
            try:
                yield latencies
            except BaseException:
                end(self.receiver.process)
                raise
            finally:
                over.set()
            dripping.result()


@contextmanager
def probe(origin: Site, destination: Site, priority: str = "normal") -> Iterator[Probe]:
    """Connects a probe, and warms it up with one message."""
    queue = f"probe-{os.urandom(4).hex()}"
    with (
        _piped(origin, f"send {queue}@{destination.name} --lines --priority {priority}") as sender,
        _piped(destination, f"recv {queue} --follow") as receiver,
    ):
        ready = Probe(sender, receiver)
        ready.latency_ms()
        yield ready
