"""What a rank would hold, found by loading the model onto a backend that only counts."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import cast

from tensorfold.backends.cpu.backend import matrix_bytes, page_bytes, vector_bytes
from tensorfold.backends.interface import Backend, StoredRows
from tensorfold.models.checkpoint import ELEMENT_BYTES, Checkpoint
from tensorfold.models.families import load_model
from tensorfold.models.layers import Shard
from tensorfold.models.shares import Layout
from tensorfold.models.spec import ModelSpec

GATHERS_PER_LAYER = 4
GATHERS_OUTSIDE_LAYERS = 2  # the embedding and the draw


@dataclass(frozen=True)
class Footprint:
    weight_bytes: int = 0
    page_bytes: int = 0

    def __add__(self, other: "Footprint") -> "Footprint":
        return Footprint(self.weight_bytes + other.weight_bytes, self.page_bytes + other.page_bytes)


class _CountingBackend:
    """The part of a backend that loading uses. It reads no weights, and counts the CPU's padding, which a GPU lacks."""

    page_bytes = staticmethod(page_bytes)

    def __init__(self, rank: int) -> None:
        self.rank, self.weight_bytes = rank, 0

    def load_matrix(self, stack: Sequence[StoredRows], biases: Sequence[StoredRows] = ()) -> None:
        self.weight_bytes += matrix_bytes(stack) + vector_bytes(biases)

    def load_vector(self, stack: Sequence[StoredRows]) -> None:
        self.weight_bytes += vector_bytes(stack)


def footprint_of(spec: ModelSpec, checkpoint: Checkpoint, shares: Sequence[float], rank: int) -> Footprint:
    """It raises whatever loading would, so a checkpoint is refused before any rank reads it."""
    backend = _CountingBackend(rank)
    model = load_model(Shard(spec, Layout.of(spec, shares), checkpoint, cast(Backend, backend)))
    return Footprint(backend.weight_bytes, sum(cache.page_bytes for cache in model.caches))


def footprints(models: Sequence[tuple[ModelSpec, Checkpoint]], shares: Sequence[float]) -> list[Footprint]:
    """One for each rank."""
    return [sum((footprint_of(*model, shares, rank) for model in models), Footprint()) for rank in range(len(shares))]


def decode_ceiling(
    spec: ModelSpec, checkpoint: Checkpoint, shares: Sequence[float], bytes_per_s: float, gather_s: float
) -> float:
    """Tokens a second for one stream, if the largest rank did nothing but read its weights and gather."""
    read_bytes = max(rank.weight_bytes for rank in footprints([(spec, checkpoint)], shares))
    if not spec.tied_embedding:  # a step reads only one of its rows
        embedding_bytes = (
            spec.vocab_size * spec.hidden_size * min(ELEMENT_BYTES.get(dtype, 4) for dtype in checkpoint.dtypes)
        )
        read_bytes -= int(embedding_bytes * max(shares) / sum(shares))
    gathers = GATHERS_PER_LAYER * spec.layers + GATHERS_OUTSIDE_LAYERS if len(shares) > 1 else 0
    return 1 / (read_bytes / bytes_per_s + gathers * gather_s)
