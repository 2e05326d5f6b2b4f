"""The waypost client: send messages and requests to sites that need not be online, and serve them there.

    with waypost.connect() as client:
        client.send("sales@hq", b"two crates")

The calls in this module block. `waypost.aio` has the same ones for asyncio.
"""

from ._blocking import Batch, Client, Consumer, Delivery, Message, Request, Transaction, connect
from .errors import (
    Busy,
    Closed,
    Damaged,
    DedupConflict,
    Draining,
    Error,
    Failed,
    Forbidden,
    Full,
    Invalid,
    Lapsed,
    NoAgent,
    NoDestination,
    NotFound,
    OutcomeUnknown,
    Refused,
    TimedOut,
    TooLarge,
    Unconfirmed,
)
from .types import Content, Event

__all__ = [
    "Batch",
    "Busy",
    "Client",
    "Closed",
    "Consumer",
    "Content",
    "Damaged",
    "DedupConflict",
    "Delivery",
    "Draining",
    "Error",
    "Event",
    "Failed",
    "Forbidden",
    "Full",
    "Invalid",
    "Lapsed",
    "Message",
    "NoAgent",
    "NoDestination",
    "NotFound",
    "OutcomeUnknown",
    "Refused",
    "Request",
    "TimedOut",
    "TooLarge",
    "Transaction",
    "Unconfirmed",
    "connect",
]
