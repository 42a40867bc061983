"""The one way that kernels are compiled and launched. It keeps multiplies from fusing with adds, as tiles differ."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

# For sm_121, ptxas 12.9 and 13.0 fuse a `mul.rn.f32x2` into an add in spite of --fmad=false. So LLVM must not pair
# floats. Triton takes this variable as a list of LLVM's switches, and keys its cache by it.
os.environ["DISABLE_LLVM_OPT"] = "nvptx-no-f32x2"

_on_compiled: ContextVar[Callable[[Any], None] | None] = ContextVar("on_compiled", default=None)


def launch(kernel: Any, grid: tuple[int, ...], *arguments: Any, **constants: Any) -> None:
    if not all(grid):  # a rank's piece may be empty
        return
    if on_compiled := _on_compiled.get():
        on_compiled(kernel.warmup(*arguments, grid=grid, **constants, enable_fp_fusion=False))
    else:
        kernel[grid](*arguments, **constants, enable_fp_fusion=False)


@contextmanager
def only_compiling(on_compiled: Callable[[Any], None]) -> Iterator[None]:
    """Meanwhile no launch runs. Each passes its compiled variant to `on_compiled`."""
    token = _on_compiled.set(on_compiled)
    try:
        yield
    finally:
        _on_compiled.reset(token)


def is_only_compiling() -> bool:
    return _on_compiled.get() is not None
