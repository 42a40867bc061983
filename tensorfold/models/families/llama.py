"""Llama, and the families that differ from it only in what their specs turn on."""

from typing import Any

from tensorfold.backends.shapes import Routing
from tensorfold.models.families.family import Family, Fields, layers_of_kind
from tensorfold.models.layers.attention import Attention
from tensorfold.models.layers.basic import Block
from tensorfold.models.layers.mlp import mlp_for
from tensorfold.models.shard import Shard
from tensorfold.models.spec import Experts


def block(shard: Shard, name: str, layer: int) -> Block:
    windows = shard.spec.sliding_windows
    attention = Attention(shard, f"{name}.self_attn", windows[layer] if windows else None)
    return Block(shard, name, attention, mlp_for(shard, f"{name}.mlp", layer))


def attention_biases(config: Any) -> Fields:
    return {"qkv_bias": config.attention_bias, "output_bias": config.attention_bias}


def _llama(config: Any) -> Fields:
    return attention_biases(config) | {"mlp_bias": config.mlp_bias}


def _mistral(config: Any) -> Fields:
    return {"sliding_windows": (config.sliding_window,) * config.num_hidden_layers}


def _qwen2(config: Any) -> Fields:
    full = layers_of_kind(
        config, "layer_types", "full_attention", *(["sliding_attention"] if config.sliding_window else [])
    )
    windows = tuple(None if layer in full else config.sliding_window for layer in range(config.num_hidden_layers))
    return {"qkv_bias": True, "sliding_windows": windows}


def _qwen3(config: Any) -> Fields:
    return _qwen2(config) | attention_biases(config) | {"head_norms": True}


def _qwen3_moe(config: Any) -> Fields:
    step = config.decoder_sparse_step
    layers = tuple(
        layer for layer in range(step - 1, config.num_hidden_layers, step) if layer not in config.mlp_only_layers
    )
    routing = Routing(
        config.num_experts, config.num_experts_per_tok, with_softmax=True, normalized=config.norm_topk_prob
    )
    experts = Experts(layers, routing, config.moe_intermediate_size)
    return _mistral(config) | attention_biases(config) | {"head_norms": True, "experts": experts}


LLAMA = Family(("LlamaForCausalLM", "LLaMAForCausalLM"), _llama, block, computed_values={"sliding_window": ()})
MISTRAL = Family(("MistralForCausalLM",), _mistral, block, computed_values={"layer_types": ()})
QWEN2 = Family(("Qwen2ForCausalLM",), _qwen2, block, stretches=True)
QWEN3 = Family(("Qwen3ForCausalLM",), _qwen3, block, stretches=True)
QWEN3_MOE = Family(("Qwen3MoeForCausalLM",), _qwen3_moe, block, stretches=True)
