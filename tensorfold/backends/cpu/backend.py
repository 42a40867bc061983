"""The backend interface over the native kernels."""

import os
from collections import defaultdict
from collections.abc import Callable, Sequence

import msgspec
import numpy as np
from numpy.typing import NDArray

from tensorfold import _kernels
from tensorfold.backends.cpu import memory
from tensorfold.backends.device import Device
from tensorfold.backends.interface import Batch, Bounds, Draw, Indices, Pass, QueryHeads, StoredRows
from tensorfold.backends.lent_rows import LentRows
from tensorfold.backends.sampling import Pick, Sampling
from tensorfold.errors import StartError

PATH_VARIABLE = "TFRANK_CPU_PATH"
ACTIVATION_BYTES = 4


def vector_path() -> str:
    """The fastest path that this CPU has, unless the environment names another."""
    supported = _kernels.supported_paths()
    name = os.environ.get(PATH_VARIABLE) or supported[0]
    if name not in supported:
        raise StartError(f"{PATH_VARIABLE} is {name!r}, but this CPU runs only {', '.join(supported)}.")
    return name


def describe() -> Device:
    # Every vector path and compiler gives the same bits, so hosts may differ in theirs.
    return Device("cpu", vector_path(), "any", "any", memory.describe())


def _matrix_form(stack: Sequence[StoredRows]) -> tuple[_kernels.WeightType, int, int]:
    return _kernels.WeightType[stack[0].dtype], sum(rows.shape[0] for rows in stack), stack[0].shape[1]


def matrix_bytes(stack: Sequence[StoredRows]) -> int:
    return _kernels.matrix_bytes(*_matrix_form(stack))


def vector_bytes(stack: Sequence[StoredRows]) -> int:
    return _whole_panels(sum(rows.shape[0] for rows in stack)) * np.dtype(np.float32).itemsize


def page_bytes(kv_heads: int, head_dim: int) -> int:
    if head_dim > _kernels.MAX_HEAD_DIM:
        raise StartError(f"head_dim is {head_dim}, and the CPU backend computes at most {_kernels.MAX_HEAD_DIM}.")
    return kv_heads * _kernels.head_page_elements(head_dim) * np.dtype(np.float16).itemsize


def _whole_panels(width: int) -> int:
    return width + -width % _kernels.PANEL_WIDTH


def _buffer(max_rows: int, width: int) -> NDArray[np.float32]:
    stride = _whole_panels(width) + _kernels.PANEL_WIDTH
    storage = memory.map_zeros(max_rows * stride * ACTIVATION_BYTES, huge_pages=False)
    return storage.view(np.float32).reshape(max_rows, stride)


class CpuRows(LentRows[NDArray[np.float32]]):
    @property
    def native(self) -> _kernels.Rows:
        return _kernels.Rows(self.buffer, self.width)


