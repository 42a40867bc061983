"""The compilers that a GPU's bits depend on, and compiling with them ahead of the first step."""

import re
import subprocess
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
import triton
from triton.backends.nvidia import compiler

from tensorfold.backends.cuda.kernels.launch import only_compiling
from tensorfold.errors import StartError


def start_driver() -> None:
    """Triton builds its own way to the GPU on first use, which would otherwise be after the weights have loaded."""
    try:
        triton.runtime.driver.active.get_current_target()
    except (RuntimeError, AssertionError, OSError, subprocess.CalledProcessError) as error:
        raise StartError(
            "Triton can't build its module for the GPU, which takes a C compiler, Python's headers and libcuda.so.1. "
            f"On Debian and Ubuntu, install gcc and python3-dev. It said: {error}"
        ) from error


def describe(capability: int) -> str:
    """Triton chooses a ptxas by the GPU and the environment, and keys its cache by that one's version."""
    path, target = compiler.get_ptxas(capability).path, compiler.sm_arch_from_capability(capability)
    asked = subprocess.run([path, f"--gpu-name={target}", "--version"], capture_output=True, text=True)
    if asked.returncode:  # compiling would abort the process
        raise StartError(
            f"{path} is too old for this GPU ({target}). Unset TRITON_PTXAS_PATH and TRITON_PTXAS_BLACKWELL_PATH "
            "so that Triton uses its own, or install a newer torch."
        )
    ptxas = re.findall(r"V(\d[\d.]+)", asked.stdout)[0]
    torch_version = torch.__version__.partition("+")[0]
    return f"Triton {triton.__version__}, ptxas {ptxas}, torch {torch_version}, CUDA {torch.version.cuda}"


def compiling_ahead(shared_bytes: int, report: Callable[[str], None]) -> AbstractContextManager[None]:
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
        kernel._init_handles()  # or its first launch would, and Triton 3.6 runs a C compiler here
        loaded.add(kernel.hash)
        report(f"has compiled {len(loaded)} of its kernels")

    return only_compiling(load)
