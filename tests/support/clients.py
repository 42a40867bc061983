"""One conversation with tools, through each API's official client, whole or by the client's stream accumulator."""

import json
from dataclasses import dataclass, field

import anthropic
import openai
import pytest


@dataclass
class Turn:
    reasoning: str
    text: str
    calls: list  # ids, names and arguments. Arguments that aren't JSON stay text.
    ending: str
    total_tokens: int
    cached_tokens: int
    items: list  # to send back
    argument_deltas: list = field(default_factory=list)

    @property
    def called(self):
        return [(name, arguments) for _, name, arguments in self.calls]


def _parsed(arguments):
    try:
        return json.loads(arguments)
    except json.JSONDecodeError:
        return arguments


class Chat:
    called, ended, cut_off = "tool_calls", "stop", "length"

    def __init__(self, url):
        self.client = openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0)

    def ask(self, history, functions, *, streamed, **extra):
        tools = [{"type": "function", "function": function} for function in functions]
        fields, deltas = {"model": "local", "messages": history, "tools": tools, "extra_body": extra}, []
        if streamed:
            with self.client.chat.completions.stream(**fields, stream_options={"include_usage": True}) as stream:
                deltas = [one.arguments_delta for one in stream if one.type == "tool_calls.function.arguments.delta"]
                reply = stream.current_completion_snapshot
        else:
            reply = self.client.chat.completions.create(**fields)
        [choice], usage = reply.choices, reply.usage
        message = choice.message
        return Turn(
            getattr(message, "reasoning_content", ""),
            message.content or "",
            [(call.id, call.function.name, _parsed(call.function.arguments)) for call in message.tool_calls or []],
            choice.finish_reason,
            usage.total_tokens,
            usage.prompt_tokens_details.cached_tokens,
            [message.to_dict()],
            deltas,
        )

    def result(self, call_id, text):
        return {"role": "tool", "tool_call_id": call_id, "content": text}


class Responses(Chat):
    called, ended, cut_off = "completed", "completed", "incomplete"

    def ask(self, history, functions, *, streamed, **extra):
        tools = [{"type": "function", **function} for function in functions]
        fields, deltas = {"model": "local", "input": history, "tools": tools, "extra_body": extra}, []
        if streamed:
            with self.client.responses.stream(**fields) as stream:
                events = list(stream)
            deltas = [event.delta for event in events if event.type == "response.function_call_arguments.delta"]
            reply = events[-1].response
        else:
            reply = self.client.responses.create(**fields)
        calls = [item for item in reply.output if item.type == "function_call"]
        return Turn(
            "".join(part.text for item in reply.output if item.type == "reasoning" for part in item.content),
            reply.output_text,
            [(call.call_id, call.name, _parsed(call.arguments)) for call in calls],
            reply.status,
            reply.usage.total_tokens,
            reply.usage.input_tokens_details.cached_tokens,
            [item.to_dict(warnings=False) for item in reply.output],
            deltas,
        )

    def result(self, call_id, text):
        return {"type": "function_call_output", "call_id": call_id, "output": text}


class Messages:
    called, ended, cut_off = "tool_use", "end_turn", "max_tokens"

    def __init__(self, url):
        self.client = anthropic.Anthropic(base_url=url, api_key="none", max_retries=0)

    def ask(self, history, functions, *, streamed, **extra):
        tools = [
            {"name": one["name"], "description": one.get("description", ""), "input_schema": one["parameters"]}
            for one in functions
        ]
        fields = {"model": "local", "max_tokens": 1000, "messages": history, "tools": tools, "extra_body": extra}
        deltas = []
        if streamed:
            with self.client.messages.stream(**fields) as stream:
                deltas = [event.partial_json for event in stream if event.type == "input_json"]
                reply = stream.get_final_message()
        else:
            reply = self.client.messages.create(**fields)
        usage = reply.usage
        return Turn(
            "".join(block.thinking for block in reply.content if block.type == "thinking"),
            "".join(block.text for block in reply.content if block.type == "text"),
            [(block.id, block.name, block.input) for block in reply.content if block.type == "tool_use"],
            reply.stop_reason,
            usage.input_tokens + usage.cache_read_input_tokens + usage.output_tokens,
            usage.cache_read_input_tokens,
            [{"role": "assistant", "content": reply.content}],
            deltas,
        )

    def result(self, call_id, text):
        return {"role": "user", "content": [{"type": "tool_result", "tool_use_id": call_id, "content": text}]}


APIS = Chat, Responses, Messages
either_way = pytest.mark.parametrize("streamed", [False, True], ids=["whole", "streamed"])
