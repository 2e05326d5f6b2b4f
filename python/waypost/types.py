"""The types of the client's arguments, which the blocking and the asyncio form share."""

from collections.abc import Awaitable, Callable, Iterable, Mapping
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from os import PathLike
from typing import Any, Literal, Protocol, TypeAlias, TypedDict

Duration: TypeAlias = timedelta | float | str
"""A `timedelta`, a number of seconds, or a text such as `"2d"`."""

Path: TypeAlias = str | PathLike[str]
Priority: TypeAlias = Literal["very-low", "low", "normal", "high", "very-high"]
AckLevel: TypeAlias = Literal["stored", "copied", "delivered"]

Report: TypeAlias = dict[str, Any]
"""A report from the agent. Its keys are the fields of the Rust client's type of the same name."""


class Readable(Protocol):
    """A file that is open for reading bytes. In asyncio, `read` may be a coroutine function."""

    def read(self, size: int, /) -> bytes | Awaitable[bytes]: ...


Body: TypeAlias = bytes | bytearray | memoryview | str | PathLike[str] | Readable
"""Bytes, text that is sent as UTF-8, or a file of any size. A `str` is never taken for a path."""


@dataclass(frozen=True)
class Content:
    """A body with its own headers, for a reply or for one message among many."""

    body: Body
    headers: Mapping[str, str] = field(default_factory=dict)
    event_time: datetime | None = None


@dataclass(frozen=True)
class Event:
    """Something that happened to a client which needs no action, but is worth logging."""

    kind: Literal["lost", "regained", "failed-over", "waiting", "duplicate", "no-subscribers", "notice"]
    text: str


class Defaults(TypedDict, total=False):
    """The options of a send for which a client can have defaults."""

    priority: Priority | None
    qos: str | None
    ttl: Duration | None
    strict: bool
    via: str | Iterable[str] | None
    avoid: str | Iterable[str] | None
    max_hops: int | None


class SendOptions(Defaults, total=False):
    """The options of a send. They mean the same as the flags of `waypost send`."""

    headers: Mapping[str, str] | None
    delay: Duration | None
    at: datetime | None
    event_time: datetime | None
    order_key: str | None
    dedup_id: str | None
    ack: AckLevel | None
    timeout: Duration | None
    on_notice: Callable[[Event], object] | None


class CallOptions(SendOptions, total=False):
    """With `reply_to`, the outcome goes to that queue as a message, and cannot be polled."""

    reply_to: str | None


class PublishOptions(SendOptions, total=False):
    retain: bool
    supersede: bool


class ConsumeOptions(TypedDict, total=False):
    """The options of a consumer. They mean the same as the flags of `waypost recv`."""

    filter: str | None
    peek: bool
    group: str | None
    offset: Literal["start", "end"] | int | datetime | None
    prefetch: int | None
    count: int | None
    lease: Duration | None
    timeout: Duration | None
