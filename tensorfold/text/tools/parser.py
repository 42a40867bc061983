"""Finds the calls in an answer as it arrives. The result doesn't depend on how the text was cut."""

import itertools
import re
from collections.abc import Mapping, Sequence

from tensorfold.text.pieces import Call, CallDelta, Piece
from tensorfold.text.tools.format import Tool, ToolFormat
from tensorfold.text.tools.json_calls import FENCE, JSON_STARTS, accept_fence, read_json_calls
from tensorfold.text.tools.scanner import Malformed, Reader, Scanner, read_whole
from tensorfold.text.tools.schema import Schema
from tensorfold.text.tools.writer import CallWriter


class CallParser:
    """What turns out to be no call comes out as the text that it is.

    In a `guided` reply only the calls that its grammar has checked count, and those begin with the format's opener.
    """

    def __init__(
        self, form: ToolFormat, tools: Sequence[Tool], id_prefix: str, *, single: bool, guided: bool = False
    ) -> None:
        self._form, self._tools, self._id_prefix, self._guided = form, tools, id_prefix, guided
        self._single, self._scanner = single, Scanner(guided=guided)
        self._calls = CallWriter(self._scanner, _schemas(tools), id_prefix, single=single)
        self._openers = (form.opener, *(() if guided else form.other_openers))
        starts = re.escape("".join(opener[0] for opener in self._openers))
        self._prose = re.compile(rf"(?s:.)(?:[^{starts}]*[^\s{starts}])?")  # whitespace waits, as a call may follow
        self._reader: Reader[None] | None = None

    @property
    def stopped(self) -> bool:
        return self._calls.stopped

    def push(self, text: str) -> list[Piece]:
        self._scanner.feed(text)
        self._reader = self._reader or self._read_answer()
        next(self._reader, None)
        return self._calls.pieces()

    def flush(self, *, cut_short: bool) -> list[Piece]:
        """Unless `cut_short`, a last call may lack its closer."""
        self._scanner.ended, self._scanner.cut_short = True, cut_short
        return self.push("")

    def calls_ending(self, reasoning: str) -> list[Piece]:
        """Models sometimes end their reasoning with their calls, and then write no answer."""
        if self._guided:
            return []
        parser = CallParser(self._form, self._tools, self._id_prefix, single=False)
        pieces = parser.push(reasoning) + parser.flush(cut_short=False)
        ending = list(itertools.takewhile(lambda piece: isinstance(piece, Call | CallDelta), reversed(pieces)))[::-1]
        ends = [at + 1 for at, piece in enumerate(ending) if isinstance(piece, Call)]
        return ending[: ends[0]] if self._single and ends else ending

    def _read_answer(self) -> Reader[None]:
        scanner, calls, openers = self._scanner, self._calls, self._openers
        if not self._guided:
            yield from self._read_unmarked()
        while not calls.stopped:
            yield from scanner.take_space()
            if not (yield from scanner.peek()):
                return None if calls.follows_call else calls.send_text()
            if calls.follows_call and (yield from scanner.accept(self._form.closer)):
                scanner.taken()  # one too many
                continue
            if not (yield from scanner.sees(*openers)):
                scanner.take_arrived(self._prose)
                calls.send_text()
            else:
                try:
                    yield from self._form.read(scanner, calls)
                except Malformed:
                    calls.abandon()
                    calls.send_text()
            if self._form.only_at_start and not calls.follows_call:
                openers = ()

    def _read_unmarked(self) -> Reader[None]:
        """A whole answer that is nothing but calls of offered tools, in a code fence or as bare JSON."""
        scanner, calls = self._scanner, self._calls
        calls.held = []
        try:
            fence = yield from accept_fence(scanner)
            if (yield from scanner.sees(*self._openers)):
                if not fence:
                    raise Malformed
                yield from self._form.read(scanner, calls)
            elif (yield from scanner.sees(*JSON_STARTS)):
                yield from read_json_calls(scanner, calls, marked=False)
                yield from scanner.accept(self._form.closer)
            if fence:
                yield from scanner.expect(FENCE)
            yield from scanner.take_space()
            if not calls.held or not (yield from scanner.is_finished()):
                raise Malformed
            calls.send_held()
        except Malformed:
            calls.abandon()
            scanner.rewind()


def call_length(form: ToolFormat, text: str, tools: Mapping[str, Tool]) -> int:
    """Of the calls that `text` starts with, up to the first closer. With none, it is 0."""
    scanner = Scanner("".join(text.partition(form.closer)[:2]) if form.closer else text)
    scanner.cut_short = True
    calls = CallWriter(scanner, _schemas(list(tools.values())), "", single=False)
    calls.held = []
    try:
        read_whole(form.read(scanner, calls))
    except Malformed:
        return 0
    return len(scanner.taken())


def _schemas(tools: Sequence[Tool]) -> dict[str, Schema]:
    return {tool.name: Schema(tool.parameters) for tool in tools}
