"""The `model` field: any name will do, unless it is another model's."""

import os
import shutil
from typing import get_args

import pytest
from anthropic.types import Model
from openai.types import ChatModel

from tests.support.checkpoints import SMALL_MODEL
from tests.support.server import Server, wait_for

HELLO = [{"role": "user", "content": "Hi"}]
BODIES = {
    "/v1/chat/completions": {"messages": HELLO, "max_tokens": 1},
    "/v1/completions": {"prompt": "Hi", "max_tokens": 1},
    "/v1/responses": {"input": "Hi", "max_output_tokens": 1},
    "/v1/messages": {"messages": HELLO, "max_tokens": 1},
    "/v1/messages/count_tokens": {"messages": HELLO},
    "/tokenize": {"prompt": "Hi"},
    "/detokenize": {"tokens": [1]},
}


def status_for(server, name):
    return server.http.post("/tokenize", json={"prompt": "Hi", "model": name}).status_code


@pytest.mark.parametrize("route", BODIES)
def test_another_hub_id_is_a_404_that_names_what_is_served(server, route):
    refused, served = (server.http.post(route, json=BODIES[route] | {"model": name}) for name in ("Qwen/X", "local"))
    assert (refused.status_code, served.status_code, served.json().get("model", "smol")) == (404, 200, "smol")
    error = refused.json()["error"]
    assert "serves smol" in error["message"]
    assert error.get("code", error["type"]) in ("model_not_found", "not_found_error")


def test_which_names_are_served(server):
    vendors = [f"openai/{name}" for name in get_args(ChatModel)]
    vendors += [f"anthropic/{name}" for name in get_args(get_args(Model)[0]) or get_args(get_args(Model)[1])]
    own = ["smol", "openai/smol", SMALL_MODEL, SMALL_MODEL.lower(), f"hosted_vllm/{SMALL_MODEL}"]
    for name in [*vendors, *own, "openai/local", "openrouter/anthropic/claude-x", "gpt-4o", "any", "", None]:
        assert status_for(server, name) == 200, name
    for name in ["openai/gpt-oss-120b", "someone/claude-distill", "unsloth/SmolLM2-135M-Instruct", "/models/x", "./x"]:
        assert status_for(server, name) == 404, name
    assert server.openai.models.retrieve(SMALL_MODEL).id == "smol"
    assert server.http.get("/v1/models/Qwen/X").status_code == 404


def test_after_a_switch(tiny_model, tmp_path):
    repository = tmp_path / "models--tiny--second"
    shutil.copytree(tiny_model, repository / "snapshots" / ("a" * 40))
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text("a" * 40)
    first = ["first", str(tiny_model), f"{tiny_model}/", tiny_model.name]
    second = ["tiny/second", "second", "openai/second"]
    env = os.environ | {"HF_HUB_CACHE": str(tmp_path), "HF_HUB_OFFLINE": "1"}
    with Server("--model", tiny_model, "--name", "first", "--threads", 1, env=env) as server:
        server.ready()
        assert [status_for(server, name) for name in [*first, *second, "local"]] == [200] * 4 + [404] * 3 + [200]
        server.owner.post("/console/models/switch", json={"model": "tiny/second"}).raise_for_status()
        wait_for(lambda: "Serving tiny/second" in server.log)
        assert [status_for(server, name) for name in [*first, *second, "local"]] == [404] * 4 + [200] * 3 + [200]
