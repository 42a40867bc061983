"""Reads a value by its schema, in JSON or as Python prints it, and writes it as JSON.

A value keeps its type where the schema allows that. Otherwise it gets the type that the schema asks for, if its text
can be read so: 7 becomes "7", and "['a']" becomes ["a"]. What can't is left for the client to judge.
"""

import contextlib
import json
import math
import re
from collections.abc import Callable, Iterator

from tensorfold.text.tools.scanner import Malformed, Reader, Scanner, read_whole
from tensorfold.text.tools.schema import Schema, type_of
from tensorfold.text.tools.writer import JsonWriter, encoded

QUOTES = '"', "'"
HELD_CHARACTERS = 256  # of an unquoted value whose type is in doubt. No longer text is taken for a number or a word.
_WORDS = {"true": True, "false": False, "null": None, "True": True, "False": False, "None": None}
_WORD = re.compile(r"[\w.+-]*")
_PLAIN = re.compile(r"""[^\\"']*""")
_HEX = re.compile("[0-9a-fA-F]*")
_ESCAPES = dict(zip("\"'\\/bfnrt", "\"'\\/\b\f\n\r\t", strict=True))


def read_value(scanner: Scanner, schema: Schema, out: JsonWriter) -> Reader[None]:
    yield from scanner.take_space()
    first = yield from scanner.peek()
    if first == "{":
        out.open(scanner.take(1))
        yield from read_members(scanner, schema, out)
        out.close()
    elif first == "[" or (first == "(" and "array" in schema.types and not schema.allows("string")):
        closer = "]" if scanner.take(1) == "[" else ")"
        out.open("[")
        while not (yield from scanner.accept(closer)):
            out.member()
            yield from read_value(scanner, schema.items, out)
            yield from read_comma(scanner, closer)
        out.close()
    elif first not in QUOTES:
        word = yield from scanner.take_run(_WORD)
        value = _scalar(word)
        is_string = value is not None and not schema.allows(type_of(value)) and schema.allows("string")
        out.value(encoded(word) if is_string else encoded(value) if word in _WORDS else word)  # with all its digits
    elif schema.allows("string"):
        out.open('"')
        yield from _read_characters(scanner, out.characters)
        out.close()
    else:
        out.value(_from_text((yield from read_string(scanner)), schema, out.depth, quoted=False))


def read_members(scanner: Scanner, schema: Schema, out: JsonWriter) -> Reader[None]:
    """An object, from after its first brace. It writes neither brace."""
    members = Members(schema, out)
    while not (yield from scanner.accept("}")):
        key = yield from read_string(scanner)
        yield from scanner.expect(":")
        with members.member(key) as member_schema:
            yield from read_value(scanner, member_schema, out)
        yield from read_comma(scanner, "}")


def read_comma(scanner: Scanner, closer: str) -> Reader[None]:
    if not (yield from scanner.accept(",")) and not (yield from scanner.sees(closer)):
        raise Malformed


def read_string(scanner: Scanner) -> Reader[str]:
    parts: list[str] = []
    yield from _read_characters(scanner, parts.append)
    return "".join(parts)


class Members:
    """Where the schema has branches, an earlier member may settle a later one's type."""

    def __init__(self, schema: Schema, out: JsonWriter) -> None:
        self._schema, self._out = schema, out

    @contextlib.contextmanager
    def member(self, key: str) -> Iterator[Schema]:
        self._out.member(key)
        start = len(self._out.parts)
        yield self._schema.member(key)
        if len(self._schema.branches) > 1:
            written = "".join(self._out.parts[start:]).removeprefix(", ").removeprefix(f"{encoded(key)}: ")
            self._schema = self._schema.given(key, written)


