import asyncio
import random

import pytest
from conftest import drain

import waypost
from waypost import aio


def run(site, scenario):
    async def connected():
        async with aio.connect(site.dir) as client:
            return await scenario(client)

    return asyncio.run(connected())


@pytest.mark.parametrize("name", aio.__all__)
def test_both_forms_have_the_same_documented_methods(name):
    def methods(kind):
        return {name: getattr(kind, name).__doc__ for name in dir(kind) if not name.startswith("_")}

    blocking, other = methods(getattr(waypost, name)), methods(getattr(aio, name))
    assert set(blocking) | {"queue"} == set(other) | {"queue"}
    assert all(blocking.values())


def test_many_tasks_share_a_client(hq):
    async def scenario(client):
        async def ask(number):
            return int((await (await client.call("double", str(number))).wait()).body)

        async def double(message):
            return str(int(message.body) * 2)

        async with asyncio.TaskGroup() as tasks:
            for _ in range(20):
                tasks.create_task(client.serve("double", double, count=100))
            return await asyncio.gather(*map(ask, range(2000)))

    assert run(hq, scenario) == list(range(0, 4000, 2))


def test_cancelled_reads_lose_no_message_and_use_no_attempt(hq):
    async def scenario(client):
        async def produce():
            for number in range(300):
                await client.send("q", str(number))

        seen, chance, producer = [], random.Random(3), asyncio.create_task(produce())
        async with client.consume("q") as consumer:
            while len(seen) < 300:
                try:
                    async with asyncio.timeout(chance.random() / 1000):
                        message = await anext(consumer)
                except TimeoutError:
                    continue
                seen.append((int(message.body), message.attempt))
                await message.ack()
        await producer
        return seen

    assert run(hq, scenario) == [(number, 1) for number in range(300)]


def test_consumer_can_start_again_after_a_cancelled_start_and_be_closed_before_it_starts(hq):
    async def scenario(client):
        prices = client.subscribe("prices.#")
        with pytest.raises(TimeoutError):
            async with asyncio.timeout(0):
                await anext(prices)
        await prices
        await client.publish("prices.milk", b"99")
        assert (await anext(prices)).body == b"99"

        closed = client.consume("orders")
        closed.close()
        assert [message async for message in closed] == []

    run(hq, scenario)


def test_cancelled_send_is_withdrawn(hq, client):
    hq.configure("[queue.small]\nmax_messages = 1")

    async def scenario():
        events = asyncio.Queue()
        async with aio.connect(hq.dir, on_event=events.put_nowait) as sender:
            await sender.send("small", "first")
            waiting = asyncio.create_task(sender.send("small", "withdrawn"))
            assert (await events.get()).kind == "waiting"
            waiting.cancel()
            await asyncio.wait([waiting])
            await (await sender.receive("small")).ack()
            await sender.send("small", "last")

    asyncio.run(scenario())
    assert drain(client, "small") == [b"last"]


def test_streams_batches_transactions_and_callbacks(hq, tmp_path):
    async def scenario(client):
        async def source():
            yield "small"
            stream = asyncio.StreamReader()
            stream.feed_data(bytes(3_000_000))
            stream.feed_eof()
            yield stream

        await client.send_all("q", source())
        sizes = []
        async for batch in client.consume_batches("q", count=2):
            async with batch:
                for message in batch:
                    await message.save(tmp_path / "last")
                    sizes.append(sum([len(piece) async for piece in message.chunks()]))

        outcome = asyncio.Queue()
        (await client.call("q", "x")).on_outcome(outcome.put_nowait)
        async with client.transaction() as transaction:
            transaction.reply(await client.receive("q"), "done")
        return sizes, (await outcome.get()).result().body

    assert run(hq, scenario) == ([5, 3_000_000], b"done")
    assert (tmp_path / "last").read_bytes() == bytes(3_000_000)
