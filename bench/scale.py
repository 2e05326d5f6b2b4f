#!/usr/bin/env python3
"""Measures how waypost's costs grow, by running each experiment at full size and at a tenth of that.

All the experiments together take some minutes, and several gigabytes of memory and of disk under $TMPDIR.
They need a quiet Linux machine with strace. The script builds waypost unless $WAYPOST names a binary.
Messages are 256 bytes, and every one is checked. A figure that misses its target points to a regression.
"""

import argparse
import json
import math
import os
import subprocess
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import machine
import mesh
import traffic
from figures import markdown, number, percentile, verdict
from machine import WAIT_LIMIT, BenchError, disk_use, end, free_ports, poll_until, say, wait_until
from mesh import Site

NO_AGENT = 3

# The time-out, in seconds, of a step whose duration is being measured.
LONG = 10 * WAIT_LIMIT

# Runs vary, so a rate counts as no slower than another if it is at least this fraction of it.
AS_FAST = 0.9


@dataclass(frozen=True)
class Size:
    divisor: int
    # The seconds for which an idle agent is observed, and the seconds that a folder is given to shrink.
    idle: float = 5
    shrink: float = 60

    def of(self, full: int) -> int:
        return max(2, full // self.divisor)


@dataclass(frozen=True)
class Figure:
    title: str
    # A list has one value for each site. None means that the step timed out.
    value: float | list[float] | None
    under: float | None = None
    at_least: float | None = None
    # Whether the target is a rate no slower than that at a tenth of the size.
    keeps_pace: bool = False

    def target(self, tenth: "Figure") -> tuple[str, bool | None]:
        """Returns a description of the target, and whether it is met."""
        # A missing value becomes NaN, which fails every comparison.
        value, small = (each.value if isinstance(each.value, float) else math.nan for each in (self, tenth))
        if self.under is not None:
            return f"under {self.under:g}", value < self.under
        if self.at_least is not None:
            return f"at least {self.at_least:g}", value >= self.at_least
        if self.keeps_pace:
            return f"at least {AS_FAST} of the tenth's", value >= AS_FAST * small
        return "", None


Figures = Iterator[Figure]


def latency_figures(what: str, latencies: list[float]) -> Figures:
    for percent in (50, 99):
        yield Figure(f"{what}, p{percent}, ms", percentile(latencies, percent))


def idle_cpu(sites: list[Site], seconds: float) -> list[float]:
    """The percentage of a core that each agent takes."""
    before = [site.agent.cpu_seconds() for site in sites]
    time.sleep(seconds)
    return [
        (site.agent.cpu_seconds() - then) / seconds * 100 for site, then in zip(sites, before, strict=True)
    ]


def restart(site: Site) -> float:
    """Kills and starts the agent, and returns the seconds from the start until a send is accepted.

    The message goes to the queue `old`.
    """

    def accepted() -> bool:
        sent = subprocess.run(
            site.command("send old kept"), capture_output=True, check=False, timeout=WAIT_LIMIT
        )
        if sent.returncode not in (0, NO_AGENT):
            raise BenchError(f"a send after the restart failed: {sent.stderr.decode()}")
        return sent.returncode == 0

    site.agent.kill()
    start = time.perf_counter()
    site.agent.start()
    wait_until("a send is accepted", accepted)
    return time.perf_counter() - start


def emptying(place: str, site: Site, size: Size, empty: Callable[[], float]) -> Figures:
    """Restarts a site with a backlog, removes the backlog with `empty`, and watches the folder shrink."""
    yield Figure(f"{place}: kill -9 to first accepted send, s", restart(site), under=1)
    full = disk_use(site.folder).allocated
    with traffic.probe(site, site) as probe:
        with probe.trickle() as draining:
            rate = empty()
        start = time.perf_counter()
        with probe.trickle() as shrinking:
            shrank = poll_until(lambda: disk_use(site.folder).allocated < full / 10, size.shrink)
            seconds = time.perf_counter() - start
    left = disk_use(site.folder)
    if site.run("recv old --follow --timeout 0s") != "kept\n" * 2:
        raise BenchError(f"the old messages at {site.name} were not kept")
    yield Figure(f"{place}: drain, messages/s", rate, keeps_pace=True)
    yield Figure(f"{place}: peak memory, MiB", site.agent.peak_mib(), under=100)
    yield Figure(f"{place}: disk when full, MB", full / 1e6)
    yield Figure(f"{place}: drained to under a tenth of that, s", seconds if shrank else None, under=60)
    yield Figure(f"{place}: disk then, MB", left.allocated / 1e6)
    yield Figure(f"{place}: file lengths then, MB", left.length / 1e6)
    yield Figure(f"{place}: longest pause while draining, ms", max(draining), under=1000)
    yield Figure(f"{place}: longest pause while shrinking, ms", max(shrinking), under=1000)


def backlog(size: Size) -> Figures:
    """A backlog waits in its origin's outbox, and then in its queue at a second site.

    In the queue `old`, each site keeps one message from before the backlog and one from after it.
    """
    count = size.of(10_000_000)
    yield Figure("Messages", count)
    with mesh.line(2) as (origin, destination):

        def forward() -> float:
            start = time.perf_counter()
            destination.agent.start()
            wait_until("the backlog has left", lambda: origin.ask("status")["outbox"] == 0, LONG)
            return count / (time.perf_counter() - start)

        for site in (origin, destination):
            site.run("send old kept")
        destination.agent.kill()
        yield Figure("Outbox: fill, messages/s", traffic.fill(origin, destination, count), keeps_pace=True)
        yield from emptying("Outbox", origin, size, forward)
        yield from emptying("Queue", destination, size, lambda: traffic.drain(destination, count))


def syncs_per_message(sites: list[Site], count: int, send: Callable[[int], object]) -> list[float]:
    before = [site.syncs() for site in sites]
    send(count)
    wait_until("the last receipt is back", lambda: sites[0].ask("status")["outbox"] == 0)
    return [(site.syncs() - then) / count for site, then in zip(sites, before, strict=True)]


def one_line(length: int, size: Size) -> Figures:
    many, few = size.of(200_000), size.of(300)
    with mesh.line(length) as sites:
        yield Figure(f"{length} sites: messages/s", traffic.stream(sites[0], sites[-1], many))
        with traffic.probe(sites[0], sites[-1]) as probe:
            yield Figure(f"{length} sites: one at a time, p50, ms", percentile(probe.latencies_ms(few), 50))
    # Tracing slows each sync a little, so this line is not timed.
    with mesh.line(length, sync_delay_ms=0) as sites, traffic.probe(sites[0], sites[-1]) as probe:
        single = syncs_per_message(sites, few, probe.latencies_ms)
        pipelined = syncs_per_message(sites, many, lambda count: traffic.stream(sites[0], sites[-1], count))
    yield Figure(f"{length} sites: syncs at each per 1,000, pipelined", [each * 1000 for each in pipelined])
    yield Figure(f"{length} sites: syncs at each per message, one at a time", single)


def lines(size: Size) -> Figures:
    """Lines of 2, 3, 5 and 8 sites, which all share this machine's cores and disk."""
    yield Figure("Messages, pipelined", size.of(200_000))
    for length in (2, 3, 5, 8):
        yield from one_line(length, size)


def hub(size: Size) -> Figures:
    """One hub with many queues, and with leaves and consumers that are each a separate process.

    Each queue that has no consumer holds one message. `hub.rs` measures the cost of many more links.
    """
    peers, queues, consumers = size.of(500), size.of(10_000), size.of(1000)
    yield from (Figure("Peers", peers), Figure("Queues", queues), Figure("Waiting consumers", consumers))
    with mesh.temporary_mesh() as star, ExitStack() as cleanup:
        threads = ThreadPoolExecutor(4)
        cleanup.callback(threads.shutdown, cancel_futures=True)
        centre = star.add("hub", listen=free_ports(1)[0])
        spokes = list(threads.map(lambda place: star.add(f"peer-{place}", leaf=True), range(peers)))
        with (spokes[-1].folder / "waypost.toml").open("a") as config:
            config.write("[queue.'probe-*']\nallow_from = ['*']\n")
        centre.agent.start()
        list(threads.map(centre.run, (f"send queue-{place} first" for place in range(queues))))
        list(threads.map(lambda spoke: spoke.agent.start(), spokes))
        wait_until("all the peers are linked", lambda: centre.links() == peers, LONG)

        # A consumer that has printed its first message is known to be waiting for the next.
        printed = star.root / "printed"
        with printed.open("ab") as shared:
            for place in range(consumers):
                command = centre.command(f"recv queue-{place} --follow")
                cleanup.callback(end, subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=shared))
        wait_until("every consumer waits", lambda: printed.read_text() == "first\n" * consumers)
        list(threads.map(lambda place: spokes[place].run(f"send queue-{place}@hub {place}"), range(peers)))
        expected = sorted(["first"] * consumers + [str(place) for place in range(peers)])
        wait_until(
            "a message has come from every peer", lambda: sorted(printed.read_text().split()) == expected
        )
        if (held := len(centre.ask("status")["queues"])) != queues:
            raise BenchError(f"the hub has {held} queues, and not {queues}")

        yield Figure("Hub's memory, MiB", centre.agent.resident_mib())
        yield Figure("Hub's peak memory, MiB", centre.agent.peak_mib())
        yield Figure("A peer's memory, MiB", spokes[0].agent.resident_mib())
        for what, destination in (("Peer to hub", centre), ("Peer to peer", spokes[-1])):
            with traffic.probe(spokes[0], destination) as probe:
                yield from latency_figures(what, probe.latencies_ms(200))


