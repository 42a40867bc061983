"""A field that would change the reply is served or refused by name."""

import functools
import json

import pytest

from tensorfold import Engine, RequestError

CHAT, COMPLETIONS, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages"
COUNT, TOKENIZE, DETOKENIZE = "/v1/messages/count_tokens", "/tokenize", "/detokenize"
HELLO = {"role": "user", "content": "Hi"}
GENERATING = {
    CHAT: {"messages": [HELLO], "max_tokens": 8, "seed": 1},
    COMPLETIONS: {"prompt": "Hi", "max_tokens": 8, "seed": 1},
    RESPONSES: {"input": [HELLO], "max_output_tokens": 8, "seed": 1},
    MESSAGES: {"messages": [HELLO], "max_tokens": 8, "seed": 1},
}
SOUND = GENERATING | {COUNT: {"messages": [HELLO]}, TOKENIZE: {"messages": [HELLO]}, DETOKENIZE: {"tokens": [1]}}
REFUSED_EVERYWHERE = {
    "truncate_prompt_tokens": 4,
    "stop_regex": "a",
    "lora_path": "a",
    "mirostat": 2,
    "typical_p": 0.5,
    "top_n_sigma": 1,
    "best_of": 2,
    "guided_json": {},
    "web_search_options": {},
    "temprature": 0,
    "tempreture": 0,
    "topP": 0.5,
    "top-k": 2,
    "maxTokens": 1,
    "max_token": 1,
    "repitition_penality": 2,
    "stops": ["a"],
    "sede": 1,
    "badWords": ["a"],
}
PASSED_EVERYWHERE = {
    **{"bad_words": [], "min_tokens": 0, "skip_special_tokens": True, "mirostat": 0, "mirostat_tau": 5, "n": 1},
    **{"top_n_sigma": -1, "repeat_last_n": 64, "repeat_penalty": 1, "n_predict": -1, "priority": 0, "best_of": 1},
    **{"metadata": {"temprature": 1}, "cache_control": {"type": "ephemeral"}, "user": "a", "speed": "fast"},
    **{"promptCacheKey": "a", "client_metadata": {}, "mode": "a", "step": 1, "topP": None, "verbosity": "medium"},
    "structured_outputs": {"grammar": None, "disable_any_whitespace": False},
}


def post(server, route, fields):
    return server.http.post(route, json=SOUND[route] | fields)


def outcome(server, route, **fields):
    response = post(server, route, fields)
    assert response.status_code == 200, response.text
    return response.json()["tensorfold"]["token_sha256"]


def assert_refused(server, route, fields, named):
    response = post(server, route, fields)
    assert response.status_code == 400, fields
    error = response.json()["error"]
    assert (error["message"].partition(":")[0], error.get("param", named)) == (named, named)


@pytest.mark.parametrize("route", GENERATING)
def test_other_servers_fields_and_near_misses_are_refused_by_name(thinker, route):
    for name, value in REFUSED_EVERYWHERE.items():
        assert_refused(thinker, route, {name: value}, name)
    assert "Did you mean temperature?" in post(thinker, route, {"temprature": 0}).text


@pytest.mark.parametrize("route", GENERATING)
def test_neutral_values_and_fields_that_change_nothing_pass(thinker, route):
    unknown = {f"extra_{number}": number for number in range(20_000)}
    assert outcome(thinker, route, **PASSED_EVERYWHERE, **unknown) == outcome(thinker, route)


@pytest.mark.parametrize(
    ("route", "fields", "named"),
    [
        (CHAT, {"structured_outputs": {"structural_tag": "a"}}, "structured_outputs.structural_tag"),
        (CHAT, {"stream_options": {"includeUsage": True}}, "stream_options.includeUsage"),
        (CHAT, {"response_format": {"type": "json_object", "schema": {}}}, "response_format.schema"),
        (CHAT, {"messages": [HELLO | {"images": ["a"]}]}, "messages[0].images"),
        (CHAT, {"messages": [HELLO, {"role": "system", "content": "", "tools": [{}]}]}, "messages[1].tools"),
        (CHAT, {"messages": [HELLO, {"role": "assistant", "toolCalls": [{}]}]}, "messages[1].toolCalls"),
        (CHAT, {"tools": [{"function": {"name": "a", "paramters": {}}}]}, "tools[0].function.paramters"),
        (CHAT, {"tools": [{"function": {"name": "a", "input_schema": {}}}]}, "tools[0].function.input_schema"),
        (CHAT, {"enable_thinking": True, "thinking": {"type": "disabled"}}, "thinking.type"),
        (CHAT, {"system": "a"}, "system"),
        (CHAT, {"echo": True}, "echo"),
        (CHAT, {"add_special_tokens": True}, "add_special_tokens"),
        (CHAT, {"repeat_penalty": 1.1, "repeat_last_n": 64}, "repeat_last_n"),
        (CHAT, {"repeat_penalty": 0}, "repeat_penalty"),
        (CHAT, {"stop": ["a"], "stop_sequences": ["b"]}, "stop_sequences"),
        (COMPLETIONS, {"add_special_tokens": False}, "add_special_tokens"),
        (COMPLETIONS, {"messages": [HELLO]}, "messages"),
        (COMPLETIONS, {"thinking_token_budget": 1}, "thinking_token_budget"),
        (COMPLETIONS, {"chat_template_kwargs": {"a": 1}}, "chat_template_kwargs"),
        (RESPONSES, {"n": 2}, "n"),
        (RESPONSES, {"response_format": {"type": "json_object"}}, "response_format"),
        (RESPONSES, {"reasoning": {"efort": "low"}}, "reasoning.efort"),
        (RESPONSES, {"reasoning": {"mode": "pro"}}, "reasoning.mode"),
        (RESPONSES, {"text": {"fromat": {}}}, "text.fromat"),
        (RESPONSES, {"prompt_cache_options": {"prewarm": True}}, "prompt_cache_options.prewarm"),
        (RESPONSES, {"input": [{"role": "assistant", "tool_calls": [{}]}, HELLO]}, "input[0].tool_calls"),
        (MESSAGES, {"logprobs": True}, "logprobs"),
        (MESSAGES, {"thinking": {"type": "enabled", "budgetTokens": 1}}, "thinking.budgetTokens"),
        (MESSAGES, {"output_config": {"task_budget": {"total": 1}}}, "output_config.task_budget"),
        (MESSAGES, {"thread": {"type": "continue"}}, "thread"),
        (COUNT, {"sytem": "a"}, "sytem"),
        (TOKENIZE, {"chat_template": "a"}, "chat_template"),
        (TOKENIZE, {"add_special_tokens": True}, "add_special_tokens"),
        (DETOKENIZE, {"skipSpecialTokens": True}, "skipSpecialTokens"),
    ],
)
def test_nested_fields_and_those_of_another_route_are_refused_by_name(thinker, route, fields, named):
    assert_refused(thinker, route, fields, named)


