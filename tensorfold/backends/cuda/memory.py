"""A rank's weights and pages in GPU memory."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from tensorfold.backends.cuda.gpu import Gpu
from tensorfold.backends.interface import PAGE_ROWS, StoredRows
from tensorfold.errors import StartError

DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}  # in order of preference
SUGGESTED_SHARE = 0.8  # of the pages that did fit, which leaves room for step buffers


class GpuMatrix(NamedTuple):
    weights: torch.Tensor  # [output, input], as stored
    bias: torch.Tensor | None


class GpuMemory:
    def __init__(self, gpu: Gpu, checkpoint_dtypes: Sequence[str]) -> None:
        self._gpu = gpu
        self.dtype = next(dtype for name, dtype in DTYPES.items() if name in checkpoint_dtypes)  # of activations
        self.kv_dtype = torch.bfloat16 if self.dtype == torch.bfloat16 else torch.float16
        self.weight_bytes = self._pool_bytes = 0

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        try:
            return torch.empty(shape, dtype=dtype, device=self._gpu.place)
        except torch.OutOfMemoryError:
            fitting_gib = SUGGESTED_SHARE * self._pool_bytes / 2**30
            remedy = f"Try --memory-gib {fitting_gib:.3g}" if self._pool_bytes else "Raise --tp"
            raise StartError(
                f"The {self._gpu.name} ran out of memory with {self.weight_bytes / 2**30:.2f} GiB of weights and "
                f"{self._pool_bytes / 2**30:.2f} GiB of pages in place. {remedy}, or stop what else uses the GPU."
            ) from None

    def load_matrix(self, stack: Sequence[StoredRows], biases: Sequence[StoredRows]) -> GpuMatrix:
        """Rows go from the file to their place a block at a time, so there is never a second copy."""
        weights = self.empty((sum(rows.shape[0] for rows in stack), stack[0].shape[1]), self.dtype)
        filled = 0
        for rows in stack:
            for block in rows.blocks():
                weights[filled : filled + len(block)] = torch.from_numpy(block).view(DTYPES[rows.dtype])
                filled += len(block)
            if self._gpu.unified:  # where the file's cached pages would be that second copy
                rows.drop_from_page_cache()
        self.weight_bytes += weights.nbytes
        return GpuMatrix(weights, self.load_vector(biases) if biases else None)

    def load_vector(self, stack: Sequence[StoredRows]) -> torch.Tensor:
        values = torch.from_numpy(np.concatenate([rows.as_float32() for rows in stack]))
        self.weight_bytes += values.nbytes
        return self.empty(values.shape, torch.float32).copy_(values)

    def allocate_pages(self, pages: int, kv_heads: int, head_dim: int) -> torch.Tensor:
        pool = self.empty((pages, kv_heads, 2, PAGE_ROWS, head_dim), self.kv_dtype)
        self._pool_bytes += pool.nbytes
        return pool
