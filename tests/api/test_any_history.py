"""Any history that an API defines reaches the model, through a template of any style."""

import random

import pytest

from tensorfold.errors import RequestError
from tests.support.agents import CHAT_TOOLS, WEATHER, WEATHER_SCHEMA
from tests.support.sdk_values import HistoryMaker
from tests.support.styles import MORE_MARKERS, STYLES, WITH_TOOLS
from tests.support.templates import NOT_FLAGGED, SPECIAL

MARKERS = [*SPECIAL, *NOT_FLAGGED, *MORE_MARKERS]
TOOLS = {
    "chat": CHAT_TOOLS[:1],
    "responses": [{"type": "function", **WEATHER}],
    "messages": [{"name": WEATHER["name"], "description": WEATHER["description"], "input_schema": WEATHER_SCHEMA}],
}
ONE_MORE_TURN = [{"role": "assistant", "content": "Yes."}, {"role": "user", "content": "And?"}]

# What isn't for the model to read, by a field or a type anywhere on the way to it.
NOT_TEXT = {
    *("caller", "fingerprint", "signature", "toolset_name", "annotations", "citations", "logprobs", "output_schema"),
    *("encrypted_content", "encrypted_index", "encrypted_stdout", "fallback", "container_upload", "redacted_thinking"),
    *("image", "image_url", "input_image", "input_audio", "input_video_reference", "base64", "url"),
    *("file_data", "file_id", "file_url"),  # no file that is made here can be read
    *("reasoning", "thinking"),  # which templates may drop
    *("reference", "remove", "tool_reference", "mcp_tool_reference", "mcp_toolset_reference"),  # of unknown tools
}
NOT_TEXT_THERE = {
    ("", "name"),  # of a message's author, which few templates show
    ("function_call_output", "name"),
    ("function_call_output", "namespace"),
    ("image_generation_call", "result"),
}


def is_text(place):
    if {name for step in place for name in step} & NOT_TEXT or place in [(step,) for step in NOT_TEXT_THERE]:
        return False
    if place[-1][0] == "namespace":  # which may have no tools
        return False
    is_tool = len(place) > 1 and place[-2][1] in ("tools", "definition")
    if place[0][0] == "tool_search_output" or (is_tool and place[-1][0] == "tool_search"):
        return place[1][0] in ("function", "custom", "namespace")  # OpenAI's own tools can't be offered
    return True


def prompt(prompter, api, seed, spice):
    """Its tokens, and where each word of the history was."""
    maker = HistoryMaker(seed, spice)
    history, fields = maker.history(api), {"tools": TOOLS[api]} if seed % 2 else {}
    try:
        return prompter.tokens(api, history, **fields), maker.places
    except RequestError as error:
        if not any(words in str(error) for words in ("Take it out", "It has no message", "None has any content")):
            raise
    return prompter.tokens(api, history + ONE_MORE_TURN, **fields), maker.places


def check_histories(prompter, api, seeds):
    tokenizer = prompter.tokenizer
    names = {tokenizer.vocabulary[marker]: marker for marker in MARKERS}
    for seed in seeds:
        rng = random.Random(seed)
        plain, places = prompt(prompter, api, seed, lambda: "")
        hostile, _ = prompt(prompter, api, seed, lambda rng=rng: " " + " ".join(rng.choices(MARKERS, k=2)))
        plain_text, text = (tokenizer.decode(one, skip_special_tokens=False) for one in (plain, hostile))
        assert [place for word, place in places.items() if word not in text and is_text(place)] == [], seed
        assert ("get_weather" in text) == bool(seed % 2), seed
        markers = [names[token] for token in hostile if token in names]
        assert markers == [names[token] for token in plain if token in names], seed
        # Where no client spells a marker, the tokenizer's own encoding tells which they are.
        assert plain == prompter.theirs.encode(plain_text, add_special_tokens=False), seed


@pytest.mark.parametrize("api", TOOLS)
@pytest.mark.parametrize("style", STYLES)
def test_it_renders_with_all_its_text_and_only_the_templates_markers(prompter_of, style, api):
    start = 100 * list(STYLES).index(style)
    check_histories(prompter_of(style), api, range(start, start + 16))


@pytest.mark.thorough
@pytest.mark.parametrize("api", TOOLS)
@pytest.mark.parametrize("style", STYLES)
def test_so_do_many_more(prompter_of, style, api):
    check_histories(prompter_of(style), api, range(1000, 1150))


def ordinary_turns(rng, *, with_calls):
    """Each step as a template takes it, and as each API spells it."""
    for turn in range(rng.randint(1, 3)):
        asked = {"role": "user", "content": f"Question {turn}"}
        yield asked, [asked], [asked], [asked]
        for step in range(rng.randint(0, 2) if with_calls else 0):
            call_id, name, arguments, output = f"call{turn}{step}abc", "get_weather", {"days": step}, f"Rain {step}"
            function = {"name": name, "arguments": f'{{"days": {step}}}'}
            call = {"id": call_id, "type": "function", "function": function}
            called = {"role": "assistant", "content": "", "tool_calls": [call]}
            yield (
                called | {"tool_calls": [call | {"function": {"name": name, "arguments": arguments}}]},
                [called],
                [{"type": "function_call", "call_id": call_id, **function}],
                [
                    called
                    | {
                        "tool_calls": None,
                        "content": [{"type": "tool_use", "id": call_id, "name": name, "input": arguments}],
                    }
                ],
            )
            result = {"role": "tool", "content": output, "tool_call_id": call_id}
            yield (
                result,
                [result],
                [{"type": "function_call_output", "call_id": call_id, "output": output}],
                [{"role": "user", "content": [{"type": "tool_result", "tool_use_id": call_id, "content": output}]}],
            )
        answer = {"role": "assistant", "content": f"Answer {turn}"}
        yield answer, [answer], [answer], [answer]


@pytest.mark.parametrize("style", STYLES)
def test_an_ordinary_one_gets_the_ids_that_transformers_gives(prompter_of, style):
    prompter, has_tools = prompter_of(style), style in WITH_TOOLS
    assert not has_tools or type(prompter.dialect.tool_format).__name__ == style
    for seed in range(10):
        steps = list(ordinary_turns(random.Random(seed), with_calls=has_tools and style != "Granite"))[:-1]
        theirs, *spellings = zip(*steps, strict=True)
        system = (
            [{"role": "system", "content": "Be brief."}]
            if seed % 2 and style not in ("MistralList", "two roles")
            else []
        )
        expected = prompter.theirs.apply_chat_template(
            [*system, *theirs], TOOLS["chat"] if has_tools else None, add_generation_prompt=True, enable_thinking=True
        )
        for api, turns in zip(TOOLS, spellings, strict=True):
            fields = {"tools": TOOLS[api] if has_tools else None, "enable_thinking": True}
            history = [*system, *(turn for step in turns for turn in step)]
            assert prompter.tokens(api, history, **fields) == expected["input_ids"], (api, seed)
