"""The applications of a soak that use the MQTT and AMQP brokers, through Eclipse Paho and Qpid JMS.

They need paho-mqtt and the libraries in `target/jms`, which `.ci/run bench` installs.
"""

import threading
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from itertools import cycle
from pathlib import Path
from typing import IO

from paho.mqtt.client import Client, MQTTv5
from paho.mqtt.enums import CallbackAPIVersion, MessageState, MQTTErrorCode
from paho.mqtt.packettypes import PacketTypes
from paho.mqtt.properties import Properties

from machine import HOST, REPOSITORY, WAIT_LIMIT, BenchError, wait_until
from mesh import Site
from soak_load import RETRY, Load, text

# A client notices a frozen machine within twice this many seconds.
KEEPALIVE = 5

# In seconds. No run is longer.
SESSION_EXPIRY = 7 * 86400


class Device(Client):
    """Paho's client, without a fault that doubles messages of QoS 2.

    After two attempts to connect, Paho 2.2 forgets that it has released a message, and publishes it again.
    MQTT forbids that, and requires the broker to take the message as new.
    """

    def _messages_reconnect_reset_out(self) -> None:
        with self._out_message_mutex:
            for message in self._out_messages.values():
                if message.state == MessageState.MQTT_MS_RESEND_PUBREL:
                    message.state = MessageState.MQTT_MS_WAIT_FOR_PUBCOMP
        super()._messages_reconnect_reset_out()


class BrokerLoad(Load):
    """A load with MQTT and JMS applications too. A site with a standby has a port on each machine."""

    def __init__(self, history: IO[str], root: Path, cleanup: ExitStack) -> None:
        super().__init__(history, root, cleanup)
        self._ports: dict[tuple[str, str], list[int]] = defaultdict(list)

    def brokers(self, site: Site, ports: Iterator[int]) -> str:
        """Returns the [mqtt] and [amqp] tables for one machine of a site."""
        tables = ""
        for protocol in "mqtt", "amqp":
            self._ports[site.name, protocol].append(port := next(ports))
            tables += f"[{protocol}]\nlisten = '{HOST}:{port}'\nanonymous = true\n"
        return tables

    def _device(self, site: Site, name: str) -> Client:
        """An MQTT client with a lasting session, which stays connected to whichever machine answers."""
        client = Device(CallbackAPIVersion.VERSION2, client_id=name, protocol=MQTTv5)
        lasting = Properties(PacketTypes.CONNECT)  # type: ignore[no-untyped-call]
        lasting.SessionExpiryInterval = SESSION_EXPIRY

        def keep_connected() -> None:
            for port in cycle(self._ports[site.name, "mqtt"]):
                with suppress(OSError):
                    client.connect(HOST, port, KEEPALIVE, clean_start=False, properties=lasting)
                    while client.loop(RETRY / 20) == MQTTErrorCode.MQTT_ERR_SUCCESS:
                        pass
                if self._over.wait(RETRY):
                    return

        # With this callback, only the thread above uses the socket.
        client.on_socket_register_write = lambda *_: None
        self._run(keep_connected)
        return client

    def exchange_by_mqtt(self, near: Site, far: Site, per_second: float) -> None:
        """Publishes at one site and subscribes at another, both at QoS 2. No fault may have begun yet."""
        topic, flow = f"readings/{near.name}", f"{near.name}: MQTT to {far.name}"
        address = f"{topic}@{far.name}"
        self.note("flow", flow=flow, queues=[address], by_door=False)
        subscriber, publisher = self._device(far, f"from {near.name}"), self._device(near, f"to {far.name}")
        is_subscribed = threading.Event()
        subscriber.on_subscribe = lambda *_: is_subscribed.set()
        subscriber.on_message = lambda _client, _data, it: self._received(address, bytes(it.payload), None, 1)
        wait_until(
            "both devices are connected", lambda: subscriber.is_connected() and publisher.is_connected()
        )
        subscriber.subscribe(topic, qos=2)
        if not is_subscribed.wait(WAIT_LIMIT):
            raise BenchError(f"{flow} has had no SUBACK")
        wait_until(f"{near.name} knows of {address}", lambda: topic.replace("/", ".") in near.run("sites"))

        def send() -> None:
            is_complete = threading.Event()
            publisher.on_publish = lambda *_: is_complete.set()
            for _ in self._ticks(per_second):
                offered = self._offer(flow, body := text())
                is_complete.clear()
                # Paho keeps a publication that it cannot send, and repeats it on each new connection.
                publisher.publish(topic, body, qos=2)
                if not is_complete.wait(WAIT_LIMIT):
                    raise BenchError(f"{flow} has had no PUBCOMP")
                self.note("accepted", digest=offered, id=offered)

        self._senders.append(self._run(send))

    def _jms(self, site: Site, verb: str, queue: str) -> tuple[IO[bytes], Iterator[bytes]]:
        java = ["java", "-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC", "-cp", f"{REPOSITORY}/target/jms/*"]
        urls = [f"amqp://{HOST}:{port}" for port in self._ports[site.name, "amqp"]]
        return self._spawn([*java, str(REPOSITORY / "bench/SoakJms.java"), verb, queue, *urls])

    def exchange_by_jms(self, near: Site, far: Site, per_second: float) -> None:
        """Sends to another site, and receives there. A send whose fate is unknown is not repeated."""
        flow, address = f"{near.name}: JMS to {far.name}", f"invoices@{far.name}"
        self.note("flow", flow=flow, queues=[address], by_door=True)
        stdin, results = self._jms(near, "send", address)
        _, deliveries = self._jms(far, "receive", "invoices")

        def send_one() -> bool:
            offered = self._offer(flow, body := text())
            stdin.write(body + b"\n")
            stdin.flush()
            if is_accepted := next(results) == b"accepted":
                self.note("accepted", digest=offered, id=offered)
            return is_accepted

        def send() -> None:
            with stdin:
                for _ in self._ticks(per_second):
                    if not send_one():
                        time.sleep(RETRY)

        def receive() -> None:
            for count, body in (line.split(b" ") for line in deliveries):
                self._received(address, body, None, int(count))

        self._readers.append(self._run(receive))
        wait_until("the JMS program has started", send_one)
        self._senders.append(self._run(send))
