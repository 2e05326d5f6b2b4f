"""Real agents for the tests. $WAYPOST names the binary, and the package must be installed."""

import os
import socket
import subprocess
import tempfile
import time
from pathlib import Path

import pytest

import waypost

BINARY = str(Path(os.environ["WAYPOST"]).absolute())


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.01)


class Site:
    def __init__(self, dir):
        self.dir = dir
        self.agent = None

    def run(self, *arguments):
        command = [BINARY, "--dir", self.dir, *arguments]
        return subprocess.run(command, check=True, capture_output=True, text=True).stdout

    def start(self):
        self.agent = subprocess.Popen([BINARY, "--dir", self.dir, "agent"])
        wait_until(self.answers)

    def answers(self):
        assert self.agent.poll() is None, "the agent has ended"
        try:
            waypost.connect(self.dir).close()
        except waypost.NoAgent:
            return False
        return True

    def kill(self):
        if self.agent:
            self.agent.kill()
            self.agent.wait()

    def configure(self, text):
        with (self.dir / "waypost.toml").open("a") as config:
            config.write(f"\n{text}\n")
        self.run("reload")


@pytest.fixture(autouse=True)
def no_default_agent(monkeypatch):
    monkeypatch.delenv("WAYPOST_AGENT", raising=False)
    monkeypatch.setenv("WAYPOST_DIR", "/nonexistent")


@pytest.fixture
def hq():
    # The path of a Unix socket must be short, and pytest's own folders are not.
    with tempfile.TemporaryDirectory() as root:
        with socket.socket(type=socket.SOCK_DGRAM) as probe:
            probe.bind(("127.0.0.1", 0))
            port = probe.getsockname()[1]
        site = Site(Path(root, "hq"))
        site.run("init", "--site", "hq", "--listen", f"127.0.0.1:{port}")
        site.start()
        yield site
        site.kill()


@pytest.fixture
def shop(hq):
    site, invitation = Site(hq.dir.with_name("shop")), hq.dir.with_name("shop.invite")
    hq.run("invite", "shop", "--out", invitation)
    site.run("join", invitation)
    site.start()
    yield site
    site.kill()


@pytest.fixture
def client(hq):
    with waypost.connect(hq.dir) as client:
        yield client


def drain(client, queue, **options):
    """Acknowledges the messages that are ready, and returns their bodies."""
    bodies = []
    for batch in client.consume_batches(queue, timeout=0, **options):
        with batch:
            bodies += [message.body for message in batch]
    return bodies
