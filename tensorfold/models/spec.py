"""All that a rank needs to know about a model, as plain data."""

import msgspec


class Rope(msgspec.Struct, frozen=True):
    kind: str
    frequencies: tuple[float, ...]  # radians a position, for each pair of dimensions
    scale: float = 1.0  # on the cosines and sines


class ModelSpec(msgspec.Struct, frozen=True, omit_defaults=True):
    """Defaults are left out of its digest, so that a new field doesn't orphan pages on disk."""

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
    tied_embedding: bool
    rope: Rope
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    head_norms: bool = False  # on queries and keys, before RoPE
    sliding_windows: tuple[int | None, ...] = ()  # by layer, if any has one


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
