#!/usr/bin/env python3
"""Checks the history of a soak against the delivery guarantees.

The checker sees only what applications sent and received. It shares no code with the agent, or with the
program that recorded the history.

A history has one line of JSON for each event, in the order in which the events were observed:

  flow      flow, queues, by_door   A sender, and each QUEUE@SITE that must get its messages
  offered   flow, digest, reply     A body is about to be sent. `reply` is the expected reply's digest.
  accepted  digest, id              The sender was given its id
  received  queue, digest, id, attempt    A consumer was given a body. Files, MQTT and JMS have no id.
  outcome   id, digest              A caller got a reply, or a failure if there is no digest
  killed    site                    An agent was killed
  cut       link                    A link was cut. A `mended` event follows when it is restored.
  sample    site, memory_mib, descriptors, disk_mib
  ended     site, holds             The site's counters after everything has had time to arrive
"""

import json
import sys
from bisect import bisect
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

Event = dict[str, Any]

# Limits on resource growth, as (factor, amount): the last quarter of a run may use up to factor * (the second
# quarter's use) + amount. The first quarter is a warm-up.
GROWTH_LIMITS = {"memory_mib": (1.2, 4), "descriptors": (1.0, 4), "disk_mib": (1.5, 8)}

# With fewer samples than this, a site is still warming up in the second quarter, so growth is not checked.
MIN_SAMPLES = 200


class Violation(NamedTuple):
    kind: str
    detail: str


class History:
    def __init__(self, events: Iterable[Event]) -> None:
        self.events: dict[str, list[Event]] = defaultdict(list)
        for line, event in enumerate(events, 1):
            self.events[event["event"]].append(event | {"line": line})
        self._flows = {flow["flow"]: flow for flow in self.events["flow"]}
        self._offers = {offer["digest"]: offer for offer in self.events["offered"]}
        self._ids = {accepted["digest"]: accepted["id"] for accepted in self.events["accepted"]}

    @classmethod
    def read(cls, path: Path) -> "History":
        with path.open() as lines:
            return cls(map(json.loads, lines))

    def violations(self) -> list[Violation]:
        return [*self._acceptance(), *self._delivery(), *self._outcomes(), *self._end(), *self._growth()]

    def _acceptance(self) -> Iterator[Violation]:
        for flow in self._flows.keys() - {self._offers[digest]["flow"] for digest in self._ids}:
            yield Violation("idle", f"no message of {flow} was accepted, so it proves nothing")
        for name, count in Counter(self._ids.values()).items():
            if count > 1:
                yield Violation("misnamed", f"{count} messages have the id {name}")

    def _delivery(self) -> Iterator[Violation]:
        attempts: dict[tuple[str, str], int] = {}
        newest: dict[tuple[str, str], int] = {}
        for got in self.events["received"]:
            queue, digest, attempt = got["queue"], got["digest"], got["attempt"]
            where, offer = f"line {got['line']}, at {queue}", self._offers.get(digest)
            if offer is None or queue not in self._flows[offer["flow"]]["queues"]:
                yield Violation("invented", f"{where}: nobody sent that body there")
                continue
            if got["id"] and got["id"] != self._ids.get(digest, got["id"]):
                yield Violation("misnamed", f"{where}: its sender was told {self._ids[digest]}")

            # A door redelivers a message if its agent crashed before the acknowledgement, and later messages
            # may overtake that one. The attempt number tells a redelivery from a duplicate in the queue,
            # which would start again at attempt 1.
            crashes = self._kills(queue.partition("@")[2], offer["line"], got["line"])
            is_retry = self._flows[offer["flow"]]["by_door"] and 1 < attempt <= 1 + crashes
            lane = queue, offer["flow"]
            if (queue, digest) in attempts:
                if not (is_retry and attempt > attempts[queue, digest]):
                    yield Violation("doubled", f"{where}: line {offer['line']} came again")
            elif offer["line"] < newest.get(lane, 0) and not is_retry:
                yield Violation("reordered", f"{where}: line {offer['line']} came after line {newest[lane]}")
            attempts[queue, digest] = attempt
            newest[lane] = max(newest.get(lane, 0), offer["line"])

        for digest, name in self._ids.items():
            for queue in self._flows[self._offers[digest]["flow"]]["queues"]:
                if (queue, digest) not in attempts:
                    yield Violation("lost", f"{name} never came out of {queue}")

    def _kills(self, site: str, after: int, before: int) -> int:
        kills = self.events["killed"]
        first, last = (bisect(kills, line, key=lambda kill: kill["line"]) for line in (after, before))
        return sum(kill["site"] == site for kill in kills[first:last])

    def _outcomes(self) -> Iterator[Violation]:
        outcomes = defaultdict(list)
        for outcome in self.events["outcome"]:
            outcomes[outcome["id"]].append(outcome["digest"])
        for digest, name in self._ids.items():
            if reply := self._offers[digest]["reply"]:
                got = outcomes.pop(name, [])
                if got != [reply]:
                    kind = {0: "lost", 1: "misanswered"}.get(len(got), "doubled")
                    yield Violation(kind, f"the request {name} had the outcomes {got}, and not {reply}")
        for name in outcomes:
            yield Violation("invented", f"{name} had an outcome but is not a request")

    def _end(self) -> Iterator[Violation]:
        ended = {end["site"]: end["holds"] for end in self.events["ended"]}
        for site in sorted({sample["site"] for sample in self.events["sample"]}):
            if site not in ended:
                yield Violation("unsettled", f"the history stops before the end of {site}")
            elif any(ended[site].values()):
                yield Violation("unsettled", f"{site} still holds {ended[site]}")

    def _growth(self) -> Iterator[Violation]:
        for site, samples in self.samples().items():
            for measure, (factor, amount) in GROWTH_LIMITS.items():
                early, late = quarters(samples, measure)
                if len(samples) >= MIN_SAMPLES and late > early * factor + amount:
                    yield Violation("growing", f"{measure} at {site} went from {early:.0f} to {late:.0f}")

    def samples(self) -> dict[str, list[Event]]:
        by_site = defaultdict(list)
        for sample in self.events["sample"]:
            by_site[sample["site"]].append(sample)
        return by_site


def quarters(samples: list[Event], measure: str) -> tuple[float, float]:
    """The medians of `measure` in the second quarter of the samples and in the last."""
    values, count = [sample[measure] for sample in samples], len(samples)
    return median(values[count // 4 : count // 2 + 1]), median(values[3 * count // 4 :])


def print_violations(history: History) -> bool:
    """Prints the first ten violations of each kind. Returns True if there are none."""
    counts: Counter[str] = Counter()
    for kind, detail in history.violations():
        counts[kind] += 1
        if counts[kind] <= 10:
            print(f"{kind}: {detail}")
    print(f"Violations: {dict(counts) or 'none'}")
    return not counts


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit("usage: history.py HISTORY.jsonl")
    sys.exit(0 if print_violations(History.read(Path(sys.argv[1]))) else 1)