def idle(size: Size) -> Figures:
    """Agents with nothing to do, after some traffic."""
    count = size.of(100_000)
    yield Figure("Messages before", count)
    with mesh.line(1) as [alone], mesh.line(3) as (origin, relay, destination):
        traffic.stream(alone, alone, count)
        traffic.stream(origin, destination, count)
        wait_until("the last receipt is back", lambda: origin.ask("status")["outbox"] == 0)
        # Let the clean-up after the traffic finish, so that it is not counted as idle work.
        time.sleep(size.idle / 2)
        sites = {"No link": alone, "One link": origin, "Two links": relay}
        for (what, site), share in zip(sites.items(), idle_cpu(list(sites.values()), size.idle), strict=True):
            yield Figure(f"{what}: CPU, % of a core", share)
            yield Figure(f"{what}: memory, MiB", site.agent.resident_mib())


def urgent(size: Size) -> Figures:
    """Urgent single messages cross three sites while bulk of normal priority flows at full speed."""
    count = size.of(2_000_000)
    yield Figure("Bulk messages", count)
    with (
        mesh.line(3) as (origin, _, destination),
        traffic.probe(origin, destination, "very-high") as high,
        traffic.probe(origin, destination) as plain,
    ):
        yield from latency_figures("No bulk", high.latencies_ms(200))
        with high.trickle() as overtaking, plain.trickle() as waiting:
            rate = traffic.stream(origin, destination, count)
    yield Figure("Bulk, messages/s", rate)
    yield Figure("Urgent messages", len(overtaking))
    yield from latency_figures("Urgent", overtaking)
    yield Figure("Urgent, slowest, ms", max(overtaking))
    yield from latency_figures("Normal, to another queue", waiting)


