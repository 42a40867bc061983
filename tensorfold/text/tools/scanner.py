"""Reads text that is still arriving.

A reader is a generator that yields whenever it needs more. So it is written as if the text were whole, can't tell how
the text was cut, and passes over it once.
"""

import re
from collections.abc import Generator
from typing import TypeVar

T = TypeVar("T")
Reader = Generator[None, None, T]

_SPACE = re.compile(r"\s*")


class Malformed(ValueError):
    """What is being read is no call, or no value."""


class Scanner:
    def __init__(self, whole: str | None = None, *, guided: bool = False) -> None:
        self.guided = guided  # a grammar holds the text, so no tag is missing
        self._text, self._position = whole or "", 0
        self._taken: list[str] = []
        self.ended, self.cut_short = whole is not None, False

    def feed(self, text: str) -> None:
        self._text, self._position = self._text[self._position :] + text, 0

    def taken(self) -> str:
        """All that was taken since this was last asked."""
        text, self._taken = "".join(self._taken), []
        return text

    def rewind(self) -> None:
        self._text, self._position = self.taken() + self._text[self._position :], 0

    def peek(self, count: int = 1) -> Reader[str]:
        """Fewer characters only at the end."""
        while len(self._text) - self._position < count and not self.ended:
            yield
        return self._text[self._position : self._position + count]

    def sees(self, *markers: str) -> Reader[str]:
        """The one that comes next, or nothing. None may begin another."""
        while True:
            ahead = self._text[self._position : self._position + max(map(len, markers), default=0)]
            found = next((marker for marker in markers if marker and ahead.startswith(marker)), "")
            if found or self.ended or not any(marker.startswith(ahead) for marker in markers if marker):
                return found
            yield

    def is_finished(self) -> Reader[bool]:
        """Whether the model ended its reply here, by its own choice."""
        return not (yield from self.peek()) and not self.cut_short

    def take(self, count: int) -> str:
        """Of those that have been seen."""
        text = self._text[self._position : self._position + count]
        self._position += len(text)
        self._taken.append(text)
        return text

    def take_arrived(self, pattern: re.Pattern[str]) -> str:
        match = pattern.match(self._text, self._position)
        return self.take(len(match[0])) if match else ""

    def take_run(self, characters: re.Pattern[str]) -> Reader[str]:
        parts = []
        while (yield from self.peek()) and (part := self.take_arrived(characters)):
            parts.append(part)
        return "".join(parts)

    def take_space(self) -> Reader[str]:
        return self.take_run(_SPACE)

    def accept(self, *markers: str) -> Reader[str]:
        """Takes whitespace, and then one of `markers` if it is there."""
        yield from self.take_space()
        return self.take(len((yield from self.sees(*markers))))

    def expect(self, *markers: str) -> Reader[str]:
        if not (found := (yield from self.accept(*markers))):
            raise Malformed
        return found


def read_whole(reader: Reader[None]) -> None:
    """For a scanner that has ended, and so is never waited for."""
    next(reader, None)
