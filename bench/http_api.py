#!/usr/bin/env python3
"""Measures sending to a second site through the HTTP API, and compares that with `send --lines`.

The load comes from ApacheBench. Each target is the rate below which a result counts as a regression.
"""

import argparse
import re
import shutil
import time
from statistics import median

import machine
import mesh
import traffic
from figures import markdown, number, verdict
from machine import HOST, BenchError, free_ports, wait_until

BATCH = 1000


class Pair:
    """Two linked sites, of which the first serves the API."""

    def __init__(self, sites: mesh.Mesh) -> None:
        link, self.port = free_ports(2)
        self.origin, self.destination = sites.add("origin", listen=link), sites.add("destination")
        with (self.origin.folder / "waypost.toml").open("a") as config:
            config.write(f'[http]\nlisten = "{HOST}:{self.port}"\n')
        for site in sites.sites:
            site.agent.start()
        wait_until("the sites are linked", lambda: self.origin.reachable_sites() == 1)

    def expect_arrivals(self, count: int) -> None:
        """Waits until exactly `count` messages have arrived, and purges them."""
        wait_until("all the messages have arrived", lambda: self.destination.queued("bulk") >= count)
        if self.destination.ask("queue purge bulk")["count"] != count:
            raise BenchError("more messages arrived than were sent")

    def native(self, count: int) -> float:
        rate = traffic.fill(self.origin, self.destination, count)
        self.expect_arrivals(count)
        return rate

    def post(self, requests: int, connections: int, lines: int) -> float:
        """Posts `requests` requests of `lines` messages each. Returns the messages stored per second."""
        body = self.origin.folder.with_name("body")
        body.write_bytes(traffic.random_lines(lines)[:-1])
        token = (self.origin.folder / "http.token").read_text().strip()
        url = f"http://{HOST}:{self.port}/v1/send/bulk@destination{'?lines' if lines > 1 else ''}"
        load = ["ab", "-q", "-k", "-l", "-n", str(requests), "-c", str(connections), "-p", str(body)]
        start = time.perf_counter()
        report = mesh.output([*load, "-H", f"Authorization: Bearer {token}", url])
        seconds = time.perf_counter() - start
        if "Non-2xx" in report or not re.search(r"Failed requests: +0\n", report):
            raise BenchError(f"some requests failed:\n{report}")
        self.expect_arrivals(requests * lines)
        return requests * lines / seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="toy sizes, to see that it works")
    rounds, singles, batches = (1, 500, 8) if parser.parse_args().quick else (3, 100_000, 500)
    if not shutil.which("ab"):
        raise BenchError("the load comes from ApacheBench; install apache2-utils")
    with mesh.temporary_mesh() as sites:
        pair = Pair(sites)
        runs = [
            (pair.post(singles, 100, 1), pair.post(batches, 8, BATCH), pair.native(batches * BATCH))
            for _ in range(rounds)
        ]
    single, batched, native = map(median, zip(*runs, strict=True))
    print(f"On {machine.describe()}. Medians of {rounds}.\n")
    rows = [
        ("One to a request, 100 connections", number(single), "10,000", verdict(single >= 10_000)),
        (
            f"{BATCH:,} to a request, 8 connections",
            number(batched),
            "half of native",
            verdict(batched >= native / 2),
        ),
        ("Native: `send --lines`", number(native), "", ""),
    ]
    print(markdown(["Sends of 256 B", "Messages/s", "Target", "Met"], rows))


if __name__ == "__main__":
    machine.run_main(main)
