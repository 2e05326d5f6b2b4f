#!/usr/bin/env python3
"""Measures the latency that the mesh adds to a CORBA call, with omniORB's client and server.

Each call carries 32 doubles each way, and every reply is checked. The script needs Debian's omniidl,
libomniorb4-dev, g++ and make. It builds waypost unless $WAYPOST names a binary.
"""

import argparse
import json
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass

import machine
import mesh
from figures import markdown, number, percentile
from machine import HOST, REPOSITORY, TARGET, Daemon, free_ports, say, scratch, wait_until

CALLERS = 75
FOLDER = TARGET / "tmp/corba"
LEDGER = str(FOLDER / "ledger")


@dataclass(frozen=True)
class Row:
    sites: int
    callers: int
    calls_per_s: float
    p50_ms: float
    p99_ms: float


@contextmanager
def server() -> Iterator[int]:
    """Builds and starts the CORBA server, and yields its port."""
    FOLDER.mkdir(parents=True, exist_ok=True)
    mesh.output(["make", "-C", str(FOLDER), "-f", str(REPOSITORY / "tests/corba/Makefile"), "ledger"])
    [port] = free_ports(1)
    with scratch() as root, ExitStack() as cleanup:
        command = [LEDGER, "serve", "-ORBendPoint", f"giop:tcp:{HOST}:{port}"]
        daemon = Daemon(command, root / "ledger.log", socket.AF_INET, (HOST, port))
        cleanup.callback(daemon.kill)
        daemon.start()
        yield port


@contextmanager
def route(length: int, server_port: int) -> Iterator[int]:
    """Starts a line of `length` sites that leads to the server, and yields the port for clients to call."""
    if length == 0:
        yield server_port
        return
    door, *ports = free_ports(1 + length)
    with mesh.temporary_mesh() as line:
        for place, port in enumerate(ports):
            line.add(f"site-{place + 1}", listen=port, dial=ports[place - 1] if place else None)
        first, last = line.sites[0], line.sites[-1]
        for site, keys in (
            (first, f"listen = '{HOST}:{door}'\nto = 'ledger@{last.name}'"),
            (last, f"queue = 'ledger'\nserver = '{HOST}:{server_port}'\nworkers = {CALLERS}"),
        ):
            with (site.folder / "waypost.toml").open("a") as config:
                config.write(f"\n[[giop]]\n{keys}\n")
        for site in line.sites:
            site.agent.start()
        wait_until(
            "both ends have routes", lambda: first.reachable_sites() == last.reachable_sites() == length - 1
        )
        yield door


def measure(sites: int, port: int, callers: int, seconds: float) -> Row:
    def call(duration: float) -> str:
        steps = ["measure", str(callers), str(duration), "-ORBmaxGIOPConnectionPerServer", str(callers)]
        return mesh.output([LEDGER, f"corbaloc::1.2@{HOST}:{port}/Ledger", *steps])

    call(seconds / 10)
    times = [float(line) / 1000 for line in call(seconds).split()]
    # Each caller is always in a call, so the sum of all call times is the run's length times `callers`.
    rate = len(times) / (sum(times) / 1000 / callers)
    return Row(sites, callers, rate, percentile(times, 50), percentile(times, 99))


def describe(rows: list[Row]) -> str:
    direct = {row.callers: row.p50_ms for row in rows if row.sites == 0}

    def cells(row: Row) -> list[str]:
        added = number(row.p50_ms - direct[row.callers]) if row.sites else ""
        figures = map(number, (row.callers, row.calls_per_s, row.p50_ms, row.p99_ms))
        return [f"{row.sites} sites" if row.sites else "Direct", *figures, added]

    titles = [
        "Route",
        "Callers",
        "Calls a second",
        "Median, ms",
        "99th percentile, ms",
        "Added to median, ms",
    ]
    return markdown(titles, map(cells, sorted(rows, key=lambda row: -row.callers)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="toy lengths, to see that it works")
    parser.add_argument("--json", action="store_true", help="print a line of JSON")
    arguments = parser.parse_args()

    setting = f"{mesh.output([mesh.binary(), '--version']).strip()}, on {machine.describe()}"
    rows: list[Row] = []
    with server() as server_port:
        for sites in (0, 2, 3):
            say(f"Calling through {sites} sites.")
            with route(sites, server_port) as port:
                rows += [measure(sites, port, each, 0.3 if arguments.quick else 10) for each in (CALLERS, 1)]
    as_json = json.dumps({"setting": setting, "rows": list(map(asdict, rows))})
    print(as_json if arguments.json else f"{setting}.\n\n{describe(rows)}")


if __name__ == "__main__":
    machine.run_main(main)
