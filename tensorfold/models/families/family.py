"""What a family's file provides."""

from collections.abc import Callable
from typing import Any, NamedTuple

from tensorfold.models.decoder import BlockMaker, DraftHeadNames
from tensorfold.models.shard import Shard

Fields = dict[str, Any]  # of a ModelSpec


class Family(NamedTuple):
    architectures: tuple[str, ...]
    fields: Callable[[Any], Fields]  # from transformers' config, beyond those that all families have
    block: BlockMaker
    draft_head: Callable[[str, int], DraftHeadNames] | None = None  # from the tensors' root and the layer count
    norm_offset: Callable[[Shard], float] = lambda shard: 0.0
    stretches: bool = False  # its publisher supports YaRN past the window
    partial_rope: bool = False
    refused_keys: tuple[str, ...] = ()  # which other families compute


def layers_of_kind(config: Any, key: str, kind: str, *others: str) -> tuple[int, ...]:
    """From a config's list with an entry for each layer, all of which must be known."""
    kinds = getattr(config, key)
    if unknown := set(kinds) - {kind, *others}:
        raise ValueError(f"{key} has {min(unknown)}, which TensorFold does not compute here")
    return tuple(layer for layer, each in enumerate(kinds) if each == kind)
