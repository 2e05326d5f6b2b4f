#!/usr/bin/env python3
"""Times moving files from one site's folder to another's, and compares that with rsync.

Both delete each source file after they have sent it.
"""

import argparse
import filecmp
import os
import shutil
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import median

import machine
import mesh
from figures import markdown, number
from machine import HOST, BenchError, free_ports, poll_until, wait_until

SMALL_BYTES = 4096

# Takes a folder and its number of files, moves the files, and returns the folder in which they were saved.
Mover = Callable[[Path, int], Path]


def make_files(folder: Path, count: int, size: int) -> None:
    """Writes files that do not compress, a hundred to each subfolder."""
    for index in range(count):
        path = folder / str(index // 100) / f"{index}.bin"
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("wb") as file:
            for start in range(0, size, 1 << 20):
                file.write(os.urandom(min(1 << 20, size - start)))


def files_in(folder: Path) -> list[Path]:
    return [Path(root, name).relative_to(folder) for root, _, names in os.walk(folder) for name in names]


@contextmanager
def by_waypost() -> Iterator[Mover]:
    with mesh.temporary_mesh() as sites:
        out, saved = sites.root / "out", sites.root / "in"
        origin, destination = sites.add("origin", listen=free_ports(1)[0]), sites.add("destination")
        for site, folder, table in (
            (origin, out, f'watch = "{out}"\nto = "files@destination"'),
            (destination, saved, f'queue = "files"\nsave = "{saved}"'),
        ):
            folder.mkdir()
            with (site.folder / "waypost.toml").open("a") as config:
                config.write(f"[[folder]]\n{table}\n")
            site.agent.start()
        wait_until("the sites are linked", lambda: origin.reachable_sites() == 1)

        def move(files: Path, count: int) -> Path:
            files.rename(out / "files")
            deadline = time.monotonic() + 600
            while len(files_in(saved / "origin")) < count:
                if time.monotonic() > deadline:
                    raise BenchError("the files did not all arrive")
                time.sleep(0.1)
            return saved / "origin" / "files"

        yield move


@contextmanager
def by_rsync(*flags: str) -> Iterator[Mover]:
    with machine.scratch() as root:
        (port,), saved, config = free_ports(1), root / "in", root / "rsyncd.conf"
        saved.mkdir()
        owner = f"uid = {os.getuid()}\ngid = {os.getgid()}\n" if os.getuid() == 0 else ""
        config.write_text(f"use chroot = no\n{owner}[in]\npath = {saved}\nread only = no\n")
        where = [f"--address={HOST}", f"--port={port}", f"--config={config}"]
        daemon = subprocess.Popen(["rsync", "--daemon", "--no-detach", *where], stdin=subprocess.DEVNULL)
        url = f"rsync://{HOST}:{port}/"

        def move(files: Path, _: int) -> Path:
            mesh.output(
                ["rsync", "--recursive", "--times", "--remove-source-files", *flags, f"{files}/", url + "in"]
            )
            return saved

        try:
            if not poll_until(
                lambda: subprocess.run(["rsync", url], capture_output=True, check=False).returncode == 0, 30
            ):
                raise BenchError("the rsync daemon did not start")
            yield move
        finally:
            machine.end(daemon)


def seconds_to_move(move: Mover, original: Path, count: int) -> float:
    files = original.with_name("moving")
    shutil.rmtree(files, ignore_errors=True)
    shutil.copytree(original, files)
    os.sync()
    start = time.perf_counter()
    saved = move(files, count)
    seconds = time.perf_counter() - start
    if not all(filecmp.cmp(original / name, saved / name, shallow=False) for name in files_in(original)):
        raise BenchError("a saved file differs from its original")
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="toy sizes, to see that it works")
    parser.add_argument("--rounds", type=int, default=1, help="how many runs each figure is the median of")
    arguments = parser.parse_args()
    many, large = (200, 3_000_000) if arguments.quick else (10_000, 2_000_000_000)
    if not shutil.which("rsync"):
        raise BenchError("this benchmark compares waypost with rsync; install rsync")
    rows = []
    for count, size in ((many, SMALL_BYTES), (1, large)):
        with machine.scratch() as root:
            make_files(root / "original", count, size)
            runs: list[list[float]] = [[], [], []]
            for _ in range(arguments.rounds):
                for times, mover in zip(runs, (by_waypost(), by_rsync("--fsync"), by_rsync()), strict=True):
                    with mover as move:
                        times.append(seconds_to_move(move, root / "original", count))
            rows.append((f"{count:,} of {size:,} bytes", *(f"{number(median(times))} s" for times in runs)))
    print(f"On {machine.describe()}. Medians of {arguments.rounds}.\n")
    print(markdown(["Files", "waypost", "rsync --fsync", "rsync, unsynced"], rows))


if __name__ == "__main__":
    machine.run_main(main)
