"""Chat messages, as every route and Engine take them."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import msgspec

from tensorfold.errors import RequestError
from tensorfold.text.pieces import Call

IMAGE_TYPES = "image_url", "image", "input_image"
TEXT_TYPES = "text", "input_text", "output_text"
FILE_TYPES = "file", "input_file", "document"
IMAGE_PLACEHOLDER = "[An image was here. This model reads only text.]"
FILE_PLACEHOLDER = "[A file was here. This model reads only text.]"
# Claude Code's. It changes with every request, so no prompt would start as the last did.
_BILLING_LINE = re.compile(r"\A\s*x-anthropic-billing-header:.*\n*")


class ContentPart(msgspec.Struct):
    type: str
    text: str | None = None
    refusal: str | None = None


Content = str | list[ContentPart]


class CalledFunction(msgspec.Struct):
    name: str
    arguments: str | dict[str, Any] | None = None


class ToolCall(msgspec.Struct):
    function: CalledFunction
    id: str = ""


class Message(msgspec.Struct):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Content | None = None
    name: str | None = None
    tool_call_id: str | None = None
    tool_calls: list[ToolCall] | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None  # the same, as some clients name it


Messages = Annotated[list[Message], msgspec.Meta(min_length=1)]


@dataclass(frozen=True)
class Chat:
    messages: Messages
    origins: Sequence[str] = ()  # the field that each one's content came from, if they were translated
    prefill: str = ""  # the answer's start


def call_in_message(call: Call) -> dict[str, Any]:
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}


def template_messages(chat: Chat) -> list[dict[str, Any]]:
    """Messages as chat templates expect them: plain text, arguments as objects, and `system` for `developer`.

    An image or a file that the user has just sent is refused. Any other becomes a placeholder, so that a screenshot
    from a tool doesn't end an agent's conversation.
    """
    newest = max((index for index, message in enumerate(chat.messages) if message.role == "user"), default=None)
    if newest and chat.messages[newest - 1].role == "tool":
        newest = None  # this is how agents pass on a tool's image where a result can hold only text
    shown = []
    for index, message in enumerate(chat.messages):
        role = "system" if message.role == "developer" else message.role
        field = chat.origins[index] if chat.origins else f"messages[{index}].content"
        if message.content is None and role != "assistant":
            raise RequestError(f"{field}: It is required.", field)
        texts = texts_of(message.content or "", field, is_new=index == newest)
        if role == "system" and any(map(_BILLING_LINE.match, texts)):
            texts = [rest for text in texts if (rest := _BILLING_LINE.sub("", text))]
            if not texts:
                continue
        optional = {
            "name": message.name,
            "tool_call_id": message.tool_call_id,
            "tool_calls": [_call(call) for call in message.tool_calls or []],
            "reasoning_content": message.reasoning_content or message.reasoning,
        }
        shown.append({"role": role, "content": "\n".join(texts)} | {key: one for key, one in optional.items() if one})
    return shown


def texts_of(content: Content, field: str, *, is_new: bool) -> list[str]:
    if isinstance(content, str):
        return [content]
    texts = []
    for index, part in enumerate(content):
        if part.type in IMAGE_TYPES + FILE_TYPES and not is_new:
            texts.append(IMAGE_PLACEHOLDER if part.type in IMAGE_TYPES else FILE_PLACEHOLDER)
        elif part.type in TEXT_TYPES and part.text is not None:
            texts.append(part.text)
        elif part.type == "refusal":
            texts.append(part.refusal or "")
        else:
            raise RequestError(
                f"{field}[{index}]: This model reads only text, and this {part.type} part has none.",
                f"{field}[{index}]",
            )
    return texts


def _call(call: ToolCall) -> dict[str, Any]:
    arguments = call.function.arguments or {}
    if isinstance(arguments, str):
        try:
            arguments = msgspec.json.decode(arguments, type=dict[str, Any])
        except (ValueError, msgspec.DecodeError, RecursionError):  # one bad call must not end the conversation
            arguments = {"input": arguments}
    return {"id": call.id, "type": "function", "function": {"name": call.function.name, "arguments": arguments}}
