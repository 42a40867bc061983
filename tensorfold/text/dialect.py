"""What a chat template expects and writes, found by reading it and by trying it."""

import hashlib
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, Literal, get_args

from tensorfold.errors import RequestError
from tensorfold.text.reasoning import KNOWN_MARKERS
from tensorfold.text.tokenizer import Tokenizer
from tensorfold.text.tools.format import ToolFormat
from tensorfold.text.tools.json_formats import Hermes, Llama, MistralList, MistralNamed
from tensorfold.text.tools.tag_formats import Glm, QwenXml

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
EFFORTS: tuple[Effort, ...] = get_args(Effort)
Message = dict[str, Any]

_TOOL_INSTRUCTIONS = """You can use these tools:
{tools}

To use one, write:
<tool_call>
{{"name": "the tool's name", "arguments": {{"a parameter": "its value"}}}}
</tool_call>
Its result will come back between <tool_response> tags."""
_PROBE = "A probe of the template."


class Dialect:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer, template = tokenizer, tokenizer.template
        own_format = _tool_format(template) if re.search(r"\btools\b", template) else None
        self._knows_tools, self.tool_format = own_format is not None, own_format or Hermes()
        self.reasoning = next((pair for pair in KNOWN_MARKERS if any(marker in template for marker in pair)), None)
        self.takes_effort = "reasoning_effort" in template
        self._efforts = [effort for effort in EFFORTS[1:] if re.search(f"['\"]{effort}['\"]", template)]
        self._takes_later_system = self._shows_second_to_last("system", "user", "assistant", "system", "user")
        self._takes_users_in_a_row = self._shows_second_to_last("user", "user")
        self._takes_user_after_tool = self._shows_second_to_last("user", "assistant", "tool", "user")
        tokenizer.keep_in_text({*self.tool_format.special_tokens, *(self.reasoning or ())})

    def nearest_effort(self, effort: Effort) -> Effort:
        """Templates raise on a level that they lack, or take it for their highest."""
        distances = {named: abs(EFFORTS.index(named) - EFFORTS.index(effort)) for named in reversed(self._efforts)}
        return min(distances, key=distances.__getitem__, default=effort)

    def render(
        self,
        messages: Sequence[Message],
        tools: Sequence[Mapping[str, Any]],
        variables: Mapping[str, Any],
        *,
        add_generation_prompt: bool = True,
    ) -> str:
        if not self._knows_tools:
            messages, tools = _with_tools_as_text(messages, tools), []
        elif isinstance(self.tool_format, MistralList | MistralNamed):
            messages = [_with_short_ids(message) for message in messages]
        elif self.tool_format.separator is None:
            messages = _with_calls_one_by_one(messages)
        return self._tokenizer.render_chat(
            self._in_order(messages), variables, tools=tools, add_generation_prompt=add_generation_prompt
        )

    def _in_order(self, messages: Sequence[Message]) -> list[Message]:
        """Agents send several system messages, and the user's after another or a result. Some templates refuse."""
        ordered: list[Message] = []
        for message in messages:
            last_role = ordered[-1]["role"] if ordered else None
            if message["role"] == "system" and last_role not in (None, "system") and not self._takes_later_system:
                message = {**message, "role": "user"}
            may_repeat = {"system": self._takes_later_system, "user": self._takes_users_in_a_row}
            joins_result = (last_role, message["role"]) == ("tool", "user") and not self._takes_user_after_tool
            if joins_result or (message["role"] == last_role and not may_repeat.get(message["role"], True)):
                ordered[-1] = {**ordered[-1], "content": f"{ordered[-1]['content']}\n\n{message['content']}"}
            else:
                ordered.append(message)
        return ordered

    def _shows_second_to_last(self, *roles: str) -> bool:
        messages: list[Message] = [{"role": role, "content": "Hello"} for role in roles]
        if "tool" in roles:
            call = {"id": "a" * 9, "type": "function", "function": {"name": "a", "arguments": {}}}
            messages[roles.index("tool") - 1]["tool_calls"] = [call]
            messages[roles.index("tool")]["tool_call_id"] = call["id"]
        messages[-2]["content"] = _PROBE
        try:
            return _PROBE in self._tokenizer.render_chat(messages, {})
        except RequestError:
            return False


def _tool_format(template: str) -> ToolFormat | None:
    if "<parameter=" in template:
        return QwenXml()
    if "<arg_key>" in template:
        return Glm(on_lines="</arg_key><arg_value>" not in template)
    if "[TOOL_CALLS]" in template:
        return MistralNamed(with_ids="[CALL_ID]" in template) if "[ARGS]" in template else MistralList()
    if "<tool_call>" in template:
        return Hermes()
    return Llama() if "ipython" in template else None


def _with_tools_as_text(messages: Sequence[Message], tools: Sequence[Mapping[str, Any]]) -> list[Message]:
    """For a template that has no tools: the system message describes them, and calls take Hermes's form."""
    plain: list[Message] = []
    for before, message in zip([{}, *messages], messages, strict=False):
        if message["role"] == "tool":
            result = f"<tool_response>\n{message['content']}\n</tool_response>"
            earlier = [plain.pop()["content"]] if before.get("role") == "tool" else []
            plain.append({"role": "user", "content": "\n".join([*earlier, result])})
        else:
            calls = [f"<tool_call>\n{_json(call['function'])}\n</tool_call>" for call in message.get("tool_calls", [])]
            rest = {key: value for key, value in message.items() if key != "tool_calls"}
            plain.append({**rest, "content": "\n".join(filter(None, [message["content"], *calls]))})
    if tools:
        instructions = _TOOL_INSTRUCTIONS.format(tools="\n".join(_json(tool["function"]) for tool in tools))
        earlier = [plain.pop(0)["content"]] if plain and plain[0]["role"] == "system" else []
        plain.insert(0, {"role": "system", "content": "\n\n".join([*earlier, instructions])})
    return plain


def _with_calls_one_by_one(messages: Sequence[Message]) -> list[Message]:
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


def _with_short_ids(message: Message) -> Message:
    """Mistral's templates take only ids of nine letters and digits."""

    def short(call_id: str) -> str:
        return call_id if re.fullmatch("[a-zA-Z0-9]{9}", call_id) else hashlib.sha256(call_id.encode()).hexdigest()[:9]

    if message["role"] == "tool":
        return {**message, "tool_call_id": short(message.get("tool_call_id", ""))}
    if "tool_calls" in message:
        return {**message, "tool_calls": [{**call, "id": short(call["id"])} for call in message["tool_calls"]]}
    return message


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
