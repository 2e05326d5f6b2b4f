"""The blocking client. Each class runs the coroutines of its namesake in `waypost.aio`; see `_waiting`."""

import asyncio
import functools
import threading
from collections.abc import Callable, Coroutine, Iterator
from concurrent.futures import Future
from typing import Any, Concatenate, Generic, ParamSpec, Self, TypeVar, Unpack

from . import _native, aio
from ._waiting import run
from .aio._client import logging_errors, report, start_connecting
from .aio._message import settle_after
from .aio._transaction import Steps
from .errors import Closed
from .types import Body, CallOptions, ConsumeOptions, Content, Defaults, Duration, Event, Path

P = ParamSpec("P")
R = TypeVar("R")
T = TypeVar("T")


def _converting(
    method: Callable[Concatenate[Any, P], Coroutine[Any, Any, R]], convert: Callable[[R], T]
) -> Callable[Concatenate[Any, P], T]:
    """The blocking form of a method, for an object whose `_aio` is its counterpart in asyncio."""

    def blocking(self: Any, /, *arguments: P.args, **keywords: P.kwargs) -> T:
        return convert(run(method(self._aio, *arguments, **keywords)))

    return functools.update_wrapper(blocking, method)


def _blocking(
    method: Callable[Concatenate[Any, P], Coroutine[Any, Any, T]],
) -> Callable[Concatenate[Any, P], T]:
    return _converting(method, lambda result: result)


class Message(_native.Message):
    __doc__ = aio.Message.__doc__
    __slots__ = ()

    @property
    def _aio(self) -> aio.Delivery:
        return aio.Delivery(self)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.id}, {self.size} bytes>"

    def chunks(self) -> Iterator[bytes]:
        """Yields the body piece by piece. If `Damaged` is raised, discard the earlier pieces too."""
        download = self._download()
        while (piece := download.next().wait()) is not None:
            yield piece

    save = _blocking(aio.Message.save)


class Delivery(Message):
    __doc__ = aio.Delivery.__doc__
    __slots__ = ()

    ack = _blocking(aio.Delivery.ack)
    reply = _blocking(aio.Delivery.reply)
    nack = _blocking(aio.Delivery.nack)
    retry = _blocking(aio.Delivery.retry)
    reject = _blocking(aio.Delivery.reject)
    release = _blocking(aio.Delivery.release)
    extend = _blocking(aio.Delivery.extend)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _class: object, error: BaseException | None, _traceback: object) -> None:
        run(settle_after([self], error))


class Batch(list[Delivery]):
    __doc__ = aio.Batch.__doc__

    @property
    def _aio(self) -> Self:
        return self

    ack = _blocking(aio.Batch.ack)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _class: object, error: BaseException | None, _traceback: object) -> None:
        run(settle_after(self, error))


class Consumer(Generic[T]):
    """The messages of a queue, one or one batch at a time. Several consumers of a queue share its messages.

    Iteration continues across a restart of the agent. It ends at the consumer's `count` or `timeout`, or
    when it or its client is closed.
    """

    def __init__(self, consumer: aio.Consumer[Any], wrap: Callable[[list[_native.Message]], T]) -> None:
        self._aio = run(consumer.__aenter__())
        self._wrap = wrap
        self.queue = consumer.queue
        """The name of the queue, which for a temporary queue is random."""

    def close(self) -> None:
        """Ends iteration, in any thread, and returns prefetched messages to the queue."""
        self._aio.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_exception: object) -> None:
        self.close()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> T:
        if messages := run(self._aio._read()):
            return self._wrap(messages)
        raise StopIteration


def _single(messages: list[_native.Message]) -> Delivery:
    return Delivery(messages[0])


class Transaction(Steps):
    __doc__ = aio.Transaction.__doc__

    @property
    def _aio(self) -> Self:
        return self

    commit = _blocking(aio.Transaction.commit)
    rollback = _blocking(aio.Transaction.rollback)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _class: object, error: BaseException | None, _traceback: object) -> None:
        run(self._end(error))


class Request:
    __doc__ = aio.Request.__doc__

    def __init__(self, client: "Client", id: str) -> None:
        self._client = client
        self.id = id

    def __repr__(self) -> str:
        return f"<Request {self.id}>"

    def wait(self, timeout: Duration | None = None) -> Message:
        """As `Client.poll`."""
        return self._client.poll(self.id, timeout)

    def on_outcome(self, callback: Callable[[Future[Message]], object]) -> Future[Message]:
        """Waits in the background, and calls `callback` with the future once it has ended.

        The callbacks of a client run one at a time on one thread. Cancelling the future stops the wait.
        """

        # A future that has already ended would run the callback on this thread.
        has_callback: Future[None] = Future()

        async def outcome() -> Message:
            await asyncio.wrap_future(has_callback)
            return Message(await self._client._aio.poll(self.id))

        future = self._client._background.submit(outcome)
        future.add_done_callback(callback)
        if has_callback.set_running_or_notify_cancel():
            has_callback.set_result(None)
        return future


