#!/usr/bin/env python3
"""Measures waypost and NATS JetStream in turn, over three sites, and compares the results with targets.

A run takes some minutes, and needs a quiet Linux machine. The script builds waypost unless $WAYPOST names a
binary, and unpacks Debian's nats-server under target/ unless $NATS_SERVER names one. The stores are put under
$TMPDIR.
"""

import argparse
import json
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import median
from typing import Any

import machine
import mesh
import nats_install
import nats_line
import traffic
from figures import markdown, number, percentile, verdict
from machine import disk_use, say, wait_until
from nats_line import PUBLISHINGS, READINGS, Setup

SIZES = {"small": 256, "large": 16 << 10}
SENDERS = 100
ROLES = ("origin", "relay", "destination")

# The seconds for which servers idle before they are measured. A NATS leaf link compresses for about its first
# second, until it has measured a short round trip, and compression only slows random bodies down.
REST = 1.5

# The messages in each run. Slower systems get fewer, so that every run takes a few seconds.
COUNTS = {
    "waypost": {"small": 500_000, "large": 20_000, "single": 2000, "senders": 50_000, "backlog": 200_000},
    "nats": {"small": 200_000, "large": 15_000, "single": 2000, "senders": 20_000},
    "nats_syncing": {"small": 4000, "large": 2500, "single": 1000, "senders": 4000},
}

Counts = dict[str, int]
Figures = Iterator[tuple[str, float]]


@dataclass(frozen=True)
class Target:
    """A bound on waypost's median, or on its ratio to the median of the system `against`."""

    words: str
    holds: Callable[[float], bool]
    against: str | None = None


def at_least(times: float, against: str) -> Target:
    return Target(f"at least {times:g} x {TITLES[against]}", lambda ratio: ratio >= times, against)


def at_most(times: float, against: str) -> Target:
    return Target(f"at most {times:g} x {TITLES[against]}", lambda ratio: ratio <= times, against)


def under(limit: float) -> Target:
    return Target(f"under {limit:g}", lambda figure: figure < limit)


TITLES = {"waypost": "waypost", "nats": "NATS", "nats_syncing": "NATS syncing"}
ROWS = {
    "small": ("256 B, pipelined, messages/s", at_least(7, "nats")),
    "lines": ("The same through `send --lines` and `recv`", at_least(5, "nats")),
    "large": ("16 KiB, pipelined, MB/s", at_least(3, "nats")),
    "p50": ("One at a time, p50, ms", at_most(0.75, "nats_syncing")),
    "p99": ("One at a time, p99, ms", at_most(0.75, "nats_syncing")),
    "senders": (f"{SENDERS} senders, messages/s", at_least(2, "nats")),
    "restart": ("Relay restarted, to first message, s", under(1)),
    "memory": ("Idle memory, the most of three, MiB", under(20)),
    **{f"allocated_{role}": (f"Disk allocated per payload byte, {role}", under(1.2)) for role in ROLES},
    **{f"length_{role}": (f"File length per payload byte, {role}", under(1.3)) for role in ROLES},
}


def disk_figures(role: str, folder: Path, messages: int) -> Figures:
    for kind, size in disk_use(folder)._asdict().items():
        yield f"{kind}_{role}", size / (messages * SIZES["small"])


def waypost_bench(count: int, options: str) -> Any:
    command = [mesh.binary(), "bench", "--json", "--count", str(count), *options.split()]
    [run] = json.loads(mesh.output(command))["runs"]
    return run


def waypost_speed(counts: Counts) -> Figures:
    yield "small", waypost_bench(counts["small"], f"--size {SIZES['small']}")["messages_per_s"]
    yield "large", waypost_bench(counts["large"], f"--size {SIZES['large']}")["mb_per_s"]
    single = waypost_bench(counts["single"], "--one-at-a-time")
    yield "p50", single["p50_ms"]
    yield "p99", single["p99_ms"]
    yield "senders", waypost_bench(counts["senders"], f"--senders {SENDERS}")["messages_per_s"]
    with mesh.line(3) as (origin, _, destination):
        yield "lines", traffic.stream(origin, destination, counts["small"])


def waypost_restart(rest: float) -> Figures:
    with mesh.line(3) as sites, traffic.probe(sites[0], sites[2]) as probe:
        origin, relay, _ = sites
        time.sleep(rest)
        yield "memory", max(site.agent.resident_mib() for site in sites)
        relay.agent.kill()
        message = probe.send()
        wait_until("the message is stored", lambda: origin.ask("status")["outbox"])
        start = time.perf_counter()
        relay.agent.start()
        probe.expect(message)
        yield "restart", time.perf_counter() - start


