"""Writes fragments of llguidance's Lark dialect."""

import json
import re
from collections.abc import Iterable, Mapping
from typing import Any

import llguidance

from tensorfold.text.enforceable import enforceable

ANYTHING = "/(?s:.*)/"
# As templates write JSON. With free whitespace a model can pad a reply for ever.
_JSON_STYLE = {"item_separator": ", ", "key_separator": ": ", "whitespace_flexible": False}


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def either(options: Iterable[str]) -> str:
    return f"({' | '.join(options)})"


def regex(pattern: str) -> str:
    return f"/{llguidance.regex_to_lark(pattern, 'dw')}/" if pattern else literal("")


def json_value(schema: Mapping[str, Any], *, strict: bool) -> str:
    """Unless `strict`, keywords that llguidance can't enforce are passed over."""
    options = {**_JSON_STYLE, "lenient": not strict, "coerce_one_of": not strict}
    return f"%json {json.dumps({**(schema if strict else enforceable(schema)), 'x-guidance': options})}"


def text_without(marker: str) -> str:
    """For use in a terminal."""
    return f"{ANYTHING} & ~({ANYTHING} {literal(marker)} {ANYTHING})"


class Rules:
    def __init__(self) -> None:
        self._names: dict[str, str] = {}

    def terminal(self, definition: str) -> str:
        """One regular expression, however many parts it is written in. Returns its name."""
        return self._name("TERMINAL_", definition)

    def rule(self, definition: str) -> str:
        return self._name("rule_", definition)

    def grammar(self, start: str) -> str:
        return "\n".join([f"start: {start}", *(f"{name}: {definition}" for definition, name in self._names.items())])

    def _name(self, prefix: str, definition: str) -> str:
        return self._names.setdefault(definition, f"{prefix}{len(self._names)}")


def plain_problem(error: str) -> str:
    """llguidance's first line, without the place in a grammar that the client never saw."""
    return re.sub(r"^at \d+\(\d+\): ", "", error.strip().partition("\n")[0])[:300].rstrip(".:")