def test_counting_tokens_takes_a_body_that_was_meant_for_generating(thinker):
    for route in (COUNT, TOKENIZE):
        fields = {"max_tokens": 1, "stream": True, "stop_sequences": ["a"], "bad_words": ["a"]}
        assert post(thinker, route, fields).json() == post(thinker, route, {}).json()


@pytest.mark.parametrize("route", GENERATING)
def test_another_name_for_a_field_is_served(thinker, route):
    answer = functools.partial(outcome, thinker, route, enable_thinking=False)  # since stops skip the reasoning
    for first, *others in [
        [{name: 3} for name in ("max_tokens", "max_completion_tokens", "max_output_tokens", "n_predict")],
        [{"stop": list("etaoin")}, {"stop_sequences": list("etaoin")}],
        [{"repetition_penalty": 0.01}, {"repeat_penalty": 0.01}],
    ]:
        expected = answer(**first)
        assert expected != answer()
        assert [answer(**fields) for fields in others] == [expected] * len(others)


@pytest.mark.parametrize("route", [CHAT, RESPONSES, MESSAGES])
def test_each_apis_words_for_reasoning_are_served_on_the_others(thinker, route):
    on, off = outcome(thinker, route, enable_thinking=True), outcome(thinker, route, enable_thinking=False)
    brief = outcome(thinker, route, enable_thinking=True, thinking_budget=2)
    assert len({on, off, brief}) == 3
    for fields, expected in [
        ({"thinking": {"type": "disabled"}}, off),
        ({"reasoning": {"enabled": False}}, off),
        ({"reasoning": {"effort": "none"}}, off),
        ({"reasoning_effort": "high"}, on),
        ({"thinking": {"type": "enabled", "budget_tokens": 2}}, brief),
        ({"enable_thinking": True, "thinking_token_budget": 2}, brief),
    ]:
        assert outcome(thinker, route, **fields) == expected, fields


def test_fields_that_shape_the_prompt_reach_it(thinker):
    def told(text):
        return [{"role": "system", "content": text}, HELLO]

    def count(**fields):
        return post(thinker, COUNT, fields).json()["input_tokens"]

    brief = outcome(thinker, CHAT, messages=told("Keep your answers brief."))
    assert brief == outcome(thinker, CHAT, verbosity="low") == outcome(thinker, RESPONSES, text={"verbosity": "low"})
    assert brief != outcome(thinker, CHAT)
    passing = {"role": "system", "content": "Now", "clear_at": "next_user_message"}
    assert count(messages=[HELLO, passing]) > count()
    assert count(messages=[HELLO, passing, HELLO]) == count(messages=[HELLO, HELLO])
    assert count(tools=[{"name": "a", "input_examples": [{"b": 1}]}]) > count(tools=[{"name": "a"}])
    tools = [{"type": "function", "name": "a"}]
    added = [{"type": "additional_tools", "role": "developer", "tools": tools}, HELLO]
    assert outcome(thinker, RESPONSES, input=added) == outcome(thinker, RESPONSES, tools=tools)


def test_usage_in_every_chunk(thinker):
    fields = {"stream": True, "stream_options": {"include_usage": True, "continuous_usage_stats": True}}
    events = post(thinker, COMPLETIONS, fields | {"ignore_eos": True, "draft": False}).text.split("data: ")[1:-1]
    counts = [json.loads(event)["usage"]["completion_tokens"] for event in events]
    assert (counts[0] < 8, counts, counts[-2:]) == (True, sorted(counts), [8, 8])


def test_too_many_unknown_names_are_refused(thinker):
    response = post(thinker, CHAT, dict.fromkeys(map(str, range(100_001)), 1))
    assert (response.status_code, "100,000" in response.text) == (400, True)


def test_engine(tiny_model):
    with Engine(tiny_model, threads=1) as engine:
        plain = engine.generate([HELLO], max_tokens=2, seed=1)
        assert engine.generate([HELLO], max_new_tokens=2, seed=1, bad_words=[], metadata={}) == plain
        for prompt, fields, named in [
            *(([HELLO], {name: value}, name) for name, value in REFUSED_EVERYWHERE.items()),
            ([HELLO | {"images": ["a"]}], {}, "messages[0].images"),
            ("Hi", {"thinking_budget": 1}, "thinking_budget"),
        ]:
            with pytest.raises(RequestError) as refusal:
                engine.stream(prompt, **fields)
            assert refusal.value.field == named
