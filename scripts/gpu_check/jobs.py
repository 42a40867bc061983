"""Runs a stage's commands against its deadline, and leaves no process or file of theirs behind."""

import contextlib
import os
import shlex
import signal
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Self

from report import Failed, StageLog

STAGE_LIMIT_S = 450  # with the grace and clearing up, under 8 minutes
GRACE_S = 15  # in which an interrupted pytest prints the failures that it has
REPORT_EVERY_S = 2


@dataclass(frozen=True)
class Job:
    title: str
    command: Sequence[str | Path]
    variables: Mapping[str, str] = field(default_factory=dict)
    prints_figures: bool = False  # as Markdown, on its standard output


class Workspace:
    """Jobs run in a temporary folder, since in the checkout Python would import the package that isn't built."""

    def __init__(self, log: StageLog, environment: Mapping[str, str], limit_s: float = STAGE_LIMIT_S) -> None:
        self._log, self._limit_s, self._deadline_s = log, limit_s, time.monotonic() + limit_s
        self._folder = tempfile.TemporaryDirectory(prefix="gpu-check-", ignore_cleanup_errors=True)
        self._environment = {**environment, "TMPDIR": self._folder.name}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._folder.cleanup()

    def run(self, job: Job) -> None:
        if time.monotonic() >= self._deadline_s:
            raise Failed(f"{job.title} didn't start.")
        words = [str(word) for word in job.command]
        self._log.note(shlex.join([*(f"{name}={value}" for name, value in job.variables.items()), *words]))
        if job.prints_figures:
            self._log.figure(f"### {job.title}")
        process = subprocess.Popen(
            words,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            cwd=self._folder.name,
            env={**self._environment, **job.variables},
            errors="replace",
            start_new_session=True,
        )
        on_stdout = self._log.figure if job.prints_figures else self._log.output
        readers = [_read_lines(process.stdout, on_stdout), _read_lines(process.stderr, self._log.output)]
        try:
            while process.poll() is None and (left_s := self._deadline_s - time.monotonic()) > 0:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(min(left_s, REPORT_EVERY_S))
                self._log.publish()
            status = process.returncode
        finally:
            _end_session(process)
            for reader in readers:
                reader.join(1)
        if status is None:
            raise Failed(f"{job.title} ran past the stage's {self._limit_s:g} s.")
        if status != 0:
            raise Failed(f"{job.title} ended with status {status}: {self._log.last_output}")


def _read_lines(stream: IO[str] | None, on_line: Callable[[str], None]) -> threading.Thread:
    def read() -> None:
        assert stream is not None
        with stream:
            for line in stream:
                on_line(line.rstrip())

    reader = threading.Thread(target=read, daemon=True)
    reader.start()
    return reader


def _end_session(leader: subprocess.Popen[str]) -> None:
    """Each rank has a process group of its own, so only the session holds all that a job started."""
    try:
        leader.send_signal(signal.SIGINT)
        with contextlib.suppress(subprocess.TimeoutExpired):
            leader.wait(GRACE_S)
    finally:
        for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
            with contextlib.suppress(ProcessLookupError):
                if os.getsid(pid) == leader.pid:
                    os.kill(pid, signal.SIGKILL)
        with contextlib.suppress(subprocess.TimeoutExpired):  # one that is stuck in the driver can't die
            leader.wait(2)
