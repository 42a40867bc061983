import json
import re
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import pytest


def record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


TEXT, COUNT = {"type": "string"}, {"type": "integer", "minimum": 0, "maximum": 120}
TREE = record(label={"enum": ["a", "b"]}, children={"type": "array", "items": {"$ref": "#/$defs/tree"}, "maxItems": 2})
SCHEMAS = {
    "a person": record(name=TEXT, age=COUNT),
    "three fruits": {"type": "array", "items": record(fruit=TEXT), "minItems": 3, "maxItems": 3},
    "a review's mood": record(mood={"enum": ["good", "bad", None]}, score={"type": "number"}),
    "a meeting": record(day={"type": "string", "format": "date"}, mail={"type": "string", "format": "email"}),
    "a part number": record(code={"type": "string", "pattern": "^[A-Z]{2}-[0-9]{3}$"}, in_stock={"type": "boolean"}),
    "a small tree": {"$ref": "#/$defs/tree", "$defs": {"tree": TREE}},
    "a shape": {"anyOf": [record(kind={"const": "circle"}, radius=COUNT), record(kind={"const": "box"}, side=COUNT)]},
    "a city in Japan": record(名前={"type": "string", "maxLength": 12}, place=record(x=COUNT, y=COUNT)),
    "a book": {"type": "object", "properties": {"title": TEXT, "tags": {"type": "array", "items": TEXT}}},
    "a pet's age and name": {"type": "array", "prefixItems": [COUNT, TEXT], "items": False, "minItems": 2},
}


def ask(server, content, **fields):
    body = {"messages": [{"role": "user", "content": content}], "max_tokens": 200, "temperature": 0.8, **fields}
    return server.http.post("/v1/chat/completions", json=body).raise_for_status().json()


def text(reply):
    return reply["choices"][0]["message"]["content"]


@pytest.mark.parametrize("seeds", [1, pytest.param(10, marks=pytest.mark.thorough)])
def test_sampled_replies_end_validate_and_equal_their_undrafted_runs(server, seeds):
    def both(case):
        subject, seed = case
        shape = {"type": "json_schema", "json_schema": {"name": "a", "schema": SCHEMAS[subject]}}
        prompt = f"Describe {subject} in JSON. Schema: {json.dumps(SCHEMAS[subject])}"
        fields = {"response_format": shape, "seed": seed, "logprobs": True}
        return subject, ask(server, prompt, **fields), ask(server, prompt, **fields, draft=False)

    with ThreadPoolExecutor(4) as pool:
        runs = list(pool.map(both, [(subject, seed) for subject in SCHEMAS for seed in range(seeds)]))
    ended = [(subject, reply) for subject, reply, _ in runs if reply["choices"][0]["finish_reason"] == "stop"]
    drafted, accepted = (sum(reply["tensorfold"][count] for _, reply, _ in runs) for count in ("drafted", "accepted"))
    print(f"{len(ended)} of {len(runs)} ended; {accepted} of {drafted} drafts landed")
    assert len(ended) >= 0.9 * len(runs)
    for subject, reply in ended:
        jsonschema.validate(json.loads(text(reply)), SCHEMAS[subject], format_checker=jsonschema.FormatChecker())
    assert [drafted["choices"] for _, drafted, _ in runs] == [plain["choices"] for _, _, plain in runs]
    assert 0 < accepted < drafted


def test_objects_regexes_and_choices(server):
    assert isinstance(
        json.loads(text(ask(server, "Say hi in JSON", response_format={"type": "json_object"}, seed=1))), dict
    )
    pattern = r"^\d{2}/\d{2} (é|ü)\n$"
    reply = ask(server, "A date?", structured_outputs={"regex": pattern}, n=3, ignore_eos=True)
    assert all(re.fullmatch(pattern, choice["message"]["content"]) for choice in reply["choices"])
    body = {"prompt": "The sky is", "structured_outputs": {"choice": [" blue", " <|im_end|>"]}, "temperature": 0}
    assert server.http.post("/v1/completions", json=body).json()["choices"][0]["text"] == " blue"
