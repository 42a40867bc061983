"""All that a rank needs to know about a model, as plain data."""

import msgspec


class Rope(msgspec.Struct, frozen=True):
    kind: str
    frequencies: tuple[float, ...]  # radians a position, for each pair of dimensions
    scale: float = 1.0  # on the cosines and sines


class ModelSpec(msgspec.Struct, frozen=True):
    family: str
    layers: int
    hidden_size: int
    mlp_size: int
    query_heads: int
    kv_heads: int
    head_dim: int
    vocab_size: int
    window: int
    norm_epsilon: float
    attention_bias: bool
    mlp_bias: bool
    tied_embedding: bool
    rope: Rope


class ModelFiles(msgspec.Struct, frozen=True):
    folder: str
    spec: ModelSpec
