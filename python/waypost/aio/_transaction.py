"""Transactions, which are collected in Python and given to the agent in one request."""

from collections.abc import Mapping
from typing import Self, Unpack

from .. import _native
from .._waiting import complete
from ..errors import Invalid
from ..types import Body, CallOptions, Content, Duration, PublishOptions, SendOptions
from ._bodies import prepare
from ._message import settle_after


class Steps:
    """The part of a transaction that never waits, and so is the same in the blocking client."""

    def __init__(self, connection: _native.Connection, timeout: Duration | None) -> None:
        self._connection = connection
        self._timeout = timeout
        self._sends: list[tuple[_native.Envelope, Body | Content]] = []
        self._verdicts: list[tuple[_native.Message, Body | Content | None]] = []
        self._has_ended = False
        self.ids: list[str] = []
        """After the commit, the ids of the messages in the order in which they were added."""

    def send(self, to: str, body: Body | Content, **options: Unpack[SendOptions]) -> None:
        """Adds a message. It cannot have a dedup id or an `on_notice`, or be best effort."""
        self._add("send", to, body, options)

    def call(self, to: str, body: Body | Content, **options: Unpack[CallOptions]) -> None:
        """Adds a request. After the commit, pass its id to `Client.poll`."""
        self._add("call", to, body, options)

    def publish(self, topic: str, body: Body | Content, **options: Unpack[PublishOptions]) -> None:
        """Adds a publication."""
        self._add("publish", topic, body, options)

    def ack(self, message: _native.Message) -> None:
        """Adds the acknowledgement of a delivery, which only the transaction can settle from then on."""
        self._check_open()
        self._verdicts.append((message._transfer(), None))

    def reply(self, message: _native.Message, body: Body | Content) -> None:
        """Adds the acknowledgement of a delivery, with its reply."""
        self._check_open()
        self._verdicts.append((message._transfer(), _copied(body)))

    def _add(self, verb: str, to: str, body: Body | Content, options: Mapping[str, object]) -> None:
        if options.get("on_notice") is not None:
            raise Invalid("on_notice cannot be used in a transaction; give on_event to connect instead")
        self._check_open()
        self._sends.append((_native.Envelope(verb, to, options), _copied(body)))

    def _check_open(self) -> None:
        if self._has_ended:
            raise Invalid("the transaction has already ended; begin another")

    async def _commit(self) -> list[str]:
        self._check_open()
        self._has_ended = True
        connection, timeout = self._connection, self._timeout
        try:
            sends = [(envelope, await prepare(connection, body, timeout)) for envelope, body in self._sends]
            verdicts = [
                (message, None if reply is None else await prepare(connection, reply, timeout))
                for message, reply in self._verdicts
            ]
            self.ids = await complete(connection.transact(sends, verdicts, timeout))
        except BaseException as error:
            await self._roll_back(error)
            raise
        return self.ids

    async def _roll_back(self, cause: BaseException) -> None:
        self._has_ended = True
        await settle_after((message for message, _ in self._verdicts), cause)

    async def _end(self, error: BaseException | None) -> None:
        if not self._has_ended:
            await (self._commit() if error is None else self._roll_back(error))


def _copied(body: Body | Content) -> Body | Content:
    """Copies what the application may change before the commit."""
    if isinstance(body, Content):
        inner = body.body
        return Content(
            bytes(inner) if isinstance(inner, bytearray | memoryview) else inner,
            dict(body.headers),
            body.event_time,
        )
    return bytes(body) if isinstance(body, bytearray | memoryview) else body


class Transaction(Steps):
    """Acknowledgements, replies and sends that take effect in one commit of the local agent, or not at all.

    As a context manager, it commits at the end of the block, and rolls back if the block raises.
    """

    async def commit(self) -> list[str]:
        """Applies the transaction once, even if the agent restarts meanwhile, and returns `ids`."""
        return await self._commit()

    async def rollback(self) -> None:
        """Abandons the transaction. Nothing is stored, and its deliveries are nacked."""
        await self._end(Exception("the transaction was rolled back"))

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, _class: object, error: BaseException | None, _traceback: object) -> None:
        await self._end(error)
