"""Chat messages, as HTTP and Engine both take them."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal

import msgspec

from tensorfold.errors import RequestError

IMAGE_TYPES = "image_url", "image", "input_image"
IMAGE_PLACEHOLDER = "[An image was here. This model reads only text.]"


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
    """Messages as chat templates expect them: plain text, and `system` for `developer`.

    An image that the user has just sent is refused. Any other becomes a placeholder, so that a screenshot from a tool
    doesn't end an agent's conversation.
    """
    newest = max((index for index, message in enumerate(messages) if message.role == "user"), default=None)
    return [
        {
            **msgspec.to_builtins(message),
            "role": "system" if message.role == "developer" else message.role,
            "content": _text(message, f"messages[{index}].content", refuses_images=index == newest),
        }
        for index, message in enumerate(messages)
    ]


def _text(message: _Message, field: str, *, refuses_images: bool) -> str:
    if message.content is None and message.role != "assistant":
        raise RequestError(f"{field}: It is required.", field)
    if not isinstance(message.content, list):
        return message.content or ""
    texts = []
    for index, part in enumerate(message.content):
        if part.type in IMAGE_TYPES and not refuses_images:
            texts.append(IMAGE_PLACEHOLDER)
        elif part.type == "text" and part.text is not None:
            texts.append(part.text)
        else:
            raise RequestError(
                f"{field}[{index}]: This model reads only text, and this {part.type} part has none.",
                f"{field}[{index}]",
            )
    return "\n".join(texts)
