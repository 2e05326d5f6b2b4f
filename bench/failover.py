#!/usr/bin/env python3
"""Runs a head office on two machines under mixed load, and fails each party in each way.

The parties are the active machine, the standby and PostgreSQL. Each is killed, frozen and cut off, and at
last the primary is destroyed and its synchronous replica is promoted. history.py then checks what the
applications saw, and this script prints how long each takeover took.
"""

import argparse
import random
import re
import shutil
import signal
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import traffic
from figures import markdown, number
from history import History, print_violations
from machine import HOST, TARGET, WAIT_LIMIT, BenchError, free_ports, poll_until, run_main, say, wait_until
from mesh import Mesh, Site, binary, temporary_mesh
from postgres_server import Server, postgres, url_at
from soak import pending
from soak_brokers import BrokerLoad
from soak_load import Load
from soak_wire import Wire, carrying

# The seconds for which a fault lasts, unless a takeover ends it. That is long enough for the active machine
# to give up.
OUTAGE = 4.5


class RemoteClient(Site):
    """Head office as a remote client sees it, whichever machine is active."""

    def command(self, arguments: str) -> list[str]:
        return [binary(), "--agent", f"{self.folder}.client", *arguments.split()]


class Machine(Site):
    """One of head office's machines, with a wire to each database server."""

    wires: list[Wire]

    def is_active(self) -> bool:
        return bool(self.ask("status")["role"] == "active")

    def cut(self, is_cut: bool) -> None:
        for wire in self.wires:
            wire.is_cut = is_cut


def build(
    mesh: Mesh, load: BrokerLoad, servers: list[Server], cleanup: ExitStack
) -> tuple[list[Machine], Site]:
    ports = iter(free_ports(13))
    listens = [next(ports), next(ports)]
    hq, shop = mesh.add("hq", listen=listens[0]), mesh.add("shop")
    peers = " ".join(f"--peer {HOST}:{port}" for port in listens)
    hq.run(f"invite office --client {peers} --out {hq.folder}.client")
    doors = load.trigger(hq, "trigger") + load.webhook(hq, "webhook")
    machines = [Machine(mesh.root, name) for name in ("first", "second")]
    for machine, port in zip(machines, listens, strict=True):
        machine.wires = [Wire(machine.name, next(ports), server.port, holds_data=True) for server in servers]
        shutil.copytree(hq.folder, machine.folder)
        store = f"[store]\npostgres = '{url_at(*(wire.port for wire in machine.wires))}'\n"
        tables = store + doors + load.brokers(hq, ports)
        (machine.folder / "waypost.toml").write_text(f"listen = '{HOST}:{port}'\n{tables}")
        cleanup.callback(machine.agent.kill)
    load.http_ports["shop"] = next(ports)
    (shop.folder / "waypost.toml").write_text(
        f"[http]\nlisten = '{HOST}:{load.http_ports['shop']}'\n"
        f"[[peer]]\naddress = {[f'{HOST}:{port}' for port in listens]}\n{load.trigger(shop, 'trigger')}"
        + load.brokers(shop, ports)
    )
    return machines, shop


def start_load(load: BrokerLoad, hq: Site, shop: Site) -> None:
    for near, far in (shop, hq), (hq, shop):
        load.exchange_by_jms(near, far, 20)
        load.exchange_by_mqtt(near, far, 20)
        orders, trigger = f"orders@{far.name}", f"trigger@{far.name}"
        load.send_lines(near, f"send {orders}", [orders], 50, 20)
        load.receive(far, "orders")
        load.send_lines(near, f"call {trigger} --reply-to answers@{near.name}", [trigger], 3, 2)
        load.receive(near, "answers")
    load.send_by_http(shop, "call", "webhook@hq", 3)
    load.send_files(shop, "files@hq", 0.5)
    load.receive_files(hq, "files")


