"""What a chat template expects and writes, found by reading it and by trying it."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, Literal, get_args

from tensorfold.errors import RequestError
from tensorfold.text import history
from tensorfold.text.history import Message
from tensorfold.text.markers import ChatText
from tensorfold.text.omissions import Omissions, omissions, sample_history
from tensorfold.text.reasoning import KNOWN_MARKERS, phase_after
from tensorfold.text.tokenizer import Tokenizer, require_unicode
from tensorfold.text.tools.format import Tool, ToolFormat
from tensorfold.text.tools.json_formats import Granite, Hermes, Llama, MistralList, MistralNamed
from tensorfold.text.tools.parser import call_length
from tensorfold.text.tools.tag_formats import Glm, QwenXml

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
EFFORTS: tuple[Effort, ...] = get_args(Effort)


class Dialect:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._template, template = tokenizer.template, tokenizer.template.source
        drops_tools = omissions(self._template, sample_history("user"), {}, with_tools=True).tools
        own_format = _tool_format(template) if re.search(r"\btools\b", template) and not drops_tools else None
        self._knows_tools, self.tool_format = own_format is not None, own_format or Hermes()
        self.reasoning = next((pair for pair in KNOWN_MARKERS if any(marker in template for marker in pair)), None)
        self.takes_effort = "reasoning_effort" in template
        self._efforts = [effort for effort in EFFORTS[1:] if re.search(f"['\"]{effort}['\"]", template)]
        self._takes_system = self._shows("system", "user")
        self._takes_later_system = self._shows("system", "user", "assistant", "system", "user")
        self._takes_users_in_a_row = self._shows("user", "user")
        self._takes_user_after_tool = self._shows("user", "call", "tool", "user")
        self._takes_turn_before_call = self._shows("user", "assistant", "call", "tool", "assistant", "user")
        self._opens_reasoning = any(map(self._opens_reasoning_with, ({}, {"enable_thinking": True, "thinking": True})))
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
        prefill: str = "",
    ) -> ChatText:
        """`prefill` is the start of the assistant's answer."""
        try:
            sent = json.dumps([messages, tools, variables, prefill], ensure_ascii=False, default=repr)
        except RecursionError:
            raise RequestError("messages: They nest too deep.", "messages") from None
        require_unicode(sent, "messages")
        offered = {tool["function"]["name"]: Tool(tool["function"]["name"], {}) for tool in tools}
        messages = [self._with_own_markers(message, offered) for message in messages]
        if not self._knows_tools:
            messages = history.with_calls_as_text(messages, self._template.trust_in_content)
            messages, tools = history.with_tools_described(messages, tools, self._template.trust_in_content), []
        elif isinstance(self.tool_format, MistralList | MistralNamed):
            messages = [history.with_short_ids(message) for message in messages]
        elif self.tool_format.separator is None:
            messages = history.with_calls_one_by_one(messages)
        messages = self._with_all_shown(self._in_order(messages), variables, with_tools=bool(tools))
        text = self._template.render(messages, variables, tools=tools, add_generation_prompt=add_generation_prompt)
        if prefill and self.reasoning and phase_after(text, self.reasoning) == "thinking":
            text += ChatText(self.reasoning.closer, marker_starts=(0,))
        last_turn = self._with_own_markers({"role": "assistant", "content": prefill}, offered)
        return text + self._template.resolve(last_turn["content"])

    def _with_own_markers(self, message: Message, tools: Mapping[str, Tool]) -> Message:
        """Some clients send an assistant's reasoning and calls back in its content, as the model wrote them."""
        if message["role"] != "assistant":
            return message
        trust, own, answer = self._template.trust_in_content, "", message["content"]
        if self.reasoning:
            opener, closer = self.reasoning
            thought, closed, rest = answer.partition(closer)
            may_lack_opener = self._opens_reasoning and "reasoning_content" not in message
            if thought.lstrip().startswith(opener):
                own, answer = thought.replace(opener, trust(opener), 1) + trust(closed), rest
            elif closed and may_lack_opener and not _mentions_markers(thought, opener):
                own, answer = thought + trust(closed), rest  # the prompt had opened it
        opener = self.tool_format.special_tokens[0]
        before, *calls = answer.split(opener)
        return {**message, "content": "".join([own, before, *(self._own_call(opener + call, tools) for call in calls)])}

    def _own_call(self, text: str, tools: Mapping[str, Tool]) -> str:
        """`text` starts with a call, or only mentions the opener."""
        form = self.tool_format
        end = call_length(form, text, tools)
        return self._template.trust_in_content(text[:end], form.special_tokens) + text[end:]

    def _with_all_shown(
        self, messages: list[Message], variables: Mapping[str, Any], *, with_tools: bool
    ) -> list[Message]:
        """Moves whatever the template would leave out of this history to a place that it shows."""
        omitted = omissions(self._template, messages, variables, with_tools=with_tools)
        for mend in (self._with_calls_shown, self._with_words_beside_calls_shown, self._with_system_shown):
            if omitted and (mended := mend(messages, omitted)) != messages:
                messages = self._in_order(mended)
                omitted = omissions(self._template, messages, variables, with_tools=with_tools)
        if omitted:
            what = f"a message with the role {messages[min(omitted.contents)]['role']}" if omitted.contents else "tools"
            raise RequestError(f"messages: The chat template would leave out {what}.", "messages")
        return messages

    def _with_calls_shown(self, messages: list[Message], omitted: Omissions) -> list[Message]:
        if omitted.calls or any(messages[index]["role"] == "tool" for index in omitted.contents):
            return history.with_calls_as_text(messages, self._template.trust_in_content)
        return messages

    def _with_words_beside_calls_shown(self, messages: list[Message], omitted: Omissions) -> list[Message]:
        return history.with_words_apart_from_calls(messages, omitted.contents, as_turn=self._takes_turn_before_call)

    def _with_system_shown(self, messages: list[Message], omitted: Omissions) -> list[Message]:
        """A template that shows it only sometimes, as Mistral Nemo's does, has it in the user's last turn."""
        return history.with_system_as_user(messages, omitted.contents, in_last_turn=self._takes_system)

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
                ordered[-1] = {**ordered[-1], "content": history.joined(ordered[-1]["content"], message["content"])}
            else:
                ordered.append(message)
        return ordered

    def _opens_reasoning_with(self, variables: Mapping[str, Any]) -> bool:
        try:
            prompt = self._template.render(sample_history("user"), variables)
        except RequestError:
            return False
        return self.reasoning is not None and phase_after(prompt, self.reasoning) == "thinking"

    def _shows(self, *roles: str) -> bool:
        omitted = omissions(self._template, sample_history(*roles), {})
        return not (omitted.refused or omitted.contents)


def _mentions_markers(before_closer: str, opener: str) -> bool:
    """An answer may be about them."""
    return opener in before_closer or before_closer.endswith((" ", "`", "'", '"'))


def _tool_format(template: str) -> ToolFormat | None:
    if "<parameter=" in template:
        return QwenXml()
    if "<arg_key>" in template:
        return Glm(on_lines="</arg_key><arg_value>" not in template)
    if "[TOOL_CALLS]" in template:
        return MistralNamed(with_ids="[CALL_ID]" in template) if "[ARGS]" in template else MistralList()
    if "<|tool_call|>" in template:
        return Granite()
    if "<tool_call>" in template:
        return Hermes()
    return Llama() if "ipython" in template else None