def slow_disk(size: Size) -> Figures:
    """Three sites, with every sync made 10 ms longer."""
    count, rates = size.of(1_000_000), []
    yield Figure("Messages", count)
    for disk, delay in (("This disk", None), ("Slow disk", 10)):
        with mesh.line(3, sync_delay_ms=delay) as (origin, _, destination):
            with traffic.probe(origin, destination) as probe:
                yield from latency_figures(f"{disk}: one at a time", probe.latencies_ms(size.of(100)))
            rates.append(traffic.stream(origin, destination, count))
            yield Figure(f"{disk}: messages/s", rates[-1])
    yield Figure("Share of the throughput that is kept", rates[1] / rates[0], at_least=0.8)


def publish(size: Size) -> Figures:
    """Compares publishing to one subscriber at the next site with sending to its queue, over five runs."""
    count, sent, published = size.of(500_000), [], []
    yield Figure("Messages", count)
    with mesh.line(2) as (origin, destination):
        destination.run("subscription add bench.* --queue bulk")
        wait_until("the publisher knows", lambda: any(site["subscriptions"] for site in origin.ask("sites")))
        # The two alternate, so that a change in the machine's speed affects both.
        for _ in range(5):
            sent.append(traffic.stream(origin, destination, count))
            published.append(traffic.stream(origin, destination, count, "bench.bulk"))
    sending, publishing = percentile(sent, 50), percentile(published, 50)
    yield Figure("Send, messages/s", sending)
    yield Figure("Publish, messages/s", publishing)
    yield Figure("Publish as a share of send", publishing / sending, at_least=0.8)


