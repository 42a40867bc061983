"""Requests as real HTTP clients send them get what a plain one gets."""

import gzip
import http.client
import json
import socket

import httpx
import pytest
import zstandard

from tensorfold.api.bodies import MAX_BODY_BYTES
from tensorfold.api.server import listen
from tensorfold.probe.client import Client, ProbeError
from tests.support.server import free_port

CHAT = "/v1/chat/completions"
GREEDY = {"max_tokens": 2, "temperature": 0}
BODIES = {
    CHAT: lambda text: {"messages": [{"role": "user", "content": text}], **GREEDY},
    "/v1/completions": lambda text: {"prompt": text, "echo": True, **GREEDY},
    "/v1/responses": lambda text: {"input": text, "max_output_tokens": 2, "temperature": 0},
    "/v1/messages": lambda text: {"messages": [{"role": "user", "content": text}], **GREEDY},
    "/v1/messages/count_tokens": lambda text: {"messages": [{"role": "user", "content": text}]},
    "/tokenize": lambda text: {"prompt": text},
}
every_route = pytest.mark.parametrize("route", BODIES)


def body_for(route, text="Hello"):
    return json.dumps(BODIES[route](text)).encode()


def gist(reply):
    """What doesn't differ between two runs of one request."""
    if "tensorfold" not in reply:
        return reply
    return reply["tensorfold"]["token_sha256"], reply["usage"].get("total_tokens"), reply.get("choices")


def answer(server, route, content, **headers):
    return gist(server.http.post(route, content=content, headers=headers).raise_for_status().json())


@every_route
def test_half_a_surrogate_pair_is_served_as_the_replacement_character(server, route):
    cut, clean = "\ude00 cut \ud83d here \U0001f600", "\ufffd cut \ufffd here \U0001f600"
    assert answer(server, route, body_for(route, cut)) == answer(server, route, body_for(route, clean))


def test_half_a_pair_in_a_past_calls_arguments_is_mended_too(server):
    def tokens(text):
        call = {"id": "a", "function": {"name": "write", "arguments": json.dumps({"text": text})}}
        messages = [{"role": "user", "content": "Hi"}, {"role": "assistant", "tool_calls": [call]}]
        messages.append({"role": "tool", "tool_call_id": "a", "content": "Done"})
        return answer(server, "/tokenize", json.dumps({"messages": messages}))

    assert tokens("cut \ud83d") == tokens("cut \ufffd") != tokens("cut ")


@every_route
def test_an_offer_of_http_2_is_passed_over_and_the_connection_is_kept(server, route):
    offer = {"Connection": "Upgrade, HTTP2-Settings", "Upgrade": "h2c", "HTTP2-Settings": "AAMAAABkAAQCAAAAAAIAAAAA"}
    connection, body = http.client.HTTPConnection("127.0.0.1", httpx.URL(server.url).port), body_for(route)
    for content in (body, iter([body[:9], body[9:]])):  # the second goes in chunks
        connection.request("POST", route, content, offer | {"x-api-key": server.api_key})
        response = connection.getresponse()
        assert (response.status, response.version, response.will_close) == (200, 11, False)
        assert gist(json.load(response)) == answer(server, route, body)
    connection.close()


@every_route
def test_a_compressed_body_is_served(server, route):
    body = body_for(route)
    expected = answer(server, route, body)
    for encoding, pack in (("gzip", gzip.compress), ("zstd", zstandard.compress)):
        assert answer(server, route, pack(body[:9]) + pack(body[9:]), **{"Content-Encoding": encoding}) == expected


@pytest.mark.parametrize(
    ("encoding", "make", "status", "cause"),
    [
        ("br", lambda: b"{}", 415, "gzip or zstd"),
        ("gzip", lambda: b"{}", 400, "not the gzip"),
        ("zstd", lambda: b"{}  {}", 400, "not the zstd"),
        ("gzip", lambda: gzip.compress(body_for(CHAT))[:-12], 400, "not the gzip"),
        ("gzip", lambda: gzip.compress(bytes(1 << 20)) * 1000, 413, "32 MiB"),
        ("zstd", lambda: zstandard.compress(bytes(MAX_BODY_BYTES + 1)), 413, "32 MiB"),
    ],
)
def test_a_compressed_body_that_cannot_be_served_gets_the_cause(server, encoding, make, status, cause):
    response = server.http.post(CHAT, content=make(), headers={"Content-Encoding": encoding})
    assert response.status_code == status
    assert cause in response.json()["error"]["message"]


def test_the_ipv6_wildcard_takes_ipv4_clients_too():
    with listen("::", 0) as listener, socket.create_connection(("127.0.0.1", listener.getsockname()[1])):
        accepted, peer = listener.accept()
        accepted.close()
    assert peer[0] == "::ffff:127.0.0.1"


@pytest.mark.parametrize("variable", ["http_proxy", "ALL_PROXY"])
def test_our_commands_reach_this_host_directly_and_others_through_the_proxy(server, monkeypatch, variable):
    for name in ("no_proxy", "http_proxy", "all_proxy"):
        monkeypatch.delenv(name, raising=False)
        monkeypatch.delenv(name.upper(), raising=False)
    monkeypatch.setenv(variable, f"http://127.0.0.1:{free_port()}")
    for host in ("127.0.0.1", "localhost"):
        assert Client(f"{host}:{httpx.URL(server.url).port}", server.api_key).model == "smol"
    monkeypatch.setenv(variable, server.url)  # whose refusal of the name shows that it was asked
    with pytest.raises(ProbeError, match="doesn't answer to elsewhere"):
        Client("elsewhere.invalid", server.api_key)
