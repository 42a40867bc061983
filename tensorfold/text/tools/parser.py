"""Finds the calls in an answer as it arrives. The result doesn't depend on how the text was cut."""

import itertools
from collections.abc import Sequence
from dataclasses import replace

from tensorfold.text.pieces import Call, Piece, start_of_partial_match
from tensorfold.text.tools.format import Reading, Tool, ToolFormat

MAX_FAILED_READINGS = 64  # in a reply, whose rest is then text; each may read all that has been held


class CallParser:
    """A call is held back until it is whole, so that a malformed one can come out as the text that it is."""

    def __init__(self, form: ToolFormat, tools: Sequence[Tool], id_prefix: str, *, single: bool) -> None:
        self._form, self._tools, self._id_prefix = form, {tool.name: tool for tool in tools}, id_prefix
        self._openers, self._single = (form.opener, *form.other_openers), single
        self._held = ""
        self._call_start: int | None = None  # in `_held`, after the whitespace that goes with the call
        self._closer_start = 0  # before which no closer is still to be tried
        self._failures = self._calls = 0
        self._is_listening, self._follows_call = True, False

    @property
    def stopped(self) -> bool:
        return self._single and self._calls > 0

    def push(self, text: str) -> list[Piece]:
        self._held += text
        return self._advance(ended=False, cut_short=False)

    def flush(self, *, cut_short: bool) -> list[Piece]:
        """Unless `cut_short`, a last call may lack its closer."""
        pieces = self._advance(ended=True, cut_short=cut_short)
        if self.stopped or (self._follows_call and self._held.isspace()):
            return pieces
        return pieces + self._release(len(self._held))

    def calls_ending(self, reasoning: str) -> list[Piece]:
        """Models sometimes go from reasoning straight to their calls, and end without closing it."""
        pieces = self.push(reasoning) + self.flush(cut_short=False)
        return list(itertools.takewhile(lambda piece: isinstance(piece, Call), reversed(pieces)))[::-1]

    def _advance(self, *, ended: bool, cut_short: bool) -> list[Piece]:
        pieces: list[Piece] = []
        while not self.stopped:
            if self._call_start is None:
                pieces += self._seek_opener()
            if (start := self._call_start) is None:
                break
            reading = self._read_to_a_closer(start)
            if reading is None and ended and not (cut_short and self._form.closer):
                reading = self._read(self._held[start:])
                if reading and self._form.closer and reading.calls[0].name not in self._tools:
                    reading = None  # prose that mentions the opener
            if reading is not None:
                pieces += [self._numbered(call) for call in reading.calls if not self.stopped]
                self._held, self._follows_call = reading.rest, True
            elif ended or self._failures >= MAX_FAILED_READINGS:
                pieces += self._release(start + 1)
            else:
                break
            self._call_start = None
            self._is_listening = not self._form.only_at_start and self._failures < MAX_FAILED_READINGS
        return pieces

    def _seek_opener(self) -> list[Piece]:
        """Releases the text that can't be part of a call, or of the whitespace before one."""
        held, openers = self._held, self._openers if self._is_listening else ()
        found = [start for opener in openers if (start := held.find(opener)) >= 0]
        start = min(found or [start_of_partial_match(held, opener) for opener in openers], default=len(held))
        text_end = len(held[:start].rstrip())
        if text_end and self._form.only_at_start and self._is_listening:
            self._is_listening = False
            return self._seek_opener()
        if found:
            self._call_start = self._closer_start = start - text_end
        return self._release(text_end)

    def _read_to_a_closer(self, start: int) -> Reading | None:
        """An argument may quote the closer, so the call ends at the first one where it is whole."""
        closer = self._form.closer
        while closer and self._failures < MAX_FAILED_READINGS:
            if (end := self._held.find(closer, self._closer_start)) < 0:
                self._closer_start = max(self._closer_start, len(self._held) - len(closer))
                break
            self._closer_start = end + len(closer)
            if reading := self._read(self._held[start:end]):
                return Reading(reading.calls, self._held[self._closer_start :])
        return None

    def _read(self, written: str) -> Reading | None:
        try:
            return self._form.read(written, self._tools)
        except ValueError:
            self._failures += 1
            return None

    def _release(self, end: int) -> list[Piece]:
        text, self._held = self._held[:end], self._held[end:]
        self._follows_call = self._follows_call and not text
        return [text] if text else []

    def _numbered(self, call: Call) -> Call:
        self._calls += 1
        return replace(call, id=f"{self._id_prefix}{self._calls}")
