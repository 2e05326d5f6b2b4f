#!/usr/bin/env python3
"""Measures MQTT over three sites beside three bridged Mosquitto brokers, and the memory of many devices.

One client program, on raw sockets, serves both systems. It speaks MQTT 3.1.1 with QoS 1, and its subscriber
has a persistent session.
"""

import argparse
import getpass
import resource
import shutil
import socket
import struct
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from statistics import median

import machine
import mesh
from figures import markdown, number, verdict
from machine import HOST, WAIT_LIMIT, BenchError, Daemon, free_ports, scratch, wait_until

CONNACK, PUBLISH, PUBACK, SUBACK = 2, 3, 4, 9
TOPIC = "t/x"
SIZE = 256

# The most publications that the sender has unacknowledged.
WINDOW = 500

# Mosquitto's fastest settings, under which it saves every 30 minutes, and those that save each change.
IN_MEMORY = "max_inflight_messages 1000\n"
SAVING = "autosave_interval 1\nautosave_on_changes true\n"


def packet(first_byte: int, body: bytes) -> bytes:
    head, length = bytearray([first_byte]), len(body)
    while length > 127:
        head.append(length & 127 | 128)
        length >>= 7
    return bytes([*head, length]) + body


def text(value: str) -> bytes:
    return struct.pack(">H", len(value)) + value.encode()


class Device:
    def __init__(self, port: int, name: str, *, clean: bool) -> None:
        self.socket = socket.create_connection((HOST, port), WAIT_LIMIT)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._unread = b""
        self.socket.sendall(packet(0x10, text("MQTT") + bytes([4, 2 if clean else 0, 0, 0]) + text(name)))
        self.take(CONNACK)

    def take(self, kind: int) -> list[bytes]:
        """Waits for packets of one kind, and returns the bodies of those that have arrived."""
        bodies: list[bytes] = []
        while not bodies:
            if not (more := self.socket.recv(1 << 18)):
                raise BenchError("the broker closed a connection")
            data, start = self._unread + more, 0
            while start + 2 <= len(data):
                # No packet here needs more than two bytes for its length.
                is_long = data[start + 1] > 127
                first = start + 2 + is_long
                if first > len(data):
                    break
                end = first + (data[start + 1] & 127) + (data[start + 2] << 7 if is_long else 0)
                if end > len(data):
                    break
                if data[start] >> 4 == kind:
                    bodies.append(data[first:end])
                start = end
            self._unread = data[start:]
        return bodies

    def subscribe(self, topic: str) -> None:
        self.socket.sendall(packet(0x82, b"\0\1" + text(topic) + b"\1"))
        self.take(SUBACK)

    def publish(self, topic: str, count: int) -> None:
        """Sends numbered messages, and returns once all are acknowledged."""
        head = packet(0x32, text(topic) + bytes(2 + SIZE))[: -2 - SIZE]
        fields = struct.Struct(f">HQ{SIZE - 8}x")
        sent = acknowledged = 0
        while acknowledged < count:
            numbers = range(sent, min(count, acknowledged + WINDOW))
            self.socket.sendall(b"".join(head + fields.pack(each % 65535 + 1, each) for each in numbers))
            sent = numbers.stop
            acknowledged += len(self.take(PUBACK))

    def receive(self, count: int) -> None:
        """Acknowledges numbered messages, and checks that each comes once and in order."""
        received = 0
        while received < count:
            bodies = [body[-SIZE - 2 : -SIZE + 8] for body in self.take(PUBLISH)]
            self.socket.sendall(b"".join(b"\x40\x02" + body[:2] for body in bodies))
            if any(int.from_bytes(body[2:]) != expected for expected, body in enumerate(bodies, received)):
                raise BenchError("a message was lost, repeated or overtaken")
            received += len(bodies)


def serve_mqtt(site: mesh.Site) -> int:
    [port] = free_ports(1)
    with (site.folder / "waypost.toml").open("a") as config:
        config.write(f'[mqtt]\nlisten = "{HOST}:{port}"\nanonymous = true\n')
    site.run("reload")
    return port


