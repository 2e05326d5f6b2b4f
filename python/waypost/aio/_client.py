"""The client: connecting, sending, calling and consuming."""

import asyncio
import logging
import os
from collections.abc import AsyncIterable, Awaitable, Callable, Generator, Iterable, Mapping
from contextlib import contextmanager
from typing import Any, Self, TypeAlias, Unpack

from .. import _native
from .._waiting import complete
from ..errors import Invalid
from ..types import (
    Body,
    CallOptions,
    ConsumeOptions,
    Content,
    Defaults,
    Duration,
    Event,
    Path,
    PublishOptions,
    SendOptions,
)
from ._admin import Administration
from ._bodies import prepare
from ._consumer import Consumer
from ._message import Batch, Delivery, Message
from ._transaction import Transaction

Bodies: TypeAlias = Iterable[Body | Content] | AsyncIterable[Body | Content]

_log = logging.getLogger("waypost")


def connect(
    dir: Path | None = None,
    *,
    credentials: Path | None = None,
    timeout: Duration | None = None,
    on_event: Callable[[Event], object] | None = None,
) -> "Connecting":
    """Connects to the agent of the site in `dir`, or to a remote agent with a file from `invite --client`.

    With neither, it finds the agent as the commands do: by `WAYPOST_AGENT`, by `WAYPOST_DIR`, or in the
    default folder. It raises `NoAgent` if none answers. A client that loses its agent later waits for it.

    Events go to `on_event`, or else to the logger `waypost`.
    """
    return Connecting(start_connecting(dir, credentials, timeout), on_event)


def start_connecting(
    dir: Path | None, credentials: Path | None, timeout: Duration | None
) -> _native.Operation[tuple[_native.Connection, _native.Events]]:
    if dir is None and credentials is None:
        credentials = os.environ.get("WAYPOST_AGENT") or None
    return _native.connect(dir, credentials, timeout)


async def report(events: _native.Events, on_event: Callable[[Event], object] | None) -> None:
    """Passes on a connection's events until it closes."""
    while fields := await complete(events.next()):
        event = Event(*fields)
        if on_event is None:
            is_routine = event.kind in ("duplicate", "no-subscribers")
            _log.log(logging.INFO if is_routine else logging.WARNING, "%s", event.text)
        else:
            with logging_errors("the handler of events"):
                on_event(event)


def _report_notices(envelope: _native.Envelope, options: Mapping[str, Any]) -> None:
    """Passes the agent's notices about a send that has ended to its `on_notice`."""
    for fields in envelope.take_notices():
        with logging_errors("the handler of notices"):
            options["on_notice"](Event(*fields))


@contextmanager
def logging_errors(subject: str) -> Generator[None, None, None]:
    try:
        yield
    except Exception:
        _log.exception("%s failed", subject)


class Connecting:
    """The result of `connect`. Await it, or enter it so that the client is closed at the end of the block."""

    def __init__(
        self,
        start: _native.Operation[tuple[_native.Connection, _native.Events]],
        on_event: Callable[[Event], object] | None,
    ) -> None:
        self._start = start
        self._on_event = on_event

    def __await__(self) -> Generator[Any, None, "Client"]:
        return self.__aenter__().__await__()

    async def __aenter__(self) -> "Client":
        connection, events = await complete(self._start)
        self._client = Client(connection, asyncio.create_task(report(events, self._on_event)))
        return self._client

    async def __aexit__(self, *_exception: object) -> None:
        await self._client.close()


class Request:
    """A request that the site has stored. Save its `id`, and any process there can `poll` for the outcome."""

    def __init__(self, client: "Client", id: str) -> None:
        self._client = client
        self.id = id

    def __repr__(self) -> str:
        return f"<Request {self.id}>"

    async def wait(self, timeout: Duration | None = None) -> Message:
        """As `Client.poll`."""
        return await self._client.poll(self.id, timeout=timeout)

    def on_outcome(self, callback: Callable[[asyncio.Task[Message]], object]) -> asyncio.Task[Message]:
        """Waits in a task of its own, and calls `callback` with that task once it has ended."""
        task = asyncio.create_task(self.wait())
        task.add_done_callback(callback)
        return task