def waypost_disk(count: int) -> Figures:
    """Measures each site's disk use while that site stores the whole backlog."""
    with mesh.line(3) as (origin, relay, destination):
        destination.agent.kill()
        traffic.fill(origin, destination, count)
        wait_until("the relay has the backlog", lambda: relay.ask("status")["in_transit"] == count)
        yield from disk_figures("origin", origin.folder, count)
        yield from disk_figures("relay", relay.folder, count)
        destination.agent.start()
        wait_until("the backlog is in its queue", lambda: destination.queued("bulk") == count)
        yield from disk_figures("destination", destination.folder, count)
        traffic.drain(destination, count)


def nats_pipelined(setup: Setup, measure: str, count: int, rest: float) -> Figures:
    with nats_line.line(setup, SIZES[measure], rest) as line:
        rate = line.pipelined(count)
        yield measure, rate.messages_per_s * (SIZES[measure] / 1e6 if measure == "large" else 1)
        yield f"client_cores_{measure}", rate.client_cores
        if measure == "small":
            # NATS has no counterpart of `send --lines`, so that row is compared with the same rate.
            yield "lines", rate.messages_per_s
            # NATS streams keep the messages that they have passed on, so every server has the whole backlog.
            for role, server in zip(ROLES, line.servers, strict=True):
                yield from disk_figures(role, server.folder, count)


def nats_speed(setup: Setup, counts: Counts, rest: float) -> Figures:
    for measure in SIZES:
        yield from nats_pipelined(setup, measure, counts[measure], rest)
    with nats_line.line(setup, SIZES["small"], rest) as line:
        latencies = line.latencies_ms(counts["single"])
        yield "p50", percentile(latencies, 50)
        yield "p99", percentile(latencies, 99)
        rate = line.senders(counts["senders"], SENDERS)
        yield "senders", rate.messages_per_s
        yield "client_cores_senders", rate.client_cores


def nats_restart(rest: float) -> Figures:
    """Measures idle memory and a relay's restart. A timer dominates the restart, so syncing is not tried."""
    with nats_line.line(Setup(), SIZES["small"], rest) as line:
        yield "memory", max(server.daemon.resident_mib() for server in line.servers)
        yield "restart", line.relay_restart()


def try_settings(reference: Setup, measure: str, count: int) -> dict[Setup, float]:
    """Tries each way to publish in a short run, and then each way to read with the best way to publish."""
    tried: dict[Setup, float] = {}

    def best_of(setups: list[Setup]) -> Setup:
        for setup in setups:
            if setup not in tried:
                tried[setup] = dict(nats_pipelined(setup, measure, count, rest=0))[measure]
        return max(setups, key=tried.__getitem__)

    best = best_of([replace(reference, publishing=publishing) for publishing in PUBLISHINGS])
    best_of([replace(best, reading=reading) for reading in READINGS])
    return tried


