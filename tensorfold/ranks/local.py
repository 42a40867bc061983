"""Starts rank processes on this host, and shares its cores between them."""

import contextlib
import math
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import msgspec

from tensorfold.ranks.messages import CpuShare, Invitation

EXIT_WAIT_S = 5
SPIN_US = 300  # longer than most waits within a step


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


def share_cores(ranks: int, threads: int | None) -> list[CpuShare]:
    """Ranks are pinned only when together they fill the cores exactly.

    The kernel otherwise tends to wake two on one core, and takes longer than a step to part them.
    With more threads than cores nobody spins, since the thread that it waits for needs its core.
    """
    cores = sorted(os.sched_getaffinity(0))
    usable = min(len(cores), _cpu_quota_cores() or len(cores))
    threads = threads or max(1, usable // ranks)
    pinned = cores if ranks * threads == len(cores) else []
    spin_us = SPIN_US if ranks * threads <= usable else 0
    return [CpuShare(threads, pinned[rank * threads : (rank + 1) * threads], spin_us) for rank in range(ranks)]


def _cpu_quota_cores() -> int | None:
    """A container's CPU limit (cgroup v2), if it has one."""
    try:
        quota_us, period_us = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        return math.ceil(int(quota_us) / int(period_us))
    except (OSError, ValueError):  # no limit reads as "max"
        return None