class _Background:
    """A client's thread for events and callbacks, which ends when the connection closes."""

    def __init__(self, events: _native.Events, on_event: Callable[[Event], object] | None) -> None:
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(
            target=self._run, args=(events, on_event), name="waypost", daemon=True
        )
        self._thread.start()

    def _run(self, events: _native.Events, on_event: Callable[[Event], object] | None) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(report(events, on_event))

    def submit(self, work: Callable[[], Coroutine[Any, Any, T]]) -> Future[T]:
        if not self._thread.is_alive():
            raise Closed("the client is closed; connect again")
        return asyncio.run_coroutine_threadsafe(work(), self._loop)

    def join(self) -> None:
        if self._thread is not threading.current_thread():
            self._thread.join()


def connect(
    dir: Path | None = None,
    *,
    credentials: Path | None = None,
    timeout: Duration | None = None,
    on_event: Callable[[Event], object] | None = None,
) -> "Client":
    connection, events = start_connecting(dir, credentials, timeout).wait()
    return Client(aio.Client(connection), _Background(events, on_event))


connect.__doc__ = aio.connect.__doc__


class Client:
    __doc__ = aio.Client.__doc__

    def __init__(self, client: aio.Client, background: _Background) -> None:
        self._aio = client
        self._background = background

    @property
    def site(self) -> str:
        """The name of the agent's site. It changes when a remote client fails over."""
        return self._aio.site

    def add_defaults(self, to: str = "*", **options: Unpack[Defaults]) -> None:
        """Sets options for later sends to the addresses that match `to`, such as `payments@*`."""
        self._aio.add_defaults(to, **options)

    def call(self, to: str, body: Body | Content, **options: Unpack[CallOptions]) -> Request:
        """Sends a request, and returns once it is on the agent's disk. It gets exactly one outcome."""
        return Request(self, run(self._aio.call(to, body, **options)).id)

    def consume(self, queue: str | None = None, **options: Unpack[ConsumeOptions]) -> Consumer[Delivery]:
        """Receives the messages of a queue at this site, or with no name, of a new temporary queue."""
        return Consumer(self._aio.consume(queue, **options), _single)

    def consume_batches(
        self, queue: str, size: int = 1000, **options: Unpack[ConsumeOptions]
    ) -> Consumer[Batch]:
        """As `consume`, but much faster. Each batch has the messages that are ready, up to `size`."""
        consumer = self._aio.consume_batches(queue, size, **options)
        return Consumer(consumer, lambda messages: Batch(map(Delivery, messages)))

    def subscribe(self, pattern: str, **options: Unpack[ConsumeOptions]) -> Consumer[Delivery]:
        """Receives the publications and retained values that match a pattern, until it is closed."""
        return Consumer(self._aio.subscribe(pattern, **options), _single)

    def serve(
        self,
        queue: str,
        handler: Callable[[Delivery], Body | Content | None],
        **options: Unpack[ConsumeOptions],
    ) -> None:
        """Calls `handler` with each message in turn, and sends what it returns as the reply.

        If the handler raises, the exception is logged, and the message is nacked.
        """
        with self.consume(queue, **options) as consumer:
            for message in consumer:
                with logging_errors(f"serving message {message.id}"), message:
                    if (reply := handler(message)) is not None:
                        message.reply(reply)

    def transaction(self, *, timeout: Duration | None = None) -> Transaction:
        """Begins a transaction."""
        return Transaction(self._aio._connection, timeout)

    def close(self) -> None:
        """Closes the connection, once the agent has committed all verdicts. Unsettled messages go back."""
        run(self._aio.close())
        self._background.join()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_exception: object) -> None:
        self.close()

    poll = _converting(aio.Client.poll, Message)
    receive = _converting(aio.Client.receive, Delivery)
    leased = _converting(aio.Client.leased, Delivery)
    dead_letter = _converting(aio.Client.dead_letter, Message)
    retained = _converting(aio.Client.retained, lambda values: list(map(Message, values)))

    send = _blocking(aio.Client.send)
    publish = _blocking(aio.Client.publish)
    clear_retained = _blocking(aio.Client.clear_retained)
    send_all = _blocking(aio.Client.send_all)
    call_all = _blocking(aio.Client.call_all)
    publish_all = _blocking(aio.Client.publish_all)
    confirm = _blocking(aio.Client.confirm)
    trace = _blocking(aio.Client.trace)
    cancel = _blocking(aio.Client.cancel)
    status = _blocking(aio.Client.status)
    routes = _blocking(aio.Client.routes)
    sites = _blocking(aio.Client.sites)
    ping = _blocking(aio.Client.ping)
    links = _blocking(aio.Client.links)
    pause_link = _blocking(aio.Client.pause_link)
    resume_link = _blocking(aio.Client.resume_link)
    add_subscription = _blocking(aio.Client.add_subscription)
    remove_subscription = _blocking(aio.Client.remove_subscription)
    lists = _blocking(aio.Client.lists)
    set_list = _blocking(aio.Client.set_list)
    delete_list = _blocking(aio.Client.delete_list)
    dead_letters = _blocking(aio.Client.dead_letters)
    retry_dead = _blocking(aio.Client.retry_dead)
    purge_dead = _blocking(aio.Client.purge_dead)
    replies = _blocking(aio.Client.replies)
    forget_replies = _blocking(aio.Client.forget_replies)
    forget_losses = _blocking(aio.Client.forget_losses)
    purge_queue = _blocking(aio.Client.purge_queue)
    delete_queue = _blocking(aio.Client.delete_queue)
    redirect = _blocking(aio.Client.redirect)
    export_file = _blocking(aio.Client.export_file)
    import_file = _blocking(aio.Client.import_file)
