"""Puts the emulator where Triton's CUDA driver would be, so that the backend runs unchanged."""

import collections
import functools
import struct

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.compiler import CUDABackend

from tensorfold.backends.cuda.gpu import Gpu
from tensorfold.backends.device import machine_id
from tests.support.ptx import native
from tests.support.ptx.kernel import Kernel

CAPABILITY, SHARED_BYTES, MOST_THREADS = 121, 99 << 10, 1024  # a GB10's

launches = collections.Counter()  # in this process, by the kernel's name


class Launcher:
    def __init__(self, source, metadata):
        self._signature = source.signature

    def __call__(self, x, y, z, stream, kernel, metadata, launch_metadata, enter_hook, exit_hook, *values):
        arguments = {
            name: struct.unpack("I", struct.pack("f", value))[0] if kind == "fp32" else value
            for (name, kind), value in zip(self._signature.items(), values, strict=True)
            if kind != "constexpr"
        }
        launches[kernel.name] += 1
        kernel.launch((x, y, z), arguments)


class Driver:
    launcher_cls = Launcher

    def __init__(self):
        self.utils = self

    def get_current_target(self):
        return GPUTarget("cuda", CAPABILITY, 32)

    def get_current_device(self):
        return "emulator"

    def get_current_stream(self, device):
        return 0

    def get_device_properties(self, device):
        return {"max_shared_mem": SHARED_BYTES}

    def load_binary(self, name, ptx, shared_bytes, device):
        kernel = Kernel(name, ptx.decode(), shared_bytes)
        return kernel, kernel, 0, 0, MOST_THREADS  # a module, a function, registers, spills and threads

    def unload_module(self, module):
        pass


@functools.cache
def install():
    """For the rest of this process, `Gpu.claim` gives an emulated GB10 whose memory is the host's."""
    native.library()
    triton.runtime.driver.set_active(Driver())
    # ptxas is left out, and the "binary" is the PTX. A hash of its own keeps that apart in Triton's cache.
    CUDABackend.make_cubin = lambda backend, ptx, *options: ptx.encode()
    CUDABackend.hash = lambda backend: f"emulated {backend.target.arch}"
    triton.runtime.cache.triton_key = lambda: triton.__version__  # or each process would hash 500 MB of compiler
    gpu = Gpu(torch.device("cpu"), "PTX emulator", machine_id(), f"sm_{CAPABILITY}", SHARED_BYTES, False)
    Gpu.claim = classmethod(lambda cls, local_rank: gpu)
