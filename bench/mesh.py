"""Temporary waypost sites, made and run through the real binary on default settings."""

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

from machine import HOST, PATIENCE, REPOSITORY, TARGET, BenchError, Daemon, free_ports, scratch, wait_until

SYNCS = "fsync,fdatasync"


@cache
def binary() -> str:
    """$WAYPOST, or else a fresh release build."""
    if named := os.environ.get("WAYPOST"):
        if found := shutil.which(named):
            return str(Path(found).absolute())
        raise BenchError(f"WAYPOST is {named!r}, which is not a program; unset it to have one built")
    subprocess.run(["cargo", "build", "--release", "--locked", "--bin=waypost"], cwd=REPOSITORY, check=True)
    return str(TARGET / "release/waypost")


def output(command: list[str]) -> str:
    """Runs a command, which must succeed."""
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, check=False)
    if done.returncode != 0:
        raise BenchError(f"`{' '.join(command)}` failed: {done.stderr.strip()}")
    return done.stdout


class Site:
    def __init__(self, root: Path, name: str) -> None:
        self.name = name
        self.folder = root / name
        self._trace = root / f"{name}.syncs"
        door = str(self.folder / "agent.sock")
        self.agent = Daemon(self.command("agent"), root / f"{name}.log", socket.AF_UNIX, door)

    def command(self, arguments: str) -> list[str]:
        """The arguments are split at blanks."""
        return [binary(), "--dir", str(self.folder), *arguments.split()]

    def run(self, arguments: str, *paths: Path) -> str:
        return output([*self.command(arguments), *map(str, paths)])

    def ask(self, question: str) -> Any:
        return json.loads(self.run(f"{question} --json --timeout {PATIENCE}s"))

    def links(self) -> int:
        return sum(peer["up"] for peer in self.ask("status")["peers"])

    def reaches(self) -> int:
        """The number of sites to which the way is up."""
        return sum(route["up"] for route in self.ask("routes"))

    def queued(self, name: str) -> int:
        queues = self.ask("status")["queues"]
        return sum(queue["ready"] + queue["leased"] for queue in queues if queue["name"] == name)

    def trace_syncs(self, delay_ms: int) -> None:
        """From its next start, the agent's syncs are counted and each takes `delay_ms` longer."""
        if not shutil.which("strace"):
            raise BenchError("counting and slowing syncs needs strace; install it")
        # With -D the agent is still our child. With --seccomp-bpf its other calls run at full speed.
        strace = ["strace", "-D", "-f", "--seccomp-bpf", "-qq", "-o", str(self._trace), f"--trace={SYNCS}"]
        delay = [f"--inject={SYNCS}:delay_exit={delay_ms}ms"] if delay_ms else []
        self.agent.command = [*strace, *delay, *self.command("agent")]

    def syncs(self) -> int:
        if count := self._trace.read_bytes().count(b"sync("):
            return count
        raise BenchError(f"strace saw none of {SYNCS} at {self.name}")


class Mesh:
    """Sites in one folder. The first that is added founds the mesh."""

    def __init__(self, root: Path, cleanup: ExitStack) -> None:
        self.root = root
        self.sites: list[Site] = []
        self._cleanup = cleanup

    def add(
        self, name: str, *, listen: int | None = None, dial: int | None = None, leaf: bool = False
    ) -> Site:
        """Makes a site, and does not start it. Without `dial` it dials the first."""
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
    """Running sites, each linked to the one before it. With a delay, even of 0, their syncs are traced."""
    with temporary_mesh() as mesh:
        ports = free_ports(length)
        for place, port in enumerate(ports):
            site = mesh.add(f"site-{place + 1}", listen=port, dial=ports[place - 1] if place else None)
            if sync_delay_ms is not None:
                site.trace_syncs(sync_delay_ms)
            site.agent.start()
        ends = mesh.sites[0], mesh.sites[-1]
        wait_until("the ends know the way", lambda: all(site.reaches() == length - 1 for site in ends))
        yield mesh.sites
