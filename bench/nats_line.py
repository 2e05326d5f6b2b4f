"""NATS JetStream set up to do waypost's job: three servers in a line, each of which stores every message.

Each server is a JetStream domain with one file-backed stream of one replica. Each is a leaf node of the
previous server, and sources that server's stream. There is no TLS and no authentication. Producers await
acknowledgements at the first server, and a durable consumer reads at the last.
"""

import json
import selectors
import socket
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from machine import HOST, WAIT_LIMIT, BenchError, Daemon, free_ports, scratch, wait_until
from nats_client import SUBJECT, Consumer, Producer, Publishing, Reading, bodies, request, window
from nats_install import server

PUBLISHINGS: list[Publishing] = ["acks", "atomic batches", "fast ingest"]
READINGS = [
    Reading("push"),
    Reading("push, 3 times the window", windows=3),
    Reading("push, flow control, no acks", acks=False),
    Reading("pull", pull=True),
    Reading("pull, no acks", pull=True, acks=False),
]


@dataclass(frozen=True)
class Setup:
    """How NATS is configured and used. The defaults are the reference with which waypost is compared."""

    syncing: bool = False
    publishing: Publishing = "acks"
    reading: Reading = READINGS[0]

    def __str__(self) -> str:
        return f"{self.publishing}; {self.reading.name}"


class Server:
    """One nats-server. Its domain and its stream have the same name as the server."""

    def __init__(self, root: Path, name: str, setup: Setup, before: "Server | None") -> None:
        self.name = name
        self.folder = root / name
        self.port, self._leaf_port = free_ports(2)
        self._setup = setup
        self._before = before
        storage = {"domain": name, "store_dir": str(self.folder)}
        leaves: dict[str, Any] = {"listen": f"{HOST}:{self._leaf_port}"}
        if setup.syncing:
            storage["sync_interval"] = "always"
        if before:
            leaves["remotes"] = [{"url": f"nats-leaf://{HOST}:{before._leaf_port}"}]
        config = {
            "server_name": name,
            "host": HOST,
            "port": self.port,
            "jetstream": storage,
            "leafnodes": leaves,
        }
        path = root / f"{name}.conf"
        path.write_text(json.dumps(config, indent=2))
        self.daemon = Daemon(
            [server(), "-c", str(path)], root / f"{name}.log", socket.AF_INET, (HOST, self.port)
        )

    def make_stream(self) -> None:
        config: dict[str, Any] = {"name": self.name, "storage": "file"}
        if self._before:
            api = f"$JS.{self._before.name}.API"
            wait_until(f"{self.name} is linked", lambda: request(self.port, f"{api}.INFO"))
            config["sources"] = [{"name": self._before.name, "external": {"api": api}}]
        else:
            config["subjects"] = [SUBJECT.decode()]
            config["allow_atomic"] = self._setup.publishing == "atomic batches"
            config["allow_batched"] = self._setup.publishing == "fast ingest"
        wait_until(
            f"{self.name} has a stream",
            lambda: request(self.port, f"$JS.API.STREAM.CREATE.{self.name}", config),
        )


class Rate(NamedTuple):
    messages_per_s: float
    # The fraction of a core that this client used during the run.
    client_cores: float


class Line:
    def __init__(self, servers: list[Server], setup: Setup, size: int, cleanup: ExitStack) -> None:
        self.servers = servers
        self._setup = setup
        self._size = size
        self._cleanup = cleanup
        self._sent = 0
        self._selector = cleanup.enter_context(selectors.DefaultSelector())
        self._consumer = Consumer(servers[-1].port, servers[-1].name, setup.reading, size)
        self._watch(self._consumer)
        self._single = self._producer("acks")

    def _watch(self, connection: Producer | Consumer) -> None:
        self._cleanup.enter_context(closing(connection))
        self._selector.register(connection, selectors.EVENT_READ, connection.read)

    def _producer(self, publishing: Publishing) -> Producer:
        producer = Producer(self.servers[0].port, publishing)
        self._watch(producer)
        return producer

    def _load(self, producer: Producer, messages: list[bytes], ahead: int) -> None:
        producer.load(messages, ahead)
        self._sent += len(messages)

    def _turn(self) -> None:
        ready = self._selector.select(WAIT_LIMIT)
        if not ready:
            raise BenchError(
                f"NATS stalled, with {self._consumer.received} of {self._sent} messages delivered"
            )
        for key, _ in ready:
            key.data()

    def _finish(self, producers: Sequence[Producer]) -> None:
        while not all(producer.done() for producer in producers):
            self._turn()

    def _deliver(self, producers: Sequence[Producer]) -> float:
        """Sends the loaded messages, and returns the seconds until the consumer had received them all."""
        start = time.perf_counter()
        for producer in producers:
            producer.write()
        while self._consumer.received < self._sent:
            self._turn()
        seconds = time.perf_counter() - start
        self._finish(producers)
        if self._consumer.received != self._sent:
            raise BenchError(f"NATS delivered {self._consumer.received} messages of {self._sent}")
        return seconds

    def _rate(self, producers: Sequence[Producer], count: int) -> Rate:
        cpu = time.process_time()
        seconds = self._deliver(producers)
        return Rate(count / seconds, (time.process_time() - cpu) / seconds)

    def pipelined(self, count: int) -> Rate:
        producer = self._producer(self._setup.publishing)
        self._load(producer, bodies(count, self._size), window(self._size))
        return self._rate([producer], count)

    def senders(self, count: int, senders: int) -> Rate:
        """Runs `senders` producers, each of which awaits an acknowledgement before it sends again."""
        producers = [self._producer("acks") for _ in range(min(senders, count))]
        for place, producer in enumerate(producers):
            self._load(producer, bodies(count, self._size)[place::senders], 1)
        return self._rate(producers, count)

    def latencies_ms(self, count: int) -> list[float]:
        latencies = []
        for body in bodies(count, self._size):
            self._load(self._single, [body], 1)
            latencies.append(self._deliver([self._single]) * 1e3)
        return latencies

    def relay_restart(self) -> float:
        """Kills the relay and sends a message. Returns the seconds from the relay's restart to delivery."""
        relay = self.servers[1].daemon
        relay.kill()
        self._load(self._single, bodies(1, self._size), 1)
        self._single.write()
        self._finish([self._single])
        start = time.perf_counter()
        relay.start()
        self._deliver([])
        return time.perf_counter() - start


@contextmanager
def line(setup: Setup, size: int, rest: float) -> Iterator[Line]:
    """Starts three fresh servers, sends one message through them, and lets them idle for `rest` seconds."""
    with scratch() as root, ExitStack() as cleanup:
        servers: list[Server] = []
        for name in "ABC":
            servers.append(Server(root, name, setup, servers[-1] if servers else None))
            cleanup.callback(servers[-1].daemon.kill)
            servers[-1].daemon.start()
            servers[-1].make_stream()
        running = Line(servers, setup, size, cleanup)
        running.latencies_ms(1)
        time.sleep(rest)
        yield running
