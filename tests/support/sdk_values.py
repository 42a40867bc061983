"""Random histories, built from the request types in the vendors' own packages."""

import collections.abc
import functools
import json
import os
import random
import typing
from types import NoneType

from anthropic.types.beta import BetaMessageParam
from openai.types.chat import ChatCompletionMessageParam
from openai.types.responses import ResponseInputItemParam
from typing_extensions import is_typeddict

TURNS = {"chat": ChatCompletionMessageParam, "responses": ResponseInputItemParam, "messages": BetaMessageParam}

# These ask for something that isn't served, or for a grammar, which takes a process to compile.
_NEVER_ITEMS = {"item_reference", "compaction_trigger"}
_NEVER_FIELDS = {"allowed_callers", "experimental", "strict", "clear_at"}  # the last drops text, as it is meant to
_NEVER_THERE = {("document", "citations"), ("configuration_update", "text")}
_TOOL_TYPES = {"function", "custom", "namespace", "tool_search", ""}
_NAMES = {"name", "namespace", "tool_name"}  # which have to be plain


@functools.cache
def _fields(kind):
    """Each one's type, and whether it is required."""
    marked = typing.get_type_hints(kind, include_extras=True)
    return {
        name: (hint, typing.get_origin(marked[name]) is typing.Required)
        for name, hint in typing.get_type_hints(kind).items()
    }


@functools.cache
def type_name(kind):
    hint = _fields(kind).get("type", [None])[0] if is_typeddict(kind) else None
    while typing.get_args(hint):
        hint = typing.get_args(hint)[0]
    return hint if isinstance(hint, str) else ""


class HistoryMaker:
    """Each text is a word of its own, and then what `spice` gives. `places` has where each word went."""

    def __init__(self, seed, spice=lambda: ""):
        self._rng, self._spice, self.places = random.Random(seed), spice, {}

    def history(self, api):
        return [self._value(TURNS[api], ()) for _ in range(self._rng.randint(1, 7))]

    def _value(self, hint, place):
        """`place` is the type and field of each object on the way here."""
        rng, origin, arguments = self._rng, typing.get_origin(hint), typing.get_args(hint)
        if is_typeddict(hint):
            kind = type_name(hint)
            return {
                name: self._value(inner, (*place, (kind, name)))
                for name, (inner, is_required) in _fields(hint).items()
                if name not in _NEVER_FIELDS and (kind, name) not in _NEVER_THERE
                if is_required or name == "type" or rng.random() < 0.6
            }
        if origin is typing.Literal:
            return rng.choice(arguments)
        if origin is typing.Union:
            choices = [one for one in arguments if _is_served(one, place)]
            lists = [one for one in choices if typing.get_origin(one) is collections.abc.Iterable]
            return self._value(rng.choice(choices + 2 * lists), place)
        if hint is object or origin is dict:
            return {"key": self._text(place)}
        if origin is not None:
            return [self._value(arguments[0], place) for _ in range(rng.randint(0, 3))]
        if hint is str:
            return self._text(place)
        return {NoneType: None, bool: rng.random() < 0.5, int: 1, float: 1.5}[hint]

    def _text(self, place):
        field, word = place[-1][1], f"w{len(self.places)}w"
        if field.endswith(("call_id", "tool_use_id")) or field == "id":
            return self._rng.choice("abc")  # so that some results find their calls
        if field in ("content", "text", "output") and self._rng.random() < 0.1:
            return ""
        self.places[word] = place
        text = word if field in _NAMES else word + self._spice()
        return json.dumps({"key": text}) if field == "arguments" and self._rng.random() < 0.5 else text


def _is_served(kind, place):
    if isinstance(kind, type) and not is_typeddict(kind) and kind not in (str, int, float, bool, object, NoneType):
        return False  # a reply's class, or a file
    if typing.get_origin(kind) in (typing.IO, os.PathLike):
        return False
    if place and (place[-1][1] == "definition" or place[-1] == ("additional_tools", "tools")):
        return type_name(kind) in _TOOL_TYPES
    return type_name(kind) not in _NEVER_ITEMS
