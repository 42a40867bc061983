"""Tools and reasoning in chat completions."""

import itertools
import json
import operator

import jsonschema
import pytest

from tests.support.agents import CHAT_TOOLS, FORCE_WEATHER, QUESTION, WEATHER_SCHEMA
from tests.support.checkpoints import REAL_TEXT
from tests.support.clients import APIS, Messages


def whole(server, **fields):
    return server.openai.chat.completions.create(model="any", **fields)


def streamed(server, **fields):
    with server.openai.chat.completions.stream(model="any", stream_options={"include_usage": True}, **fields) as stream:
        stream.until_done()
        return stream.current_completion_snapshot


def said(reply):
    [choice] = reply.choices
    calls = [(call.id, call.function.name, call.function.arguments) for call in choice.message.tool_calls or []]
    calls = [call for call in calls if not call[2].endswith('"unfinished_call": true')]  # only a stream has those
    return getattr(choice.message, "reasoning_content", ""), choice.message.content or "", calls, choice.finish_reason


@pytest.mark.parametrize("ask", [whole, streamed])
def test_a_real_model_is_made_to_call_and_reads_the_result(server, ask):
    first = ask(server, messages=[QUESTION], tools=CHAT_TOOLS, tool_choice=FORCE_WEATHER, temperature=0)
    _, text, [(call_id, name, arguments)], finish_reason = said(first)
    assert (text, name, json.loads(arguments)["city"], finish_reason) == ("", "get_weather", "Paris", "tool_calls")
    jsonschema.validate(json.loads(arguments), WEATHER_SCHEMA)

    result = {"role": "tool", "tool_call_id": call_id, "content": "It is snowing in Paris."}
    messages = [QUESTION, first.choices[0].message.to_dict(), result]
    second = ask(server, messages=messages, tools=CHAT_TOOLS, tool_choice="none", temperature=0, max_tokens=24)
    assert "snow" in said(second)[1]
    assert second.usage.prompt_tokens_details.cached_tokens > first.usage.total_tokens - 17


def test_reasoning_and_parallel_calls_are_the_same_streamed_and_whole(thinker):
    counts = set()
    for seed in range(8):
        fields = {"messages": [QUESTION], "tools": CHAT_TOOLS, "tool_choice": "required", "seed": seed}
        reasoning, _, calls, _ = expected = said(whole(thinker, **fields, max_tokens=400))
        assert said(streamed(thinker, **fields, max_tokens=400)) == expected
        assert reasoning
        assert len({call_id for call_id, _, _ in calls}) == len(calls)
        assert said(whole(thinker, **fields, parallel_tool_calls=False))[2:] == (calls[:1], "tool_calls")
        counts.add(len(calls))
    assert max(counts) > 1


@pytest.mark.parametrize("api", APIS)
def test_a_call_is_forced_though_its_schema_is_a_combination_with_a_pattern_that_looks_ahead(thinker, api):
    def schema(**pattern):
        name = {"type": "string", "minLength": 1, "maxLength": 3, **pattern}
        branches = [{"op": {"const": "list"}}, {"op": {"const": "stop"}, "name": name}]
        return {"oneOf": [{"type": "object", "properties": one, "required": list(one)} for one in branches]}

    functions, client = [{"name": "job", "parameters": schema(pattern="^(?!-)[a-z]+$")}], api(thinker.url)
    fields = {"tool_choice": {"type": "any"} if api is Messages else "required", "enable_thinking": False, "seed": 0}
    for op, streamed in (("list", False), ("stop", True)):
        [initial] = thinker.http.post("/tokenize", json={"prompt": op[0]}).json()["tokens"]
        turn = client.ask([QUESTION], functions, streamed=streamed, logit_bias={initial: 100}, **fields)
        _, arguments = turn.called[0]
        jsonschema.validate(arguments, schema())
        assert arguments["op"] == op


def test_a_budget_closes_the_reasoning_and_thinking_can_be_turned_off(thinker):
    def reply(**fields):
        return whole(thinker, messages=[QUESTION], seed=1, max_tokens=60, extra_body={"ignore_eos": True, **fields})

    closer = len(thinker.http.post("/tokenize", json={"prompt": "</think>"}).json()["tokens"])
    short, default, endless = reply(thinking_budget=5), reply(), reply(thinking_budget=1000)
    counts = [one.usage.completion_tokens_details.reasoning_tokens for one in (short, default, endless)]
    assert counts == [5 + closer, 24 + closer, 60]
    assert [bool(said(one)[1]) for one in (short, default, endless)] == [True, True, False]
    for off in (
        {"enable_thinking": False},
        {"reasoning_effort": "none"},
        {"chat_template_kwargs": {"enable_thinking": False}},
    ):
        assert [bool(part) for part in said(reply(**off))[:2]] == [False, True]


@pytest.mark.parametrize("returns_reasoning", [True, False])
@pytest.mark.parametrize("model", ["server", "thinker"])
def test_tool_turns_take_their_shared_prefix_from_the_cache(request, model, returns_reasoning):
    server, shares = request.getfixturevalue(model), []
    messages, earlier = [{"role": "system", "content": f"{returns_reasoning} {REAL_TEXT[:100]}"}, QUESTION], []
    for turn in range(8 if model == "thinker" else 4):
        if turn in (3, 7):  # so that the template drops the reasoning since the last question
            messages.append({"role": "user", "content": f"And then? {REAL_TEXT[200:300]}"})
        prompt = server.http.post("/tokenize", json={"messages": messages, "tools": CHAT_TOOLS}).json()["tokens"]
        reply = whole(server, messages=messages, tools=CHAT_TOOLS, tool_choice=FORCE_WEATHER, seed=turn)
        if shared := len(list(itertools.takewhile(bool, map(operator.eq, prompt, earlier)))):
            shares.append(reply.usage.prompt_tokens_details.cached_tokens / shared)
        message, earlier = reply.choices[0].message.to_dict(), prompt
        if not returns_reasoning:
            message.pop("reasoning_content", None)
        messages += [message, {"role": "tool", "tool_call_id": message["tool_calls"][0]["id"], "content": "Rain"}]
    assert min(shares) >= 0.9, shares


def test_a_malformed_call_in_the_history_does_not_end_the_conversation(thinker):
    call = {"id": "a", "type": "function", "function": {"name": "get_time", "arguments": '{"cut": '}}
    messages = [QUESTION, {"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": "Bad JSON"}]
    tokens = thinker.http.post("/tokenize", json={"messages": messages}).json()["tokens"]
    assert '{"cut": ' in thinker.http.post("/detokenize", json={"tokens": tokens}).json()["prompt"]
