"""Chat messages, as every route and Engine take them."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import msgspec

from tensorfold.engine.attachments import FileReader
from tensorfold.engine.options import Options
from tensorfold.errors import RequestError
from tensorfold.text.pieces import Call

IMAGE_TYPES = "image_url", "image", "input_image"
TEXT_TYPES = "text", "input_text", "output_text"
IMAGE_PLACEHOLDER = "[An image was here. This model reads only text.]"
_VERBOSITY_LINES = {"low": "Keep your answers brief.", "high": "Give thorough, detailed answers."}
# Claude Code's. It changes with every request, so no prompt would start as the last did.
_BILLING_LINE = re.compile(r"\A\s*x-anthropic-billing-header:.*\n*")


class File(msgspec.Struct):
    file_data: str | None = None
    filename: str | None = None


class ContentPart(msgspec.Struct):
    type: str
    text: str | None = None
    refusal: str | None = None
    file: File | None = None
    file_data: str | None = None  # Responses has these two in the part itself
    filename: str | None = None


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
    refusal: str | None = None


Messages = Annotated[list[Message], msgspec.Meta(min_length=1)]


@dataclass(frozen=True)
class Chat:
    messages: Messages
    origins: Sequence[str] = ()  # the field that each one's content came from, if they were translated
    prefill: str = ""  # the answer's start


def call_in_message(call: Call) -> dict[str, Any]:
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}


def template_messages(chat: Chat, options: Options | None = None) -> list[dict[str, Any]]:
    """Messages as chat templates expect them: plain text, arguments as objects, and `system` for `developer`."""
    options = options or Options()
    shown: list[dict[str, Any]] = []
    for message, texts in zip(chat.messages, _texts_of_each(chat, options), strict=True):
        role = "system" if message.role == "developer" else message.role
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
    if line := _VERBOSITY_LINES.get(options.verbosity or ""):
        if shown and shown[0]["role"] == "system":
            shown[0]["content"] += f"\n\n{line}"
        else:
            shown.insert(0, {"role": "system", "content": line})
    return shown


def file_text(name: str | None, text: str) -> str:
    """As the console writes it too."""
    return f"<file name={json.dumps(name, ensure_ascii=False)}>\n{text}\n</file>" if name else text


def _texts_of_each(chat: Chat, options: Options) -> list[list[str]]:
    """What can't be read is refused if the user has just sent it. Elsewhere it becomes a line that says so, since
    neither an old turn nor a screenshot from a tool may end a conversation.
    """
    roles, files = [message.role for message in chat.messages], FileReader(options)
    # A last message from the assistant is no answer yet.
    answered = max((index for index, role in enumerate(roles[:-1]) if role == "assistant"), default=-1)
    found = []
    for index, message in reversed(list(enumerate(chat.messages))):
        field = chat.origins[index] if chat.origins else f"messages[{index}].content"
        if message.content is None and message.role != "assistant":
            raise RequestError(f"{field}: It is required.", field)
        # Where a tool's result can hold only text, agents pass its image on in the next message.
        is_new = index > answered and "tool" not in roles[max(0, index - 1) : index + 1]
        content = message.content or message.refusal or ""
        parts = [ContentPart("text", content)] if isinstance(content, str) else content
        newest_first = reversed(list(enumerate(parts)))
        found.append([_text_of(part, f"{field}[{at}]", files, is_new=is_new) for at, part in newest_first][::-1])
    return found[::-1]


def _text_of(part: ContentPart, field: str, files: FileReader, *, is_new: bool) -> str:
    if part.type in TEXT_TYPES:
        if part.text is None:
            raise RequestError(f"{field}.text: It is required.", f"{field}.text")
        return part.text
    if part.type == "refusal":
        return part.refusal or ""
    if part.type in ("file", "input_file"):
        file = part.file or part
        reading = files.read(file.file_data, is_new=is_new)
        problem = reading.problem
        text = reading.text if reading.text or not problem else f"[This file could not be read. {problem}]"
        text = file_text(file.filename, text)
    else:
        problem = f"This model reads only text, and this {part.type} part has none."
        text = IMAGE_PLACEHOLDER if part.type in IMAGE_TYPES else f"[{problem}]"
    if is_new and problem:
        raise RequestError(f"{field}: {problem} Take it out of the conversation, or send its text.", field)
    return text


def _call(call: ToolCall) -> dict[str, Any]:
    arguments = call.function.arguments or {}
    if isinstance(arguments, str):
        try:
            arguments = msgspec.json.decode(arguments, type=dict[str, Any])
        except (ValueError, msgspec.DecodeError, RecursionError):  # one bad call must not end the conversation
            arguments = {"input": arguments}
    return {"id": call.id, "type": "function", "function": {"name": call.function.name, "arguments": arguments}}
