"""The Responses API's tools, as plain functions."""

from typing import Annotated, Any, Literal, NamedTuple

import msgspec
from msgspec import Meta

from tensorfold.engine.tools import MAX_TOOLS, Function, FunctionTool, ToolChoice, ToolName, allowed_tools, named_tool
from tensorfold.errors import RequestError, Unsupported

CUSTOM_PARAMETER = "input"  # a custom tool takes free text, which becomes its one argument


class _InputFormat(msgspec.Struct):
    syntax: str = ""
    definition: str | None = None


class Tool(msgspec.Struct):
    type: str
    name: ToolName | None = None
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None
    format: _InputFormat | None = None
    tools: "list[Tool]" = []  # of a namespace


class Reference(msgspec.Struct):
    type: Literal["function", "custom", "allowed_tools"]
    name: str = ""
    namespace: str | None = None
    mode: Literal["auto", "required"] = "auto"
    tools: "list[Reference]" = []


Tools = Annotated[list[Tool], Meta(max_length=MAX_TOOLS)]
Choice = Literal["none", "auto", "required"] | Reference


class Offered(NamedTuple):
    function: FunctionTool
    name: str
    namespace: str | None
    is_custom: bool


def full_name(namespace: str | None, name: str) -> str:
    return f"{namespace}.{name}" if namespace else name


def offered_tools(tools: list[Tool], field: str = "tools", namespace: str | None = None) -> list[Offered]:
    offered = []
    for index, tool in enumerate(tools):
        place = f"{field}[{index}]"
        if tool.type not in ("function", "custom", "namespace"):
            raise Unsupported(place, f"{tool.type} is one of OpenAI's own tools. Give function or custom tools.")
        if tool.name is None:
            raise RequestError(f"{place}.name: It is required.", f"{place}.name")
        name = full_name(namespace, tool.name)
        if tool.type == "namespace":
            offered += offered_tools(tool.tools, f"{place}.tools", name)
        else:
            parameters = _custom_parameters(tool) if tool.type == "custom" else tool.parameters
            function = FunctionTool(Function(name, tool.description, parameters, tool.strict))
            offered.append(Offered(function, tool.name, namespace, tool.type == "custom"))
    return offered


def tool_choice(choice: Choice | None) -> ToolChoice | None:
    if not isinstance(choice, Reference):
        return choice
    if choice.type != "allowed_tools":
        return named_tool(full_name(choice.namespace, choice.name))
    return allowed_tools(choice.mode, [full_name(tool.namespace, tool.name) for tool in choice.tools])


def _custom_parameters(tool: Tool) -> dict[str, Any]:
    text = {"type": "string"}
    if tool.format is not None and tool.format.definition:
        text["description"] = f"It must follow this {tool.format.syntax} grammar:\n{tool.format.definition}"
    return {"type": "object", "properties": {CUSTOM_PARAMETER: text}, "required": [CUSTOM_PARAMETER]}
