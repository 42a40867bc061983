"""Starts a rank process on this host."""

import contextlib
import os
import signal
import socket
import subprocess
import sys

import msgspec

from tensorfold.ranks.messages import Invitation

EXIT_WAIT_S = 5


class LocalRank:
    def __init__(self, rank: int, invitation: Invitation) -> None:
        self.host = socket.gethostname()
        self.name = f"rank {rank} on {self.host}"
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "tensorfold.ranks.worker"],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env={**os.environ, "OPENBLAS_NUM_THREADS": "1"},
            process_group=0,  # Ctrl-C is the leader's to handle
        )
        assert self._process.stdin is not None
        assert self._process.stdout is not None
        self._pipes = self._process.stdin, self._process.stdout
        self.pid = self._process.pid
        self.output_fd = self._process.stdout.fileno()  # reaches its end when the rank does
        self._process.stdin.write(msgspec.json.encode(invitation) + b"\n")

    def describe_exit(self) -> str:
        with contextlib.suppress(subprocess.TimeoutExpired):
            status = self._process.wait(EXIT_WAIT_S)
            return (
                f"was ended by signal {-status} ({signal.strsignal(-status)})"
                if status < 0
                else f"exited with status {status}"
            )
        return "closed its output"

    def kill(self) -> None:
        """A rank holds nothing worth saving. Safe to call from any thread, and more than once."""
        self._process.kill()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(EXIT_WAIT_S)

    def close(self) -> None:
        self.kill()
        for pipe in self._pipes:
            pipe.close()
