"""What a checkpoint's generation config says about requests."""

from pathlib import Path
from typing import Any, NamedTuple

from tensorfold.errors import StartError
from tensorfold.models.files import read_json_object

_REQUEST_FIELDS = {
    "max_new_tokens": "max_tokens",
    "min_p": "min_p",
    "repetition_penalty": "repetition_penalty",
    "temperature": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
}
# Settings that we don't compute, each with the value that turns it off. Absent or null is off too.
_OFF_VALUES: dict[str, Any] = {
    "bad_words_ids": [],
    "begin_suppress_tokens": [],
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "exponential_decay_length_penalty": None,
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
    "guidance_scale": 1,
    "min_length": 0,
    "min_new_tokens": 0,
    "no_repeat_ngram_size": 0,
    "num_beams": 1,
    "penalty_alpha": 0,
    "sequence_bias": [],
    "suppress_tokens": [],
    "top_h": None,
    "typical_p": 1,
    "watermarking_config": None,
}


class GenerationConfig(NamedTuple):
    end_tokens: frozenset[int]
    request_defaults: dict[str, Any]


def read_generation_config(folder: Path) -> GenerationConfig:
    model_config = read_json_object(folder / "config.json")
    path = folder / "generation_config.json"
    # Older tools saved these settings in config.json.
    path, raw = (path, read_json_object(path)) if path.exists() else (folder / "config.json", model_config)
    for key, off in _OFF_VALUES.items():
        if raw.get(key) not in (None, off):
            raise StartError(
                f"{path.name} asks for {key} = {str(raw[key])[:80]}, which TensorFold does not compute. "
                "Serve a copy of the folder without that key."
            )
    defaults = {field: raw[key] for key, field in _REQUEST_FIELDS.items() if raw.get(key) is not None}
    if raw.get("do_sample") is False:
        defaults["temperature"] = 0.0
    if raw.get("stop_strings"):
        defaults["stop"] = raw["stop_strings"]

    named = raw.get("eos_token_id", model_config.get("eos_token_id"))
    end_tokens = named if isinstance(named, list) else [] if named is None else [named]
    if not all(isinstance(token, int) for token in end_tokens):
        raise StartError(f"{path.name} has eos_token_id = {named!r}. It must be a token id or a list of them.")
    return GenerationConfig(frozenset(end_tokens), defaults)
