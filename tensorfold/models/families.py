"""The families that we serve, and what a rank expects of one."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from tensorfold.backends.interface import Batch, Rows
from tensorfold.errors import StartError
from tensorfold.models.layers import Shard
from tensorfold.models.llama import Llama


class LayerCache(Protocol):
    """What one layer keeps between steps."""

    page_bytes: int

    def allocate(self, pages: int) -> None: ...

    def read(self, pages: Sequence[int]) -> NDArray[np.uint8]:
        """As [page, KV head, byte]."""

    def write(self, pages: Sequence[int], content: NDArray[np.uint8]) -> None: ...


class Model(Protocol):
    @property
    def caches(self) -> Sequence[LayerCache]: ...

    def body(self, batch: Batch) -> Rows:
        """Every row's last hidden state."""

    def head(self, hidden: Rows) -> Rows:
        """This rank's shard of the logits."""


class Family(NamedTuple):
    architectures: tuple[str, ...]
    load: Callable[[Shard], Model]
    features: Callable[[Any], dict[str, Any]]  # its fields of a ModelSpec, from transformers' config
    refused_keys: tuple[str, ...] = ()  # which other families compute


def _biases(qkv: bool, output: bool) -> dict[str, Any]:
    return {"qkv_bias": qkv, "output_bias": output}


def _llama(config: Any) -> dict[str, Any]:
    return _biases(config.attention_bias, config.attention_bias) | {"mlp_bias": config.mlp_bias}


def _mistral(config: Any) -> dict[str, Any]:
    return {"sliding_windows": (config.sliding_window,) * config.num_hidden_layers}


def _qwen2(config: Any) -> dict[str, Any]:
    if unknown := set(config.layer_types) - {
        "full_attention",
        *(["sliding_attention"] if config.sliding_window else []),
    }:
        raise ValueError(f"layer_types has {min(unknown)}, which TensorFold does not compute here")
    windows = tuple(config.sliding_window if kind == "sliding_attention" else None for kind in config.layer_types)
    return _biases(qkv=True, output=False) | {"sliding_windows": windows}


def _qwen3(config: Any) -> dict[str, Any]:
    return _qwen2(config) | _biases(config.attention_bias, config.attention_bias) | {"head_norms": True}


FAMILIES = {  # by config.json's model_type
    "llama": Family(("LlamaForCausalLM", "LLaMAForCausalLM"), Llama, _llama, ("sliding_window",)),
    "mistral": Family(("MistralForCausalLM",), Llama, _mistral, ("layer_types",)),
    "qwen2": Family(("Qwen2ForCausalLM",), Llama, _qwen2),
    "qwen3": Family(("Qwen3ForCausalLM",), Llama, _qwen3),
}

_RECOMPUTED_SUFFIX = "rotary_emb.inv_freq"  # saved by older tools, and ignored by transformers too


def load_model(shard: Shard) -> Model:
    model = FAMILIES[shard.spec.family].load(shard)
    if unused := [name for name in shard.checkpoint.unused_names if not name.endswith(_RECOMPUTED_SUFFIX)]:
        raise StartError(
            f"The checkpoint holds {min(unused)}, which config.json does not call for. Check that they belong together."
        )
    return model
