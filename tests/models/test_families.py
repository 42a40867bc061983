"""The families that share Llama's model, each with everything that it can turn on."""

import numpy as np
import pytest
import torch

from tensorfold import Engine, StartError
from tests.support.checkpoints import edit_json, reference_logprobs, save_llama
from tests.support.exactness import bits
from tests.support.ranks import on_each

SLIDING_LAST_LAYER = {"use_sliding_window": True, "sliding_window": 37, "max_window_layers": 1}
FAMILIES = {
    "mistral": {"sliding_window": 37},
    "qwen2": SLIDING_LAST_LAYER,
    "qwen3": SLIDING_LAST_LAYER | {"attention_bias": True},
}
PROMPT = np.random.default_rng(0).integers(2, 400, 600).tolist()  # past the window, and two blocks of keys
OPTIONS = {"max_tokens": 12, "seed": 1, "logprobs": 2, "ignore_eos": True}


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_is_as_close_to_float32_as_bfloat16_is_and_keeps_the_contract(family, tmp_path):
    folder = save_llama(tmp_path, family=family, **FAMILIES[family])
    with Engine(folder, threads=1, chunk=1024, no_drafts=True) as engine:
        expected = engine.generate(PROMPT, score_prompt=True, **OPTIONS)
    tokens = PROMPT + expected.token_ids
    exact = reference_logprobs(folder, tokens)
    our_error = np.abs(expected.prompt_logprobs + expected.logprobs - exact).mean()
    assert our_error <= min(0.002, np.abs(reference_logprobs(folder, tokens, torch.bfloat16) - exact).mean())

    for settings in ({"tp": 2, "chunk": 7}, {"tp": 3, "chunk": 100, "drafter": folder}):
        with Engine(folder, **settings) as engine:
            replies = on_each(lambda _: engine.generate(PROMPT, score_prompt=True, **OPTIONS), range(2))
            resumed = engine.generate(PROMPT, **OPTIONS)
        assert [bits(reply) for reply in replies] == [bits(expected)] * 2
        assert (resumed.cached_tokens, resumed.logprobs) == (592, expected.logprobs)


def test_a_window_that_the_config_turns_off_is_not_applied_and_a_bad_one_is_named(tmp_path):
    folder = save_llama(tmp_path, family="qwen2", head_dim=12)
    edit_json(folder / "config.json", remove=["layer_types", "head_dim"], sliding_window=5, max_window_layers=0)
    with Engine(folder) as engine:
        reply = engine.generate(PROMPT[:40], max_tokens=0, score_prompt=True)
    np.testing.assert_allclose(reply.prompt_logprobs, reference_logprobs(folder, PROMPT[:40]), atol=0.01)
    edit_json(folder / "config.json", use_sliding_window=True, sliding_window=-1)
    with pytest.raises(StartError, match="sliding_window"):
        Engine(folder)
