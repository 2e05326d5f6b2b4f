#!/usr/bin/env python3
"""Measures a store in PostgreSQL beside the embedded one, and both directions of the PostgreSQL connector.

The server has its default settings, and shares the machine with the agents.
"""

import argparse
import time
from collections.abc import Iterator
from contextlib import contextmanager
from statistics import median

import machine
import mesh
import traffic
from figures import markdown, number, percentile
from machine import BenchError, free_ports, wait_until
from mesh import Site
from postgres_server import Server, postgres


def configure(site: Site, table: str) -> None:
    with (site.folder / "waypost.toml").open("a") as config:
        config.write(table)


@contextmanager
def shop_and_head_office(server: Server | None) -> Iterator[tuple[Site, Site]]:
    with mesh.temporary_mesh() as sites:
        hq, shop = sites.add("hq", listen=free_ports(1)[0]), sites.add("shop")
        if server:
            configure(hq, f"[store]\npostgres = '{server.url}'\n")
        hq.agent.start()
        shop.agent.start()
        wait_until("the sites are linked", lambda: shop.reachable_sites() == 1)
        yield shop, hq


def measure_store(server: Server | None, count: int) -> list[float]:
    with shop_and_head_office(server) as (shop, hq):
        rates = [traffic.stream(shop, hq, count), traffic.stream(hq, hq, count)]
        with traffic.probe(shop, hq) as probe:
            return [*rates, percentile(probe.latencies_ms(count // 1000), 50)]


def measure_connector(server: Server, count: int) -> list[float]:
    """The rows per second that are written from a backlog, and that are sent from a full outbox."""
    with mesh.line(1) as [site]:
        traffic.fill(site, site, count)
        configure(site, f"[[postgres]]\nurl = '{server.url}'\nqueue = 'bulk'\ntable = 'sales'\n")
        start = time.perf_counter()
        site.run("reload")
        wait_until("the queue is empty", lambda: site.queued("bulk") == 0)
        written = time.perf_counter() - start

        server.sql(
            "CREATE TABLE outbox (id bigserial PRIMARY KEY, address text, body bytea);"
            "INSERT INTO outbox (address, body) SELECT 'back', body FROM sales"
        )
        configure(site, f"[[postgres]]\nurl = '{server.url}'\noutbox = 'outbox'\n")
        start = time.perf_counter()
        site.run("reload")
        wait_until("the rows are sent", lambda: site.queued("back") >= count)
        sent = time.perf_counter() - start
        wait_until("the outbox is empty", lambda: server.sql("SELECT count(*) FROM outbox") == "0")
        if site.queued("back") != count:
            raise BenchError("more messages came back than were written")
        return [count / written, count / sent]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="toy sizes, to see that it works")
    rounds, count = (1, 5000) if parser.parse_args().quick else (3, 2_000_000)
    embedded, stored, connector = [], [], []
    for _ in range(rounds):
        embedded.append(measure_store(None, count))
        with postgres() as server:
            stored.append(measure_store(server, count))
            connector.append(measure_connector(server, count // 4))
    names = (
        "Pipelined from a shop, messages/s",
        "Pipelined within the site, messages/s",
        "One at a time, p50, ms",
    )
    medians = [
        [median(figures) for figures in zip(*runs, strict=True)] for runs in (embedded, stored, connector)
    ]
    pairs = zip(names, medians[0], medians[1], strict=True)
    rows = [[name, number(own), number(other), number(other / own)] for name, own, other in pairs]
    print(f"On {machine.describe()}. Medians of {rounds}.\n")
    print(markdown(["Store", "Embedded", "PostgreSQL", "Ratio"], rows), end="\n\n")
    print(
        markdown(
            ["Connector", "Rows/s"], zip(["Queue to table", "Outbox"], map(number, medians[2]), strict=True)
        )
    )


if __name__ == "__main__":
    machine.run_main(main)
