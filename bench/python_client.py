#!/usr/bin/env python3
"""Measures the Python client in batches, beside the Rust client and beside nats-py with JetStream.

Each sends 256-byte messages through one server while it receives and acknowledges them, in one process.
Run this with a Python that has the package `waypost` and nats-py.
"""

import argparse
import asyncio
import json
import os
import socket
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from statistics import median

import nats

import machine
import mesh
import waypost
import waypost.aio
from figures import markdown, number, verdict
from machine import HOST, WAIT_LIMIT, BenchError, Daemon, free_ports, scratch
from nats_install import server

SIZE = 256
BATCH = 1000


def bodies(count: int) -> Iterator[bytes]:
    padding = os.urandom(SIZE - 8)
    return (place.to_bytes(8) + padding for place in range(count))


def check(batch: list[bytes], received: int) -> int:
    """Checks that a batch follows the messages that were received before, and returns the new total."""
    if any(int.from_bytes(body[:8]) != place for place, body in enumerate(batch, received)):
        raise BenchError("a message was lost, repeated or overtaken")
    return received + len(batch)


def rust(count: int) -> float:
    report = mesh.output([mesh.binary(), "bench", "--json", "--sites", "1", "--count", str(count)])
    return float(json.loads(report)["runs"][0]["messages_per_s"])


def blocking(count: int) -> float:
    with mesh.line(1) as [site], ThreadPoolExecutor() as threads, waypost.connect(site.folder) as client:
        start, received = time.perf_counter(), 0
        sending = threads.submit(client.send_all, "q", bodies(count))
        for batch in client.consume_batches("q", BATCH, count=count):
            with batch:
                received = check([message.body for message in batch], received)
        sending.result()
        return received / (time.perf_counter() - start)


async def with_asyncio(count: int) -> float:
    with mesh.line(1) as [site]:
        async with waypost.aio.connect(site.folder) as client:
            start, received = time.perf_counter(), 0
            sending = asyncio.create_task(client.send_all("q", bodies(count)))
            async for batch in client.consume_batches("q", BATCH, count=count):
                async with batch:
                    received = check([message.body for message in batch], received)
            await sending
            return received / (time.perf_counter() - start)


async def through_jetstream(port: int, count: int) -> float:
    """Publishes without awaiting each acknowledgement, and acknowledges each batch as a whole."""
    connection = await nats.connect(f"nats://{HOST}:{port}")
    stream = connection.jetstream()
    await stream.add_stream(name="q", subjects=["q"])
    consumer = await stream.pull_subscribe(
        "q",
        "reader",
        config=nats.js.api.ConsumerConfig(ack_policy=nats.js.api.AckPolicy.ALL, max_ack_pending=4 * BATCH),
    )

    async def send() -> None:
        for body in bodies(count):
            await stream.publish_async("q", body)
        await stream.publish_async_completed()

    start, received = time.perf_counter(), 0
    sending = asyncio.create_task(send())
    while received < count:
        batch = await consumer.fetch(min(BATCH, count - received), WAIT_LIMIT)
        received = check([message.data for message in batch], received)
        await batch[-1].ack()
    await sending
    seconds = time.perf_counter() - start
    await connection.close()
    return received / seconds


def nats_py(count: int) -> float:
    with scratch() as root:
        [port] = free_ports(1)
        command = [server(), "--jetstream", "--store_dir", str(root), "--addr", HOST, "--port", str(port)]
        daemon = Daemon(command, root / "nats.log", socket.AF_INET, (HOST, port))
        try:
            daemon.start()
            return asyncio.run(through_jetstream(port, count))
        finally:
            daemon.kill()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="toy sizes, to see that it works")
    rounds, count = (1, 10_000) if parser.parse_args().quick else (3, 1_000_000)
    runs = [
        (rust(count), blocking(count), asyncio.run(with_asyncio(count)), nats_py(count // 10))
        for _ in range(rounds)
    ]
    in_rust, *in_python, with_nats = map(median, zip(*runs, strict=True))
    rows = [["Rust", number(in_rust), "", ""]]
    for name, rate in zip(("waypost", "waypost.aio"), in_python, strict=True):
        rows.append([name, number(rate), number(rate / in_rust), verdict(rate >= in_rust / 2)])
    rows.append(["nats-py, with no syncs", number(with_nats), "", ""])
    print(f"On {machine.describe()}.\n\n{markdown(['Client', 'Messages/s', 'Of Rust', 'Half'], rows)}")


if __name__ == "__main__":
    machine.run_main(main)
