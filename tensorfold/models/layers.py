"""Layers that families share. Each loads its own rank's rows and returns whole activations."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from tensorfold.backends.interface import ALL_KEYS, Backend, Batch, Matrix, Pages, Rows, Vector
from tensorfold.errors import StartError
from tensorfold.models.checkpoint import Checkpoint
from tensorfold.models.shares import Layout, owned
from tensorfold.models.spec import ModelSpec


@dataclass(frozen=True)
class Shard:
    """One rank's view of a model."""

    spec: ModelSpec
    layout: Layout
    checkpoint: Checkpoint
    backend: Backend
    on_loaded: Callable[[], None] = lambda: None  # called after each matrix

    def matrix(self, stack: Mapping[str, tuple[int, range]], inputs: int, *, bias: bool = False) -> Matrix:
        """Fuses projections. `stack` maps each one's name to its output count and this rank's rows."""
        read = self.checkpoint.rows
        weights = [read(f"{name}.weight", (outputs, inputs), rows) for name, (outputs, rows) in stack.items()]
        if len({rows.dtype for rows in weights}) > 1:
            raise StartError(f"{' and '.join(stack)} are stored in different types. Save them in one.")
        biases = [read(f"{name}.bias", (outputs,), rows) for name, (outputs, rows) in stack.items() if bias]
        matrix = self.backend.load_matrix(weights, biases)
        self.on_loaded()
        return matrix

    def vector(self, name: str, size: int) -> Vector:
        """A norm's weight, which every rank holds whole."""
        return self.backend.load_vector([self.checkpoint.rows(f"{name}.weight", (size,))])

    def token_matrix(self, name: str) -> Matrix:
        """An embedding or an output head."""
        rows = owned(self.layout.vocabulary, self.backend.rank)
        return self.matrix({name: (self.spec.vocab_size, rows)}, self.spec.hidden_size)


class RmsNorm:
    def __init__(self, shard: Shard, name: str) -> None:
        self._backend, self._epsilon = shard.backend, shard.spec.norm_epsilon
        self._weight = shard.vector(name, shard.spec.hidden_size)

    def __call__(self, x: Rows) -> Rows:
        return self._backend.rms_norm(x, self._weight, self._epsilon)


class OutputProjection:
    """From whole inputs back to the whole hidden size."""

    def __init__(self, shard: Shard, name: str, inputs: int, *, bias: bool) -> None:
        self._backend, self._bounds = shard.backend, shard.layout.hidden
        rows = owned(self._bounds, shard.backend.rank)
        self._weights = shard.matrix({name: (shard.spec.hidden_size, rows)}, inputs, bias=bias)

    def __call__(self, x: Rows) -> Rows:
        return self._backend.gather(self._backend.linear(x, self._weights), self._bounds)


class Attention:
    """Grouped-query attention over sharded pages."""

    def __init__(self, shard: Shard, name: str, sliding_window: int | None) -> None:
        spec, layout, rank = shard.spec, shard.layout, shard.backend.rank
        self._backend, self._head_dim = shard.backend, spec.head_dim
        self._heads = layout.heads(rank)._replace(reach=min(sliding_window or ALL_KEYS, ALL_KEYS))
        self._kv_heads, self._epsilon = len(layout.kv_heads(rank)), spec.norm_epsilon
        self._bounds = tuple(head * spec.head_dim for head in layout.query_heads)
        self._pages: Pages = None
        self.page_bytes = shard.backend.page_bytes(self._kv_heads, spec.head_dim)

        kv_heads = layout.kv_heads(rank)
        queries = spec.query_heads * spec.head_dim, owned(self._bounds, rank)
        keys = spec.kv_heads * spec.head_dim, range(kv_heads.start * spec.head_dim, kv_heads.stop * spec.head_dim)
        stack = {f"{name}.q_proj": queries, f"{name}.k_proj": keys, f"{name}.v_proj": keys}
        self._qkv = shard.matrix(stack, spec.hidden_size, bias=spec.qkv_bias)
        self._output = OutputProjection(shard, f"{name}.o_proj", self._bounds[-1], bias=spec.output_bias)
        owned_heads = self._heads.owned
        normed = {"q_norm": range(owned_heads), "k_norm": range(owned_heads, owned_heads + self._kv_heads)}
        self._head_norms = [
            (heads, shard.vector(f"{name}.{norm}", spec.head_dim)) for norm, heads in normed.items() if spec.head_norms
        ]

    def allocate(self, pages: int) -> None:
        self._pages = self._backend.allocate_pages(pages, self._kv_heads, self._head_dim)

    def read(self, pages: Sequence[int]) -> NDArray[np.uint8]:
        return self._backend.read_pages(self._pages, pages)

    def write(self, pages: Sequence[int], content: NDArray[np.uint8]) -> None:
        self._backend.write_pages(self._pages, pages, content)

    def __call__(self, x: Rows, angles: Rows, batch: Batch) -> Rows:
        qkv = self._backend.linear(x, self._qkv)
        for normed, weight in self._head_norms:
            self._backend.norm_heads(qkv, normed, self._head_dim, weight, self._epsilon)
        heads = self._backend.attention(qkv, angles, self._heads, self._pages, batch)
        return self._output(self._backend.gather(heads, self._bounds))


class GatedMlp:
    def __init__(self, shard: Shard, name: str) -> None:
        spec = shard.spec
        self._backend, self._bounds = shard.backend, shard.layout.mlp
        rows = spec.mlp_size, owned(self._bounds, shard.backend.rank)
        stack = {f"{name}.gate_proj": rows, f"{name}.up_proj": rows}
        self._gate_up = shard.matrix(stack, spec.hidden_size, bias=spec.mlp_bias)
        self._down = OutputProjection(shard, f"{name}.down_proj", spec.mlp_size, bias=spec.mlp_bias)

    def __call__(self, x: Rows) -> Rows:
        activations = self._backend.silu_gate(self._backend.linear(x, self._gate_up))
        return self._down(self._backend.gather(activations, self._bounds))
