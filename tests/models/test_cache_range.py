"""Keys and values that the cache's own numbers can't hold."""

import pytest
import torch

from tensorfold import Engine, TensorFoldError
from tests.support.checkpoints import edit_weights, save_model
from tests.support.exactness import bits

RARE_TOKEN, PLAIN = 399, list(range(2, 42))
OPTIONS = {"max_tokens": 4, "temperature": 0, "logprobs": 0, "ignore_eos": True}


@pytest.mark.parametrize("projection", ["k_proj", "v_proj"])
def test_only_the_request_that_passes_float16s_range_fails(tmp_path, projection):
    def make_one_token_huge(weights):
        embedding = weights["model.embed_tokens.weight"]
        embedding[:, 0] = 0
        embedding[RARE_TOKEN, 0] = 1
        weights[f"model.layers.0.self_attn.{projection}.weight"][3, 0] = 1e6

    edit_weights(save_model(tmp_path), make_one_token_huge)
    with Engine(tmp_path, tp=2) as engine:
        alone = engine.generate(PLAIN, **OPTIONS, cache_prompt=False)
        for _ in range(2):  # the second may find the first's pages
            with pytest.raises(TensorFoldError, match="past float16's range"):
                engine.generate([*PLAIN[:20], RARE_TOKEN, *PLAIN[20:]], **OPTIONS)
        assert bits(engine.generate(PLAIN, **OPTIONS)) == bits(alone)


@pytest.mark.parametrize("names", [("k_proj.k_scale", "v_proj.v_scale"), ("k_scale", "v_scale")])
def test_an_fp8_cache_uses_the_checkpoints_scales(tmp_path, names):
    """The model computes the same with its keys and values 4,096 times as large, which E4M3 holds only when scaled."""

    def enlarge(weights):
        for layer in (f"model.layers.{number}.self_attn" for number in range(2)):
            for projection, factor in {"q": 2**-12, "k": 2**12, "v": 2**12, "o": 2**-12}.items():
                weights[f"{layer}.{projection}_proj.weight"] *= factor
            weights |= {f"{layer}.{name}": torch.tensor(2.0**12) for name in names}

    plain, large = save_model(tmp_path / "plain"), save_model(tmp_path / "large")
    edit_weights(large, enlarge)
    with Engine(plain, kv_dtype="fp8") as engine:
        expected = engine.generate(PLAIN, **OPTIONS)
    with Engine(large, kv_dtype="fp8", tp=3) as engine:
        assert bits(engine.generate(PLAIN, **OPTIONS)) == bits(expected)


def test_latent_attention_uses_its_scale(tmp_path):
    def enlarge(weights):
        for layer in [name.removesuffix(".kv_b_proj.weight") for name in weights if ".kv_b_proj." in name]:
            weights[f"{layer}.kv_a_layernorm.weight"] *= 2**12
            weights[f"{layer}.kv_b_proj.weight"] *= 2**-12
            weights[f"{layer}.k_scale"] = torch.tensor(2.0**12)

    plain, large = (save_model(tmp_path / name, family="glm5_next") for name in ("plain", "large"))
    edit_weights(large, enlarge)
    with Engine(plain, kv_dtype="fp8") as engine:
        expected = engine.generate(PLAIN, **OPTIONS)
    with Engine(large, kv_dtype="fp8", tp=2) as engine:
        assert bits(engine.generate(PLAIN, **OPTIONS)) == bits(expected)
