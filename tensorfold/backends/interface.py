"""All that a model and a rank may ask of a device.

Every operation keeps the contract: a row's result depends on that row and its lane's earlier rows,
and never on the row count, the other rows, the shard or the thread count.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tensorfold import _kernels
from tensorfold.backends.sampling import Pick, Sampling

PAGE_ROWS = _kernels.PAGE_ROWS
ALL_KEYS = 2**30

Indices: TypeAlias = NDArray[np.int32]
Bounds: TypeAlias = tuple[int, ...]  # rank r owns the items from bounds[r] to bounds[r + 1]

# Each backend has its own types for these. Models only pass them along.
Rows: TypeAlias = Any  # activations, one row a token
Matrix: TypeAlias = Any
Vector: TypeAlias = Any
Pages: TypeAlias = Any  # one layer's keys and values
Sampler: TypeAlias = Any


class StoredRows(Protocol):
    """Some rows of a checkpoint's tensor, not yet read."""

    @property
    def dtype(self) -> str: ...

    @property
    def shape(self) -> tuple[int, int]: ...

    def blocks(self) -> Iterator[NDArray[np.uint8]]:
        """The rows' bytes, a few rows at a time."""

    def as_float32(self) -> NDArray[np.float32]: ...

    def drop_from_page_cache(self) -> None: ...


@dataclass(frozen=True)
class Batch:
    """A step's inputs. Recorded passes read these arrays in place, so each step overwrites them."""

    tokens: Indices
    positions: Indices
    lanes: Indices  # a lane's rows are adjacent and in order of position
    page_tables: Indices  # [lane, position // page rows]
    head_rows: Indices  # the rows that go on to the output head


class QueryHeads(NamedTuple):
    owned: int
    per_kv_head: int
    skipped: int  # the first KV head's query heads that earlier ranks own
    reach: int = ALL_KEYS  # how many keys each attends to, counting back from its own


class Draw(NamedTuple):
    sampler: Sampler
    history: Indices  # the lane's tokens, up to the row's own
    given: int | None = None  # score this token in place of drawing one


class Pass(NamedTuple):
    run: Callable[[int], None]  # takes the row count
    output: Rows  # where each run leaves its result


class Backend(Protocol):
    rank: int

    @property
    def weight_bytes(self) -> int: ...

    def load_matrix(self, stack: Sequence[StoredRows], biases: Sequence[StoredRows] = ()) -> Matrix:
        """One matrix whose outputs are those of `stack`, in order, kept at their stored width."""

    def load_vector(self, stack: Sequence[StoredRows]) -> Vector: ...

    def page_bytes(self, kv_heads: int, head_dim: int) -> int: ...

    def allocate_pages(self, pages: int, kv_heads: int, head_dim: int) -> Pages: ...

    def read_pages(self, pages: Pages, numbers: Sequence[int]) -> NDArray[np.uint8]:
        """A copy, as [page, KV head, byte]. A head's bytes don't depend on which rank holds it."""

    def write_pages(self, pages: Pages, numbers: Sequence[int], content: NDArray[np.uint8]) -> None: ...

    def record(self, forward: Callable[[], Rows], max_rows: int) -> Pass:
        """Captures the operations that `forward` calls, to be replayed for any row count."""

    # Operations, which may be called only within `record`.

    def embed(self, tokens: Indices, table: Matrix, token_bounds: Bounds) -> Rows:
        """Whole embeddings on every rank, from a table that is sharded by token."""

    def select_rows(self, x: Rows, sources: Indices) -> Rows: ...

    def linear(self, x: Rows, weights: Matrix) -> Rows: ...

    def logits(self, x: Rows, weights: Matrix) -> Rows:
        """A product that stays in float32, whatever type activations have."""

    def add_into(self, residual: Rows, addend: Rows) -> None: ...

    def rms_norm(self, x: Rows, weight: Vector, epsilon: float) -> Rows: ...

    def norm_heads(self, x: Rows, heads: range, head_dim: int, weight: Vector, epsilon: float) -> None:
        """An RMS norm of each of these heads of `x`, in place."""

    def silu_gate(self, gate_up: Rows) -> Rows:
        """silu(the first half of the columns) * the second half."""

    def rope_angles(self, positions: Indices, frequencies: Sequence[float], scale: float) -> Rows: ...

    def attention(self, qkv: Rows, angles: Rows, heads: QueryHeads, pages: Pages, batch: Batch) -> Rows:
        """Applies RoPE, stores the rows' keys and values, and attends to the lane's as stored."""

    def gather(self, piece: Rows, bounds: Bounds) -> Rows:
        """Every rank's columns, side by side."""

    # Sampling, which is not recorded.

    def sampler(self, sampling: Sampling) -> Sampler: ...

    def sample(self, logits: Rows, token_bounds: Bounds, known_tokens: int, draws: Sequence[Draw]) -> None:
        """Starts a pick for each row of `logits`, this rank's shard."""

    def finish_step(self) -> list[Pick]:
        """The step's one wait for the device. All ranks return the same picks."""
