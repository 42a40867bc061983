"""Runs single operations of any backend on arrays, in poisoned buffers between guard bytes."""

import importlib
import math
from dataclasses import dataclass

import numpy as np
import pytest
import torch

from tensorfold import _kernels
from tensorfold.backends.cpu import memory as host_memory
from tensorfold.backends.cpu.backend import CpuBackend
from tests.support.ranks import exchanges

TORCH_DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}
GUARD_BYTES = 4096
POISON = 0xFF  # NaN in every float type


class Target:
    """A backend under test. `dtype` is that of its activations."""

    dtype = "F32"
    kv_dtype = "F16"

    def set_up(self, monkeypatch):
        self._guarded = []

    def check_guards(self):
        for region in self._guarded:
            assert (region[:GUARD_BYTES] == POISON).all(), "a kernel wrote before its buffer"
            assert (region[-GUARD_BYTES:] == POISON).all(), "a kernel wrote past its buffer"

    def poisoned(self, size_bytes, place="cpu"):
        self._guarded.append(torch.full((size_bytes + 2 * GUARD_BYTES,), POISON, dtype=torch.uint8, device=place))
        return self._guarded[-1][GUARD_BYTES:-GUARD_BYTES]

    def lone(self, threads=1):
        return self.ranks(1, threads)[0]

    def reference(self):
        """Whose bits every other way of running must give."""
        return self.lone()

    @property
    def rounding(self):
        """The most that storing an activation may change it, as a share."""
        return torch.finfo(TORCH_DTYPES[self.dtype]).eps / 2


class Cpu(Target):
    weight_dtypes = "BF16", "F16", "F32"
    product_error, exp_error, trig_error, attention_error = 3e-7, 5e-7, 2e-7, 1e-5

    def __init__(self, path):
        self.path = path

    def set_up(self, monkeypatch):
        super().set_up(monkeypatch)
        map_zeros = host_memory.map_zeros

        def map_poisoned(size_bytes, *, huge_pages):
            return map_zeros(size_bytes, huge_pages=True) if huge_pages else self.poisoned(size_bytes).numpy()

        monkeypatch.setattr(host_memory, "map_zeros", map_poisoned)

    def ranks(self, count, threads=1):
        return [CpuBackend(exchange, self.path, threads) for exchange in exchanges(count)]

    def reference(self):
        return CpuBackend(exchanges(1)[0], "scalar", 1)


class WaitingWire:
    """For ranks that are threads. They share a stream, so one's waiting kernel would block the others'."""

    def __init__(self, exchange):
        self._exchange, self.rank, self.ranks = exchange, exchange.rank, exchange.ranks
        self.fits_in_graphs = exchange.ranks == 1

    def all_gather(self, piece, pieces):
        self._exchange.start(piece.cpu().numpy().tobytes())
        self._exchange.wait()
        arrived = bytearray().join(self._exchange.piece(rank, len(piece)) for rank in range(self.ranks))
        pieces.copy_(torch.frombuffer(arrived, dtype=torch.uint8))

    def check(self):
        pass


class Cuda(Target):
    product_error = 3e-6  # for each input: tensor cores truncate their sums
    exp_error, trig_error = 2e-5, 5e-7  # exp goes by way of a float32 product and exp2

    def __init__(self, dtype, interpreted):
        self.dtype, self.weight_dtypes, self.interpreted = dtype, (dtype,), interpreted
        self.kv_dtype = "BF16" if dtype == "BF16" else "F16"
        self.attention_error = 4 * torch.finfo(TORCH_DTYPES[self.kv_dtype]).eps  # its weights are rounded like keys

    def set_up(self, monkeypatch):
        super().set_up(monkeypatch)
        if self.interpreted:
            importlib.import_module("tests.support.interpreter.sitecustomize")
        from tensorfold.backends.cuda.gpu import Gpu
        from tensorfold.backends.cuda.memory import GpuMemory

        def empty(memory, shape, dtype):
            return self.poisoned(math.prod(shape) * dtype.itemsize, self.gpu.place).view(dtype).view(shape)

        self.gpu = Gpu.claim(0)
        assert self.gpu.is_real != self.interpreted
        monkeypatch.setattr(GpuMemory, "empty", empty)

    def ranks(self, count, threads=1):
        from tensorfold.backends.cuda.backend import CudaBackend

        return [CudaBackend(self.gpu, WaitingWire(exchange), [self.dtype]) for exchange in exchanges(count)]


CPU_TARGETS = [pytest.param(Cpu(path), id=path) for path in _kernels.supported_paths()]
GPU_TARGETS = [pytest.param(Cuda(dtype, False), id=f"GPU {dtype}", marks=pytest.mark.gpu) for dtype in TORCH_DTYPES]
CUDA_TARGETS = [
    *(pytest.param(Cuda(dtype, True), id=f"interpreted {dtype}", marks=pytest.mark.triton) for dtype in ("F16", "F32")),
    *GPU_TARGETS,
]


@dataclass
class Weights:
    """StoredRows over a tensor."""

    tensor: torch.Tensor
    dtype: str

    @classmethod
    def random(cls, rng, shape, dtype):
        return cls(torch.from_numpy(rng.standard_normal(shape)).to(TORCH_DTYPES[dtype]), dtype)

    @property
    def shape(self):
        return tuple(self.tensor.shape)

    def as_float32(self):
        return self.tensor.float().numpy().ravel()

    def blocks(self):
        if len(self.tensor):
            yield self.tensor.contiguous().view(torch.uint8).numpy()

    def drop_from_page_cache(self):
        pass


def vector(values):
    return [Weights(torch.from_numpy(values[:, None]), "F32")]


def rounded(values, dtype):
    return torch.from_numpy(values).to(TORCH_DTYPES[dtype]).float().numpy()


def write(rows, values):
    torch.as_tensor(rows.buffer)[: len(values), : rows.width] = torch.from_numpy(values)
    return rows


def read(rows, count):
    return torch.as_tensor(rows.buffer)[:count, : rows.width].float().cpu().numpy().copy()


def new_rows(backend, width, *, float32=False):
    """Only within `record`."""
    return backend.new_rows(width, *([torch.float32] if float32 and not isinstance(backend, CpuBackend) else []))


def apply(backend, operation, *arrays):
    count = len(arrays[0])
    recorded = backend.record(lambda: operation(*[write(new_rows(backend, x.shape[1]), x) for x in arrays]), count)
    recorded.run(count)
    return read(recorded.output, count)


def assert_same_bits(actual, expected):
    np.testing.assert_array_equal(actual.view(np.uint32), expected.view(np.uint32))
