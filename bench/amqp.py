#!/usr/bin/env python3
"""Measures persistent JMS messages through one site, beside ActiveMQ Artemis. Both sync before they confirm.

One client program, AmqpClient.java, serves both. `.ci/run peers` puts its libraries and Artemis in `target`.
"""

import argparse
import socket
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from statistics import median

import machine
import mesh
from figures import markdown, number, verdict
from machine import HOST, REPOSITORY, Daemon, free_ports, scratch

ARTEMIS = REPOSITORY / "target/artemis/bin/artemis"
LIBRARIES = REPOSITORY / "target/jms"


@contextmanager
def waypost() -> Iterator[int]:
    with mesh.line(1) as [site]:
        [port] = free_ports(1)
        with (site.folder / "waypost.toml").open("a") as config:
            config.write(f'[amqp]\nlisten = "{HOST}:{port}"\nanonymous = true\n')
        site.run("reload")
        yield port


@contextmanager
def artemis(*, tuned: bool) -> Iterator[int]:
    """Artemis with its default settings. Unless `tuned`, it skips fitting its journal to the disk."""
    with scratch() as root:
        [port] = free_ports(1)
        flags = (
            f"--silent --user a --password a --allow-anonymous --host {HOST} --default-port {port} --no-web"
        )
        flags += "".join(f" --no-{name}-acceptor" for name in ("amqp", "mqtt", "stomp", "hornetq"))
        flags += "" if tuned else " --no-autotune"
        subprocess.run([ARTEMIS, "create", root / "broker", *flags.split()], check=True, capture_output=True)
        # Artemis blocks its producers once the disk is nine tenths full, however much space that leaves.
        config = root / "broker/etc/broker.xml"
        config.write_text(config.read_text().replace("max-disk-usage>90", "max-disk-usage>-1"))
        broker = Daemon(
            [str(root / "broker/bin/artemis"), "run"], root / "artemis.log", socket.AF_INET, (HOST, port)
        )
        try:
            broker.start()
            yield port
        finally:
            broker.kill()


def measure(port: int, count: int) -> list[float]:
    command = [
        "java",
        "-cp",
        f"{LIBRARIES}/*",
        str(REPOSITORY / "bench/AmqpClient.java"),
        f"amqp://{HOST}:{port}",
    ]
    printed = subprocess.run([*command, str(count)], check=True, stdout=subprocess.PIPE).stdout
    return [float(figure) for figure in printed.split()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="toy sizes, to see that it works")
    quick = parser.parse_args().quick
    rounds, count = (1, 1000) if quick else (3, 200_000)
    own, other = [], []
    for _ in range(rounds):
        with waypost() as port:
            own.append(measure(port, count))
        with artemis(tuned=not quick) as port:
            other.append(measure(port, count))
    rows = []
    for at, name in enumerate(["Pipelined, messages/s", "One at a time, p50, ms", "One at a time, p99, ms"]):
        ours, theirs = (median(run[at] for run in runs) for runs in (own, other))
        rows.append(
            [name, number(ours), number(theirs), verdict(ours >= theirs if at == 0 else ours <= theirs)]
        )
    print(f"On {machine.describe()}.\n\n{markdown(['Measure', 'waypost', 'Artemis', 'As good'], rows)}")


if __name__ == "__main__":
    machine.run_main(main)
