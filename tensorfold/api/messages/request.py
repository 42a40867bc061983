"""POST /v1/messages and /v1/messages/count_tokens, translated into a chat."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from tensorfold.api.errors import renaming_fields
from tensorfold.api.messages.reply import MessageReply
from tensorfold.engine.chat import CalledFunction, Chat, ContentPart, File, Message, ToolCall, file_text
from tensorfold.engine.fields import checked_request
from tensorfold.engine.intake import Intake
from tensorfold.engine.options import Options, SamplingOptions, Stops, TokenCount
from tensorfold.engine.shapes import JsonSchema, ResponseFormat
from tensorfold.engine.tools import MAX_TOOLS, Function, FunctionTool, ToolChoice, ToolName, named_tool
from tensorfold.errors import PromptTooLong, RequestError, Unsupported
from tensorfold.text.dialect import Effort

_CHOICES: dict[str, ToolChoice] = {"auto": "auto", "any": "required", "none": "none"}


class _Source(msgspec.Struct):
    type: str
    data: str = ""
    content: "str | list[_Block]" = ""


class _Block(msgspec.Struct):
    type: str
    text: str | None = None
    thinking: str = ""
    id: str = ""
    name: str = ""
    input: dict[str, Any] | None = None
    tool_use_id: str = ""
    content: "str | list[_Block] | dict[str, Any] | None" = None
    is_error: bool | None = None
    source: _Source | str | None = None
    title: str | None = None
    context: str | None = None
    tool_name: str = ""


class _TurnConfig(msgspec.Struct):
    effort: Effort | None = None


class _Turn(msgspec.Struct):
    role: Literal["user", "assistant", "system"]
    content: str | list[_Block] | None = None
    clear_at: Literal["next_user_message", "never"] | None = None
    output_config: _TurnConfig | None = None


class _Tool(msgspec.Struct):
    name: ToolName | None = None
    type: str | None = None
    description: str | None = None
    input_schema: dict[str, Any] | None = None
    strict: bool | None = None
    input_examples: list[dict[str, Any]] | None = None


class _ToolChoice(msgspec.Struct):
    type: Literal["auto", "any", "tool", "none"]
    name: str = ""
    disable_parallel_tool_use: bool | None = None


class _Format(msgspec.Struct):
    type: Literal["json_schema"]
    schema: dict[str, Any]


class _OutputConfig(msgspec.Struct):
    effort: Effort | None = None
    format: _Format | None = None


class _Edit(msgspec.Struct):
    type: str


class _ContextManagement(msgspec.Struct):
    edits: list[_Edit] = []


class CountRequest(SamplingOptions, frozen=True, kw_only=True):
    messages: Annotated[list[_Turn], Meta(min_length=1)]
    model: str | None = None
    system: str | list[ContentPart] | None = None
    tools: Annotated[list[_Tool], Meta(max_length=MAX_TOOLS)] | None = None
    tool_choice: _ToolChoice | None = None
    output_config: _OutputConfig | None = None
    output_format: _Format | None = None  # its earlier name
    context_management: _ContextManagement | None = None


class MessageRequest(CountRequest, frozen=True, kw_only=True):
    max_tokens: TokenCount | None = None
    stop_sequences: Stops | None = None
    stream: bool | None = None


def prepare_message(body: dict[str, Any], intake: Intake, model_name: str) -> MessageReply:
    request = checked_request(body, MessageRequest)
    stops = [
        *([request.stop] if isinstance(request.stop, str) else request.stop or []),
        *(request.stop_sequences or []),
    ]
    options = msgspec.structs.replace(_options(request, intake), max_tokens=request.max_tokens, stop=stops)
    try:
        with renaming_fields({"response_format": "output_config.format"}):
            generation = intake.prepare([_chat(request)], options)
    except PromptTooLong as error:  # Claude Code compacts its history on these words
        raise RequestError(f"prompt is too long: {error.tokens} tokens > {error.window - 1} maximum") from None
    return MessageReply(generation, model_name, intake.window, streamed=bool(request.stream))


def count_tokens(body: dict[str, Any], intake: Intake) -> dict[str, Any]:
    request = checked_request(body, CountRequest, generates=False)
    return {"input_tokens": len(intake.chat_tokens(_chat(request), _options(request, intake)))}


def _options(request: CountRequest, intake: Intake) -> Options:
    for index, edit in enumerate(request.context_management.edits if request.context_management else []):
        if not edit.type.startswith("clear_thinking"):  # which the template sees to
            raise Unsupported(f"context_management.edits[{index}]", f"Leave {edit.type} out.")
    choice, config = request.tool_choice, request.output_config or _OutputConfig()
    shape = config.format or request.output_format
    asked = request.extended().over(Options())
    efforts = [turn.output_config.effort for turn in reversed(request.messages) if turn.output_config]
    return request.extended(
        thinking=None,
        reasoning=None,
        enable_thinking=bool(
            intake.defaults.enable_thinking if asked.enable_thinking is None else asked.enable_thinking
        ),
        thinking_budget=asked.thinking_budget,
        reasoning_effort=next(filter(None, [*efforts, config.effort]), asked.reasoning_effort),
        tools=[_function(tool, f"tools[{index}]") for index, tool in enumerate(request.tools or [])],
        tool_choice=choice and (_CHOICES.get(choice.type) or named_tool(choice.name)),
        parallel_tool_calls=not (choice and choice.disable_parallel_tool_use),
        response_format=shape and ResponseFormat("json_schema", JsonSchema(shape.schema)),
    )


def _function(tool: _Tool, field: str) -> FunctionTool:
    if tool.type not in (None, "custom"):
        raise Unsupported(field, f"{tool.type} is one of Anthropic's own tools. Give tools with an input_schema.")
    if tool.name is None:
        raise RequestError(f"{field}.name: It is required.", f"{field}.name")
    description = tool.description
    if tool.input_examples:
        description = (
            f"{description or ''}\n\nExample inputs: {msgspec.json.encode(tool.input_examples).decode()}".strip()
        )
    return FunctionTool(Function(tool.name, description, tool.input_schema, tool.strict))


def _chat(request: CountRequest) -> Chat:
    found = [("system", Message("system", request.system))] if request.system else []
    last_asked = max((index for index, turn in enumerate(request.messages) if turn.role == "user"), default=0)
    for index, turn in enumerate(request.messages):
        if turn.clear_at != "next_user_message" or index >= last_asked:
            found += _messages(turn, f"messages[{index}].content")
    if not found:
        raise RequestError("messages: None has any content.", "messages")
    prefill, last = "", found[-1][1]
    if last.role == "assistant" and not last.tool_calls and len(found) > 1:
        prefill = str(found.pop()[1].content)
    return Chat([message for _, message in found], [field for field, _ in found], prefill)


def _messages(turn: _Turn, field: str) -> Iterator[tuple[str, Message]]:
    if turn.content is None:
        if turn.output_config is None:
            raise RequestError(f"{field}: It is required.", field)
        return
    blocks = [_Block("text", turn.content)] if isinstance(turn.content, str) else turn.content
    if turn.role == "assistant":
        yield field, _assistant_message(blocks, field)
        return
    for index, block in enumerate(blocks):
        if block.type == "tool_result":
            yield f"{field}[{index}].content", _tool_message(block)
    parts = [part for block in blocks if block.type != "tool_result" for part in _parts(block)]
    if parts or not blocks:
        yield field, Message(turn.role, parts)


def _assistant_message(blocks: list[_Block], field: str) -> Message:
    for index, block in enumerate(blocks):
        if block.type not in ("text", "thinking", "redacted_thinking", "tool_use"):
            raise Unsupported(f"{field}[{index}]", f"Leave {block.type} blocks out.")
    calls = [
        ToolCall(CalledFunction(block.name, block.input), block.id) for block in blocks if block.type == "tool_use"
    ]
    text, reasoning = "".join(block.text or "" for block in blocks), "".join(block.thinking for block in blocks)
    return Message("assistant", text, tool_calls=calls, reasoning_content=reasoning)


def _tool_message(result: _Block) -> Message:
    parts = _parts_within(result.content)
    if result.is_error:
        parts.insert(0, ContentPart("text", "The tool failed:"))
    return Message("tool", parts, tool_call_id=result.tool_use_id)


def _parts(block: _Block) -> list[ContentPart]:
    if block.type == "tool_reference":
        return _texts(block.tool_name)
    if block.type == "search_result":
        return _texts(block.title, str(block.source or "")) + _parts_within(block.content)
    if block.type != "document":
        return [ContentPart(block.type, block.text)]
    source = block.source if isinstance(block.source, _Source) else _Source("none")
    if source.type == "content":
        return _texts(block.context, block.title) + _parts_within(source.content)
    if source.type == "text":
        return _texts(block.context, file_text(block.title, source.data))
    file = File(source.data if source.type == "base64" else None, block.title)
    return [*_texts(block.context), ContentPart("file", file=file)]


def _parts_within(content: str | list[_Block] | dict[str, Any] | None) -> list[ContentPart]:
    if isinstance(content, list):
        return [part for block in content for part in _parts(block)]
    return _texts(str(content or ""))


def _texts(*texts: str | None) -> list[ContentPart]:
    return [ContentPart("text", text) for text in texts if text]
