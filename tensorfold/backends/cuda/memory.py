"""A rank's weights and pages in GPU memory."""

import math
from collections.abc import Sequence

import numpy as np
import torch

from tensorfold.backends.cuda.gpu import Gpu
from tensorfold.backends.cuda.kernels.numbers import GpuMatrix
from tensorfold.backends.stored import BITS, StoredMatrix, StoredVector
from tensorfold.errors import StartError

DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}  # in order of preference
SUGGESTED_SHARE = 0.8  # of the pages that did fit, which leaves room for step buffers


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

    def load_matrix(
        self, stack: Sequence[StoredMatrix], biases: Sequence[StoredVector], matrices: int = 1
    ) -> GpuMatrix:
        """Rows go from the file to their place a block at a time, so there is never a second copy."""
        packing, inputs, height = stack[0].packing, stack[0].shape[1], sum(rows.shape[0] for rows in stack)
        scales = factors = None
        if packing.group:
            codes = self.empty((height, math.ceil(inputs * BITS[packing.codes] / 8)), torch.uint8)
            scales_a_row = math.ceil(inputs / packing.group) * (1 + packing.has_offsets)
            scales = self.empty((height, scales_a_row), DTYPES.get(packing.scales, torch.uint8))
            by_row = np.repeat(
                np.array([rows.factor() for rows in stack], np.float32), [rows.shape[0] for rows in stack]
            )
            factors = self.empty((height,), torch.float32).copy_(torch.from_numpy(by_row))
        else:
            codes = self.empty((height, inputs), self.dtype)
        filled = 0
        for block in (block for rows in stack for block in rows.blocks()):
            place = slice(filled, filled := filled + len(block.codes))
            codes[place] = torch.from_numpy(block.codes).view(DTYPES.get(packing.codes, torch.uint8))
            if scales is not None:
                scales[place] = torch.from_numpy(block.scales).view(scales.dtype)
        if self._gpu.unified:  # where the files' cached pages would be that second copy
            for rows in stack:
                rows.drop_from_page_cache()
        self.weight_bytes += sum(each.nbytes for each in (codes, scales, factors) if each is not None)
        bias = self.load_vector(biases) if biases else None
        return GpuMatrix(codes, scales, factors, bias, packing, height // matrices, inputs, matrices)

    def load_vector(self, stack: Sequence[StoredVector]) -> torch.Tensor:
        values = torch.from_numpy(np.concatenate([rows.as_float32() for rows in stack]))
        self.weight_bytes += values.nbytes
        return self.empty(values.shape, torch.float32).copy_(values)

    def allocate(self, entries: int, heads: int, head_bytes: int) -> torch.Tensor:
        store = self.empty((entries, heads, head_bytes), torch.uint8)
        self._pool_bytes += store.nbytes
        return store
