"""Uses the AMQP broker through Qpid Proton. amqp_peers.rs runs it, with a URL and a function's name."""

import sys
import uuid

from proton import (
    UNDESCRIBED,
    Array,
    Condition,
    Data,
    Delivery,
    Described,
    Message,
    SSLDomain,
    Terminus,
    char,
    symbol,
    timestamp,
    ulong,
)
from proton.reactor import AtMostOnce, Container, DurableSubscription, Filter, ReceiverOption, Selector
from proton.utils import BlockingConnection, ConnectionClosed, LinkDetached, SyncRequestResponse

url, scenario, *arguments = sys.argv[1:]


def connect(**options):
    return BlockingConnection(url, timeout=60, allow_insecure_mechs=True, **options)


def condition_of(action):
    try:
        action()
    except (LinkDetached, ConnectionClosed) as error:
        return error.condition
    raise AssertionError("it was not refused")


def messages():
    """Values that JMS lacks arrive intact, in small frames and with heartbeats."""
    connection = connect(max_frame_size=512, heartbeat=0.2)
    sender, receiver = connection.create_sender("q"), connection.create_receiver("q")
    nested = {
        "list": [1, [symbol("s")], Array(UNDESCRIBED, Data.INT)],
        "described": Described(ulong(9), None),
    }
    for body in [nested, b"\0\xff" * 100_000, "text", 1.5]:
        fields = {
            "id": uuid.uuid4(),
            "correlation_id": ulong(7),
            "user_id": b"u",
            "content_encoding": "gzip",
            "reply_to": "/topics/answers",
            "properties": {
                "a b": 1,
                "amqp.body": "x",
                "c": char("é"),
                "t": timestamp(5),
                "u": uuid.uuid4(),
                "n": None,
            },
            "annotations": {symbol("x-opt-deep"): nested},
        }
        sender.send(Message(body=body, **fields))
        back = receiver.receive()
        receiver.accept()
        assert back.body == body and all(getattr(back, name) == value for name, value in fields.items()), back
    try:
        receiver.receive(timeout=1)
    except Exception as error:
        assert type(error).__name__ == "Timeout", error

    sender.send(Message(body="twice"))
    for count, settle in [(0, lambda: receiver.release(delivered=False)), (0, receiver.reject)]:
        assert receiver.receive().delivery_count == count
        settle()
    assert SyncRequestResponse(connection, "shout").call(Message(body="hello")).body == "HELLO"

    options = [DurableSubscription(), Selector("n > 1 AND JMSPriority = 4")]
    subscriber = connection.create_receiver("/topics/news.#", name="n", options=options)
    publisher = connection.create_sender("/topics/news.sport", options=AtMostOnce())
    for number in range(3):
        publisher.send(Message(body=number, properties={"n": number}))
    assert subscriber.receive().body == 2
    other = connection.create_receiver("/topics/other", name="n|2", options=DurableSubscription())
    other.close()
    subscriber.close()
    connection.close()


def refusals():
    """Everything that cannot be done is refused with its own condition."""
    connection = connect()
    xquery = Filter({symbol("f"): Described(symbol("apache.org:xquery-filter:string"), "x")})
    for condition, address, options in [
        ("not-found", "q@elsewhere", None),
        ("not-found", "no such name", None),
        ("unauthorized-access", "secret", None),
        ("unauthorized-access", "/topics/#", None),
        ("unauthorized-access", "_" + "0" * 32, None),
        ("invalid-field", "q", Selector("a >")),
        ("not-implemented", "q", xquery),
    ]:
        assert (
            condition_of(lambda a=address, o=options: connection.create_receiver(a, options=o))
            == f"amqp:{condition}"
        )
    sender = connection.create_sender(None)
    for condition, message in [
        ("unauthorized-access", Message(address="secret")),
        ("not-found", Message()),
        ("not-found", Message(address="/replies/0")),
        ("resource-limit-exceeded", Message(address="q", properties={f"p{it}": "" for it in range(65)})),
    ]:
        delivery = sender.send(message, error_states=[])
        assert (delivery.remote_state, delivery.remote.condition.name) == (
            Delivery.REJECTED,
            f"amqp:{condition}",
        )
    assert (
        condition_of(lambda: sender.send(Message(address="q", body=bytes(70_000))))
        == "amqp:link:message-size-exceeded"
    )
    assert condition_of(lambda: connection.create_sender("secret")) == "amqp:unauthorized-access"
    careless = connection.create_sender(None, name="careless", options=AtMostOnce())
    careless.send(Message(address="secret"))
    assert condition_of(lambda: connection.wait(lambda: False)) == "amqp:unauthorized-access"
    connection.create_sender("q").send(Message(body="ready"))
    assert condition_of(lambda: connection.wait(lambda: False)) == "amqp:unauthorized-access"