class CpuBackend:
    _program: _kernels.Program  # these three exist while a pass is being recorded
    _max_rows: int
    _spares_by_width: defaultdict[int, list[NDArray[np.float32]]]

    def __init__(
        self,
        exchange: _kernels.Exchange,
        path: str,
        threads: int,
        spin_us: int = 0,
        still_working: Callable[[], None] = lambda: None,
    ) -> None:
        self.rank = exchange.rank
        self._exchange = exchange
        self._cpu = _kernels.Cpu(path, threads, spin_us)
        self._still_working = still_working
        self._arena = memory.WeightArena()
        self._whole_logits: dict[tuple[int, int], _kernels.Rows] = {}
        self._picks: list[Pick] = []

    @property
    def weight_bytes(self) -> int:
        return self._arena.used_bytes

    def load_matrix(self, stack: Sequence[StoredRows], biases: Sequence[StoredRows] = ()) -> _kernels.Matrix:
        storage = self._arena.take(matrix_bytes(stack))
        matrix = _kernels.Matrix(storage, *_matrix_form(stack), self.load_vector(biases) if biases else None)
        filled = 0
        for rows in stack:
            for block in rows.blocks():
                matrix.fill(filled, block)
                filled += len(block)
        return matrix

    def load_vector(self, stack: Sequence[StoredRows]) -> NDArray[np.float32]:
        values = np.concatenate([rows.as_float32() for rows in stack])
        vector = self._arena.take(vector_bytes(stack)).view(np.float32)
        vector[: len(values)] = values
        return vector

    page_bytes = staticmethod(page_bytes)

    def allocate_pages(self, pages: int, kv_heads: int, head_dim: int) -> NDArray[np.uint16]:
        storage = memory.map_zeros(pages * self.page_bytes(kv_heads, head_dim), huge_pages=False)
        return storage.view(np.uint16).reshape(pages, kv_heads, _kernels.head_page_elements(head_dim))

    def read_pages(self, pages: NDArray[np.uint16], numbers: Sequence[int]) -> NDArray[np.uint8]:
        return pages[list(numbers)].view(np.uint8)

    def write_pages(self, pages: NDArray[np.uint16], numbers: Sequence[int], content: NDArray[np.uint8]) -> None:
        pages.view(np.uint8)[list(numbers)] = content

    def record(self, forward: Callable[[], CpuRows], max_rows: int) -> Pass:
        program = self._program = _kernels.Program(self._cpu, max_rows)
        self._max_rows = max_rows
        self._spares_by_width = defaultdict(list)
        try:
            return Pass(lambda rows: program.run(rows, self._still_working), forward())
        finally:
            del self._program, self._max_rows, self._spares_by_width

    def new_rows(self, width: int) -> CpuRows:
        spares = self._spares_by_width[width]
        return CpuRows(spares.pop() if spares else _buffer(self._max_rows, width), width, spares)

    def embed(self, tokens: Indices, table: _kernels.Matrix, token_bounds: Bounds) -> CpuRows:
        offer = self.new_rows(table.inputs)
        self._program.embed(tokens, table, token_bounds[self.rank], offer.native)
        offers = self.gather(offer, tuple(rank * offer.width for rank in range(len(token_bounds))))
        out = self.new_rows(offer.width)
        self._program.keep_owned(tokens, token_bounds, offers.native, out.native)
        return out

    def select_rows(self, x: CpuRows, sources: Indices) -> CpuRows:
        out = self.new_rows(x.width)
        self._program.select_rows(sources, x.native, out.native)
        return out

    def linear(self, x: CpuRows, weights: _kernels.Matrix) -> CpuRows:
        out = self.new_rows(weights.outputs)
        self._program.linear(x.native, weights, out.native)
        return out

    logits = linear

    def add_into(self, residual: CpuRows, addend: CpuRows) -> None:
        self._program.add(residual.native, addend.native)

    def rms_norm(self, x: CpuRows, weight: NDArray[np.float32], epsilon: float) -> CpuRows:
        out = self.new_rows(x.width)
        self._program.rms_norm(x.native, weight, epsilon, out.native)
        return out

    def norm_heads(self, x: CpuRows, heads: range, head_dim: int, weight: NDArray[np.float32], epsilon: float) -> None:
        self._program.norm_heads(x.native, heads.start * head_dim, len(heads), head_dim, weight, epsilon)

    def silu_gate(self, gate_up: CpuRows) -> CpuRows:
        out = self.new_rows(gate_up.width // 2)
        self._program.silu_gate(gate_up.native, out.native)
        return out

    def rope_angles(self, positions: Indices, frequencies: Sequence[float], scale: float) -> CpuRows:
        out = self.new_rows(2 * len(frequencies))
        self._program.rope_angles(positions, frequencies, scale, out.native)
        return out

    def attention(
        self, qkv: CpuRows, angles: CpuRows, heads: QueryHeads, pages: NDArray[np.uint16], batch: Batch
    ) -> CpuRows:
        out = self.new_rows(heads.owned * angles.width)
        self._program.attention(
            qkv.native, angles.native, *heads, batch.lanes, batch.positions, batch.page_tables, pages, out.native
        )
        return out

    def gather(self, piece: CpuRows, bounds: Bounds) -> CpuRows:
        if self._exchange.ranks == 1:
            return piece
        out = self.new_rows(bounds[-1])
        self._program.gather(self._exchange, piece.native, bounds, out.native)
        return out

    def sampler(self, sampling: Sampling) -> _kernels.SamplingRule:
        return _kernels.SamplingRule(**msgspec.structs.asdict(sampling))

    def sample(self, logits: CpuRows, token_bounds: Bounds, known_tokens: int, draws: Sequence[Draw]) -> None:
        shape = len(logits.buffer), token_bounds[-1]
        if shape not in self._whole_logits:
            self._whole_logits[shape] = _kernels.Rows(_buffer(*shape), token_bounds[-1])
        picks = _kernels.sample(
            self._cpu, self._exchange, draws, token_bounds, known_tokens, logits.native, self._whole_logits[shape]
        )
        self._picks += [Pick(*pick) for pick in picks]

    def finish_step(self) -> list[Pick]:
        picks, self._picks = self._picks, []
        return picks
