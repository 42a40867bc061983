"""Other shapes for a history, for templates that would refuse it or leave part of it out."""

import hashlib
import json
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

Message = dict[str, Any]
Trust = Callable[[str], str]  # makes the markers in a text count

_TOOL_INSTRUCTIONS = """You can use these tools:
{tools}

To use one, write:
<tool_call>
{{"name": "the tool's name", "arguments": {{"a parameter": "its value"}}}}
</tool_call>
Its result will come back between <tool_response> tags."""


def joined(*texts: str) -> str:
    return "\n\n".join(texts)


def with_tools_described(
    messages: Sequence[Message], tools: Sequence[Mapping[str, Any]], trust: Trust
) -> list[Message]:
    """In the system message, for a template that has no place for them."""
    if not tools:
        return list(messages)
    instructions = trust(_TOOL_INSTRUCTIONS).format(tools="\n".join(_json(tool["function"]) for tool in tools))
    earlier = [message["content"] for message in messages[:1] if message["role"] == "system"]
    return [{"role": "system", "content": joined(*earlier, instructions)}, *messages[len(earlier) :]]


def with_calls_as_text(messages: Sequence[Message], trust: Trust) -> list[Message]:
    """Calls take Hermes's form, and their results are the user's."""
    call_form, result_form = trust("<tool_call>\n{}\n</tool_call>"), trust("<tool_response>\n{}\n</tool_response>")
    plain: list[Message] = []
    for before, message in zip([{}, *messages], messages, strict=False):
        if message["role"] == "tool":
            earlier = [plain.pop()["content"]] if before.get("role") == "tool" else []
            plain.append({"role": "user", "content": "\n".join([*earlier, result_form.format(message["content"])])})
        else:
            calls = [call_form.format(_json(call["function"])) for call in message.get("tool_calls", [])]
            rest = {key: value for key, value in message.items() if key != "tool_calls"}
            plain.append({**rest, "content": "\n".join(filter(None, [message["content"], *calls]))})
    return plain


def with_calls_one_by_one(messages: Sequence[Message]) -> list[Message]:
    """Each of a turn's calls goes just before its result, for a history that another model wrote."""
    apart: list[Message] = []
    later_calls: list[Any] = []
    for message in messages:
        if message["role"] != "tool":
            calls = message.get("tool_calls", [])
            message, later_calls = {**message, "tool_calls": calls[:1]} if calls else message, calls[1:]
        elif later_calls and apart[-1]["role"] == "tool":
            apart.append({"role": "assistant", "content": "", "tool_calls": [later_calls.pop(0)]})
        apart.append(message)
    return apart


def with_short_ids(message: Message) -> Message:
    """Mistral's templates take only ids of nine letters and digits."""

    def short(call_id: str) -> str:
        return call_id if re.fullmatch("[a-zA-Z0-9]{9}", call_id) else hashlib.sha256(call_id.encode()).hexdigest()[:9]

    if message["role"] == "tool":
        return {**message, "tool_call_id": short(message.get("tool_call_id", ""))}
    if "tool_calls" in message:
        return {**message, "tool_calls": [{**call, "id": short(call["id"])} for call in message["tool_calls"]]}
    return message


def with_words_apart_from_calls(messages: Sequence[Message], moved: Collection[int], *, as_turn: bool) -> list[Message]:
    """What the assistant said beside its calls becomes a turn before them, or else is quoted in the next message."""
    apart: list[Message] = []
    quoted: list[str] = []
    for index, message in enumerate(messages):
        if quoted:
            message, quoted = {**message, "content": joined(*quoted, message["content"])}, []
        if index in moved and message.get("tool_calls") and (as_turn or index + 1 < len(messages)):
            if as_turn:
                apart.append({"role": "assistant", "content": message["content"]})
            else:
                quoted = [f"[With this call, the assistant wrote: {message['content']}]"]
            message = {**message, "content": ""}
        apart.append(message)
    return apart


def with_system_as_user(messages: Sequence[Message], moved: Collection[int], *, in_last_turn: bool) -> list[Message]:
    """Opening system messages go at the start of the user's first or last message. Later ones stay in their places."""
    first_turn = next((index for index, message in enumerate(messages) if message["role"] != "system"), 0)
    users = [index for index, message in enumerate(messages) if message["role"] == "user"]
    opening = [index for index in range(first_turn) if index in moved and users]
    shown = {
        index: {**message, "role": "user"} if index in moved and message["role"] == "system" else message
        for index, message in enumerate(messages)
    }
    if opening:
        user = users[-1 if in_last_turn else 0]
        shown[user] = {**shown[user], "content": joined(*(shown[index]["content"] for index in (*opening, user)))}
        for index in opening:
            del shown[index]
    return list(shown.values())


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
