"""Temporary waypost sites for the benchmarks. They run the real binary with default settings."""

import json
import os
import shutil
import socket
import subprocess
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path
from typing import Any

from machine import HOST, REPOSITORY, TARGET, WAIT_LIMIT, BenchError, Daemon, free_ports, scratch, wait_until

SYNCS = "fsync,fdatasync"


@cache
def binary() -> str:
    """The path of the binary that $WAYPOST names, or else of a fresh release build."""
    if named := os.environ.get("WAYPOST"):
        if found := shutil.which(named):
            return str(Path(found).absolute())
        raise BenchError(f"WAYPOST is {named!r}, which is not a program; unset it to have one built")
    subprocess.run(["cargo", "build", "--release", "--locked", "--bin=waypost"], cwd=REPOSITORY, check=True)
    return str(TARGET / "release/waypost")


def output(command: list[str]) -> str:
    """Runs a command, which must succeed, and returns its stdout."""
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, check=False)
    if done.returncode != 0:
        raise BenchError(f"`{' '.join(command)}` failed: {done.stderr.strip()}")
    return done.stdout


class Site:
    def __init__(self, root: Path, name: str) -> None:
        self.name = name
        self.folder = root / name
        self._trace = root / f"{name}.syncs"
        socket_path = str(self.folder / "agent.sock")
        self.agent = Daemon(self.command("agent"), root / f"{name}.log", socket.AF_UNIX, socket_path)

    def command(self, arguments: str) -> list[str]:
        """A waypost command for this site. `arguments` is split at white space."""
        return [binary(), "--dir", str(self.folder), *arguments.split()]

    def run(self, arguments: str, *paths: Path) -> str:
        return output([*self.command(arguments), *map(str, paths)])

    def ask(self, question: str) -> Any:
        return json.loads(self.run(f"{question} --json --timeout {WAIT_LIMIT}s"))

    def is_healthy(self) -> bool:
        return subprocess.run(self.command("doctor"), capture_output=True, check=False).returncode == 0

    def links(self) -> int:
        return sum(peer["up"] for peer in self.ask("status")["peers"])

    def reachable_sites(self) -> int:
        """The number of sites to which this site has a live route."""
        return sum(route["up"] for route in self.ask("routes"))

    def queued(self, name: str) -> int:
        queues = self.ask("status")["queues"]
        return sum(queue["ready"] + queue["leased"] for queue in queues if queue["name"] == name)

    def trace_syncs(self, delay_ms: int) -> None:
        """Counts the agent's syncs from its next start, and adds `delay_ms` to each."""
        if not shutil.which("strace"):
            raise BenchError("counting and slowing syncs needs strace; install it")
        # -D keeps the agent as our child. --seccomp-bpf lets its other system calls run at full speed.
        strace = ["strace", "-D", "-f", "--seccomp-bpf", "-qq", "-o", str(self._trace), f"--trace={SYNCS}"]
        delay = [f"--inject={SYNCS}:delay_exit={delay_ms}ms"] if delay_ms else []
        self.agent.command = [*strace, *delay, *self.command("agent")]

    def syncs(self) -> int:
        if count := self._trace.read_bytes().count(b"sync("):
            return count
        raise BenchError(f"strace saw none of {SYNCS} at {self.name}")


class Mesh:
    """The sites of one mesh, in one folder. The first site that is added founds the mesh."""

    def __init__(self, root: Path, cleanup: ExitStack) -> None:
        self.root = root
        self.sites: list[Site] = []
        self._cleanup = cleanup

    def add(
        self, name: str, *, listen: int | None = None, dial: int | None = None, leaf: bool = False
    ) -> Site:
        """Creates a site without starting it. It dials the port `dial`, or else the founder."""
        site = Site(self.root, name)
        options = "".join(
            f" {flag} {HOST}:{port}" for flag, port in (("--listen", listen), ("--peer", dial)) if port
        )
        if self.sites:
            invitation = self.root / f"{name}.invitation"
            self.sites[0].run(f"invite {name} {'--leaf' if leaf else ''} --out", invitation)
            site.run(f"join {options}", invitation)
        else:
            site.run(f"init --site {name} {options}")
        self.sites.append(site)
        self._cleanup.callback(site.agent.kill)
        return site


@contextmanager
def temporary_mesh() -> Iterator[Mesh]:
    with scratch() as root, ExitStack() as cleanup:
        yield Mesh(root, cleanup)


@contextmanager
def line(length: int, *, sync_delay_ms: int | None = None) -> Iterator[list[Site]]:
    """Starts a line of sites, each linked to the one before it.

    If `sync_delay_ms` is given, even as 0, the agents' syncs are traced.
    """
    with temporary_mesh() as mesh:
        ports = free_ports(length)
        for place, port in enumerate(ports):
            site = mesh.add(f"site-{place + 1}", listen=port, dial=ports[place - 1] if place else None)
            if sync_delay_ms is not None:
                site.trace_syncs(sync_delay_ms)
            site.agent.start()
        ends = mesh.sites[0], mesh.sites[-1]
        wait_until(
            "both ends have routes", lambda: all(site.reachable_sites() == length - 1 for site in ends)
        )
        yield mesh.sites
