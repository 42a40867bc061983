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


class WeightFile(msgspec.Struct, frozen=True):
    name: str
    size_bytes: int
    header_bytes: int


class ModelFiles(msgspec.Struct, frozen=True):
    """A checkpoint as the leader has it."""

    folder: str
    spec: ModelSpec
    files: tuple[WeightFile, ...]
    dtypes: tuple[str, ...]
    digest: str
