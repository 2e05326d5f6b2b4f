"""The waypost client for asyncio.

    async with waypost.aio.connect() as client:
        await client.send("sales@hq", b"two crates")

Cancelling a task withdraws what it waits for. A cancelled send may already be stored.
"""

from ._client import Client, Request, connect
from ._consumer import Consumer
from ._message import Batch, Delivery, Message
from ._transaction import Transaction

__all__ = ["Batch", "Client", "Consumer", "Delivery", "Message", "Request", "Transaction", "connect"]
