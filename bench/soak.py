#!/usr/bin/env python3
"""Runs four real agents under mixed load while killing them and cutting their links.

history.py then checks what the applications saw. `shop` reaches `hq` through `east` or `west`. `west` is
never killed, so that a leak has the whole run in which to show. The script needs Linux and what
soak_brokers.py names, and builds waypost unless $WAYPOST names a binary.
"""

import argparse
import random
import sched
import shutil
import sys
import time
from contextlib import ExitStack
from pathlib import Path

from figures import markdown, number
from history import GROWTH_LIMITS, History, print_violations, quarters
from machine import HOST, TARGET, WAIT_LIMIT, disk_use, free_ports, poll_until, run_main, say, wait_until
from mesh import Mesh, Site, temporary_mesh
from soak_brokers import BrokerLoad
from soak_load import Load
from soak_wire import Wire, carrying

SITES = "hq", "east", "west", "shop"
NEVER_KILLED = "west"
LINKS = ("east", "hq", "quic"), ("west", "hq", "auto"), ("shop", "east", "tcp"), ("shop", "west", "quic")
SUBSCRIBERS = "shop", "east", "west"

# In seconds: the mean time between faults, and the longest that an agent or a link stays down. An agent
# declares a silent link down after 9 s, so it notices some cuts and not others. A short run scales all three.
BETWEEN_FAULTS, LONGEST_DOWNTIME, LONGEST_CUT = 4, 5, 20


def build(mesh: Mesh, load: BrokerLoad) -> tuple[dict[str, Site], list[Wire]]:
    ports = iter(free_ports(4 * len(SITES) + len(LINKS)))
    listens = {name: next(ports) for name in SITES}
    sites = {name: mesh.add(name, listen=port) for name, port in listens.items()}
    wires = [Wire(f"{near}-{far}", next(ports), listens[far]) for near, far, _ in LINKS]
    for name, site in sites.items():
        load.http_ports[name] = next(ports)
        tables = [f"listen = '{HOST}:{listens[name]}'\n[http]\nlisten = '{HOST}:{load.http_ports[name]}'\n"]
        for wire, (near, _, transport) in zip(wires, LINKS, strict=True):
            if near == name:
                tables.append(f"[[peer]]\naddress = '{HOST}:{wire.port}'\ntransport = '{transport}'\n")
        if name in SUBSCRIBERS:
            tables.append("[[subscription]]\npattern = 'prices.#'\nqueue = 'prices'\n")
        tables += [load.trigger(site, "trigger"), load.webhook(site, "webhook"), load.brokers(site, ports)]
        (site.folder / "waypost.toml").write_text("".join(tables))
    return sites, wires


def start_load(load: BrokerLoad, sites: dict[str, Site]) -> None:
    hq, west, shop = sites["hq"], sites["west"], sites["shop"]
    load.exchange_by_jms(shop, hq, 10)
    for near, far in (shop, hq), (hq, west), (west, shop):
        load.exchange_by_mqtt(near, far, 10)
    for priority, per_second, most in ("very-high", 3, 1), ("normal", 5, 20), ("low", 0.2, 1000):
        load.send_lines(shop, f"send orders@hq --priority {priority}", ["orders@hq"], per_second, most)
    load.send_lines(west, "send orders@hq", ["orders@hq"], 2, 20)
    load.receive(hq, "orders")

    load.send_lines(hq, "publish prices.milk", [f"prices@{name}" for name in SUBSCRIBERS], 2, 20)
    for name in SUBSCRIBERS:
        load.receive(sites[name], "prices")

    for near, far in (shop, hq), (hq, west), (west, shop):
        trigger = f"trigger@{far.name}"
        load.send_lines(near, f"call {trigger} --reply-to answers@{near.name}", [trigger], 1, 2)
        load.receive(near, "answers")
        load.send_by_http(near, "call", f"webhook@{far.name}", 1.5)
        load.send_by_http(near, "send", f"forms@{far.name}", 1.5)
        load.receive_by_http(far, "forms")
        load.send_files(near, f"files@{far.name}", 0.15)
        load.receive_files(far, "files")


