"""What a tool is, and what each way of writing calls must provide."""

import json
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from tensorfold.text.lark import Rules
from tensorfold.text.nesting import nests_deeper_than
from tensorfold.text.pieces import Call

MAX_DEPTH = 64  # of arguments, which must be encoded again, and come back in a request


@dataclass(frozen=True)
class Tool:
    name: str
    parameters: Mapping[str, Any]  # a JSON schema
    strict: bool = False


class Reading(NamedTuple):
    calls: list[Call]
    rest: str = ""  # text after them


class ToolFormat(ABC):
    opener: str
    closer = ""  # with none, calls run to the end of the reply
    other_openers: tuple[str, ...] = ()  # read, but never forced
    only_at_start = False
    separator: str | None  # from one call's end to just past the next opener; None allows one call a reply
    first, last = "", ""  # around all the calls, after the first opener
    special_tokens: tuple[str, ...] = ()  # that are part of a call's text

    @abstractmethod
    def read(self, written: str, tools: Mapping[str, Tool]) -> Reading:
        """`written` starts with an opener, and stops before a closer. Raises ValueError if it is malformed."""

    @abstractmethod
    def rule(self, tool: Tool, rules: Rules) -> str:
        """Lark for one call, from after its opener."""


def call_of(name: object, arguments: object) -> Call:
    if not (isinstance(name, str) and name and isinstance(arguments, dict)):
        raise ValueError("a call has a name and an object")
    call = Call(name, json.dumps(arguments, ensure_ascii=False, allow_nan=False))
    (call.name + call.arguments).encode()  # half of a surrogate pair could not be sent
    return call


def read_json(text: str) -> tuple[Any, str]:
    """The first value, and the text after it. Models often leave newlines unescaped in strings."""
    try:
        value, end = json.JSONDecoder(strict=False).raw_decode(text := text.lstrip())
    except RecursionError:
        raise ValueError("it nests too deep") from None
    if nests_deeper_than(value, MAX_DEPTH):
        raise ValueError("it nests too deep")
    return value, text[end:]
