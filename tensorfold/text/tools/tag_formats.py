"""Formats with a pair of tags for each argument: Qwen's and GLM's."""

import re
from collections.abc import Mapping

from tensorfold.text.lark import Rules, literal
from tensorfold.text.tools.format import Reading, Tool, ToolFormat, call_of
from tensorfold.text.tools.parameters import Parameter, parameters_rule


class _Tagged(ToolFormat):
    opener, closer = "<tool_call>", "</tool_call>"
    _CALL: re.Pattern[str]  # its groups are the name, and the arguments
    _ARGUMENT: re.Pattern[str]  # a value ends at the first closing tag that another argument, or nothing, follows
    _SWALLOWED: re.Pattern[str]  # in a value, this shows that it ran on into what follows

    def read(self, written: str, tools: Mapping[str, Tool]) -> Reading:
        if not (call := self._CALL.fullmatch(written.removeprefix(self.opener).strip())):
            raise ValueError("it names no tool")
        tool, arguments, position = tools.get(call[1], Tool(call[1], {})), {}, 0
        body = call[2].strip()
        while position < len(body):
            if not (argument := self._ARGUMENT.match(body, position)):
                raise ValueError("an argument is not whole")
            if self._SWALLOWED.search(argument[2]):
                raise ValueError("an argument has no closing tag")
            name, position = argument[1].strip(), argument.end()
            arguments[name] = Parameter(tool, name).read(argument[2])
        return Reading([call_of(tool.name, arguments)])


class QwenXml(_Tagged):
    """<tool_call><function=NAME><parameter=KEY>VALUE</parameter></function></tool_call>, a line for each part."""

    separator = "\n<tool_call>"
    special_tokens = _Tagged.opener, _Tagged.closer
    _CALL = re.compile(r"<function=([^\s<>]+)>(.*)</function>", re.DOTALL)
    _ARGUMENT = re.compile(r"<parameter=([^>\n]*)>\n?(.*?)\n?</parameter>\s*(?=<parameter=|\Z)", re.DOTALL)
    _SWALLOWED = re.compile(r"^<parameter=|</parameter>\s*</function>", re.MULTILINE)

    def rule(self, tool: Tool, rules: Rules) -> str:
        arguments = parameters_rule(tool, "<parameter={}>\n", "\n</parameter>\n", rules)
        return " ".join([literal(f"\n<function={tool.name}>\n"), arguments, literal("</function>\n</tool_call>")])


class Glm(_Tagged):
    """<tool_call>NAME<arg_key>KEY</arg_key><arg_value>VALUE</arg_value></tool_call>, on lines before GLM-4.7."""

    special_tokens = _Tagged.opener, _Tagged.closer, "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"
    _CALL = re.compile(r"([^\s<>]+)(.*)", re.DOTALL)
    _ARGUMENT = re.compile(r"<arg_key>([^<]*)</arg_key>\s*<arg_value>(.*?)</arg_value>\s*(?=<arg_key>|\Z)", re.DOTALL)
    _SWALLOWED = re.compile(r"</arg_key>\s*<arg_value>")

    def __init__(self, *, on_lines: bool) -> None:
        self._gap = "\n" if on_lines else ""
        self.separator = self._gap + self.opener

    def rule(self, tool: Tool, rules: Rules) -> str:
        opener, closer = f"<arg_key>{{}}</arg_key>{self._gap}<arg_value>", f"</arg_value>{self._gap}"
        return f"{literal(tool.name + self._gap)} {parameters_rule(tool, opener, closer, rules)} {literal(self.closer)}"
