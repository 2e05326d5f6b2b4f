import threading

import pytest
from conftest import drain, wait_until

import waypost


def test_handler_that_raises_does_not_acknowledge(hq, client, caplog):
    hq.configure("[queue.jobs]\nmax_attempts = 2")
    request = client.call("jobs", "0")
    client.serve("jobs", lambda message: str(1 / int(message.body)), count=2)
    with pytest.raises(waypost.Failed, match="ZeroDivisionError"):
        request.wait()
    assert caplog.text.count("Traceback") == 2

    [letter] = client.dead_letters("jobs")
    assert client.dead_letter(letter["id"]).body == b"0"
    assert client.retry_dead([letter]) == 1
    client.receive("jobs").reject("again")
    assert client.purge_dead(client.dead_letters()) == 1
    assert client.dead_letters() == []


def test_interrupted_work_uses_no_attempt(hq, client):
    hq.configure("[queue.jobs]\nmax_attempts = 1")
    client.send("jobs", "x")
    with pytest.raises(KeyboardInterrupt), client.receive("jobs"):
        raise KeyboardInterrupt
    assert client.receive("jobs").attempt == 2


def test_each_verdict_has_its_effect(client):
    client.send("q", "x")
    client.receive("q").release()
    client.receive("q").retry()
    client.receive("q").nack()
    assert client.receive("q").attempt == 3
    message = client.receive("q")
    with pytest.raises(waypost.Invalid):
        message.reply(waypost.Content("x", {"bad name": ""}))
    assert (message.attempt, message.settled) == (4, False)
    message.ack()
    with pytest.raises(waypost.Lapsed):
        message.ack()
    with pytest.raises(TimeoutError):
        client.receive("q", timeout=0)


def test_batch_that_fails_keeps_only_what_was_settled(client):
    client.send_all("q", list("abc"))
    with pytest.raises(KeyError):
        for batch in client.consume_batches("q", count=3):
            with batch:
                batch[0].ack()
                raise KeyError
    assert sorted(message.body for message in list(client.consume("q", count=2))) == [b"b", b"c"]


def test_closing_waits_for_acknowledgements(hq, client):
    client.send_all("q", map(str, range(2000)))
    with waypost.connect(hq.dir) as other:
        for message in other.consume("q", prefetch=500, count=1999):
            message.ack(wait=False)
    assert drain(client, "q") == [b"1999"]


def test_timed_lease_is_settled_by_another_client(hq, client):
    request = client.call("q", "x")
    with waypost.connect(hq.dir) as first:
        lease = first.receive("q", lease="1h").lease
    message = client.leased(lease)
    message.extend("2h")
    message.reply(message.body * 2)
    assert request.wait().body == b"xx"
    with pytest.raises(waypost.Lapsed):
        client.leased(lease)


def test_topics_filter_and_retain(client):
    client.publish("price.milk", '{"cents": 99}', retain=True)
    assert client.add_subscription("price.*", "dear", filter="body.cents > 100")
    with client.subscribe("price.#") as prices:
        client.publish_all("price.tea", ['{"cents": 50}', '{"cents": 150}'])
        assert [(it.topic, it.retained) for it in (next(prices), next(prices))] == [
            ("price.milk", True),
            ("price.tea", False),
        ]
    assert drain(client, "dear") == [b'{"cents": 150}']
    assert [value.topic for value in client.retained("#")] == ["price.milk"]
    client.clear_retained("price.milk")
    assert (client.retained("#"), client.remove_subscription("price.*", "dear")) == ([], 1)


def test_groups_read_a_stream_at_their_own_pace(hq, client):
    hq.configure('[queue.log]\nretention = "1d"')
    client.send_all("log", list("abc"))
    assert drain(client, "log", group="one") == drain(client, "log", group="two") == [b"a", b"b", b"c"]
    assert drain(client, "log", group="one") == []
    assert drain(client, "log", group="one", offset=2) == [b"c"]
    assert [message.offset for message in client.consume("log", peek=True, offset="start", timeout=0)] == [
        0,
        1,
        2,
    ]


def test_closing_ends_iteration_in_another_thread(client):
    for close in (lambda consumer: consumer.close(), lambda _: client.close()):
        consumer, ended = client.consume("q"), []
        reader = threading.Thread(target=lambda consumer=consumer, ended=ended: ended.append(list(consumer)))
        reader.start()
        close(consumer)
        reader.join()
        assert ended == [[]]


def test_site_is_administered(hq, shop, client, tmp_path):
    client.confirm(client.send("q@shop", "first"), "delivered")
    assert [(route["site"], route["up"]) for route in client.routes()] == [("shop", True)]
    assert "shop" in [site["site"] for site in client.sites()]
    assert client.ping("shop")["why"] is None
    assert (client.set_list("shops", "shop"), client.lists()) == (False, {"shops": ["shop"]})

    assert client.pause_link("shop") == 1
    wait_until(lambda: client.links()[0]["why"])
    client.send("q@list:shops", "by hand")
    assert client.export_file("shop", tmp_path / "stick")["parcels"] >= 1
    with waypost.connect(shop.dir) as far:
        assert far.import_file(tmp_path / "stick")["from"] == "hq"
        assert drain(far, "q") == [b"first", b"by hand"]
    assert (client.resume_link("shop"), client.delete_list("shops"), client.forget_losses()) == (1, True, 0)

    ids = client.call_all("q@nowhere", ["a", "b"])
    assert [reply["id"] for reply in client.replies()] == ids
    assert (client.redirect("nowhere", "shop"), client.forget_replies(ids)) == (2, 2)
    client.send_all("local", ["a", "b"])
    assert (client.purge_queue("local"), client.delete_queue("local")) == (2, 0)
