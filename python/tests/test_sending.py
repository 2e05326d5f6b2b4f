import io
import queue
import random
import threading
from datetime import UTC, datetime, timedelta

import pytest
from conftest import drain, wait_until

import waypost


def test_request_is_answered_though_caller_and_server_are_never_online_together(hq, shop):
    with waypost.connect(shop.dir) as client:
        client.send("hello@hq", "", ack="delivered")
        hq.kill()
        id = client.call("stock@hq", b"milk").id
        with pytest.raises(TimeoutError):
            client.poll(id, timeout=0)
    hq.start()
    with waypost.connect(hq.dir) as server:
        message = server.receive("stock")
        assert (message.id, message.origin, message.hops, message.is_request) == (id, "shop", 1, True)
        message.reply(waypost.Content(b"12", {"unit": "litres"}))
    with waypost.connect(shop.dir) as client:
        reply = client.poll(id)
        assert (reply.body, reply.headers, reply.request) == (b"12", {"unit": "litres"}, id)


def test_options_reach_the_consumer(client):
    noon = datetime(2020, 1, 31, 12, tzinfo=UTC)
    client.add_defaults("q@*", priority="low")
    client.send("q", "later", delay=timedelta(days=1), ttl="2d")
    client.send("q", "tomorrow", at=datetime.now() + timedelta(days=1))
    client.send("q", "größe")
    client.send("q", bytearray(b"first"), priority="high", headers={"a": "b"}, order_key="k", event_time=noon)
    first, second = client.consume("q", timeout=0)
    assert (first.body, first.priority, first.headers) == (b"first", "high", {"a": "b"})
    assert (first.order_key, first.event_time) == ("k", noon)
    assert abs(first.sent - datetime.now(UTC)) < timedelta(minutes=5)
    assert (second.body.decode(), second.priority) == ("größe", "low")


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"priority": "urgent"}, waypost.Invalid),
        ({"ttl": -1}, waypost.Invalid),
        ({"ttl": float("nan")}, waypost.Invalid),
        ({"ttl": "2 fortnights"}, waypost.Invalid),
        ({"timeout": 1e300}, waypost.Invalid),
        ({"delay": 1, "at": datetime.now()}, waypost.Invalid),
        ({"at": datetime(9999, 1, 1, tzinfo=UTC)}, waypost.Invalid),
        ({"retain": True}, waypost.Invalid),
        ({"headers": {"a b": "c"}}, waypost.Invalid),
        ({"headers": {"a": 1}}, TypeError),
        ({"max_hops": 1000}, OverflowError),
        ({"time_to_live": 1}, TypeError),
        ({"order_key": "\ud800"}, UnicodeError),
    ],
)
def test_bad_option_raises_and_stores_nothing(client, options, error):
    with pytest.raises(error):
        client.send("q", "x", **options)
    assert drain(client, "q") == []


def test_errors_can_be_told_apart(hq, client):
    hq.configure("[queue.small]\nmax_messages = 1")
    client.send("small", "one", dedup_id="a")
    for error, attempt in [
        (waypost.Invalid, lambda: client.send("no good", "x")),
        (TypeError, lambda: client.send("q", 7)),
        (TypeError, lambda: client.send("q", io.StringIO("text"))),
        (TypeError, lambda: client.send_all("q", "one body")),
        (TypeError, lambda: client.add_defaults(delay=1)),
        (waypost.Full, lambda: client.send("small", "two", timeout=0)),
        (waypost.DedupConflict, lambda: client.send("small", "other", dedup_id="a")),
        (waypost.NoDestination, lambda: client.send("q@nowhere", "x", strict=True)),
        (waypost.NotFound, lambda: client.poll(client.send("q", "no request"))),
        (waypost.NoAgent, waypost.connect),
    ]:
        with pytest.raises(error):
            attempt()
    with pytest.raises(waypost.Unconfirmed) as unconfirmed:
        client.send("q@nowhere", "x", ack="delivered", timeout=0.1)
    assert client.trace(unconfirmed.value.id)["state"] == "waiting"
    assert client.cancel(unconfirmed.value.id) == "yes"

    request = client.call("jobs", "x")
    client.receive("jobs").reject("no such job")
    with pytest.raises(waypost.Failed) as failed:
        request.wait()
    assert (failed.value.kind, failed.value.reason) == ("rejected", "no such job")
    client.close()
    with pytest.raises(waypost.Closed):
        client.send("q", "x")