class Faults:
    """Injects and repairs faults, and samples each agent's resource use once a second."""

    def __init__(self, load: Load, sites: list[Site], wires: list[Wire], seconds: float) -> None:
        self._load, self._sites, self._wires = load, sites, wires
        self._running = list(sites)
        self._scale = min(1, seconds / 60)
        self._end = time.monotonic() + seconds
        self._plan = sched.scheduler()

    def run(self) -> None:
        """Runs until the time is up and every fault has been repaired."""
        self._sample()
        self._plan.enter(BETWEEN_FAULTS * self._scale, 0, self._inject_fault)
        self._plan.run()

    def _sample(self) -> None:
        self._load.check()
        for site in self._running:
            self._load.note(
                "sample",
                site=site.name,
                memory_mib=site.agent.resident_mib(),
                descriptors=site.agent.descriptors(),
                disk_mib=disk_use(site.folder).allocated / 2**20,
            )
        if time.monotonic() < self._end:
            self._plan.enter(1, 0, self._sample)

    def _inject_fault(self) -> None:
        if time.monotonic() >= self._end:
            return
        site, wire = (
            random.choice([it for it in self._sites if it.name != NEVER_KILLED]),
            random.choice(self._wires),
        )
        if random.random() < 0.6 and site in self._running:
            # This raises an error if the agent has exited by itself, which the kill would otherwise hide.
            site.agent.descriptors()
            site.agent.kill()
            self._running.remove(site)
            self._load.note("killed", site=site.name)
            self._plan.enter(random.uniform(0.2, LONGEST_DOWNTIME) * self._scale, 0, self._restart, (site,))
        elif not wire.is_cut:
            wire.is_cut = True
            self._load.note("cut", link=wire.name)
            self._plan.enter(random.uniform(0.2, LONGEST_CUT) * self._scale, 0, self._mend, (wire,))
        self._plan.enter(random.expovariate(1 / BETWEEN_FAULTS) * self._scale, 0, self._inject_fault)

    def _restart(self, site: Site) -> None:
        site.agent.start()
        self._running.append(site)

    def _mend(self, wire: Wire) -> None:
        wire.is_cut = False
        self._load.note("mended", link=wire.name)


def pending(site: Site) -> dict[str, int]:
    """The counters that must all be zero once the site has finished its work."""
    status = site.ask("status")
    return {
        field: status[field] for field in ("outbox", "in_transit", "arriving", "dead", "stored_bytes")
    } | {
        "queued": sum(queue["ready"] + queue["leased"] + queue["delayed"] for queue in status["queues"]),
        "damaged_stores": len(list(site.folder.glob("store.damaged.*"))),
    }


def soak(seconds: float, out: Path) -> None:
    with (out / "history.jsonl").open("w") as history, temporary_mesh() as mesh, ExitStack() as cleanup:
        cleanup.callback(lambda: [shutil.copy(log, out) for log in mesh.root.glob("*.log")])
        load = BrokerLoad(history, mesh.root, cleanup)
        sites, wires = build(mesh, load)
        cleanup.enter_context(carrying(wires))
        for site in sites.values():
            site.agent.start()

        def has_heard() -> bool:
            return sum(bool(site["subscriptions"]) for site in sites["hq"].ask("sites")) == len(SUBSCRIBERS)

        wait_until("hq has heard of every subscription", has_heard)
        cleanup.callback(load.close)
        start_load(load, sites)
        Faults(load, mesh.sites, wires, seconds).run()

        def is_settled() -> bool:
            load.check()
            return not load.is_sending() and not any(any(pending(site).values()) for site in mesh.sites)

        load.stop_sending()
        poll_until(is_settled, WAIT_LIMIT)
        for site in mesh.sites:
            load.note("ended", site=site.name, holds=pending(site))
        load.finish()


def report(history: History) -> None:
    events = history.events
    again = sum(event["attempt"] > 1 for event in events["received"])
    print(
        f"{len(events['accepted']):,} messages, {len(events['received']):,} deliveries ({again:,} on a later "
        f"attempt), {len(events['outcome']):,} outcomes, "
        f"{len(events['killed'])} kills, {len(events['cut'])} cuts"
    )
    print("\nMedian of the second quarter, median of the last quarter, and peak:\n")
    rows = []
    for site, samples in history.samples().items():
        figures = ([*quarters(samples, it), max(sample[it] for sample in samples)] for it in GROWTH_LIMITS)
        rows.append([site, *(", ".join(map(number, three)) for three in figures)])
    print(markdown(["site", *GROWTH_LIMITS], rows), end="\n\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=1200, help="how long the load and the faults go on")
    parser.add_argument("--out", type=Path, default=TARGET / "soak", help="a folder for the history and logs")
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    say(f"The history and the logs go to {options.out}")
    soak(options.seconds, options.out)
    history = History.read(options.out / "history.jsonl")
    report(history)
    sys.exit(0 if print_violations(history) else 1)


if __name__ == "__main__":
    run_main(main)
