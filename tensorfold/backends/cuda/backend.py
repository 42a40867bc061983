"""The backend interface over the Triton kernels."""

import functools
from collections import defaultdict, deque
from collections.abc import Callable, Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from tensorfold.backends.cuda.gpu import Gpu
from tensorfold.backends.cuda.kernels import attention, product, rowwise
from tensorfold.backends.cuda.memory import GpuMatrix, GpuMemory
from tensorfold.backends.cuda.places import Places
from tensorfold.backends.cuda.recording import Recording
from tensorfold.backends.cuda.sampling import GpuSampling, PendingPicks
from tensorfold.backends.cuda.wires import Gather, Wire
from tensorfold.backends.interface import PAGE_ROWS, Batch, Bounds, Draw, Indices, Pass, QueryHeads, StoredRows
from tensorfold.backends.lent_rows import LentRows
from tensorfold.backends.sampling import Pick, Sampling
from tensorfold.errors import StartError

ROW_ALIGNMENT = 16  # values, so that kernels can load 16 bytes at a time


class GpuRows(LentRows[torch.Tensor]):
    @property
    def values(self) -> torch.Tensor:
        return self.buffer[:, : self.width]


class CudaBackend:
    """Operations hold tensors and never GpuRows, which would keep their buffers from being reused."""

    _recording: Recording  # these four exist while a pass is being recorded
    _spares: defaultdict[tuple[int, torch.dtype], list[torch.Tensor]]
    _places: dict[tuple[int, ...], tuple[Places, torch.Tensor]]
    _unadded: tuple[GpuRows, GpuRows] | None  # a sum held back, for a norm that follows to take on

    def __init__(
        self, gpu: Gpu, wire: Wire, checkpoint_dtypes: Sequence[str], still_working: Callable[[], None] = lambda: None
    ) -> None:
        self.rank = wire.rank
        self._gpu, self._wire, self._still_working = gpu, wire, still_working
        self._memory = GpuMemory(gpu, checkpoint_dtypes)
        if self._memory.dtype == torch.bfloat16 and gpu.architecture == "interpreter":
            raise StartError("Triton's interpreter gets bfloat16 wrong. Unset TRITON_INTERPRET.")
        self._gather_for = functools.cache(lambda bounds: Gather(gpu, wire, bounds))
        self._sampling = GpuSampling(gpu, wire)
        self._pending_picks: list[PendingPicks] = []
        self._milestones: deque[torch.cuda.Event] = deque()

    @property
    def weight_bytes(self) -> int:
        return self._memory.weight_bytes

    def load_matrix(self, stack: Sequence[StoredRows], biases: Sequence[StoredRows] = ()) -> GpuMatrix:
        return self._memory.load_matrix(stack, biases)

    def load_vector(self, stack: Sequence[StoredRows]) -> torch.Tensor:
        return self._memory.load_vector(stack)

    def page_bytes(self, kv_heads: int, head_dim: int) -> int:
        return int(kv_heads * 2 * PAGE_ROWS * head_dim * self._memory.kv_dtype.itemsize)

    def allocate_pages(self, pages: int, kv_heads: int, head_dim: int) -> torch.Tensor:
        return self._memory.allocate_pages(pages, kv_heads, head_dim)

    def read_pages(self, pages: torch.Tensor, numbers: Sequence[int]) -> NDArray[np.uint8]:
        return np.asarray(pages.flatten(2).view(torch.uint8)[list(numbers)].cpu())

    def write_pages(self, pages: torch.Tensor, numbers: Sequence[int], content: NDArray[np.uint8]) -> None:
        pages.flatten(2).view(torch.uint8)[list(numbers)] = self._gpu.upload(content)

    def record(self, forward: Callable[[], GpuRows], max_rows: int) -> Pass:
        graphs = self._gpu.is_real and self._wire.fits_in_graphs
        recording = self._recording = Recording(self._gpu, max_rows, self._note_launches, graphs=graphs)
        self._spares, self._places, self._unadded = defaultdict(list), {}, None
        try:
            output = forward()
            self._settle_sum()
            return Pass(recording.run, output)
        finally:
            del self._recording, self._spares, self._places, self._unadded

    def new_rows(self, width: int, dtype: torch.dtype | None = None) -> GpuRows:
        self._settle_sum()  # every other operation starts here, and may read the sum
        stride, dtype = width + -width % ROW_ALIGNMENT, dtype or self._memory.dtype
        spares = self._spares[stride, dtype]
        buffer = spares.pop() if spares else self._memory.empty((self._recording.max_rows, stride), dtype)
        return GpuRows(buffer, width, spares)

    def embed(self, tokens: Indices, table: GpuMatrix, token_bounds: Bounds) -> GpuRows:
        own, width = token_bounds[self.rank : self.rank + 2], table.weights.shape[1]

        def own_rows(rows: int) -> Indices:
            return np.where((own[0] <= tokens[:rows]) & (tokens[:rows] < own[1]), tokens[:rows] - own[0], -1)

        def owners_offers(rows: int) -> Indices:
            owners = np.searchsorted(token_bounds[1:-1], tokens[:rows], side="right")
            return np.asarray(np.arange(rows) * self._wire.ranks + owners, np.int32)

        if self._wire.ranks == 1:
            return self._take_rows(table.weights, own_rows, torch.float32)
        offer = self._take_rows(table.weights, own_rows, self._memory.dtype)
        stride = offer.width = offer.buffer.shape[1]
        offers = self.gather(offer, tuple(rank * stride for rank in range(len(token_bounds))))
        return self._take_rows(offers.buffer.view(-1, stride)[:, :width], owners_offers, torch.float32)

    def select_rows(self, x: GpuRows, sources: Indices) -> GpuRows:
        return self._take_rows(x.values, lambda rows: sources[:rows], x.buffer.dtype)

    def linear(self, x: GpuRows, weights: GpuMatrix, dtype: torch.dtype | None = None) -> GpuRows:
        out = self.new_rows(len(weights.weights), dtype)
        self._append(product.product, x.values, *weights, out.values, self._gpu.shared_bytes)
        return out

    def logits(self, x: GpuRows, weights: GpuMatrix) -> GpuRows:
        return self.linear(x, weights, torch.float32)

    def add_into(self, residual: GpuRows, addend: GpuRows) -> None:
        self._settle_sum()
        self._unadded = residual, addend

    def rms_norm(self, x: GpuRows, weight: torch.Tensor, epsilon: float) -> GpuRows:
        addend = None
        if self._unadded is not None and self._unadded[0] is x:
            addend, self._unadded = self._unadded[1], None
        out = self.new_rows(x.width)
        self._append(rowwise.add_and_norm, x.values, addend and addend.values, weight, epsilon, out.values)
        return out

    def norm_heads(self, x: GpuRows, heads: range, head_dim: int, weight: torch.Tensor, epsilon: float) -> None:
        self._settle_sum()
        self._append(rowwise.norm_heads, x.values, heads, weight, epsilon)

    def silu_gate(self, gate_up: GpuRows) -> GpuRows:
        out = self.new_rows(gate_up.width // 2)
        self._append(rowwise.silu_gate, gate_up.values, out.values)
        return out

    def rope_angles(self, positions: Indices, frequencies: Sequence[float], scale: float) -> GpuRows:
        out = self.new_rows(2 * len(frequencies), torch.float32)
        on_gpu = self._input(lambda rows: positions[:rows]), self._gpu.upload(np.array(frequencies, np.float32))
        self._append(rowwise.rope_angles, *on_gpu, scale, out.values)
        return out

    def attention(self, qkv: GpuRows, angles: GpuRows, heads: QueryHeads, pages: torch.Tensor, batch: Batch) -> GpuRows:
        geometry = attention.Geometry(heads, angles.width)
        if (shape := (heads.owned, heads.per_kv_head, angles.width)) not in self._places:
            places = Places(self._gpu, self._recording, batch, geometry)
            scratch = self._memory.empty((places.scratch_rows, attention.scratch_width(geometry)), torch.float32)
            self._places[shape] = places, scratch
        places, scratch = self._places[shape]
        rotated, out = self.new_rows(heads.owned * angles.width, pages.dtype), self.new_rows(heads.owned * angles.width)
        queries, results = rotated.values, out.values

        def attend(rows: int) -> None:
            split = places.split_tiles, min(rows, places.scratch_rows)  # a graph's grid can't follow the step
            attention.attend(geometry, queries, pages, *split, places.page_tables, results, scratch)
            whole = places.whole_tiles, places.whole_tile_count
            attention.attend(geometry, queries, pages, *whole, places.page_tables, results)

        self._append(attention.rotate_and_store, geometry, qkv.values, angles.values, places.slots, queries, pages)
        self._append(attend)
        return out

    def gather(self, piece: GpuRows, bounds: Bounds) -> GpuRows:
        if self._wire.ranks == 1:
            return piece
        gather, dtype = self._gather_for(bounds), piece.buffer.dtype
        scratch, out = self.new_rows(self._wire.ranks * gather.piece_width, dtype), self.new_rows(bounds[-1], dtype)
        values, pieces, whole = piece.values, scratch.buffer.view(-1), out.values
        self._append(lambda rows: gather(values[:rows], pieces, whole))
        return out

    def sampler(self, sampling: Sampling) -> Sampling:
        return sampling

    def sample(self, logits: GpuRows, token_bounds: Bounds, known_tokens: int, draws: Sequence[Draw]) -> None:
        self._pending_picks.append(self._sampling.start(logits.values[: len(draws)], token_bounds, known_tokens, draws))

    def finish_step(self) -> list[Pick]:
        while self._milestones:  # so that a slow step isn't taken for a stuck one
            self._milestones.popleft().synchronize()
            self._still_working()
        self._gpu.wait()
        self._wire.check()
        pending, self._pending_picks = self._pending_picks, []
        return [pick for read in pending for pick in read()]

    def _note_launches(self) -> None:
        self._still_working()
        if self._gpu.is_real:
            self._milestones.append(torch.cuda.current_stream().record_event())

    def _append(self, launcher: Callable[..., None], *arguments: object) -> None:
        self._recording.operations.append(lambda rows: launcher(rows, *arguments))

    def _input(self, one_a_row: Callable[[int], Indices]) -> torch.Tensor:
        return self._recording.input(self._recording.max_rows, lambda out, rows: np.copyto(out[:rows], one_a_row(rows)))

    def _take_rows(self, table: torch.Tensor, sources: Callable[[int], Indices], dtype: torch.dtype) -> GpuRows:
        out = self.new_rows(table.shape[1], dtype)
        self._append(rowwise.take_rows, table, self._input(sources), out.values)
        return out

    def _settle_sum(self) -> None:
        if self._unadded is not None:
            (residual, addend), self._unadded = self._unadded, None
            self._append(rowwise.add_and_norm, residual.values, addend.values)
