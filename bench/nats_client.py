"""A minimal NATS client. It does almost no work per message, so that the benchmark measures the servers.

Outgoing frames are built before the clock starts, and incoming data is searched instead of parsed. To allow
that, each body ends in a NUL and contains no other NUL, no `$` and no line end. The client does not answer
the server's pings, which the server tolerates for some minutes.
"""

import json
import os
import re
import socket
from dataclasses import dataclass
from functools import cache
from typing import Any, Literal

from machine import HOST, WAIT_LIMIT, BenchError

SUBJECT = b"data"
CONSUMER = "reader"

Publishing = Literal["acks", "atomic batches", "fast ingest"]


@dataclass(frozen=True)
class Reading:
    """The settings of the durable consumer."""

    name: str
    pull: bool = False
    # Each ack covers all earlier messages. A push consumer without acks uses flow control instead.
    acks: bool = True
    # The consumer's window, as a multiple of the usual one.
    windows: int = 1


def window(size: int) -> int:
    """How many messages of `size` bytes may be unacknowledged, keeping well within the server's buffers."""
    return min(4000, (16 << 20) // size)


@cache
def bodies(count: int, size: int) -> list[bytes]:
    noise = bytearray(os.urandom(count * size).translate(bytes.maketrans(b"\0$\r\n", b"abcd")))
    noise[size - 1 :: size] = bytes(count)
    return [bytes(noise[start : start + size]) for start in range(0, len(noise), size)]


def publish(subject: bytes, reply: bytes, body: bytes) -> bytes:
    return b"PUB %b %b %d\r\n%b\r\n" % (subject, reply, len(body), body)


class Connection:
    """A connection that is subscribed to one subject."""

    def __init__(self, port: int, subscription: bytes) -> None:
        self._socket = socket.create_connection((HOST, port), WAIT_LIMIT)
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._unfinished = b""
        self.send(b'CONNECT {"verbose":false,"headers":true,"no_responders":true}\r\n')
        self.send(b"SUB %b 1\r\nPING\r\n" % subscription)
        self._greet()

    def _greet(self) -> None:
        """Waits until the subscription is in place. Data after the PONG is kept for the next read."""
        while b"PONG\r\n" not in self._unfinished:
            self._unfinished += self._receive()

    def fileno(self) -> int:
        return self._socket.fileno()

    def close(self) -> None:
        self._socket.close()

    def send(self, frames: bytes) -> None:
        self._socket.sendall(frames)

    def _receive(self) -> bytes:
        if received := self._socket.recv(1 << 20):
            return received
        raise BenchError(f"NATS hung up, after {self._unfinished[-200:]!r}")

    def read_to(self, mark: bytes) -> bytes:
        """Reads the socket once. Returns the data up to the last `mark`, and keeps the rest for later."""
        received = self._unfinished + self._receive()
        cut = received.rfind(mark) + 1
        self._unfinished = received[cut:]
        return received[:cut]


def request(port: int, subject: str, body: dict[str, Any] | None = None) -> dict[str, Any] | None:
    """Calls the JetStream API. Returns None if nothing serves the subject."""
    inbox = b"answer." + os.urandom(8).hex().encode()
    connection = Connection(port, inbox)
    try:
        connection.send(publish(subject.encode(), inbox, json.dumps(body).encode() if body else b""))
        while b"NATS/1.0 503" not in (lines := connection.read_to(b"\n")):
            if found := re.search(rb"^\{.*", lines, re.MULTILINE):
                answer: dict[str, Any] = json.loads(found[0])
                if "error" in answer:
                    raise BenchError(f"NATS refused {subject}: {answer['error']}")
                return answer
        return None
    finally:
        connection.close()


class Producer(Connection):
    """Publishes the messages given to `load`, as far ahead of the acknowledgements as its window allows."""

    def __init__(self, port: int, publishing: Publishing = "acks") -> None:
        self._inbox = b"a" + os.urandom(3).hex().encode()
        super().__init__(port, self._inbox + (b".>" if publishing == "fast ingest" else b""))
        self._publishing = publishing
        self._writes: list[tuple[bytes, int]] = []
        self._window = self._sent = self._acknowledged = 0

    def load(self, messages: list[bytes], ahead: int) -> None:
        """Builds the frames for `messages`, of which `ahead` may be unacknowledged at a time.

        The previous load must be done.
        """
        batch = max(1, ahead // 8)
        if self._publishing == "atomic batches":
            frames = [self._atomic(body, place, batch, len(messages)) for place, body in enumerate(messages)]
        elif self._publishing == "fast ingest":
            frames = [self._fast(body, place, batch, len(messages)) for place, body in enumerate(messages)]
        else:
            frames = [publish(SUBJECT, self._inbox, body) for body in messages]
        step = max(1, min(batch, (64 << 10) // len(messages[0])))
        groups = [frames[start : start + step] for start in range(0, len(frames), step)]
        self._writes = [(b"".join(group), len(group)) for group in reversed(groups)]
        self._window, self._sent, self._acknowledged = ahead, 0, 0

    def _atomic(self, body: bytes, place: int, batch: int, count: int) -> bytes:
        """Builds a frame of an atomic batch. Only the last message, which commits the batch, is answered."""
        number, within = divmod(place, batch)
        headers = b"NATS/1.0\r\nNats-Batch-Id:%d\r\nNats-Batch-Sequence:%d\r\n" % (number, within + 1)
        subjects = SUBJECT
        if within + 1 == batch or place + 1 == count:
            headers += b"Nats-Batch-Commit:1\r\n"
            subjects += b" " + self._inbox
        headers += b"\r\n"
        return b"HPUB %b %d %d\r\n%b%b\r\n" % (subjects, len(headers), len(headers + body), headers, body)

    def _fast(self, body: bytes, place: int, batch: int, count: int) -> bytes:
        """Builds a fast ingest frame. All messages form one batch.

        The reply subject says whether a message starts (0), continues (1) or commits (2) the batch.
        """
        operation = 2 if place + 1 == count else min(place, 1)
        return publish(SUBJECT, b"%b.b.%d.fail.%d.%d.$FI" % (self._inbox, batch, place + 1, operation), body)

    def done(self) -> bool:
        return not self._writes and self._acknowledged == self._sent

    def write(self) -> None:
        while self._writes and self._sent + self._writes[-1][1] - self._acknowledged <= self._window:
            frames, count = self._writes.pop()
            self.send(frames)
            self._sent += count

    def read(self) -> None:
        answers = self.read_to(b"\n")
        if re.search(rb'"err|"gap"|NATS/1.0 5|-ERR', answers):
            raise BenchError(f"NATS refused a message: {answers[-300:]!r}")
        if self._publishing == "acks":
            self._acknowledged += answers.count(b'"seq"')
        elif self._publishing == "atomic batches":
            self._acknowledged += sum(map(int, re.findall(rb'"count":(\d+)', answers)))
        elif counts := re.findall(rb'(?:"ack","seq"|"count"):(\d+)', answers):
            self._acknowledged = int(counts[-1])
        self.write()


class Consumer(Connection):
    """Creates a durable consumer and reads it, with one acknowledgement for each read from the socket."""

    def __init__(self, port: int, stream: str, reading: Reading, size: int) -> None:
        super().__init__(port, b"deliver")
        self._reading = reading
        self._window = window(size) * reading.windows
        self._next = f"$JS.API.CONSUMER.MSG.NEXT.{stream}.{CONSUMER}".encode()
        self._asked = self.received = 0
        config: dict[str, Any] = {"durable_name": CONSUMER, "ack_policy": "all" if reading.acks else "none"}
        if reading.acks:
            config["max_ack_pending"] = self._window
        if not reading.pull:
            config["deliver_subject"] = "deliver"
        self._flow_control = not reading.pull and not reading.acks
        if self._flow_control:
            config |= {"flow_control": True, "idle_heartbeat": 10**9}
        request(
            port, f"$JS.API.CONSUMER.CREATE.{stream}.{CONSUMER}", {"stream_name": stream, "config": config}
        )
        self._pull()

    def _pull(self) -> None:
        if self._reading.pull and (room := self.received + self._window - self._asked) >= self._window // 4:
            self.send(publish(self._next, b"deliver", b"%d" % room))
            self._asked += room

    def read(self) -> None:
        messages = self.read_to(b"\0")
        if self._flow_control:
            # A flow control request that no message has followed yet is answered again at the next read,
            # which is harmless.
            for subject in re.findall(rb"\$JS\.FC\.\S+(?=\s)", messages + self._unfinished):
                self.send(publish(subject, b"", b""))
        if not messages:
            return
        self.received += messages.count(b"\0")
        start = messages.rindex(b"$JS.ACK.")
        subject = messages[start : messages.index(b" ", start)]
        # The subject ends in the stream sequence, the consumer sequence, a time and a pending count.
        if (place := int(subject.split(b".")[-4])) != self.received:
            raise BenchError(f"NATS delivered message {place} at position {self.received}")
        if self._reading.acks:
            self.send(publish(subject, b"", b""))
        self._pull()