class Comparison:
    def __init__(self, counts: dict[str, Counts], rest: float) -> None:
        self._counts = counts
        self._rest = rest
        self._references = {"nats": Setup(), "nats_syncing": Setup(syncing=True)}
        self._tried: dict[tuple[str, str], dict[Setup, float]] = {}
        self._samples: dict[tuple[str, str], list[float]] = defaultdict(list)

    def tune(self) -> None:
        for system, reference in self._references.items():
            for measure in SIZES:
                say(f"Trying the settings of {TITLES[system]} at {SIZES[measure]} bytes.")
                self._tried[system, measure] = try_settings(
                    reference, measure, self._counts[system][measure] // 3
                )

    def _best_other(self, system: str, measure: str) -> Setup:
        """The fastest settings other than the reference. They are run again, since one trial may be lucky."""
        tried = self._tried[system, measure]
        return max((setup for setup in tried if setup != self._references[system]), key=tried.__getitem__)

    def run_round(self) -> None:
        own, rest = self._counts["waypost"], self._rest
        self._record("waypost", waypost_speed(own), waypost_restart(rest), waypost_disk(own["backlog"]))
        for system, reference in self._references.items():
            counts = self._counts[system]
            self._record(system, nats_speed(reference, counts, rest))
            for measure in SIZES:
                self._record(
                    f"{system}_tuned",
                    nats_pipelined(self._best_other(system, measure), measure, counts[measure], rest),
                )
        self._record("nats", nats_restart(rest))

    def _record(self, system: str, *runs: Figures) -> None:
        for run in runs:
            for measure, value in run:
                self._samples[system, measure].append(value)

    def _summary(self, system: str, measure: str) -> dict[str, Any] | None:
        runs = self._samples.get((system, measure))
        return {"median": median(runs), "min": min(runs), "max": max(runs), "runs": runs} if runs else None

    def _ratio(self, measure: str, system: str) -> float:
        return median(self._samples["waypost", measure]) / median(self._samples[system, measure])

    def rows(self) -> Iterator[dict[str, Any]]:
        for measure, (title, target) in ROWS.items():
            ratio = self._ratio(measure, target.against or "nats")
            met = target.holds(ratio if target.against else median(self._samples["waypost", measure]))
            figures = {system: self._summary(system, measure) for system in TITLES}
            yield {
                "measure": measure,
                "title": title,
                **figures,
                "ratio": ratio,
                "target": target.words,
                "met": met,
            }

    def tuned_rows(self) -> Iterator[dict[str, Any]]:
        for (system, measure), tried in self._tried.items():
            yield {
                "measure": measure,
                "system": system,
                "reference": self._summary(system, measure),
                "tuned": self._summary(f"{system}_tuned", measure),
                "settings": str(self._best_other(system, measure)),
                "ratio_to_best": min(self._ratio(measure, each) for each in (system, f"{system}_tuned")),
                "trials": {str(setup): figure for setup, figure in tried.items()},
            }

    def client_cores(self) -> dict[str, float]:
        """The largest fraction of a core that the NATS client used in any run of each kind."""
        return {
            measure: max(
                max(runs) for (_, name), runs in self._samples.items() if name == f"client_cores_{measure}"
            )
            for measure in (*SIZES, "senders")
        }


def spread(summary: dict[str, Any] | None) -> str:
    return "{} ({}-{})".format(*(number(summary[key]) for key in ("median", "min", "max"))) if summary else ""


def describe(results: dict[str, Any]) -> str:
    targets = markdown(
        ["Measure", *TITLES.values(), "Ratio", "Target", "Met"],
        (
            [
                row["title"],
                *(spread(row[system]) for system in TITLES),
                number(row["ratio"]),
                row["target"],
                verdict(row["met"]),
            ]
            for row in results["rows"]
        ),
    )
    tuned = markdown(
        ["Measure", "System", "Reference", "Best other settings", "Those settings", "Ratio to the best"],
        (
            [
                ROWS[row["measure"]][0],
                TITLES[row["system"]],
                spread(row["reference"]),
                spread(row["tuned"]),
                row["settings"],
                number(row["ratio_to_best"]),
            ]
            for row in results["tuned"]
        ),
    )
    cores = results["nats_client_cores"]
    return (
        f"{results['waypost']} and NATS {results['nats']}, on {results['machine']}.\n"
        f"Median (range) of {results['rounds']}. Every message arrived. A ratio is waypost's median "
        f"over that of the system in its target, or else of NATS.\n\n{targets}\n\n{tuned}\n\n"
        f"The NATS client took at most {cores['small']:.2f} of a core at 256 B, "
        f"{cores['large']:.2f} at 16 KiB, and {cores['senders']:.2f} as {SENDERS} senders."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    length = parser.add_mutually_exclusive_group()
    length.add_argument(
        "--rounds", type=int, choices=range(1, 100), default=3, metavar="N", help="3 by default"
    )
    length.add_argument("--quick", action="store_true", help="one round at toy sizes, to see that it works")
    parser.add_argument("--json", action="store_true", help="print JSON, with every run and trial")
    arguments = parser.parse_args()
    rounds, divisor, rest = (1, 100, 0.0) if arguments.quick else (arguments.rounds, 1, REST)
    counts = {
        system: {key: count // divisor for key, count in each.items()} for system, each in COUNTS.items()
    }

    results: dict[str, Any] = {
        "waypost": mesh.output([mesh.binary(), "--version"]).strip(),
        "nats": nats_install.version(nats_install.server()),
        "machine": machine.describe(),
        "rounds": rounds,
        "counts": counts,
    }
    comparison = Comparison(counts, rest)
    comparison.tune()
    for done in range(rounds):
        say(f"Round {done + 1} of {rounds}.")
        comparison.run_round()
    results["rows"] = list(comparison.rows())
    results["tuned"] = list(comparison.tuned_rows())
    results["nats_client_cores"] = comparison.client_cores()
    print(json.dumps(results) if arguments.json else describe(results))


if __name__ == "__main__":
    machine.run_main(main)
