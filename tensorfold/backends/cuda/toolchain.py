"""The compilers that a GPU's bits depend on, and compiling with them ahead of the first step."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import triton
from triton.backends.nvidia import compiler
from triton.runtime.errors import PTXASError

from tensorfold.backends.cuda.kernels.launch import only_compiling
from tensorfold.errors import StartError


def describe(capability: int) -> str:
    """Triton chooses among several ptxas by the GPU and the environment. This text of its choice keys its cache."""
    ptxas = re.findall(r"V(\d[\d.]+)", compiler.get_ptxas_version(capability))[0]
    torch_version = torch.__version__.partition("+")[0]
    return f"Triton {triton.__version__}, ptxas {ptxas}, torch {torch_version}, CUDA {torch.version.cuda}"


@contextmanager
def compiling_ahead(capability: int, shared_bytes: int, report: Callable[[str], None]) -> Iterator[None]:
    """Meanwhile a launch compiles its variant and loads it onto the GPU, and doesn't run it."""
    loaded: set[str] = set()

    def load(kernel: Any) -> None:
        if kernel.hash in loaded:
            return
        if kernel.metadata.shared > shared_bytes:
            raise StartError(
                f"For this model, the kernel {kernel.name} needs {kernel.metadata.shared >> 10} KiB of shared memory, "
                f"and the GPU has {shared_bytes >> 10}. Use --device cpu."
            )
        kernel._init_handles()  # which older Tritons spend on a C compiler, and a first launch would otherwise do
        loaded.add(kernel.hash)
        report(f"has compiled {len(loaded)} of its kernels")

    try:
        with only_compiling(load):
            yield
    except PTXASError as error:
        ptxas = compiler.get_ptxas(capability)
        raise StartError(
            f"{ptxas.path} (release {ptxas.version}) can't compile the kernels for sm_{capability}. Unset "
            "TRITON_PTXAS_PATH and TRITON_PTXAS_BLACKWELL_PATH so that Triton uses its own, or install a newer torch."
        ) from error
