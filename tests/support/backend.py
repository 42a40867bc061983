"""Runs single operations of the CPU backend on arrays."""

import contextlib
from dataclasses import dataclass

import numpy as np
import torch

from tensorfold.backends.cpu.backend import CpuBackend
from tensorfold.transport import shm

TORCH_DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}


def exchanges(ranks, piece_bytes=1 << 22, timeout_s=20):
    with contextlib.closing(shm.ShmRegion(ranks, piece_bytes)) as region:
        return [shm.attach(region.address, rank, timeout_s) for rank in range(ranks)]


def lone_backend(path="scalar", threads=1):
    return CpuBackend(exchanges(1)[0], path, threads)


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
        yield self.tensor.contiguous().view(torch.uint8).numpy()


def vector(values):
    return [Weights(torch.from_numpy(values[:, None]), "F32")]


def as_rows(backend, values):
    """Only within `record`. The padding is NaN, so a kernel that lets it in shows."""
    rows = backend.new_rows(values.shape[1])
    rows.buffer[:] = np.nan
    rows.buffer[: len(values), : rows.width] = values
    return rows


def apply(backend, operation, *arrays):
    count = len(arrays[0])
    recorded = backend.record(lambda: operation(*[as_rows(backend, values) for values in arrays]), count)
    recorded.run(count)
    return recorded.output.buffer[:count, : recorded.output.width].copy()


def assert_same_bits(actual, expected):
    np.testing.assert_array_equal(actual.view(np.uint32), expected.view(np.uint32))