class Client(Administration):
    """A connection to the agent of a site, which many tasks or threads can share.

    If the agent stops or crashes, operations wait for it to return and then continue, and nothing is stored
    twice. Nothing times out unless it is given a `timeout`.
    """

    def __init__(self, connection: _native.Connection, reporter: asyncio.Task[None] | None = None) -> None:
        self._connection = connection
        self._reporter = reporter

    @property
    def site(self) -> str:
        """The name of the agent's site. It changes when a remote client fails over."""
        return self._connection.site

    def add_defaults(self, to: str = "*", **options: Unpack[Defaults]) -> None:
        """Sets options for later sends to the addresses that match `to`, such as `payments@*`."""
        self._connection.add_defaults(to, options)

    async def send(self, to: str, body: Body | Content, **options: Unpack[SendOptions]) -> str:
        """Sends a message to a queue, such as `orders@hq`. Returns its id once it is on the agent's disk."""
        return await self._send("send", to, body, options)

    async def call(self, to: str, body: Body | Content, **options: Unpack[CallOptions]) -> Request:
        """Sends a request, and returns once it is on the agent's disk. It gets exactly one outcome."""
        return Request(self, await self._send("call", to, body, options))

    async def publish(self, topic: str, body: Body | Content, **options: Unpack[PublishOptions]) -> str:
        """Sends a copy of a message to every queue that subscribes to the topic, and returns its id."""
        return await self._send("publish", topic, body, options)

    async def clear_retained(self, topic: str, *, timeout: Duration | None = None) -> None:
        """Clears this site's retained value of a topic, at every site that has a copy."""
        await self._send("clear", topic, b"", {"retain": True, "timeout": timeout})

    async def _send(self, verb: str, to: str, body: Body | Content, options: Mapping[str, Any]) -> str:
        envelope = _native.Envelope(verb, to, options)
        content = await prepare(self._connection, body, options.get("timeout"))
        try:
            return await complete(self._connection.send(envelope, content))
        finally:
            _report_notices(envelope, options)

    async def send_all(
        self, to: str, bodies: Bodies, *, dedup_header: str | None = None, **options: Unpack[SendOptions]
    ) -> list[str]:
        """Sends many messages in order, much faster than one by one, and returns their ids.

        If it fails, the first messages are stored with no gaps, and the exception's `stored` has their ids.
        Further ones may be stored too after `OutcomeUnknown` or `Closed`, or with an `ack` level.

        With `dedup_id`, the messages get the dedup ids `ID:1`, `ID:2` and so on. With `dedup_header`, each
        has the value of that header, and one that lacks it raises `Invalid`.
        """
        return await self._send_all("send", to, bodies, dedup_header, options)

    async def call_all(
        self, to: str, bodies: Bodies, *, dedup_header: str | None = None, **options: Unpack[CallOptions]
    ) -> list[str]:
        """As `send_all`, but each message is a request."""
        return await self._send_all("call", to, bodies, dedup_header, options)

    async def publish_all(
        self,
        topic: str,
        bodies: Bodies,
        *,
        dedup_header: str | None = None,
        **options: Unpack[PublishOptions],
    ) -> list[str]:
        """As `send_all`, but each message is published."""
        return await self._send_all("publish", topic, bodies, dedup_header, options)

    async def _send_all(
        self, verb: str, to: str, bodies: Bodies, dedup_header: str | None, options: Mapping[str, Any]
    ) -> list[str]:
        if isinstance(bodies, str | bytes | bytearray | memoryview):
            raise TypeError(f"{verb}_all takes many bodies; use {verb} for one")
        if dedup_header is not None and options.get("dedup_id") is not None:
            raise Invalid("give either dedup_id or dedup_header, and not both")
        envelope = _native.Envelope(verb, to, options)
        pipeline = self._connection.pipeline(envelope, dedup_header)
        error: Exception | None = None
        try:
            try:
                await self._feed(pipeline, bodies, options.get("timeout"))
            except Exception as from_source:
                error = from_source
            ids, refusal = await complete(pipeline.finish())
        finally:
            pipeline.abort()
            _report_notices(envelope, options)
        if (error := refusal or error) is None:
            return ids
        vars(error)["stored"] = ids
        error.add_note(f"At least the first {len(ids)} of the messages are stored.")
        raise error

    async def _feed(self, pipeline: _native.Pipeline, bodies: Bodies, timeout: Duration | None) -> None:
        async def put(body: Body | Content) -> bool:
            return await complete(pipeline.put(await prepare(self._connection, body, timeout)))

        if isinstance(bodies, AsyncIterable):
            async for body in bodies:
                if not (pipeline.offer(body) or await put(body)):
                    return
        else:
            for body in bodies:
                if not (pipeline.offer(body) or await put(body)):
                    return

    async def poll(self, id: str, timeout: Duration | None = None) -> Message:
        """Waits for the reply to a request that any process made at this site.

        It raises `Failed` if the request has failed. After a `TimeoutError`, the request can be polled again.
        """
        return Message(await complete(self._connection.poll(id, timeout)))

    def consume(self, queue: str | None = None, **options: Unpack[ConsumeOptions]) -> Consumer[Delivery]:
        """Receives the messages of a queue at this site, or with no name, of a new temporary queue."""
        return Consumer(lambda: self._connection.consume(queue, None, None, options), 1, _single)

    def consume_batches(
        self, queue: str, size: int = 1000, **options: Unpack[ConsumeOptions]
    ) -> Consumer[Batch]:
        """As `consume`, but much faster. Each batch has the messages that are ready, up to `size`."""
        return Consumer(lambda: self._connection.consume(queue, None, size, options), size, _batch)

    def subscribe(self, pattern: str, **options: Unpack[ConsumeOptions]) -> Consumer[Delivery]:
        """Receives the publications and retained values that match a pattern, until it is closed."""
        return Consumer(lambda: self._connection.consume(None, pattern, None, options), 1, _single)

    async def receive(self, queue: str, **options: Unpack[ConsumeOptions]) -> Delivery:
        """Waits for one message. It raises `TimeoutError` if none comes within the `timeout`."""
        if "count" in options:
            raise TypeError("receive takes no count; use consume for several messages")
        consumer = await complete(self._connection.consume(queue, None, None, {**options, "count": 1}))
        try:
            return _single(await complete(consumer.read(1)))
        finally:
            consumer.close()

    async def serve(
        self,
        queue: str,
        handler: Callable[[Delivery], Awaitable[Body | Content | None]],
        **options: Unpack[ConsumeOptions],
    ) -> None:
        """Calls `handler` with each message in turn, and sends what it returns as the reply.

        If the handler raises, the exception is logged, and the message is nacked.
        """
        async with self.consume(queue, **options) as consumer:
            async for message in consumer:
                with logging_errors(f"serving message {message.id}"):
                    async with message:
                        if (reply := await handler(message)) is not None:
                            await message.reply(reply)

    async def leased(self, lease: str, *, timeout: Duration | None = None) -> Delivery:
        """The message of a timed lease that any process at this site took, so that this one can settle it."""
        return Delivery(await complete(self._connection.leased(lease, timeout)))

    async def retained(
        self, pattern: str, *, filter: str | None = None, timeout: Duration | None = None
    ) -> list[Message]:
        """The retained values that this site has for the topics that match a pattern."""
        return list(map(Message, await complete(self._connection.retained(pattern, filter, timeout))))

    def transaction(self, *, timeout: Duration | None = None) -> Transaction:
        """Begins a transaction."""
        return Transaction(self._connection, timeout)

    async def close(self) -> None:
        """Closes the connection, once the agent has committed all verdicts. Unsettled messages go back."""
        await complete(self._connection.close())
        if self._reporter is not None:
            await asyncio.wait([self._reporter])

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_exception: object) -> None:
        await self.close()


def _single(messages: list[_native.Message]) -> Delivery:
    return Delivery(messages[0])


def _batch(messages: list[_native.Message]) -> Batch:
    return Batch(map(Delivery, messages))
