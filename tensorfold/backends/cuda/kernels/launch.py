"""The one way that kernels are launched."""

from typing import Any


def launch(kernel: Any, grid: tuple[int, ...], *arguments: Any, **constants: Any) -> None:
    if all(grid):  # a rank's piece may be empty
        # Left to itself, the compiler might fuse a multiply and an add for one tile shape and not another.
        kernel[grid](*arguments, **constants, enable_fp_fusion=False)