def file(size: Size) -> Figures:
    """A file that does not compress crosses three sites, from `send --file` to the end of `recv --save`."""
    megabytes = size.of(2000)
    yield Figure("File, MB", megabytes)
    with machine.scratch() as root, mesh.line(3) as sites:
        sent, origin, destination = root / "sent", sites[0], sites[-1]
        with sent.open("wb") as out:
            out.writelines(os.urandom(1_000_000) for _ in range(megabytes))
            os.fsync(out.fileno())
        start = time.perf_counter()
        mesh.output(["dd", f"if={sent}", f"of={root / 'copy'}", "bs=1M", "conv=fsync"])
        yield Figure("A plain copy and its sync, MB/s", megabytes / (time.perf_counter() - start))
        (root / "copy").unlink()

        marks = [time.perf_counter()]
        origin.run(f"send files@{destination.name} --file", sent)
        marks.append(time.perf_counter())
        wait_until("the file has arrived", lambda: destination.queued("files") == 1, LONG)
        marks.append(time.perf_counter())
        saved = destination.run("recv files --save", root / "saved").strip()
        marks.append(time.perf_counter())
        mesh.output(["cmp", str(sent), saved])
        for step, (begun, done) in zip(("Submitting", "Crossing", "Saving"), pairwise(marks), strict=True):
            yield Figure(f"{step}, MB/s", megabytes / (done - begun))
        yield Figure("All three, MB/s", megabytes / (marks[-1] - marks[0]))
        yield Figure("Most memory of any agent, MiB", max(it.agent.peak_mib() for it in sites), under=100)


EXPERIMENTS = {
    each.__name__.replace("_", "-"): each
    for each in (backlog, lines, hub, idle, urgent, slow_disk, publish, file)
}
SIZES = Size(10), Size(1)
QUICK_SIZES = Size(1000, idle=0.1, shrink=0.1), Size(100, idle=0.1, shrink=0.1)


def measure(name: str, sizes: tuple[Size, Size]) -> Iterator[dict[str, Any]]:
    say(f"Running {name}.")
    for tenth, full in zip(*[list(EXPERIMENTS[name](size)) for size in sizes], strict=True):
        target, met = full.target(tenth)
        yield {"title": full.title, "tenth": tenth.value, "full": full.value, "target": target, "met": met}


def shown(value: float | list[float] | None) -> str:
    if isinstance(value, list):
        return " ".join(map(number, value))
    return "not in time" if value is None else number(value)


def describe(name: str, rows: list[dict[str, Any]]) -> str:
    def cells(row: dict[str, Any]) -> list[str]:
        return [row["title"], shown(row["tenth"]), shown(row["full"]), row["target"], verdict(row["met"])]

    return markdown([name, "A tenth", "Full size", "Target", "Met"], map(cells, rows))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "names", nargs="*", metavar="NAME", help=f"of {', '.join(EXPERIMENTS)}; all by default"
    )
    parser.add_argument("--quick", action="store_true", help="toy sizes, to see that it works")
    parser.add_argument("--json", action="store_true", help="print a line of JSON for each experiment")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.names if name not in EXPERIMENTS]:
        parser.error(f"there is no experiment {unknown[0]!r}; choose from {', '.join(EXPERIMENTS)}")

    setting = f"{mesh.output([mesh.binary(), '--version']).strip()}, on {machine.describe()}"
    if not arguments.json:
        print(f"{setting}.")
    for name in arguments.names or EXPERIMENTS:
        rows = list(measure(name, QUICK_SIZES if arguments.quick else SIZES))
        as_json = json.dumps({"experiment": name, "setting": setting, "rows": rows})
        print(as_json if arguments.json else f"\n{describe(name, rows)}", flush=True)


if __name__ == "__main__":
    machine.run_main(main)
