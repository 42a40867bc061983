"""Formats whose arguments are one JSON object: Hermes's, Llama's and Mistral's."""

import re
from collections.abc import Mapping
from typing import Any

from tensorfold.text.lark import Rules, json_value, literal
from tensorfold.text.pieces import Call
from tensorfold.text.tools.format import Reading, Tool, ToolFormat, call_of, read_json


def _call_in(written: Any) -> Call:
    if not isinstance(written, dict):
        raise ValueError("a call is an object")
    arguments = written.get("arguments", written.get("parameters")) or {}
    return call_of(written.get("name"), read_json(arguments)[0] if isinstance(arguments, str) else arguments)


def _arguments(tool: Tool, rules: Rules) -> str:
    lists_all = "properties" in tool.parameters and not tool.parameters.keys() & {"$ref", "allOf", "anyOf", "oneOf"}
    closed = {"additionalProperties": False} if lists_all else {}
    return rules.rule(json_value({**closed, **tool.parameters, "type": "object"}, strict=tool.strict))


def _object_rule(before: str, tool: Tool, key: str, after: str, rules: Rules) -> str:
    head = f'{before}"name": {literal(tool.name)}, "{key}": '
    return f"{literal(head)} {_arguments(tool, rules)} {literal(after)}"


class Hermes(ToolFormat):
    """<tool_call>{"name": NAME, "arguments": OBJECT}</tool_call>, as Qwen2.5 and Qwen3 write too."""

    opener, closer, separator = "<tool_call>", "</tool_call>", "\n<tool_call>"
    special_tokens = opener, closer

    def read(self, written: str, tools: Mapping[str, Tool]) -> Reading:
        value, rest = read_json(written.removeprefix(self.opener))
        if rest.strip():
            raise ValueError("there is more than a call")
        return Reading([_call_in(value)])

    def rule(self, tool: Tool, rules: Rules) -> str:
        return _object_rule("\n{", tool, "arguments", "}\n</tool_call>", rules)


class Llama(ToolFormat):
    """{"name": NAME, "parameters": OBJECT} as the whole reply. Its templates take one call a turn."""

    opener, separator, only_at_start = "{", None, True
    other_openers = special_tokens = ("<|python_tag|>",)

    def read(self, written: str, tools: Mapping[str, Tool]) -> Reading:
        value, rest = read_json(written.removeprefix(self.other_openers[0]))
        if (call := _call_in(value)).name not in tools:
            raise ValueError("it is an answer in JSON")
        return Reading([call], rest)

    def rule(self, tool: Tool, rules: Rules) -> str:
        return _object_rule("", tool, "parameters", "}", rules)


class MistralList(ToolFormat):
    """[TOOL_CALLS][{"name": NAME, "arguments": OBJECT}, ...], up to Mistral Small 3.1."""

    opener, first, separator, last = "[TOOL_CALLS]", "[", ", ", "]"
    special_tokens = (opener,)

    def read(self, written: str, tools: Mapping[str, Tool]) -> Reading:
        values, rest = read_json(written.removeprefix(self.opener))
        return Reading(
            [_call_in(value) for value in (values if values and isinstance(values, list) else [values])], rest
        )

    def rule(self, tool: Tool, rules: Rules) -> str:
        return _object_rule("{", tool, "arguments", "}", rules)


class MistralNamed(ToolFormat):
    """[TOOL_CALLS]NAME[ARGS]OBJECT for each call. Small 3.2 puts [CALL_ID] and an id before [ARGS]."""

    opener = separator = "[TOOL_CALLS]"
    special_tokens = opener, "[CALL_ID]", "[ARGS]"
    _HEAD = re.compile(r"\s*\[TOOL_CALLS]\s*([^\s\[]+)\s*(?:\[CALL_ID]\w*)?\[ARGS]")

    def __init__(self, *, with_ids: bool) -> None:
        self._id_rule = '"[CALL_ID]" /[a-zA-Z0-9]{9}/' if with_ids else ""

    def read(self, written: str, tools: Mapping[str, Tool]) -> Reading:
        calls: list[Call] = []
        while head := self._HEAD.match(written):
            try:
                arguments, rest = read_json(written[head.end() :])
                calls.append(call_of(head[1], arguments))
            except ValueError:
                break
            written = rest
        if not calls:
            raise ValueError("no call is whole")
        return Reading(calls, written)

    def rule(self, tool: Tool, rules: Rules) -> str:
        return f'{literal(tool.name)} {self._id_rule} "[ARGS]" {_arguments(tool, rules)}'
