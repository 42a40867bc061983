"""Formats whose arguments are one JSON object: Hermes's, Granite's, Llama's and Mistral's."""

import re

from tensorfold.text.lark import Rules, json_value, literal
from tensorfold.text.tools.format import Tool, ToolFormat
from tensorfold.text.tools.json_calls import read_json_calls
from tensorfold.text.tools.scanner import Malformed, Reader, Scanner
from tensorfold.text.tools.values import QUOTES, read_members
from tensorfold.text.tools.writer import CallWriter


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

    def read(self, scanner: Scanner, calls: CallWriter) -> Reader[None]:
        yield from scanner.expect(self.opener)
        yield from read_json_calls(scanner, calls, (self.opener, self.closer), marked=True)

    def rule(self, tool: Tool, rules: Rules) -> str:
        return _object_rule("\n{", tool, "arguments", "}\n</tool_call>", rules)


class Llama(ToolFormat):
    """{"name": NAME, "parameters": OBJECT} as the whole reply. Its templates take one call a turn."""

    opener, separator, only_at_start = "{", None, True
    other_openers = special_tokens = ("<|python_tag|>",)

    def read(self, scanner: Scanner, calls: CallWriter) -> Reader[None]:
        yield from scanner.accept(*self.other_openers)
        yield from read_json_calls(scanner, calls, marked=False)

    def rule(self, tool: Tool, rules: Rules) -> str:
        return _object_rule("", tool, "parameters", "}", rules)


class MistralList(ToolFormat):
    """[TOOL_CALLS][{"name": NAME, "arguments": OBJECT}, ...], up to Mistral Small 3.1."""

    opener, first, separator, last = "[TOOL_CALLS]", "[", ", ", "]"
    special_tokens = (opener,)

    def read(self, scanner: Scanner, calls: CallWriter) -> Reader[None]:
        yield from scanner.expect(self.opener)
        yield from read_json_calls(scanner, calls, marked=True)

    def rule(self, tool: Tool, rules: Rules) -> str:
        return _object_rule("{", tool, "arguments", "}", rules)


class Granite(ToolFormat):
    """<|tool_call|>[{"name": NAME, "arguments": OBJECT}, ...]. It also writes Hermes's tags, which its history has."""

    opener, other_openers = "<|tool_call|>", (Hermes.opener,)
    first, separator, last = "[", ", ", "]"
    special_tokens = (opener,)

    def read(self, scanner: Scanner, calls: CallWriter) -> Reader[None]:
        yield from scanner.accept(self.opener)
        if (yield from scanner.sees(Hermes.opener)):
            yield from Hermes().read(scanner, calls)
        else:
            yield from read_json_calls(scanner, calls, marked=True)

    def rule(self, tool: Tool, rules: Rules) -> str:
        return _object_rule("{", tool, "arguments", "}", rules)


class MistralNamed(ToolFormat):
    """[TOOL_CALLS]NAME[ARGS]OBJECT for each call. Small 3.2 puts [CALL_ID] and an id before [ARGS]."""

    opener = separator = "[TOOL_CALLS]"
    special_tokens = opener, "[CALL_ID]", "[ARGS]"
    _WORD = re.compile(r"[^\s\[{]*")

    def __init__(self, *, with_ids: bool) -> None:
        self._id_rule = '"[CALL_ID]" /[a-zA-Z0-9]{9}/' if with_ids else ""

    def read(self, scanner: Scanner, calls: CallWriter) -> Reader[None]:
        yield from scanner.expect(self.opener)
        yield from scanner.take_space()
        if not (name := (yield from scanner.take_run(self._WORD))):
            return (yield from read_json_calls(scanner, calls, marked=True))
        out, schema = calls.begin(name)
        if (yield from scanner.accept("[CALL_ID]")):
            yield from scanner.take_run(self._WORD)
        yield from scanner.accept("[ARGS]")
        yield from scanner.expect("{")
        yield from read_members(scanner, schema, out)
        if (yield from scanner.sees(*QUOTES, ',"', ', "')):  # a stray quote or brace ended the object early
            raise Malformed
        calls.finish()

    def rule(self, tool: Tool, rules: Rules) -> str:
        return f'{literal(tool.name)} {self._id_rule} "[ARGS]" {_arguments(tool, rules)}'