@contextmanager
def waypost_chain() -> Iterator[tuple[int, Device]]:
    """Yields the first site's port, and a subscriber at the last."""
    with mesh.line(3) as (first, _, last):
        subscriber = Device(serve_mqtt(last), "subscriber", clean=False)
        subscriber.subscribe("t/#")
        wait_until("the subscription has spread", lambda: "t.#" in first.run("sites --json"))
        yield serve_mqtt(first), subscriber


@contextmanager
def mosquitto_chain(settings: str) -> Iterator[tuple[int, Device]]:
    if not (program := shutil.which("mosquitto") or shutil.which("/usr/sbin/mosquitto")):
        raise BenchError("the comparison needs mosquitto; install it")
    with scratch() as root, ExitStack() as cleanup:
        ports = free_ports(3)
        for place, port in enumerate(ports):
            config, log = root / f"{place}.conf", root / f"{place}.log"
            bridge = f"connection b{place}\naddress {HOST}:{ports[place - 1]}\ntopic t/# out 1\n"
            config.write_text(
                f"listener {port} {HOST}\nallow_anonymous true\nuser {getpass.getuser()}\npersistence true\n"
                f"persistence_location {root}/\npersistence_file {place}.db\nmax_queued_messages 0\n"
                f"set_tcp_nodelay true\n{settings}{bridge if place else ''}"
            )
            broker = Daemon([program, "-c", str(config)], log, socket.AF_INET, (HOST, port))
            cleanup.callback(broker.kill)
            broker.start()
        logs = [root / f"{place}.log" for place in range(2)]
        wait_until("the bridges are up", lambda: all("New bridge" in log.read_text() for log in logs))
        subscriber = Device(ports[0], "subscriber", clean=False)
        subscriber.subscribe("t/#")
        yield ports[2], subscriber


def rate(port: int, subscriber: Device, count: int) -> float:
    sender = Device(port, "sender", clean=True)
    with ThreadPoolExecutor() as threads:
        start = time.perf_counter()
        receiving = threads.submit(subscriber.receive, count)
        sender.publish(TOPIC, count)
        receiving.result()
        return count / (time.perf_counter() - start)


def peak_with_devices(count: int, *, clean: bool) -> float:
    """The agent's peak memory in MiB, when each device has subscribed, published and received a message."""
    with mesh.line(1) as [site], ExitStack() as cleanup:
        port = serve_mqtt(site)

        def connect(place: int) -> Device:
            device = Device(port, f"device-{place}", clean=clean)
            cleanup.callback(device.socket.close)
            device.subscribe(f"devices/{place}/set")
            device.publish(f"devices/{place}/state", 1)
            return device

        with ThreadPoolExecutor(16) as threads:
            devices = list(threads.map(connect, range(count)))
        sender = Device(port, "sender", clean=True)
        for place, device in enumerate(devices):
            sender.publish(f"devices/{place}/set", 1)
            device.receive(1)
        return site.agent.peak_mib()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="toy sizes, to see that it works")
    rounds, divisor = (1, 100) if parser.parse_args().quick else (3, 1)
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)

    own, in_memory = [], []
    for _ in range(rounds):
        with waypost_chain() as chain:
            own.append(rate(*chain, 200_000 // divisor))
        with mosquitto_chain(IN_MEMORY) as chain:
            in_memory.append(rate(*chain, 100_000 // divisor))
    with mosquitto_chain(SAVING) as chain:
        saving = rate(*chain, 2000 // divisor)
    ratio, devices = median(own) / median(in_memory), 10_000 // divisor
    rows = [
        ["waypost, synced, messages/s", number(median(own)), "", ""],
        ["Mosquitto in memory, messages/s", number(median(in_memory)), "", ""],
        ["Mosquitto saving each change, messages/s", number(saving), "", ""],
        ["waypost over Mosquitto in memory", number(ratio), "at least 2", verdict(ratio >= 2)],
    ]
    for kind, clean in (("clean", True), ("persistent", False)):
        peak = peak_with_devices(devices, clean=clean)
        rows.append([f"{devices:,} {kind} sessions, MiB", number(peak), "under 200", verdict(peak < 200)])
    print(f"On {machine.describe()}.\n\n{markdown(['Measure', 'Result', 'Target', 'Met'], rows)}")


if __name__ == "__main__":
    machine.run_main(main)
