"""Reads config.json into a ModelSpec, and refuses by name whatever we don't compute."""

from pathlib import Path
from typing import Any

from tensorfold.errors import StartError
from tensorfold.models.families import FAMILIES
from tensorfold.models.files import read_json_object
from tensorfold.models.rope import read_rope
from tensorfold.models.spec import ModelSpec

# Keys that change the computation, each with the values that we compute. Absent or null is fine.
_COMPUTED_VALUES: dict[str, tuple[Any, ...]] = {
    "hidden_act": ("silu", "swish"),
    "is_causal": (True,),
    "partial_rotary_factor": (1,),
    "rope_interleaved": (False,),
    "attention_chunk_size": (),
    "compression_config": (),
    "dual_chunk_attention_config": (),
    "per_layer_config": ({},),
    "quantization": (),
    "quantization_config": (),
}
_SIZES = {
    "layers": "num_hidden_layers",
    "hidden_size": "hidden_size",
    "mlp_size": "intermediate_size",
    "query_heads": "num_attention_heads",
    "kv_heads": "num_key_value_heads",
    "head_dim": "head_dim",
    "vocab_size": "vocab_size",
    "window": "max_position_embeddings",
}


def read_spec(folder: Path) -> ModelSpec:
    path = folder / "config.json"
    raw = read_json_object(path)
    _refuse_what_we_do_not_compute(raw)

    from transformers import AutoConfig  # takes seconds, so after the checks that don't need it

    try:
        # Its config classes know the defaults, and the spellings of older releases.
        config = AutoConfig.for_model(**raw)
        config.standardize_rope_params()  # again: only now does it see a top-level original window
        if getattr(config, "head_dim", None) is None:
            config.head_dim = config.hidden_size // config.num_attention_heads
        features = FAMILIES[raw["model_type"]].features(config)
        if any(window is not None and window < 1 for window in features.get("sliding_windows", ())):
            raise ValueError("sliding_window must be positive")
        sizes = {field: getattr(config, key) for field, key in _SIZES.items()}
        _check_sizes(sizes)
        if not config.rms_norm_eps >= 0:
            raise ValueError("rms_norm_eps must not be negative")
        rope, sizes["window"] = read_rope(config.rope_parameters, config.head_dim, sizes["window"])
    except StartError:
        raise
    except Exception as error:  # transformers raises many kinds, some of its own
        raise StartError(f"{path} is not a valid config: {' '.join(str(error).split())}") from error
    return ModelSpec(
        family=raw["model_type"],
        norm_epsilon=config.rms_norm_eps,
        tied_embedding=config.tie_word_embeddings,
        rope=rope,
        **sizes,
        **features,
    )


def _refuse_what_we_do_not_compute(raw: dict[str, Any]) -> None:
    family = FAMILIES.get(str(raw.get("model_type")))
    if family is None:
        raise StartError(
            f"config.json has model_type {raw.get('model_type')!r}. TensorFold serves: {', '.join(FAMILIES)}."
        )
    architectures = [], *([name] for name in family.architectures)
    for key, computed in {
        **_COMPUTED_VALUES,
        **dict.fromkeys(family.refused_keys, ()),
        "architectures": architectures,
    }.items():
        if raw.get(key) is not None and raw[key] not in computed:
            raise StartError(
                f"config.json asks for {key} = {str(raw[key])[:80]}, which TensorFold does not compute. "
                "Choose a checkpoint without it."
            )


def _check_sizes(sizes: dict[str, int]) -> None:
    for field, size in sizes.items():
        if size < 1:
            raise ValueError(f"{_SIZES[field]} must be positive")
    if sizes["query_heads"] % sizes["kv_heads"]:
        raise ValueError("num_attention_heads must be a multiple of num_key_value_heads")
    if sizes["head_dim"] % 2:
        raise ValueError("head_dim must be even")
