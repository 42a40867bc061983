"""The newest lines of the log, for the console."""

import itertools
import logging
import time
from collections import deque

import msgspec

KEPT_LINES, MAX_LINE_CHARACTERS = 500, 4000


class LogLine(msgspec.Struct, frozen=True):
    number: int
    at: float  # Unix time
    is_warning: bool
    text: str


class LogTail(logging.Handler):
    def __init__(self, api_key: str | None) -> None:
        super().__init__()
        self._api_key = api_key
        self._lines: deque[LogLine] = deque(maxlen=KEPT_LINES)
        self._numbers = itertools.count(1)

    def emit(self, record: logging.LogRecord) -> None:
        self.add(self.format(record), is_warning=record.levelno >= logging.WARNING)

    def add(self, text: str, *, is_warning: bool = False) -> None:
        if self._api_key:
            text = text.replace(self._api_key, "[API key]")
        text = text[:MAX_LINE_CHARACTERS].encode(errors="backslashreplace").decode()  # paths may hold any bytes
        self._lines.append(LogLine(next(self._numbers), time.time(), is_warning, text))

    def after(self, number: int) -> list[LogLine]:
        return [line for line in list(self._lines) if line.number > number]