class UnquotedValue:
    """The text between two tags. Strings have no quotes there, so only the schema tells 7 from "7"."""

    def __init__(self, schema: Schema, out: JsonWriter, *, may_be_quoted: bool) -> None:
        self._schema, self._out, self._may_be_quoted = schema, out, may_be_quoted
        self._held: list[str] = []
        self._length = 0
        self._first = ""  # character, whitespace aside
        self._is_string = False
        self._scanner = Scanner()
        self._reader: Reader[None] | None = None
        self._is_malformed = False  # raised only at the end, which doesn't depend on how the text was cut

    def push(self, text: str) -> None:
        if self._is_string:
            self._out.characters(text)
        elif self._reader is not None:
            self._read(text)
        elif text:
            self._held.append(text)
            self._length, self._first = self._length + len(text), self._first or text.lstrip()[:1]
            self._settle_type()

    def end(self) -> None:
        if self._is_string:
            self._out.close()
        elif self._reader is None:
            text, depth = "".join(self._held), self._out.depth
            self._out.value(_from_text(text, self._schema, depth, quoted=self._may_be_quoted))
        else:
            self._scanner.ended = True
            self._read("")
            if self._is_malformed:
                raise Malformed

    def _settle_type(self) -> None:
        """So that a long value streams."""
        schema, kind = self._schema, {"{": "object", "[": "array"}.get(self._first)
        is_long = self._length > HELD_CHARACTERS and bool(self._first)
        if self._first == '"' and self._may_be_quoted:
            return
        if is_long and kind and schema.allows(kind):
            if not schema.allows("string"):
                self._reader = _read_alone(self._scanner, schema, self._out)
                self._read("".join(self._held))
        elif is_long or (self._first and schema.types == {"string"}):
            self._is_string = True
            self._out.open('"')
            self._out.characters("".join(self._held))

    def _read(self, text: str) -> None:
        if self._reader is not None and not self._is_malformed:
            self._scanner.feed(text)
            try:
                next(self._reader, None)
            except Malformed:
                self._is_malformed = True


def _from_text(text: str, schema: Schema, depth: int, *, quoted: bool) -> str:
    """JSON for the value that `text` spells, or else for the text itself."""
    out, word = JsonWriter(depth), text.strip()
    if word[:1] == "'" or (word[:1] == '"' and not quoted):
        return encoded(text)
    try:
        read_whole(_read_alone(Scanner(text), schema if word[:1] in '{[("' else Schema(), out))
    except Malformed:
        return encoded(text)
    kind = type_of(json.loads(written := "".join(out.parts)))
    return written if schema.allows(kind) or not schema.allows("string") else encoded(text)


def _read_alone(scanner: Scanner, schema: Schema, out: JsonWriter) -> Reader[None]:
    yield from read_value(scanner, schema, out)
    yield from scanner.take_space()
    if (yield from scanner.peek()):
        raise Malformed


def _scalar(word: str) -> bool | float | None:
    if word in _WORDS:
        return _WORDS[word]
    try:
        number: float = json.loads(word)
    except ValueError:
        raise Malformed from None
    if isinstance(number, float) and not math.isfinite(number):
        raise Malformed
    return number


def _read_characters(scanner: Scanner, write: Callable[[str], None]) -> Reader[None]:
    """Models leave newlines unescaped, and the backslashes of a regular expression single."""
    quote = yield from scanner.expect(*QUOTES)
    while (character := (yield from scanner.peek())) != quote:
        if not character:
            raise Malformed
        if character == "\\":
            write((yield from _read_escape(scanner, quote)))
        else:
            write(scanner.take_arrived(_PLAIN) or scanner.take(1))
    scanner.take(1)


def _read_escape(scanner: Scanner, quote: str) -> Reader[str]:
    letter = (yield from scanner.peek(2))[1:]
    if letter in _ESCAPES:
        return _ESCAPES[scanner.take(2)[1]]
    prefix, digits = ("\\x", 2) if letter == "x" and quote == "'" else ("\\u", 4)
    if (code := (yield from _read_code(scanner, prefix, digits))) is None:
        return scanner.take(1)
    codes = [code, (yield from _read_code(scanner, "\\u", 4)) or 0] if 0xD800 <= code < 0xDC00 else [code]
    try:
        return b"".join(one.to_bytes(2) for one in codes).decode("utf-16-be")
    except UnicodeDecodeError:  # half of a surrogate pair could not be sent
        raise Malformed from None


def _read_code(scanner: Scanner, prefix: str, digits: int) -> Reader[int | None]:
    escape = yield from scanner.peek(len(prefix) + digits)
    if len(escape) < len(prefix) + digits or not escape.startswith(prefix) or not _HEX.fullmatch(escape, len(prefix)):
        return None
    return int(scanner.take(len(escape))[len(prefix) :], 16)