def test_callbacks_get_their_own_outcomes(client):
    outcomes = queue.Queue()
    for number in range(100):
        request = client.call("double", str(number))
        request.on_outcome(lambda future, number=number: outcomes.put((number, int(future.result().body))))
    client.serve("double", lambda message: str(int(message.body) * 2), count=100)
    assert sorted(outcomes.get() for _ in range(100)) == [(number, number * 2) for number in range(100)]


def test_outcome_goes_to_a_temporary_queue(client):
    with client.consume() as answers:
        id = client.call("jobs", "x", reply_to=answers.queue).id
        client.receive("jobs").reject("too hard")
        outcome = next(answers)
        assert (outcome.request, outcome.failure) == (id, ("rejected", "too hard"))


def test_many_messages_of_any_size_arrive_once_and_in_order_across_a_crash(hq, client):
    sizes = random.Random(1).choices([0, 10, 5000, 1_500_000], [100, 1000, 100, 1], k=5000)
    bodies = [str(number).encode().ljust(size) for number, size in enumerate(sizes)]

    def crashing_halfway():
        yield from bodies[:2500]
        hq.kill()
        hq.start()
        yield from bodies[2500:]

    assert len(set(client.send_all("q", crashing_halfway()))) == 5000
    assert drain(client, "q") == bodies


def test_message_leaves_before_its_source_yields_the_next(client):
    def conversation():
        yield "first"
        with client.receive("q") as message:
            yield message.body + b" seen"

    client.send_all("q", conversation())
    assert drain(client, "q") == [b"first seen"]


def test_failed_pipeline_says_what_is_stored_and_can_be_repeated(hq, client):
    hq.configure("[queue.small]\nmax_messages = 3")
    with pytest.raises(waypost.Full) as full:
        client.send_all("small", map(str, range(100_000)), timeout=0.2)
    assert len(full.value.stored) == len(drain(client, "small")) == 3

    def failing():
        yield from "ab"
        raise KeyError("c")

    with pytest.raises(KeyError, match="first 2 of the messages"):
        client.send_all("q", failing(), dedup_id="letters")
    client.send_all("q", list("abc"), dedup_id="letters")
    client.send_all("q", [waypost.Content("d", {"key": "1"})] * 2, dedup_header="key")
    assert drain(client, "q") == [b"a", b"b", b"c", b"d"]


def test_file_is_streamed_to_another_site(hq, shop, client, tmp_path):
    data = random.Random(2).randbytes(5_000_000)
    (tmp_path / "sent").write_bytes(data)
    with waypost.connect(shop.dir) as sender:
        for body in (tmp_path / "sent", io.BytesIO(data), data):
            sender.send("files@hq", body)
        request = sender.call("files@hq", io.BytesIO(b""))
        saved, streamed, loaded, empty = client.consume("files", count=4)
        saved.save(tmp_path / "saved")
        assert (tmp_path / "saved").read_bytes() == b"".join(streamed.chunks()) == loaded.body == data
        assert (saved.size, empty.body) == (len(data), b"")
        empty.reply(tmp_path / "saved")
        assert request.wait().body == data
    assert sorted(path.name for path in tmp_path.iterdir()) == ["saved", "sent"]


def test_file_that_fails_halfway_is_neither_sent_nor_kept(client):
    class Broken(io.BytesIO):
        def read(self, size):
            return super().read(size) or 1 / 0

    with pytest.raises(ZeroDivisionError):
        client.send("q", Broken(bytes(8_000_000)))
    assert drain(client, "q") == []
    wait_until(lambda: client.status()["stored_bytes"] == 0)


