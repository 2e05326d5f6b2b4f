"""Processes, ports and temporary folders for the benchmarks, and their resource use as Linux reports it."""

import os
import random
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

REPOSITORY = Path(__file__).resolve().parent.parent
TARGET = Path(os.environ.get("CARGO_TARGET_DIR") or REPOSITORY / "target").resolve()
HOST = "127.0.0.1"
KINDS = socket.SOCK_STREAM, socket.SOCK_DGRAM

# These lie below the ephemeral ports, so no connection takes one while its server is being restarted. A
# listener on the matching port above the range keeps other benchmarks from choosing the same one.
PORTS = range(12_000, 16_000)
_port_locks: list[socket.socket] = []

# The time-out of every wait, in seconds. No step takes this long unless something is wrong.
WAIT_LIMIT = 120


class BenchError(Exception):
    """A measurement could not be made, or a message did not arrive."""


def say(remark: str) -> None:
    print(remark, file=sys.stderr, flush=True)


def run_main(main: Callable[[], None]) -> None:
    """Runs `main`, and turns signals into exceptions so that its processes and folders are cleaned up."""
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    try:
        main()
    except KeyboardInterrupt:
        sys.exit("error: interrupted")
    except (BenchError, OSError, subprocess.SubprocessError) as error:
        sys.exit(f"error: {error}")


def poll_until(condition: Callable[[], object], limit: float) -> bool:
    """Polls `condition` for up to `limit` seconds, and returns whether it became true.

    The interval is 2% of the time waited so far, which bounds the error that polling adds to a measurement.
    """
    start = time.monotonic()
    while not condition():
        waited = time.monotonic() - start
        if waited > limit:
            return False
        time.sleep(max(0.001, waited / 50))
    return True


def wait_until(what: str, condition: Callable[[], object], limit: float = WAIT_LIMIT) -> None:
    if not poll_until(condition, limit):
        raise BenchError(f"timed out after {limit:.0f} s of waiting until {what}")


def free_ports(count: int) -> list[int]:
    """Reserves `count` ports, for both TCP and UDP, until this process ends."""
    ports: list[int] = []
    while len(ports) < count:
        port = random.choice(PORTS)
        with suppress(OSError):
            _port_locks.append(socket.create_server((HOST, port + len(PORTS))))
            for kind in KINDS:
                with socket.socket(type=kind) as probe:
                    probe.bind((HOST, port))
            ports.append(port)
    return ports


@contextmanager
def scratch() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="waypost-bench-") as folder:
        yield Path(folder)


def end(process: subprocess.Popen[bytes]) -> None:
    """Kills a process with SIGKILL, and waits for it to exit."""
    process.kill()
    process.wait()


class Daemon:
    """A server that can be killed and started again."""

    def __init__(self, command: list[str], log: Path, family: int, address: str | tuple[str, int]) -> None:
        self.command = command
        self._log = log
        self._family = family
        self._address = address
        self._process: subprocess.Popen[bytes] | None = None
        self._earlier_peak = 0.0

    def start(self) -> None:
        """Starts the server, and waits until it accepts connections."""
        with self._log.open("ab") as log:
            self._process = subprocess.Popen(self.command, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        wait_until(f"{self._log.stem} accepts connections", self._accepts)

    def _accepts(self) -> bool:
        self._pid()
        with socket.socket(self._family) as probe:
            return probe.connect_ex(self._address) == 0

    def kill(self) -> None:
        if self._process and self._process.poll() is None:
            try:
                self._earlier_peak = self.peak_mib()
            finally:
                end(self._process)

    def signal(self, number: int) -> None:
        os.kill(self._pid(), number)

    def wait_for_exit(self) -> None:
        if self._process:
            self._process.wait(WAIT_LIMIT)

    def _pid(self) -> int:
        if self._process is None or self._process.poll() is not None:
            raise BenchError(f"{self._log.stem} is not running: {self._log.read_text()[-1000:]}")
        return self._process.pid

    def _mib(self, field: str) -> float:
        lines = Path(f"/proc/{self._pid()}/status").read_text().splitlines()
        # A process that is exiting has no memory lines, so the sum is 0.
        return sum(int(line.split()[1]) for line in lines if line.startswith(field)) / 1024

    def resident_mib(self) -> float:
        return self._mib("VmRSS:")

    def peak_mib(self) -> float:
        """The peak resident memory over all runs of the server."""
        return max(self._earlier_peak, self._mib("VmHWM:"))

    def descriptors(self) -> int:
        return len(list(Path(f"/proc/{self._pid()}/fd").iterdir()))

    def cpu_seconds(self) -> float:
        # This is the clock id that clock_getcpuclockid(3) returns. /proc counts in ticks, which are too
        # coarse for an idle process.
        return time.clock_gettime(~self._pid() << 3 | 2)


class DiskUse(NamedTuple):
    """The bytes allocated to a folder's files, and the sum of their lengths."""

    allocated: int
    length: int


def disk_use(folder: Path) -> DiskUse:
    allocated = length = 0
    for path in folder.rglob("*"):
        try:
            status = path.stat()
        except FileNotFoundError:
            continue
        if not path.is_dir():
            allocated += status.st_blocks * 512
            length += status.st_size
    return DiskUse(allocated, length)


def describe() -> str:
    """Describes the processor, and the cost of a sync on the disk that will hold the stores."""
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    model = next((line.partition(": ")[2] for line in lines if line.startswith("model name")), "unknown make")
    times = []
    with scratch() as folder, (folder / "synced").open("wb", buffering=0) as file:
        for _ in range(101):
            start = time.perf_counter()
            file.write(os.urandom(4096))
            os.fdatasync(file)
            times.append(time.perf_counter() - start)
    cores = len(os.sched_getaffinity(0))
    return f"{cores} cores ({model}); appending and syncing 4 KiB takes {sorted(times)[50] * 1e3:.2f} ms"
