"""How a request offers tools. The shapes are those of OpenAI's chat completions."""

from collections import Counter
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from tensorfold.errors import RequestError
from tensorfold.text.grammar import Calling
from tensorfold.text.tools.format import Tool, ToolFormat

MAX_TOOLS = 1024

ToolName = Annotated[str, Meta(pattern=r"^[a-zA-Z0-9_.:/-]+$", max_length=256)]  # what every format can hold


class Function(msgspec.Struct):
    name: ToolName
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None

    @property
    def schema(self) -> dict[str, Any]:
        return self.parameters or {"type": "object", "properties": {}}


class FunctionTool(msgspec.Struct):
    function: Function
    type: Literal["function"] = "function"


class _Name(msgspec.Struct):
    name: str


class NamedTool(msgspec.Struct, tag="function"):
    function: _Name


class _Allowed(msgspec.Struct):
    mode: Literal["auto", "required"]
    tools: list[NamedTool]


class AllowedTools(msgspec.Struct, tag="allowed_tools"):
    allowed_tools: _Allowed


Tools = Annotated[list[FunctionTool], Meta(max_length=MAX_TOOLS)]
ToolChoice = Literal["none", "auto", "required"] | NamedTool | AllowedTools


def named_tool(name: str) -> NamedTool:
    return NamedTool(_Name(name))


def allowed_tools(mode: Literal["auto", "required"], names: list[str]) -> AllowedTools:
    return AllowedTools(_Allowed(mode, [named_tool(name) for name in names]))


def template_tools(tools: Tools) -> list[dict[str, Any]]:
    functions = [tool.function for tool in tools]
    return [
        {
            "type": "function",
            "function": {"name": one.name, "description": one.description or "", "parameters": one.schema},
        }
        for one in functions
    ]


def calling_for(form: ToolFormat, offered: Tools, choice: ToolChoice | None, *, parallel: bool) -> Calling | None:
    functions = [tool.function for tool in offered]
    tools = {function.name: Tool(function.name, function.schema, bool(function.strict)) for function in functions}
    if len(tools) < len(functions):
        [(name, _)] = Counter(function.name for function in functions).most_common(1)
        raise RequestError(f"tools: Two are named {name}.", "tools")
    if choice is None or isinstance(choice, str):
        if not tools and choice == "required":
            raise RequestError("tool_choice: It requires a call, and there are no tools.", "tool_choice")
        return Calling(form, list(tools.values()), choice or "auto", single=not parallel) if tools else None

    is_named = isinstance(choice, NamedTool)
    allowed = _Allowed("required", [choice]) if isinstance(choice, NamedTool) else choice.allowed_tools
    names = list(dict.fromkeys(tool.function.name for tool in allowed.tools))
    if not names:
        raise RequestError("tool_choice: It allows no tool.", "tool_choice")
    if unknown := [name for name in names if name not in tools]:
        raise RequestError(f"tool_choice: No tool is named {unknown[0]}.", "tool_choice")
    return Calling(form, [tools[name] for name in names], allowed.mode, is_named or not parallel, only_these=True)
