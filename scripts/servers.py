"""Starts servers for the benchmarks."""

import contextlib
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from tensorfold.probe.client import Client, ProbeError

TFRANK = Path(sys.executable).with_name("tfrank")
START_TIMEOUT_S = 600


@contextlib.contextmanager
def serving(*command: str | Path, log: IO[bytes] | int = subprocess.DEVNULL) -> Iterator[Client]:
    with socket.create_server(("127.0.0.1", 0)) as placeholder:
        port = placeholder.getsockname()[1]
    process = subprocess.Popen([*command, "--port", str(port)], stdout=log, stderr=log)
    try:
        yield ready_client(f"127.0.0.1:{port}", process)
    finally:
        process.terminate()
        process.wait()


def ready_client(url: str, process: subprocess.Popen[bytes]) -> Client:
    deadline_s = time.monotonic() + START_TIMEOUT_S
    while process.poll() is None and time.monotonic() < deadline_s:
        with contextlib.suppress(ProbeError):
            return Client(url)
        time.sleep(0.5)
    sys.exit(f"This did not start. Run it by hand to see why: {process.args!r}")
