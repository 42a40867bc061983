import json
import socket

import httpx
import pytest

from tests.support.server import wait_for

CHAT, COMPLETIONS, RESPONSES = "/v1/chat/completions", "/v1/completions", "/v1/responses"
SOUND = {
    CHAT: {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1},
    COMPLETIONS: {"prompt": "Hi", "max_tokens": 1},
}
ENDLESS = {"prompt": "Once upon a time", "max_tokens": 2000, "ignore_eos": True}
CHAIN = {str(link): {"allOf": [{"$ref": f"#/$defs/{link + 1}"}, {"type": "object"}]} for link in range(20000)}
POISON = [
    (CHAT, {"messages": []}, "messages"),
    (CHAT, {"messages": [{"content": "Hi"}]}, "messages[0].role"),
    (CHAT, {"messages": [{"role": "wizard", "content": "Hi"}]}, "messages[0].role"),
    (CHAT, {"messages": [{"role": "user"}]}, "messages[0].content"),
    (CHAT, {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "messages[0].content[0]"),
    (CHAT, {"max_tokens": 0}, "max_tokens"),
    (CHAT, {"max_completion_tokens": -2}, "max_completion_tokens"),
    (CHAT, {"temperature": -0.1}, "temperature"),
    (CHAT, {"temperature": "hot"}, "temperature"),
    (CHAT, {"top_p": 1.5}, "top_p"),
    (CHAT, {"top_k": -2}, "top_k"),
    (CHAT, {"min_p": 2}, "min_p"),
    (CHAT, {"n": 0}, "n"),
    (CHAT, {"n": True}, "n"),
    (CHAT, {"seed": 2**64}, "seed"),
    (CHAT, {"stop": [1]}, "stop[0]"),
    (CHAT, {"presence_penalty": 3}, "presence_penalty"),
    (CHAT, {"repetition_penalty": 0}, "repetition_penalty"),
    (CHAT, {"logit_bias": {"49152": 1}}, "logit_bias"),
    (CHAT, {"logit_bias": {"cat": 1}}, "logit_bias"),
    (CHAT, {"logit_bias": {"1": 101}}, "logit_bias"),
    (CHAT, {"top_logprobs": 3}, "top_logprobs"),
    (CHAT, {"logprobs": True, "top_logprobs": 21}, "top_logprobs"),
    (CHAT, {"priority": "urgent"}, "priority"),
    (COMPLETIONS, {"min_tokens": 5000}, "min_tokens"),
    (CHAT, {"continue_final_message": True, "add_generation_prompt": True}, "continue_final_message"),
    (CHAT, {"stream": "yes"}, "stream"),
    (CHAT, {"tools": [{"type": "function"}]}, "tools[0].function"),
    (CHAT, {"tools": [{"function": {"name": "a b"}}]}, "tools[0].function.name"),
    (CHAT, {"tools": [{"function": {"name": "a"}}] * 2}, "tools"),
    (CHAT, {"tools": [{"function": {"name": "a", "parameters": {"required": 1}, "strict": True}}]}, "tools"),
    (CHAT, {"tool_choice": "required"}, "tool_choice"),
    (CHAT, {"tool_choice": {"type": "function", "function": {"name": "absent"}}}, "tool_choice"),
    (CHAT, {"response_format": {"type": "json_schema"}}, "response_format"),
    (CHAT, {"structured_outputs": {"regex": "("}}, "structured_outputs.regex"),
    (CHAT, {"structured_outputs": {"json": {"type": "array", "uniqueItems": True}}}, "structured_outputs.json"),
    (CHAT, {"structured_outputs": {"json": {"$ref": "#/$defs/absent"}}}, "structured_outputs.json"),
    (CHAT, {"structured_outputs": {"json": {}, "regex": "a"}}, "structured_outputs.regex"),
    (CHAT, {"structured_outputs": {"json": {"$ref": "#/$defs/0", "$defs": CHAIN}}}, "structured_outputs.json"),
    (CHAT, {"guided_regex": "a"}, "guided_regex"),
    (CHAT, {"reasoning_effort": "heroic"}, "reasoning_effort"),
    (COMPLETIONS, {"tools": [{"function": {"name": "a"}}]}, "tools"),
    (RESPONSES, {}, "input"),
    (RESPONSES, {"input": "a " * 3000}, "input"),
    (RESPONSES, {"input": "a", "previous_response_id": "resp_1"}, "previous_response_id"),
    (RESPONSES, {"input": "a", "tools": [{"type": "web_search"}]}, "tools[0]"),
    (RESPONSES, {"input": [{"type": "item_reference"}]}, "input[0]"),
    (RESPONSES, {"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "input[0].content[0]"),
    (
        RESPONSES,
        {"input": "a", "text": {"format": {"type": "json_schema", "schema": {"type": 1}}}},
        "text.format",
    ),
    (CHAT, {"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "chat_template_kwargs"),
    (COMPLETIONS, {"prompt": None}, "prompt"),
    (COMPLETIONS, {"prompt": ""}, "prompt"),
    (COMPLETIONS, {"prompt": [[]]}, "prompt"),
    (COMPLETIONS, {"prompt": [1, "a"]}, "prompt"),
    (COMPLETIONS, {"prompt": [-1]}, "prompt"),
    (COMPLETIONS, {"prompt": [2**70]}, "prompt"),
    (COMPLETIONS, {"prompt": [1] * 2048}, "prompt"),
    (COMPLETIONS, {"prompt": ["a", "b"], "n": 100}, "prompt"),
    (COMPLETIONS, {"suffix": "end"}, "suffix"),
    (COMPLETIONS, {"best_of": 3}, "best_of"),
    ("/tokenize", {}, "prompt"),
    ("/detokenize", {"tokens": [49152]}, "tokens"),
]


def raw_request(server, body):
    """An open connection that has sent a completion request."""
    url, content = httpx.URL(server.url), json.dumps(body).encode()
    connection = socket.create_connection((url.host, url.port))
    head = f"POST {COMPLETIONS} HTTP/1.1\r\nHost: a\r\nAuthorization: Bearer secret\r\n"
    head += f"Content-Length: {len(content)}\r\n\r\n"
    connection.sendall(head.encode() + content)
    return connection


def logprobs_of(stream):
    return [chunk.choices[0].logprobs.token_logprobs for chunk in stream]


def story(server):
    return server.openai.completions.create(model="a", prompt="Once", max_tokens=60, seed=1, logprobs=0, stream=True)


def test_bad_fields_are_named_and_disturb_no_other_stream(server):
    expected, bystander = logprobs_of(story(server)), story(server)
    for route, fields, named in POISON:
        response = server.http.post(route, json=SOUND.get(route, {}) | fields)
        error = response.json()["error"]
        assert (response.status_code, error["param"], error["type"]) == (400, named, "invalid_request_error"), fields
        assert named in error["message"]
    assert logprobs_of(bystander) == expected


@pytest.mark.parametrize(
    "body",
    [
        b"",
        b"{",
        b"[]",
        b'{"prompt": "\xff"}',
        b'{"prompt": "a", "top_p": NaN}',
        b"[" * 100_000,
        b'{"prompt": "a", "user": %b}' % (b"[" * 128 + b"]" * 128),
    ],
    ids=lambda body: repr(body[:20]),
)
def test_a_body_that_is_no_json_object_is_a_400(server, body):
    assert server.http.post(COMPLETIONS, content=body).status_code == 400


def test_extreme_but_legal_fields_are_served(server):
    fields = {"temperature": 5e-324, "top_k": 10**30, "top_p": 0, "min_p": 1, "seed": -(2**63), "stop": "", "user": "x"}
    greedy = server.http.post(CHAT, json=SOUND[CHAT] | {"temperature": 0}).json()
    assert server.http.post(CHAT, json=SOUND[CHAT] | fields).json()["choices"] == greedy["choices"]


def test_other_refusals_have_the_same_shape(server):
    responses = server.http.get("/nowhere"), server.http.get(CHAT), server.http.post(CHAT, content=bytes(33 << 20))
    assert [response.status_code for response in responses] == [404, 405, 413]
    assert all(response.json()["error"]["message"] for response in responses)


def test_the_key_guards_everything_but_health(server):
    for headers in ({}, {"Authorization": "Bearer wrong"}, {"Authorization": b"Bearer \xe9"}):
        for route in ("/v1/models", "/status", "/tokenize", CHAT):
            assert httpx.get(server.url + route, headers=headers).json()["error"]["code"] == "invalid_api_key"
    assert httpx.get(f"{server.url}/health").status_code == 200


def test_models_and_status(server):
    [model] = server.openai.models.list().data
    assert (model.id, model.max_model_len) == ("smol", 2048)
    ranks = server.status()["ranks"]
    assert [(rank["rank"], rank["device"], rank["transport"], rank["state"]) for rank in ranks] == [
        (number, "cpu", "shm", "ready") for number in (0, 1)
    ]


def test_a_disconnect_cancels_running_and_queued_requests_and_frees_their_pages(server):
    expected = logprobs_of(story(server))
    bystander = story(server)
    connections = [raw_request(server, ENDLESS | {"stream": streamed}) for streamed in (True, False) * 3]
    wait_for(lambda: sum(request["state"] == "queued" for request in server.status()["requests"]) >= 2)
    wait_for(lambda: len(server.status()["requests"]) >= 6)
    for connection in connections:
        connection.close()
    assert logprobs_of(bystander) == expected
    wait_for(lambda: not server.status()["requests"] and server.status()["pages"]["live"] == 0, timeout_s=10)


def test_a_full_queue_says_when_to_retry_and_waiting_streams_get_keep_alives(server):
    connections = [raw_request(server, ENDLESS | {"n": 128, "stream": True}) for _ in range(16)]
    try:
        wait_for(lambda: len(server.status()["requests"]) == 16)
        response = server.http.post(COMPLETIONS, json=SOUND[COMPLETIONS])
        assert (response.status_code, response.headers["retry-after"]) == (429, "1")
        assert any(b": keep-alive" in line for line in connections[-1].makefile("rb"))
    finally:
        for connection in connections:
            connection.close()
    wait_for(lambda: not server.status()["requests"])
