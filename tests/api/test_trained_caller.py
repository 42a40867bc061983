"""A model that was trained to call tools, left to choose."""

import re

import pytest

from tests.support.clients import APIS, either_way
from tests.support.server import Server

pytestmark = [pytest.mark.thorough, pytest.mark.timeout(900)]

MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"


def function(name, description, **strings):
    properties = {key: {"type": "string", "description": meaning} for key, meaning in strings.items()}
    schema = {"type": "object", "properties": properties, "required": list(strings)}
    return {"name": name, "description": description, "parameters": schema}


FUNCTIONS = [
    function("get_weather", "Gets the current weather in a city.", city="The city's name"),
    function("get_stock_price", "Gets the latest price of a company's shares.", ticker="The company's symbol"),
    function("send_email", "Sends an email.", to="The recipient's address", body="The text to send"),
]


@pytest.fixture(scope="module")
def caller():
    with Server("--model", MODEL, "--context", 1024, "--parallel", 1, "--max-tokens", 64) as server:
        yield server.ready()


@either_way
@pytest.mark.parametrize("api", APIS)
def test_it_calls_a_tool_takes_the_result_and_answers(caller, api, streamed, record_property):
    salt = f"{api.__name__} {streamed}"  # so that the second turn finds only what its own first turn left
    api, fields = api(caller.url), {"streamed": streamed, "temperature": 0, "cache_salt": salt}
    history = [{"role": "user", "content": "What is the weather in Oslo right now?"}]
    first = api.ask(history, FUNCTIONS, **fields)
    assert (first.called, first.text, first.ending) == ([("get_weather", {"city": "Oslo"})], "", api.called)
    assert first.cached_tokens == 0

    history += [*first.items, api.result(first.calls[0][0], "Snowing, -7 degrees")]
    second = api.ask(history, FUNCTIONS, **fields)
    assert (second.calls, second.ending) == ([], api.ended)
    assert re.fullmatch("[^<]*Oslo[^<]*snow[^<]*-7[^<]*", second.text)  # and not an echo of the result, in its tags
    record_property("cached", f"{second.cached_tokens} of {first.total_tokens}")
    assert second.cached_tokens >= 0.9 * first.total_tokens
