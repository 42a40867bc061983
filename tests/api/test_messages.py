import json

import anthropic
import pytest

from tests.support.agents import QUESTION, WEATHER, WEATHER_SCHEMA
from tests.support.checkpoints import REAL_TEXT

TOOLS = [{"name": "get_weather", "description": WEATHER["description"], "input_schema": WEATHER_SCHEMA}]
FORCED = {"type": "tool", "name": "get_weather"}
GREEDY = {"extra_body": {"temperature": 0}}
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": ""}}


def client(server, api_key="secret"):
    return anthropic.Anthropic(base_url=server.url, api_key=api_key, max_retries=0)


def whole(server, max_tokens=150, **fields):
    reply = client(server).messages.create(model="a", max_tokens=max_tokens, **fields)
    return anthropic.types.Message.model_validate(reply.to_dict())


def streamed(server, max_tokens=150, **fields):
    with client(server).messages.stream(model="a", max_tokens=max_tokens, **fields) as stream:
        return stream.get_final_message()


def prompt_tokens(reply):
    return reply.usage.input_tokens + reply.usage.cache_read_input_tokens


either_way = pytest.mark.parametrize("ask", [whole, streamed])


@either_way
def test_a_real_model_is_made_to_call_and_reads_the_result(server, ask):
    first = ask(server, messages=[QUESTION], tools=TOOLS, tool_choice=FORCED, **GREEDY)
    [call] = first.content
    assert (first.stop_reason, call.name, call.input["city"]) == ("tool_use", "get_weather", "Paris")
    result = {"type": "tool_result", "tool_use_id": call.id, "content": "It is snowing in Paris."}
    messages = [QUESTION, {"role": "assistant", "content": first.content}, {"role": "user", "content": [result]}]
    second = ask(server, 24, messages=messages, tools=TOOLS, tool_choice={"type": "none"}, **GREEDY)
    assert "snow" in second.content[0].text
    assert second.usage.cache_read_input_tokens > prompt_tokens(first) + first.usage.output_tokens - 17
    counted = client(server).messages.count_tokens(model="a", messages=messages, tools=TOOLS)
    assert counted.input_tokens == prompt_tokens(second)


@either_way
def test_a_begun_answer_is_continued_up_to_a_stop(server, ask):
    messages = [{"role": "user", "content": "Count to ten."}, {"role": "assistant", "content": "1, 2, 3,"}]
    reply = ask(server, messages=messages, stop_sequences=["never", ", 6"], **GREEDY)
    assert (reply.content[0].text, reply.stop_reason, reply.stop_sequence) == (" 4, 5", "stop_sequence", ", 6")
    assert ask(server, 2, messages=messages, **GREEDY).stop_reason == "max_tokens"
    assert ask(server, messages=messages, stop_sequences=[" 4"], **GREEDY).content[0].text == ""


def test_thinking_is_off_unless_asked_for_and_the_same_streamed_and_whole(thinker):
    fields = {"messages": [QUESTION], "tools": TOOLS, "tool_choice": FORCED, "extra_body": {"seed": 2}}
    assert [block.type for block in whole(thinker, **fields).content] == ["tool_use"]
    fields["thinking"] = {"type": "enabled", "budget_tokens": 10}
    thought, call = whole(thinker, **fields).content
    assert (thought.type, bool(thought.signature), call.type) == ("thinking", True, "tool_use")
    assert [block.to_dict() for block in streamed(thinker, **fields).content] == [thought.to_dict(), call.to_dict()]


def test_an_answer_follows_its_schema(thinker):
    shape = {"format": {"type": "json_schema", "schema": WEATHER_SCHEMA}}
    _, answer = whole(thinker, messages=[QUESTION], output_config=shape, thinking={"type": "adaptive"}).content
    assert json.loads(answer.text).keys() == {"city", "days"}


def test_what_coding_agents_send_is_served_and_a_changing_header_spares_the_cache(thinker):
    def reply(number):
        cached = {"cache_control": {"type": "ephemeral"}}
        system = [f"x-anthropic-billing-header: cc_version=2; cch={number};", REAL_TEXT[:500]]
        result = {"type": "tool_result", "tool_use_id": "a", "is_error": True, "content": [IMAGE]}
        return client(thinker).beta.messages.create(
            model="a",
            max_tokens=5,
            system=[{"type": "text", "text": text, **cached} for text in system],
            messages=[
                QUESTION,
                {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "get_weather", "input": {}}]},
                {"role": "user", "content": [result, {"type": "text", "text": "Go on", **cached}]},
                {"role": "system", "content": "A reminder"},
            ],
            tools=TOOLS,
            metadata={"user_id": "u"},
            output_config={"effort": "high"},
            context_management={"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
            betas=["context-management-2025-06-27"],
        )

    first, second = reply(1), reply(22222)
    assert second.usage.cache_read_input_tokens > 0.9 * prompt_tokens(first)


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"messages": [{"role": "user", "content": "a " * 3000}]}, r"prompt is too long: \d+ tokens > 2047 maximum"),
        ({"messages": [{"role": "user", "content": [IMAGE]}], "system": "a"}, r"messages\[0\].content\[0\]: .* image"),
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, r"tools\[0\]: .*web_search"),
        ({"tool_choice": FORCED}, "tool_choice: No tool is named get_weather"),
        ({"container": "a"}, "container: "),
    ],
)
def test_refusals_have_the_shape_and_name_the_field(server, fields, words):
    with pytest.raises(anthropic.BadRequestError, match=words) as refusal:
        streamed(server, **{"messages": [QUESTION], **fields})
    assert (refusal.value.body["type"], refusal.value.body["error"]["type"]) == ("error", "invalid_request_error")


def test_the_key_is_checked_and_the_model_is_listed(server):
    with pytest.raises(anthropic.AuthenticationError) as refusal:
        client(server, "wrong").messages.count_tokens(model="a", messages=[QUESTION])
    assert refusal.value.body["error"]["type"] == "authentication_error"
    assert [model.display_name for model in client(server).models.list()] == ["smol"]