class Faults:
    def __init__(self, load: Load, machines: list[Machine], shop: Site, servers: list[Server]) -> None:
        self._load, self._machines, self._shop = load, machines, shop
        self._primary, self._replica = servers
        # For each fault, the seconds until a machine was active, and until it had the shop's next message.
        self.seconds: dict[str, list[tuple[float, float]]] = defaultdict(list)

    def run(self, rounds: int) -> None:
        for _ in range(rounds):
            self._fail_machines()
            self._fail_database()
        self._begin("PostgreSQL's primary is destroyed")
        self._primary.kill()
        self._time(
            "The replica is promoted", self._machines, lambda: self._replica.sql("SELECT pg_promote()")
        )

    def _fail_machines(self) -> None:
        faults: dict[str, tuple[Callable[[Machine], None], Callable[[Machine], None]]] = {
            "is stopped": (lambda it: it.agent.signal(signal.SIGTERM), self._restart),
            "is killed": (lambda it: it.agent.kill(), self._restart),
            "is frozen": (
                lambda it: it.agent.signal(signal.SIGSTOP),
                lambda it: it.agent.signal(signal.SIGCONT),
            ),
            "is cut off": (lambda it: it.cut(True), lambda it: it.cut(False)),
        }
        for name, (inject, repair) in faults.items():
            active, standby = self._begin(f"The active machine {name}")
            self._time(f"The active machine {name}", [standby], partial(inject, active))
            repair(active)
            _, standby = self._begin(f"The standby {name}")
            inject(standby)
            self._deliver()
            repair(standby)

    def _fail_database(self) -> None:
        faults: dict[str, tuple[Callable[[], object], Callable[[], object]]] = {
            "killed": (self._primary.kill, self._primary.start),
            "frozen": (
                lambda: self._primary.signal(signal.SIGSTOP),
                lambda: self._primary.signal(signal.SIGCONT),
            ),
            "cut off": (lambda: self._cut_both(True), lambda: self._cut_both(False)),
        }
        for name, (inject, repair) in faults.items():
            self._begin(f"PostgreSQL is {name}")
            inject()
            time.sleep(OUTAGE)
            self._time(f"PostgreSQL is back after being {name}", self._machines, repair)

    def _cut_both(self, is_cut: bool) -> None:
        for machine in self._machines:
            machine.cut(is_cut)

    @staticmethod
    def _restart(machine: Machine) -> None:
        machine.agent.wait_for_exit()
        machine.agent.start()

    def _begin(self, fault: str) -> tuple[Machine, Machine]:
        """Waits until head office is healthy, and returns its active machine and its standby."""
        wait_until("one machine is active", lambda: sum(it.is_active() for it in self._machines) == 1)
        active, standby = sorted(self._machines, key=Machine.is_active, reverse=True)
        wait_until("the standby is ready", standby.is_healthy)
        time.sleep(random.uniform(0, 0.5))
        say(fault)
        self._load.check()
        self._load.note("killed", site="hq")
        return active, standby

    def _deliver(self) -> None:
        self._shop.run(f"send probe@hq now --ack delivered --timeout {WAIT_LIMIT}s")

    def _time(self, name: str, candidates: list[Machine], action: Callable[[], object]) -> None:
        start = time.monotonic()
        action()
        wait_until("a machine is active", lambda: any(it.is_active() for it in candidates))
        active_after = time.monotonic() - start
        self._deliver()
        self.seconds[name].append((active_after, time.monotonic() - start))


def soak(rounds: int, backlog: int, out: Path) -> Faults:
    with ExitStack() as cleanup:
        history, mesh = (
            cleanup.enter_context((out / "history.jsonl").open("w")),
            cleanup.enter_context(temporary_mesh()),
        )
        cleanup.callback(lambda: [shutil.copy(log, out) for log in mesh.root.glob("*.log")])
        primary = cleanup.enter_context(postgres())
        servers = [primary, cleanup.enter_context(postgres(primary))]
        load, hq = BrokerLoad(history, mesh.root, cleanup), RemoteClient(mesh.root, "hq")
        machines, shop = build(mesh, load, servers, cleanup)
        cleanup.enter_context(carrying([wire for machine in machines for wire in machine.wires]))
        for site in *machines, shop:
            site.agent.start()
        traffic.fill(machines[0], hq, backlog)
        cleanup.callback(load.close)
        start_load(load, hq, shop)
        faults = Faults(load, machines, shop, servers)
        faults.run(rounds)

        active = next(machine for machine in machines if machine.is_active())
        active.run("queue purge probe")
        traffic.drain(active, backlog)
        load.stop_sending()
        ends = {"hq": active, "shop": shop}
        poll_until(
            lambda: not load.is_sending() and not any(any(pending(it).values()) for it in ends.values()),
            WAIT_LIMIT,
        )
        load.check()
        for name, site in ends.items():
            load.note("sample", site=name, memory_mib=site.agent.resident_mib(), descriptors=0, disk_mib=0)
            load.note("ended", site=name, holds=pending(site))
        load.finish()
        if alarms := [
            log.name
            for log in mesh.root.glob("*.log")
            if re.search("clone|store's database has gone back in time|cannot listen", log.read_text())
        ]:
            raise BenchError(f"a clone, a restore or a taken port is reported in {alarms}")
        return faults


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5, help="how often each fault is injected")
    parser.add_argument("--backlog", type=int, default=1000, help="how many further messages wait at hq")
    parser.add_argument(
        "--out", type=Path, default=TARGET / "failover", help="a folder for the history and logs"
    )
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    say(f"The history and the logs go to {options.out}")
    faults = soak(options.rounds, options.backlog, options.out)
    history = History.read(options.out / "history.jsonl")
    print(f"{len(history.events['accepted']):,} messages. The longest times, in seconds:\n")
    rows = [
        [name, *(number(max(it)) for it in zip(*times, strict=True))]
        for name, times in faults.seconds.items()
    ]
    print(markdown(["From when", "A machine is active", "It has a shop's message"], rows), end="\n\n")
    sys.exit(0 if print_violations(history) else 1)


if __name__ == "__main__":
    run_main(main)