def credit():
    """A full queue holds back its producer's credit, and no other session."""
    connection = connect()
    sender, sent = connection.create_sender("small"), []
    connection.wait(lambda: sender.link.credit > 0)
    while sender.link.credit > 0:
        sent.append(sender.link.send(Message(body=str(len(sent)))))
    connection.wait(lambda: sent[9].settled)
    connect().create_sender("other").send(Message(body="full"))
    assert (sender.link.credit, sent[10].settled) == (0, False)
    receiver = connection.create_receiver("small", credit=100)
    for number in range(30):
        assert receiver.receive().body == str(number)
        receiver.accept()
    connect().create_sender("other").send(Message(body=str(len(sent))))
    receiver.close()
    connection.wait(lambda: sent[-1].settled and sender.link.credit > 0)


def withdrawn():
    """A consumer that keeps taking credit back still gets its messages in order."""
    connection = connect()
    receiver = connection.create_receiver("q", credit=0)
    for number in range(300):
        receiver.link.flow(50)
        assert receiver.receive().body.startswith(f"{number} ")
        receiver.link.flow(-max(0, receiver.link.credit))
        receiver.accept()


def outcomes():
    """A rejection may have any `info`, and a message that is settled with no outcome has failed."""
    connection = connect()
    sender, receiver = connection.create_sender("q"), connection.create_receiver("q")
    sender.send(Message(body="rejected"))
    receiver.receive()
    receiver.fetcher.unsettled[0].local.condition = Condition("app:bad", "no price", {"field": "price"})
    receiver.reject()
    sender.send(Message(body="dropped"))
    for _ in range(2):
        assert receiver.receive().body == "dropped"
        receiver.settle()
    connection.close()


def expiry():
    """A source that is to end with its link leaves no subscription, even if it is durable."""

    class UntilDetach(DurableSubscription):
        def apply(self, receiver):
            super().apply(receiver)
            receiver.source.expiry_policy = Terminus.EXPIRE_WITH_LINK

    connection = connect()
    connection.create_receiver("/topics/news", name="brief", options=UntilDetach())
    connection.create_receiver("/topics/news", name="lasting", options=DurableSubscription())
    connection.close()


def no_source():
    """A link without a source can end a durable subscription, but is told that it cannot receive from it."""

    class NoSource(ReceiverOption):
        def apply(self, receiver):
            receiver.source.type = Terminus.UNSPECIFIED

    def connect_as_reader():
        container = Container()
        container.container_id = "reader"
        return connect(container=container)

    connection = connect_as_reader()
    connection.create_receiver("/topics/news", name="lasting", options=DurableSubscription())
    connection.close()
    connection = connect_as_reader()
    condition = condition_of(
        lambda: connection.create_receiver(None, name="lasting", options=NoSource()).receive()
    )
    assert condition == "amqp:not-implemented", condition


def tls():
    domain = SSLDomain(SSLDomain.MODE_CLIENT)
    domain.set_trusted_ca_db(arguments[0])
    domain.set_peer_authentication(SSLDomain.VERIFY_PEER)
    connect(ssl_domain=domain).create_sender("q").send(Message(body="secure"))


globals()[scenario]()
