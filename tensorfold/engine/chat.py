"""Chat messages, as HTTP and Engine both take them."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal

import msgspec

from tensorfold.errors import RequestError


class _ContentPart(msgspec.Struct):
    type: str
    text: str | None = None


class _Message(msgspec.Struct, omit_defaults=True):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[_ContentPart] | None = None
    name: str | None = None
    tool_call_id: str | None = None
    tool_calls: list[dict[str, Any]] | None = None


Messages = Annotated[list[_Message], msgspec.Meta(min_length=1)]


@dataclass(frozen=True)
class Chat:
    messages: Messages


def template_messages(messages: Messages) -> list[dict[str, Any]]:
    """Messages as chat templates expect them: plain text, and `system` for `developer`."""
    return [
        {
            **msgspec.to_builtins(message),
            "role": "system" if message.role == "developer" else message.role,
            "content": _text(message, f"messages[{index}].content"),
        }
        for index, message in enumerate(messages)
    ]


def _text(message: _Message, field: str) -> str:
    if message.content is None and message.role != "assistant":
        raise RequestError(f"{field}: It is required.", field)
    if not isinstance(message.content, list):
        return message.content or ""
    for index, part in enumerate(message.content):
        if part.type != "text" or part.text is None:
            raise RequestError(
                f"{field}[{index}]: This model reads only text, and this {part.type} part has none.",
                f"{field}[{index}]",
            )
    return "\n".join(part.text or "" for part in message.content)