def test_transaction_is_all_or_nothing(client):
    request = client.call("orders", "crates")
    with pytest.raises(KeyError), client.transaction() as transaction:
        transaction.send("picking", "lost")
        transaction.ack(client.receive("orders"))
        raise KeyError
    with pytest.raises(waypost.Invalid), client.transaction() as transaction:
        transaction.ack(client.receive("orders"))
        transaction.send("picking", "refused", qos="best-effort")

    order = client.receive("orders")
    with client.transaction() as transaction:
        transaction.send("picking", order.body)
        transaction.send("picking", bytes(2_000_000))
        transaction.reply(order, "accepted")
    assert (order.attempt, request.wait().body, len(transaction.ids)) == (3, b"accepted", 2)
    assert drain(client, "picking") == [b"crates", bytes(2_000_000)]
    with pytest.raises(waypost.Invalid):
        transaction.send("picking", "too late")


def test_delivery_in_a_transaction_is_not_settled_by_its_own_block(client):
    client.send("orders", b"one")
    with client.transaction() as transaction, client.receive("orders") as order:
        transaction.send("invoices", order.body)
        transaction.ack(order)
    assert client.receive("invoices").body == b"one"
    assert drain(client, "orders") == []


def test_failed_commit_gives_back_a_timed_lease(hq, client):
    hq.configure("[queue.closed]\nallow_from = []")
    client.send("orders", b"one")
    lease = client.receive("orders", lease=timedelta(hours=1)).lease
    with pytest.raises(waypost.Error), client.transaction() as transaction:
        transaction.send("closed", b"refused")
        transaction.ack(client.leased(lease))
    assert client.receive("orders", timeout=60).attempt == 2


def test_any_error_of_a_source_says_what_is_stored(client):
    def bodies():
        yield b"one"
        raise FileNotFoundError

    with pytest.raises(FileNotFoundError) as raised:
        client.send_all("orders", bodies())
    assert len(raised.value.stored) == 1


def test_default_time_to_live_does_not_stop_a_value_from_being_cleared(client):
    client.add_defaults(ttl=timedelta(days=1))
    client.publish("prices.milk", b"99", retain=True)
    client.clear_retained("prices.milk")
    assert client.retained("prices.#") == []


def test_remote_client_uses_its_credentials(hq, client, monkeypatch):
    credentials = hq.dir.with_name("till.client")
    hq.run("invite", "till", "--client", "--out", credentials)
    with waypost.connect(credentials=credentials) as remote:
        remote.send("q", "by name")
    monkeypatch.setenv("WAYPOST_AGENT", str(credentials))
    with waypost.connect() as remote:
        remote.send("q", remote.site)
    assert drain(client, "q") == [b"by name", b"hq"]


def test_lost_agent_is_reported_and_waited_for(hq):
    events = queue.Queue()
    with waypost.connect(hq.dir, on_event=events.put) as client:
        hq.kill()
        assert events.get().kind == "lost"
        sender = threading.Thread(target=client.send, args=("q", "patient"))
        sender.start()
        hq.start()
        sender.join()
        assert (events.get().kind, drain(client, "q")) == ("regained", [b"patient"])


def test_send_is_told_its_own_notices(client):
    first, second = [], []
    client.send("q", "x", dedup_id="sale-1", on_notice=first.append)
    client.send("q", "x", dedup_id="sale-1", on_notice=second.append)
    assert (first, [notice.kind for notice in second]) == ([], ["duplicate"])

    with pytest.raises(waypost.Invalid, match="on_notice"), client.transaction() as transaction:
        transaction.send("q", "y", on_notice=first.append)
    assert drain(client, "q") == [b"x"]


def test_mistyped_site_is_logged(hq, caplog):
    with waypost.connect(hq.dir) as client:
        client.send("q@qh", "x")
    assert "check the spelling" in caplog.text
