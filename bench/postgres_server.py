#!/usr/bin/env python3
"""Temporary PostgreSQL servers on loopback, with their default settings.

As a program, this starts one, and runs a command with its URL in WAYPOST_TEST_POSTGRES.
"""

import os
import signal
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from machine import HOST, BenchError, free_ports, run_main, scratch, wait_until

# The server refuses to run as root.
AS_USER: dict[str, Any] = {"user": "nobody", "group": "nogroup", "cwd": "/"} if os.geteuid() == 0 else {}


def program(name: str) -> str:
    if found := max(Path("/usr/lib/postgresql").glob(f"*/bin/{name}"), default=None):
        return str(found)
    raise BenchError("this needs PostgreSQL; install Debian's postgresql")


def url_at(*ports: int) -> str:
    return f"postgresql://postgres@{','.join(f'{HOST}:{port}' for port in ports)}/postgres"


class Server:
    def __init__(self, root: Path) -> None:
        [self.port] = free_ports(1)
        self.url, self.data, self._log = url_at(self.port), root / "data", root / "postgres.log"
        self._process: subprocess.Popen[bytes] | None = None

    def start(self) -> None:
        """Starts the server. After a kill, that fails for as long as any of its processes is left."""
        options = [f"--port={self.port}", f"--listen_addresses={HOST}", "--unix_socket_directories="]
        command = [program("postgres"), "-D", str(self.data), *options, "--wal_retrieve_retry_interval=100ms"]

        def answers() -> bool:
            if self._process is None or self._process.poll() is not None:
                with self._log.open("ab") as log:
                    self._process = subprocess.Popen(command, stdout=log, stderr=log, **AS_USER)
            return subprocess.run([program("pg_isready"), "-qd", self.url], check=False).returncode == 0

        wait_until("PostgreSQL answers", answers)

    def signal(self, number: signal.Signals) -> None:
        """Sends a signal to the server and to all of its processes."""
        if self._process and self._process.poll() is None:
            parent = self._process.pid
            # The server is stopped first, so that it starts no process after they have been listed.
            self._process.send_signal(signal.SIGSTOP)
            for pid in [*Path(f"/proc/{parent}/task/{parent}/children").read_text().split(), str(parent)]:
                with suppress(ProcessLookupError):
                    os.kill(int(pid), number)

    def kill(self) -> None:
        self.signal(signal.SIGKILL)
        if self._process:
            self._process.wait()

    def sql(self, statements: str) -> str:
        command = [program("psql"), "-XAtq", "--set=ON_ERROR_STOP=1", self.url]
        return subprocess.run(
            command, input=statements, text=True, stdout=subprocess.PIPE, check=True
        ).stdout.strip()


@contextmanager
def postgres(replica_of: Server | None = None) -> Iterator[Server]:
    """Starts a server, or else a synchronous replica of one."""
    with scratch() as root:
        root.chmod(0o777)
        server = Server(root)
        if replica_of:
            setup = [
                program("pg_basebackup"),
                "--checkpoint=fast",
                "--write-recovery-conf",
                "-d",
                replica_of.url,
            ]
        else:
            setup = [
                program("initdb"),
                "--auth=trust",
                "--username=postgres",
                "--encoding=UTF8",
                "--locale=C",
            ]
        subprocess.run(
            [*setup, "--no-sync", "-D", server.data], check=True, stdout=subprocess.DEVNULL, **AS_USER
        )
        try:
            server.start()
            if primary := replica_of:
                primary.sql("ALTER SYSTEM SET synchronous_standby_names = '*'; SELECT pg_reload_conf()")
                state = "SELECT sync_state FROM pg_stat_replication"
                wait_until("the replica is synchronous", lambda: primary.sql(state) == "sync")
            yield server
        finally:
            server.kill()


def main() -> None:
    with postgres() as server:
        status = subprocess.call(sys.argv[1:], env=os.environ | {"WAYPOST_TEST_POSTGRES": server.url})
    sys.exit(status)


if __name__ == "__main__":
    run_main(main)
