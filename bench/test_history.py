"""Tests that the soak's checker passes a valid history, and names the violation in each altered one."""

import unittest

from history import MIN_SAMPLES, Event, History


def received(queue: str, digest: str, attempt: int = 1) -> Event:
    return {"event": "received", "queue": queue, "digest": digest, "id": f"id-{digest}", "attempt": attempt}


def outcome(request: str, digest: str | None) -> Event:
    return {"event": "outcome", "id": f"id-{request}", "digest": digest}


def sample(**measures: int) -> Event:
    return {"event": "sample", "site": "hq", "memory_mib": 30, "descriptors": 20, "disk_mib": 9} | measures


KILL: Event = {"event": "killed", "site": "hq"}
END: Event = {"event": "ended", "site": "hq", "holds": {"outbox": 0}}
SENT = [("news", "a", None), ("news", "b", None), ("calls", "x", "X"), ("calls", "y", "Y")]

# Two publications for two queues, and two requests. A crash causes the first request to be served again.
VALID: list[Event] = [
    {"event": "flow", "flow": "news", "queues": ["news@hq", "news@shop"], "by_door": False},
    {"event": "flow", "flow": "calls", "queues": ["till@hq"], "by_door": True},
    *({"event": "offered", "flow": flow, "digest": body, "reply": reply} for flow, body, reply in SENT),
    *({"event": "accepted", "digest": body, "id": f"id-{body}"} for _, body, _ in SENT),
    received("news@hq", "a"),
    received("news@shop", "a"),
    received("till@hq", "x"),
    KILL,
    received("news@hq", "b"),
    received("news@shop", "b"),
    received("till@hq", "y"),
    received("till@hq", "x", attempt=2),
    outcome("y", "Y"),
    outcome("x", "X"),
    *[sample()] * MIN_SAMPLES,
    END,
]


def found(old: Event, *new: Event) -> set[str]:
    """The kinds of violation in the valid history after the event `old` is replaced by the events `new`."""
    place = VALID.index(old)
    return {kind for kind, _ in History([*VALID[:place], *new, *VALID[place + 1 :]]).violations()}


class Checker(unittest.TestCase):
    def test_valid_history_passes(self) -> None:
        self.assertEqual(History(VALID).violations(), [])

    def test_detects_lost_message_or_outcome(self) -> None:
        self.assertEqual(found(received("news@shop", "b")), {"lost"})
        self.assertEqual(found(outcome("x", "X")), {"lost"})

    def test_detects_duplicate_message_or_outcome(self) -> None:
        for event in received("news@hq", "b"), received("till@hq", "y"), outcome("x", "X"):
            self.assertEqual(found(event, event, event), {"doubled"})

    def test_only_a_door_may_redeliver_and_only_once_per_crash(self) -> None:
        once, again = received("news@hq", "b"), received("till@hq", "x", attempt=2)
        self.assertEqual(found(once, once, once | {"attempt": 2}), {"doubled"})
        self.assertEqual(found(KILL, KILL | {"site": "shop"}), {"doubled"})
        self.assertEqual(found(again, again, again), {"doubled"})
        self.assertEqual(found(again, again, again | {"attempt": 3}), {"doubled"})

    def test_detects_reordering(self) -> None:
        for queue, first, second in ("news@hq", "a", "b"), ("till@hq", "x", "y"):
            events = list(VALID)
            here, there = events.index(received(queue, first)), events.index(received(queue, second))
            events[here], events[there] = events[there], events[here]
            self.assertEqual([kind for kind, _ in History(events).violations()], ["reordered"])

    def test_detects_changed_or_misdelivered_message(self) -> None:
        event = received("news@hq", "b")
        self.assertEqual(found(event, event | {"digest": "c"}), {"invented", "lost"})
        self.assertEqual(found(event, event, event | {"queue": "till@hq"}), {"invented"})
        self.assertEqual(found(event, event | {"id": "id-a"}), {"misnamed"})

    def test_detects_wrong_failed_or_unrequested_outcome(self) -> None:
        self.assertEqual(found(outcome("x", "X"), outcome("x", "Y")), {"misanswered"})
        self.assertEqual(found(outcome("x", "X"), outcome("x", None)), {"misanswered"})
        self.assertEqual(found(END, outcome("a", "A"), END), {"invented"})

    def test_detects_unsettled_run_or_idle_flow(self) -> None:
        self.assertEqual(found(END, END | {"holds": {"outbox": 1}}), {"unsettled"})
        self.assertEqual(found(END), {"unsettled"})
        self.assertEqual(found(END, VALID[0] | {"flow": "silent"}, END), {"idle"})

    def test_detects_resource_leak(self) -> None:
        for measure in "memory_mib", "descriptors", "disk_mib":
            self.assertEqual(found(END, *[sample(**{measure: 50})] * 60, END), {"growing"})
