"""Reads calls that are JSON objects with a name and arguments, alone, in a row or in a list."""

import re

from tensorfold.text.tools.scanner import Malformed, Reader, Scanner, read_whole
from tensorfold.text.tools.schema import Schema
from tensorfold.text.tools.values import QUOTES, read_comma, read_members, read_string, read_value
from tensorfold.text.tools.writer import CallWriter, JsonWriter

JSON_STARTS = "{", "["
FENCE = "```"
_LANGUAGE = re.compile(r"\w*")
_NAME_KEYS = "name", "function"
_ARGUMENT_KEYS = "arguments", "parameters", "args", "input"
_IDLE_KEYS = "type", "id", "call_id", "index"  # any other may be an argument that has strayed from its object


def accept_fence(scanner: Scanner) -> Reader[bool]:
    """The line that opens a code fence."""
    if fence := (yield from scanner.accept(FENCE)):
        yield from scanner.take_run(_LANGUAGE)
        yield from scanner.take_space()
    return bool(fence)


def read_json_calls(scanner: Scanner, calls: CallWriter, tags: tuple[str, ...] = (), *, marked: bool) -> Reader[None]:
    """`tags` are the opener and the closer, if it has both. Unless an opener `marked` it, the JSON may be an answer."""
    fenced = marked and (yield from accept_fence(scanner))
    in_list = bool((yield from scanner.accept("[")))
    while True:
        yield from scanner.expect("{")
        yield from scanner.accept("{")  # as Qwen2.5's template once showed it
        yield from _Envelope(scanner, calls, tags[1:], marked=marked).read()
        if not in_list:
            yield from scanner.accept("}")  # one too many
        separator = yield from scanner.accept(",", ";")
        ends_list = in_list and bool((yield from scanner.accept("]")))
        if fenced:
            yield from scanner.accept(FENCE)
        closed = yield from scanner.accept(*tags[1:])
        has_more = not (closed or ends_list) and bool((yield from scanner.sees("{")))
        is_whole = bool(closed or ends_list or has_more or (yield from scanner.sees(*tags[:1])))
        # A stray quote can end the object early, so what follows must make sense too.
        if not is_whole and (tags or in_list) and not (in_list and separator):
            is_whole = (yield from scanner.is_finished()) and calls.is_offered
        elif not is_whole:
            is_whole = (yield from scanner.peek()) not in QUOTES
        if not is_whole:
            raise Malformed
        calls.finish()
        if not has_more:
            return


class _Envelope:
    """One call's object, from after its first brace."""

    def __init__(self, scanner: Scanner, calls: CallWriter, closers: tuple[str, ...], *, marked: bool) -> None:
        self._scanner, self._calls, self._closers, self._marked = scanner, calls, closers, marked
        self._call: tuple[JsonWriter, Schema] | None = None
        self._early_arguments: JsonWriter | None = None  # that came before the name, and so without a schema
        self._has_arguments = self._is_wrapped = False

    def read(self) -> Reader[None]:
        yield from self._read_members()
        if self._call is None or not (self._marked or self._has_arguments):
            raise Malformed
        if self._early_arguments is not None:
            read_whole(_read_arguments(Scanner("".join(self._early_arguments.parts)), *self._call))

    def _read_members(self) -> Reader[None]:
        scanner = self._scanner
        while not (yield from scanner.accept("}")):
            key = yield from read_string(scanner)
            yield from scanner.expect(":")
            yield from self._read_member(key)
            yield from scanner.take_space()
            if self._has_arguments and (yield from scanner.sees(*self._closers)):
                return  # the last brace is missing
            yield from read_comma(scanner, "}")

    def _read_member(self, key: str) -> Reader[None]:
        scanner = self._scanner
        if key == "function" and not self._is_wrapped and (yield from scanner.accept("{")):  # as OpenAI's API has it
            self._is_wrapped = True
            yield from self._read_members()
        elif key in _NAME_KEYS and self._call is None:
            self._call = self._calls.begin((yield from read_string(scanner)))
            if not (self._marked or self._calls.is_offered):
                raise Malformed
        elif key in _ARGUMENT_KEYS and not self._has_arguments:
            self._has_arguments = True
            if self._call is None:
                self._early_arguments = JsonWriter()
                yield from read_value(scanner, Schema(), self._early_arguments)
            else:
                yield from _read_arguments(scanner, *self._call)
        elif key in _IDLE_KEYS:
            yield from read_value(scanner, Schema(), JsonWriter())
        else:
            raise Malformed


def _read_arguments(scanner: Scanner, out: JsonWriter, schema: Schema) -> Reader[None]:
    """An object, a string that holds one, or a way of writing that there are none."""
    if (yield from scanner.accept("null", "None", "[]", '""')):
        return
    if (yield from scanner.sees(*QUOTES)):
        inner = Scanner((yield from read_string(scanner)))
        yield from inner.expect("{")
        yield from read_members(inner, schema, out)
        yield from inner.take_space()
        if (yield from inner.peek()):
            raise Malformed
    else:
        yield from scanner.expect("{")
        yield from read_members(scanner, schema, out)
