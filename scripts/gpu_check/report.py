"""A log for each stage, and the one file that gathers them. It is made from the logs alone, so runs add up."""

import contextlib
import os
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

from redaction import Redactor

FORMAT = "gpu-check report, format 1"
BEGAN, NOTE, OUTPUT, FIGURE, VERDICT = "@", "$", "|", ">", "="  # a line's mark, which follows its seconds
KEPT_CHARACTERS = 500_000  # of each end of a log


class Failed(Exception):
    """Its text goes into the verdict."""


class Line(NamedTuple):
    seconds: str
    mark: str
    text: str


class StageLog:
    def __init__(self, report: "Report", name: str) -> None:
        self.last_output, self.verdict = "", "Passed"
        self._report, self._name, self._started_s = report, name, time.monotonic()
        self._path, self._lock, self._redactor = report.log_path(name), threading.Lock(), Redactor(os.environ)
        self._path.write_bytes(b"")

    def note(self, text: str) -> None:
        self.write(NOTE, text)

    def output(self, text: str) -> None:
        self.last_output = self._redactor.redact(text).strip("=! ") or self.last_output
        self.write(OUTPUT, text)

    def figure(self, text: str) -> None:
        self.write(FIGURE, text)

    def skip(self, reason: str) -> None:
        self.verdict = f"Skipped. {reason}"

    def publish(self) -> None:
        self._report.write()

    def write(self, mark: str, text: str) -> None:
        text = self._redactor.redact(text).replace("\n", " ")
        line = f"{time.monotonic() - self._started_s:5.1f} {mark} {text}"
        with self._lock, self._path.open("a", encoding="utf-8") as file:
            file.write(f"{line}\n")
            with contextlib.suppress(OSError):  # the terminal may be gone
                print(self._name, line, flush=True)


class Report:
    def __init__(self, folder: Path, stage_names: Sequence[str]) -> None:
        self.path, self._names = folder / "gpu-check.md", stage_names

    def log_path(self, name: str) -> Path:
        return self.path.with_name(f"{name}.log")

    def forget(self, names: Sequence[str]) -> None:
        for name in names:
            self.log_path(name).unlink(missing_ok=True)

    @contextmanager
    def stage(self, name: str) -> Iterator[StageLog]:
        log = StageLog(self, name)
        log.write(BEGAN, f"{datetime.now(UTC):%Y-%m-%d %H:%M} UTC")
        self.write()
        try:
            yield log
        except BaseException as error:
            log.verdict = "Interrupted" if isinstance(error, KeyboardInterrupt) else f"**Failed.** {error}"
            raise
        finally:
            log.write(VERDICT, log.verdict)
            self.write()

    def summary(self) -> str:
        rows = ["| Stage | Began | Seconds | Result |", "|---|---|---|---|"]
        for name in self._names:
            if lines := _lines(self._read(name)):
                verdict = next((line.text for line in lines if line.mark == VERDICT), "Unfinished").replace("|", r"\|")
                rows.append(f"| {name} | {lines[0].text} | {lines[-1].seconds} | {verdict} |")
            else:
                rows.append(f"| {name} | | | Not run |")
        return "\n".join(rows)

    def write(self) -> None:
        """Whole and on the disk at every moment, since a GB10 that runs out of memory resets."""
        logs = {name: log for name in self._names if (log := self._read(name))}
        figures = [line.text for log in logs.values() for line in _lines(log) if line.mark == FIGURE]
        spaced = "\n".join(f"\n{text}\n" if text.startswith("#") else text for text in figures)
        parts = [f"# {FORMAT}", self.summary(), f"## Figures\n{spaced}", "## Logs"]
        parts += [f"### {name}\n\n```\n{_ends_of(log)}```" for name, log in logs.items()]
        unfinished = self.path.with_suffix(".part")
        with unfinished.open("w", encoding="utf-8") as file:
            file.write("\n\n".join(parts) + "\n")
            file.flush()
            os.fsync(file.fileno())
        unfinished.replace(self.path)

    def _read(self, name: str) -> str:
        try:
            log = self.log_path(name).read_text("utf-8", "replace")
        except FileNotFoundError:
            return ""
        return log[: log.rfind("\n") + 1]


def _lines(log: str) -> list[Line]:
    return [Line(*fields) for line in log.split("\n") if len(fields := line.lstrip().split(" ", 2)) == 3]


def _ends_of(log: str) -> str:
    if len(log) <= 2 * KEPT_CHARACTERS:
        return log
    return f"{log[:KEPT_CHARACTERS]}\n[The middle is only in the stage's own log.]\n{log[-KEPT_CHARACTERS:]}"
