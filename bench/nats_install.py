"""Finds or downloads a recent enough nats-server. Nothing outside `target/` is changed."""

import hashlib
import lzma
import os
import re
import shutil
import subprocess
import tempfile
import urllib.request
from functools import cache
from pathlib import Path

from machine import TARGET, WAIT_LIMIT, BenchError, say

ARCHIVE = "https://deb.debian.org/debian"
OLDEST = (2, 15)
FOLDER = TARGET / "nats"


def _download(path: str, sha256: str | None) -> bytes:
    try:
        with urllib.request.urlopen(f"{ARCHIVE}/{path}", timeout=WAIT_LIMIT) as response:
            content: bytes = response.read()
    except OSError as error:
        raise BenchError(f"cannot fetch {ARCHIVE}/{path} ({error}); or set NATS_SERVER") from error
    if sha256 and hashlib.sha256(content).hexdigest() != sha256:
        raise BenchError(f"{path} does not match its checksum; the archive may be updating, so try again")
    return content


def _find(pattern: str, text: str, what: str) -> str:
    if match := re.search(pattern, text, re.MULTILINE):
        return match[1]
    raise BenchError(f"found no {what}; set NATS_SERVER to a nats-server of your own")


def _install() -> None:
    """Downloads Debian's package and unpacks it.

    TLS authenticates the release file, which has the index's checksum. The index has the package's checksum.
    """
    if not shutil.which("dpkg-deb"):
        raise BenchError("unpacking nats-server needs dpkg-deb; install it, or set NATS_SERVER")
    say(f"Unpacking Debian sid's nats-server into {FOLDER}.")
    architecture = subprocess.check_output(["dpkg", "--print-architecture"], text=True).strip()
    index_path = f"main/binary-{architecture}/Packages.xz"
    release = _download("dists/sid/InRelease", None).decode()
    checksum = _find(rf"^ (\w{{64}}) +\d+ {index_path}$", release, f"index for {architecture}")
    index = lzma.decompress(_download(f"dists/sid/{index_path}", checksum)).decode()
    entry = _find(r"^Package: nats-server\n((?:.+\n)+)", index, "nats-server in Debian sid")
    path, checksum = (_find(rf"^{field}: (.+)$", entry, field) for field in ("Filename", "SHA256"))

    TARGET.mkdir(parents=True, exist_ok=True)
    # Unpacking into a staging folder means that FOLDER is either complete or absent.
    with tempfile.TemporaryDirectory(dir=TARGET) as staging:
        package, unpacked = Path(staging, "package.deb"), Path(staging, "unpacked")
        package.write_bytes(_download(path, checksum))
        subprocess.run(["dpkg-deb", "-x", package, unpacked], check=True)
        unpacked.rename(FOLDER)


def version(program: str) -> str:
    said = subprocess.check_output([program, "--version"], text=True)
    return _find(r"v(\d+\.\d+\S*)", said, f"version in what {program} printed")


@cache
def server() -> str:
    """The path of the program that $NATS_SERVER names, or else of Debian's nats-server."""
    if named := os.environ.get("NATS_SERVER"):
        program = shutil.which(named)
    else:
        if not FOLDER.exists():
            _install()
        program = shutil.which("nats-server", path=f"{FOLDER}/usr/sbin:{FOLDER}/usr/bin")
    if program is None:
        raise BenchError(
            f"there is no nats-server at {named or FOLDER}; correct NATS_SERVER, or delete {FOLDER}"
        )
    if tuple(map(int, re.findall(r"\d+", version(program))[:2])) < OLDEST:
        raise BenchError(
            f"{program} is {version(program)}; set NATS_SERVER to {OLDEST[0]}.{OLDEST[1]} or later"
        )
    return program
