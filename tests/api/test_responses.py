import json

import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from tests.support.agents import QUESTION, WEATHER

TOOLS = [{"type": "function", "strict": False, **WEATHER}]
FORCED = {"type": "function", "name": "get_weather"}
EVENT = pydantic.TypeAdapter(ResponseStreamEvent)


def whole(server, **fields):
    return Response.model_validate(
        server.openai.responses.with_raw_response.create(model="a", **fields).http_response.json()
    )


def streamed(server, **fields):
    """Also holds each event to the client's types, and the deltas to the last event."""
    events = [
        EVENT.validate_python(event.to_dict())
        for event in server.openai.responses.create(model="a", stream=True, **fields)
    ]
    response = events[-1].response
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert [event.item for event in events if event.type == "response.output_item.done"] == response.output
    for item, content in zip(response.output, contents(response), strict=True):
        assert "".join(event.delta for event in events if "delta" in event.type and event.item_id == item.id) == content
    return response


def contents(response):
    items = [item.to_dict() for item in response.output]
    return [
        item["content"][0]["text"] if "content" in item else item.get("arguments", item.get("input")) for item in items
    ]


either_way = pytest.mark.parametrize("ask", [whole, streamed])


@either_way
def test_a_real_model_is_made_to_call_and_reads_the_result(server, ask):
    first = ask(server, input=[QUESTION], tools=TOOLS, tool_choice=FORCED, temperature=0)
    [call] = first.output
    assert (first.status, call.name, json.loads(call.arguments)["city"]) == ("completed", "get_weather", "Paris")
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "It is snowing in Paris."}
    second = ask(
        server, input=[QUESTION, call, result], tools=TOOLS, tool_choice="none", temperature=0, max_output_tokens=24
    )
    assert "snow" in second.output_text
    assert second.usage.input_tokens_details.cached_tokens > first.usage.total_tokens - 17


def test_it_is_the_reply_that_chat_completions_give(server):
    fields = {"model": "a", "temperature": 0.8, "extra_body": {"seed": 3}}
    with server.openai.responses.stream(
        input="Count to 50", instructions="Be brief", max_output_tokens=8, **fields
    ) as stream:
        *_, last = stream
    messages = [{"role": "system", "content": "Be brief"}, {"role": "user", "content": "Count to 50"}]
    chat = server.openai.chat.completions.create(messages=messages, max_tokens=8, **fields)
    assert (last.type, last.response.incomplete_details.reason) == ("response.incomplete", "max_output_tokens")
    assert last.response.tensorfold["token_sha256"] == chat.tensorfold["token_sha256"]
    assert last.response.output_text == chat.choices[0].message.content


def test_the_client_parses_a_typed_answer(server):
    class Verdict(pydantic.BaseModel):
        is_raining: bool

    with server.openai.responses.stream(model="a", input="Is it raining?", text_format=Verdict) as stream:
        assert isinstance(stream.get_final_response().output_parsed, Verdict)


@either_way
def test_reasoning_comes_back_as_text_or_sealed_to_the_same_prompt(thinker, ask):
    fields = {
        "tools": TOOLS,
        "tool_choice": FORCED,
        "include": ["reasoning.encrypted_content"],
        "extra_body": {"seed": 1},
    }
    thought, call = (first := ask(thinker, input=[QUESTION], **fields)).output
    assert (thought.type, call.type) == ("reasoning", "function_call")
    assert first.usage.output_tokens_details.reasoning_tokens > 24

    def next_hash(*reasoning):
        items = [
            QUESTION,
            *reasoning,
            call,
            {"type": "function_call_output", "call_id": call.call_id, "output": "Rain"},
        ]
        reply = ask(thinker, input=items, **fields)
        return reply.usage.input_tokens, reply.tensorfold["token_sha256"]

    sealed, plain = (thought.model_dump(exclude={left_out}) for left_out in ("content", "encrypted_content"))
    assert next_hash(sealed) == next_hash(plain) != next_hash()


@either_way
def test_what_coding_agents_send_is_served(server, ask):
    patch = {"type": "custom", "name": "note", "format": {"type": "grammar", "syntax": "regex", "definition": ".*"}}
    fields = {
        "instructions": "You are an agent.",
        "tools": [patch, {"type": "namespace", "name": "sky", "description": "", "tools": TOOLS}],
        "input": [
            {"type": "message", "role": "developer", "content": [{"type": "input_text", "text": "No network."}]},
            {"type": "message", "role": "user", "content": [{"type": "input_text", "text": "Note hi"}]},
            {"type": "reasoning", "summary": [], "encrypted_content": "from another server"},
            {"type": "custom_tool_call", "call_id": "a", "name": "note", "input": "hi"},
            {"type": "custom_tool_call_output", "call_id": "a", "output": [{"type": "input_image", "image_url": "x"}]},
            {"role": "user", "content": "Note hi again"},
        ],
        **{"store": False, "prompt_cache_key": "k", "reasoning": {"effort": "medium", "summary": "auto"}},
        **{"text": {"verbosity": "low"}, "temperature": 0, "max_output_tokens": 60, "parallel_tool_calls": False},
    }
    [call] = ask(server, tool_choice={"type": "custom", "name": "note"}, **fields).output
    assert (call.type, call.name, call.input.startswith("{")) == ("custom_tool_call", "note", False)
    [call] = ask(server, tool_choice=FORCED | {"namespace": "sky"}, **fields).output
    assert (call.type, call.namespace, call.name) == ("function_call", "sky", "get_weather")
