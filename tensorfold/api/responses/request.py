"""POST /v1/responses, translated into a chat."""

import base64
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from tensorfold.api.errors import renaming_fields
from tensorfold.api.responses.reply import SEALED_PREFIX, ResponseReply
from tensorfold.api.responses.tools import CUSTOM_PARAMETER, Choice, Tools, full_name, offered_tools, tool_choice
from tensorfold.engine.chat import CalledFunction, Chat, Content, ContentPart, Message, ToolCall
from tensorfold.engine.fields import checked_request
from tensorfold.engine.foreign_fields import SEND_EVERYTHING
from tensorfold.engine.intake import Intake
from tensorfold.engine.options import SamplingOptions, Verbosity
from tensorfold.engine.shapes import JsonSchema, ResponseFormat
from tensorfold.engine.tools import MAX_TOOLS
from tensorfold.errors import RequestError, Unsupported

_ECHOED: dict[str, Any] = {  # with the defaults of those that a Response must have
    "parallel_tool_calls": True,
    "tool_choice": "auto",
    "tools": [],
    **dict.fromkeys(["instructions", "max_output_tokens", "metadata", "reasoning", "temperature", "text", "top_p"]),
}


class _Item(msgspec.Struct):
    type: str = "message"
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: Content | None = None
    call_id: str = ""
    name: str = ""
    namespace: str | None = None
    arguments: str | dict[str, Any] | None = None
    input: str = ""
    output: Content | None = None
    summary: list[ContentPart] | None = None
    encrypted_content: str | None = None
    tools: Tools | None = None  # of an additional_tools item


class _Format(msgspec.Struct):
    type: Literal["text", "json_object", "json_schema"]
    schema: dict[str, Any] | None = None
    strict: bool | None = None


class _Text(msgspec.Struct):
    format: _Format | None = None
    verbosity: Verbosity | None = None


class _CacheOptions(msgspec.Struct):
    """None is served. It is here for its fields to be checked."""


class ResponseRequest(SamplingOptions, frozen=True, kw_only=True):
    input: str | Annotated[list[_Item], Meta(min_length=1)]
    model: str | None = None
    instructions: str | None = None
    max_output_tokens: Annotated[int, Meta(ge=1)] | None = None
    tools: Tools | None = None
    tool_choice: Choice | None = None
    parallel_tool_calls: bool | None = None
    text: _Text | None = None
    include: list[str] | None = None
    stream: bool | None = None
    prompt_cache_options: _CacheOptions | None = None


def prepare_response(body: dict[str, Any], intake: Intake, model_name: str) -> ResponseReply:
    request = checked_request(body, ResponseRequest)
    items = [_Item(role="user", content=request.input)] if isinstance(request.input, str) else request.input
    include, text, offered = request.include or [], request.text or _Text(), offered_tools(request.tools or [])
    for index, item in enumerate(items):
        offered += offered_tools(item.tools or [], f"input[{index}].tools")
    if len(offered) > MAX_TOOLS:
        raise RequestError(f"tools: There are more than {MAX_TOOLS:,}.", "tools")
    if "message.output_text.logprobs" in include:
        raise Unsupported("include", "Ask /v1/chat/completions for logprobs.")
    shape = text.format
    options = request.extended(
        max_tokens=request.max_output_tokens,
        verbosity=text.verbosity or request.verbosity,
        tools=[tool.function for tool in offered],
        tool_choice=tool_choice(request.tool_choice),
        parallel_tool_calls=request.parallel_tool_calls,
        response_format=shape and ResponseFormat(shape.type, JsonSchema(shape.schema, shape.strict)),
    )
    with renaming_fields({"messages": "input", "response_format": "text.format"}):
        generation = intake.prepare([_chat(request.instructions, items)], options)
    echoed = {field: default if body.get(field) is None else body[field] for field, default in _ECHOED.items()}
    seals = "reasoning.encrypted_content" in include
    return ResponseReply(generation, {"model": model_name, **echoed}, offered, seals, streamed=bool(request.stream))


def _chat(instructions: str | None, items: list[_Item]) -> Chat:
    found = [("instructions", Message("system", instructions))] if instructions else []
    for index, item in enumerate(items):
        field = f"input[{index}]"
        if item.type in ("function_call_output", "custom_tool_call_output"):
            found.append((f"{field}.output", Message("tool", item.output or "", tool_call_id=item.call_id)))
        elif item.type == "message" and item.role != "assistant":
            if item.role is None:
                raise RequestError(f"{field}.role: It is required.", f"{field}.role")
            found.append((f"{field}.content", Message(item.role, item.content)))
        elif item.type != "additional_tools":  # a turn of the model's is several items, and one message
            if not found or found[-1][1].role != "assistant":
                found.append((field, Message("assistant")))
            _add_output(item, found[-1][1], field)
    if not found:
        raise RequestError("input: It has no message.", "input")
    return Chat([message for _, message in found], [field for field, _ in found])


def _add_output(item: _Item, message: Message, field: str) -> None:
    if item.type == "message":
        parts = [ContentPart("text", item.content)] if isinstance(item.content, str) else item.content or []
        message.content = "".join([str(message.content or ""), *(part.text or part.refusal or "" for part in parts)])
    elif item.type == "reasoning":
        message.reasoning_content = (message.reasoning_content or "") + _reasoning_in(item)
    elif item.type in ("function_call", "custom_tool_call"):
        arguments = item.arguments if item.type == "function_call" else {CUSTOM_PARAMETER: item.input}
        call = ToolCall(CalledFunction(full_name(item.namespace, item.name), arguments), item.call_id)
        message.tool_calls = message.tool_calls or []
        message.tool_calls.append(call)
    else:
        raise Unsupported(field, SEND_EVERYTHING if item.type == "item_reference" else f"Leave {item.type} items out.")


def _reasoning_in(item: _Item) -> str:
    if (sealed := item.encrypted_content or "").startswith(SEALED_PREFIX):
        try:
            return base64.b64decode(sealed.removeprefix(SEALED_PREFIX)).decode()
        except ValueError:
            pass  # like another server's, which can't be read either
    parts = item.content or item.summary or []
    return parts if isinstance(parts, str) else "".join(part.text or "" for part in parts)
