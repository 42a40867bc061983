"""Launches one PTX kernel on CPU tensors."""

import numpy as np
import torch

from tests.support.ptx import native
from tests.support.ptx.decoder import Program

MOST_PROGRAMS = 2**31 - 1, 65535, 65535  # along each axis of a grid
KEPT_ALIGNMENT_BYTES = 4096


class KernelFault(Exception):
    """What a GPU would get wrong, or might let pass."""


class Kernel:
    def __init__(self, name, ptx, shared_bytes):
        self.name, self._shared_bytes, self._program = name, shared_bytes, Program(ptx)
        self._initial_slots = np.array(self._program.initial_slots, np.uint32)
        self._tables = [
            ("a constant table", slot, torch.tensor(list(content), dtype=torch.uint8))
            for slot, content in self._program.tables
        ]

    def launch(self, grid, arguments):
        """`arguments` are by name, in the parameters' order: tensors, and the bits of anything else."""
        if any(size > most for size, most in zip(grid, MOST_PROGRAMS, strict=True)):
            raise KernelFault(f"{self.name}: a grid of {grid} is too large")
        program, slots, tensors, regions = self._program, self._initial_slots.copy(), [], []
        for name, slot, value in [*zip(arguments, program.parameters, arguments.values(), strict=False), *self._tables]:
            if isinstance(value, torch.Tensor):
                tensors.append((name, value))
                regions.append(_region(value, len(regions)))
                value = regions[-1].address
            slots[slot], slots[slot + 1] = value & 0xFFFFFFFF, value >> 32 & 0xFFFFFFFF

        launch = native.Launch(
            *(program.code, slots.ctypes.data, (native.Region * len(regions))(*regions), len(slots), len(regions)),
            *(grid, program.threads // 32, self._shared_bytes, program.local_bytes),
        )
        if not native.library().run(launch, report := native.Report()):
            lines = [f"{self.name}: {report.reason.decode()}", f"at {program.describe(report.instruction)}"]
            if report.region >= 0:
                name, tensor = tensors[report.region]
                lines.append(f"The tensor is {name}: {tensor.dtype} {list(tensor.shape)}, strides {tensor.stride()}")
            raise KernelFault("\n".join(lines))


def _region(tensor, index):
    """The bytes of this very view, at an address far from any other's that has the same alignment."""
    data, row_bytes, gapped = tensor.data_ptr(), tensor.element_size() if tensor.numel() else 0, []
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        stride_bytes = stride * tensor.element_size()
        if size == 1 or stride == 0 or row_bytes == 0:
            continue
        if stride_bytes == row_bytes:
            row_bytes *= size
        elif not gapped:
            gapped = [size, stride_bytes]
        elif stride_bytes == gapped[0] * gapped[1]:
            gapped[0] *= size
        else:
            raise NotImplementedError(f"A view of {tensor.shape} with strides {tensor.stride()} has two kinds of gap")
    rows, stride_bytes = gapped or (1, row_bytes)
    address = (2 * index + 3 << native.REGION_SHIFT - 1) + data % KEPT_ALIGNMENT_BYTES  # in the middle of its range
    return native.Region(data, address, (rows - 1) * stride_bytes + row_bytes, row_bytes, stride_bytes)
