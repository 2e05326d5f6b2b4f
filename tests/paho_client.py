"""Uses the MQTT broker through Paho, with each version and each transport. mqtt_peers.rs runs it."""

import itertools
import queue
import sys

from paho.mqtt import client as mqtt
from paho.mqtt.enums import CallbackAPIVersion

plain_port, tls_port, certificate, token = sys.argv[1:]


def check(protocol, transport, tls):
    client = mqtt.Client(CallbackAPIVersion.VERSION2, protocol=protocol, transport=transport)
    client.username_pw_set("panel", token)
    if tls:
        client.tls_set(certificate)
    received = queue.Queue()
    client.on_message = lambda _client, _data, message: received.put(message)
    client.connect("127.0.0.1", int(tls_port if tls else plain_port))
    client.loop_start()
    client.subscribe([("mode", 2), ("Echo/#", 2)])
    value = received.get(timeout=60)
    assert (value.payload, value.retain) == (b"eco", True)
    for qos in range(3):
        body = bytes(range(256)) * 400 * qos
        client.publish("Echo/a b", body, qos).wait_for_publish(60)
        echo = received.get(timeout=60)
        assert (echo.topic, echo.payload, echo.qos) == ("Echo/a b", body, qos)
    client.disconnect()
    client.loop_stop()


ways = list(itertools.product([mqtt.MQTTv311, mqtt.MQTTv5], ["tcp", "websockets"], [False, True]))
for way in ways:
    check(*way)
print(f"{len(ways)} ways of connecting work")
