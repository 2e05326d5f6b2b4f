"""The applications that load a soak. Each records what it sends and receives, and history.py checks that."""

import hashlib
import json
import os
import queue
import random
import subprocess
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from http.client import HTTPConnection, HTTPException
from http.server import BaseHTTPRequestHandler, HTTPServer
from itertools import count
from pathlib import Path
from typing import IO, Any

from machine import HOST, WAIT_LIMIT, BenchError, end
from mesh import Site

# Exit statuses
NO_AGENT, TERMINATED_JVM = 3, 143

# The seconds between attempts to reach an agent that is down.
RETRY = 0.2


def digest(body: bytes) -> str:
    return hashlib.blake2b(body, digest_size=10).hexdigest()


def text() -> bytes:
    """A unique random body. Every server in the soak replies with the body in upper case."""
    return b"body" + os.urandom(random.choice([12, 100, 100, 1000])).hex().encode()


class Load:
    """Runs each application on a thread. Senders run until `stop_sending`, and consumers until `finish`."""

    def __init__(self, history: IO[str], root: Path, cleanup: ExitStack) -> None:
        self._history, self._root, self._cleanup = history, root, cleanup
        self._lock = threading.Lock()
        self._start = time.monotonic()
        self._stopping, self._over = threading.Event(), threading.Event()
        self._senders: list[threading.Thread] = []
        self._readers: list[threading.Thread] = []
        self._commands: list[subprocess.Popen[bytes]] = []
        self._failures: list[Exception] = []
        self.http_ports: dict[str, int] = {}

    def note(self, event: str, **fields: object) -> None:
        with self._lock:
            if not self._over.is_set():
                seconds = round(time.monotonic() - self._start, 3)
                self._history.write(json.dumps({"event": event, "at": seconds, **fields}) + "\n")

    def check(self) -> None:
        if self._failures:
            raise BenchError(f"an application failed: {self._failures[0]!r}")

    def stop_sending(self) -> None:
        self._stopping.set()

    def is_sending(self) -> bool:
        return any(sender.is_alive() for sender in self._senders)

    def finish(self) -> None:
        """Stops the receiving commands, and waits until everything that they printed is in the history."""
        for process in self._commands:
            process.terminate()
        for reader in self._readers:
            reader.join(WAIT_LIMIT)

    def close(self) -> None:
        with self._lock:
            self._stopping.set()
            self._over.set()

    def _run(self, work: Callable[[], None]) -> threading.Thread:
        def guarded() -> None:
            try:
                work()
            except Exception as error:
                self._failures.append(error)

        thread = threading.Thread(target=guarded, daemon=True)
        thread.start()
        return thread

    def _ticks(self, per_second: float) -> Iterator[int]:
        for number in count():
            yield number
            if self._stopping.wait(random.expovariate(per_second)):
                return

    def _offer(self, flow: str, body: bytes, *, is_call: bool = False) -> str:
        self.note("offered", flow=flow, digest=digest(body), reply=digest(body.upper()) if is_call else None)
        return digest(body)

    def _received(self, address: str, body: bytes, name: str | None, attempt: int) -> None:
        self.note("received", queue=address, digest=digest(body), id=name, attempt=attempt)

    def _spawn(self, command: list[str]) -> tuple[IO[bytes], Iterator[bytes]]:
        """Starts a command that must survive every crash of its agent. Returns its stdin and its output
        lines.
        """
        pipe = subprocess.PIPE
        with (self._root / "commands.log").open("ab") as log:
            process = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=log)
        self._cleanup.callback(end, process)
        self._commands.append(process)

        def lines() -> Iterator[bytes]:
            assert process.stdout
            yield from (line.rstrip(b"\n") for line in process.stdout)
            if process.wait() not in {0, TERMINATED_JVM}:
                raise BenchError(f"`{' '.join(command)}` ended with status {process.returncode}")

        assert process.stdin
        return process.stdin, lines()

    def _http(self, site: Site, method: str, route: str, body: bytes = b"") -> tuple[int, bytes]:
        """Makes an HTTP request, and repeats it until the agent gives an answer other than 503."""
        headers = {"Authorization": f"Bearer {(site.folder / 'http.token').read_text().strip()}"}
        while not self._over.is_set():
            connection = HTTPConnection(HOST, self.http_ports[site.name], timeout=WAIT_LIMIT)
            with suppress(ConnectionError, HTTPException):
                connection.request(method, f"/v1/{route}", body, headers)
                response = connection.getresponse()
                if response.status != 503:
                    return response.status, response.read()
            time.sleep(RETRY)
        raise BenchError("the soak is over")

    def _json(self, site: Site, route: str, body: bytes = b"") -> Any:
        status, answer = self._http(site, "POST", route, body)
        if status not in {200, 202}:
            raise BenchError(f"{route} at {site.name} was answered with {status}: {answer!r}")
        return json.loads(answer)

    def send_lines(self, site: Site, command: str, queues: list[str], per_second: float, most: int) -> None:
        """Runs `send`, `publish` or `call` with `--lines`, and writes up to `most` lines at a time."""
        flow, is_call = f"{site.name}: {command}", command.startswith("call")
        self.note("flow", flow=flow, queues=queues, by_door=is_call)
        stdin, ids = self._spawn(site.command(f"{command} --lines"))
        offered: queue.SimpleQueue[str] = queue.SimpleQueue()

        def write() -> None:
            with stdin:
                for _ in self._ticks(per_second):
                    for body in (text() for _ in range(random.randint(1, most))):
                        offered.put(self._offer(flow, body, is_call=is_call))
                        stdin.write(body + b"\n")
                    stdin.flush()

        def read() -> None:
            for name in ids:
                self.note("accepted", digest=offered.get_nowait(), id=name.decode())

        self._senders += map(self._run, [write, read])

    def send_files(self, site: Site, address: str, per_second: float) -> None:
        flow, path = f"{site.name}: send {address} --file", self._root / f"{site.name}.file"
        self.note("flow", flow=flow, queues=[address], by_door=False)

        def send() -> None:
            for number in self._ticks(per_second):
                path.write_bytes(body := os.urandom(random.randint(64 << 10, 2 << 20)))
                offered = self._offer(flow, body)
                command = [*site.command(f"send {address} --dedup-id {number} --file"), str(path)]
                while (done := subprocess.run(command, capture_output=True, check=False)).returncode:
                    if done.returncode != NO_AGENT or self._over.wait(RETRY):
                        raise BenchError(f"{flow} failed: {done.stderr!r}")
                self.note("accepted", digest=offered, id=done.stdout.decode().strip())

        self._senders.append(self._run(send))

    def send_by_http(self, site: Site, verb: str, address: str, per_second: float) -> None:
        """`verb` is `send` or `call`. An unanswered request is repeated with the same dedup id."""
        flow = f"{site.name}: POST {verb}/{address}"
        self.note("flow", flow=flow, queues=[address], by_door=True)
        requests: queue.SimpleQueue[str | None] = queue.SimpleQueue()

        def send() -> None:
            for number in self._ticks(per_second):
                offered = self._offer(flow, body := text(), is_call=verb == "call")
                name = self._json(site, f"{verb}/{address}?dedup-id={number}", body)["id"]
                self.note("accepted", digest=offered, id=name)
                if verb == "call":
                    requests.put(name)
            requests.put(None)

        def poll() -> None:
            while name := requests.get():
                status, reply = 202, b""
                while status == 202:
                    status, reply = self._http(site, "GET", f"replies/{name}?timeout=30s")
                self.note("outcome", id=name, digest=digest(reply) if status == 200 else None)
                self._http(site, "DELETE", f"replies/{name}")

        self._senders += map(self._run, [send, poll])

    def receive(self, site: Site, name: str) -> None:
        """Runs `recv` on the queue `name`, which holds either messages or the outcomes of requests."""
        _, lines = self._spawn(site.command(f"recv {name} --follow --json"))

        def read() -> None:
            for message in map(json.loads, lines):
                body = message["body"].encode()
                if request := message.get("request"):
                    self.note("outcome", id=request, digest=None if message.get("failure") else digest(body))
                else:
                    self._received(f"{name}@{site.name}", body, message["id"], message["attempt"])

        self._readers.append(self._run(read))

    def receive_files(self, site: Site, name: str) -> None:
        _, lines = self._spawn(site.command(f"recv {name} --follow --save {self._root / site.name}.saved"))

        def read() -> None:
            for path in (Path(line.decode()) for line in lines):
                self._received(f"{name}@{site.name}", path.read_bytes(), None, 1)
                path.unlink()

        self._readers.append(self._run(read))

    def receive_by_http(self, site: Site, name: str) -> None:
        def take() -> None:
            while True:
                messages = self._json(site, f"queues/{name}/receive?timeout=30s&count=50&lease=10s")
                for it in messages:
                    self._received(f"{name}@{site.name}", it["body"].encode(), it["id"], it["attempt"])
                if messages:
                    self._json(site, "leases/ack", json.dumps([it["lease"] for it in messages]).encode())

        self._run(take)

    def trigger(self, site: Site, name: str) -> str:
        """Returns a [[trigger]] table for the site's config. Its command reports each run on a named pipe."""
        os.mkfifo(pipe := self._root / f"{site.name}.{name}")
        # The pipe is opened for writing too, so that it does not reach end of file between two commands.
        runs = os.fdopen(os.open(pipe, os.O_RDWR), "rb")

        def read() -> None:
            for run in runs:
                message, attempt, body = run.rstrip(b"\n").split(b" ")
                self._received(f"{name}@{site.name}", body, message.decode(), int(attempt))

        self._run(read)
        script = 'read -r body; echo "$WAYPOST_ID $WAYPOST_ATTEMPT $body" >"$0"; printf %s $body | tr a-z A-Z'
        return f"[[trigger]]\nqueue = '{name}'\ncommand = {json.dumps(['sh', '-c', script, str(pipe)])}\n"

    def webhook(self, site: Site, name: str) -> str:
        """Starts a web server, and returns a [[webhook]] table for the site's config that posts to it."""
        received = self._received

        class Hook(BaseHTTPRequestHandler):
            def do_POST(self) -> None:
                length = int(self.headers.get("Content-Length", -1))
                # An agent that is killed may leave an incomplete request.
                if length < 0 or len(body := self.rfile.read(length)) < length:
                    return
                message, attempt = self.headers["Idempotency-Key"], int(self.headers["Waypost-Attempt"])
                received(f"{name}@{site.name}", body, message, attempt)
                with suppress(ConnectionError):
                    self.wfile.write(b"HTTP/1.0 200 OK\r\nContent-Length: %d\r\n\r\n" % length + body.upper())

        server = HTTPServer((HOST, 0), Hook)
        self._run(server.serve_forever)
        return f"[[webhook]]\nqueue = '{name}'\nurl = 'http://{HOST}:{server.server_port}/'\n"
