"""Builds the emulator's C++ for this machine, once, and mirrors the structures of machine.h."""

import ctypes
import fcntl
import functools
import hashlib
import os
import platform
import subprocess
from ctypes import POINTER, c_bool, c_char, c_char_p, c_int, c_int32, c_uint32, c_uint64, c_void_p
from pathlib import Path

import triton

SOURCES = Path(__file__).parent
# No flag here changes a result: nothing is contracted or reordered.
FLAGS = [
    *("-std=c++20", "-O2", "-march=native", "-ffp-contract=off", "-fno-math-errno", "-fno-trapping-math"),
    *("-ftree-vectorize", "-fvect-cost-model=dynamic", "-fopenmp-simd", "-fno-strict-aliasing"),
    *("-shared", "-fPIC", "-fvisibility=hidden"),
    *(["-mprefer-vector-width=512"] if platform.machine() == "x86_64" else []),
]
REGION_SHIFT = 44


class Instruction(ctypes.Structure):
    _fields_ = ("handler", c_void_p), ("guard", c_int32), ("operands", c_int32 * 15)


class Region(ctypes.Structure):
    _fields_ = tuple((name, c_uint64) for name in ("data", "address", "span_bytes", "row_bytes", "stride_bytes"))


class Launch(ctypes.Structure):
    _fields_ = (
        *(("code", POINTER(Instruction)), ("initial_slots", c_void_p), ("regions", POINTER(Region))),
        *(("slot_count", c_uint32), ("region_count", c_uint32), ("grid", c_uint32 * 3), ("warps", c_uint32)),
        *(("shared_bytes", c_uint32), ("local_bytes", c_uint32)),
    )


class Report(ctypes.Structure):
    _fields_ = ("instruction", c_int32), ("region", c_int32), ("reason", c_char * 200)


@functools.cache
def library():
    """Kept beside Triton's compiled kernels, where rank processes find it too."""
    files = sorted([*SOURCES.glob("*.cpp"), *SOURCES.glob("*.h")])
    recipe = repr([platform.node(), FLAGS, *(file.read_text() for file in files)])
    path = Path(triton.knobs.cache.dir, f"emulator-{hashlib.sha256(recipe.encode()).hexdigest()[:16]}.so")
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not path.exists():
            unfinished, units = path.with_suffix(".part"), [file for file in files if file.suffix == ".cpp"]
            subprocess.run([os.environ.get("CXX", "c++"), *FLAGS, *units, "-o", unfinished], check=True)
            unfinished.rename(path)
    loaded = ctypes.CDLL(str(path))
    loaded.find_handler.argtypes, loaded.find_handler.restype = (c_char_p, c_int), c_void_p
    loaded.run.argtypes, loaded.run.restype = (POINTER(Launch), POINTER(Report)), c_bool
    return loaded


@functools.cache
def handler(name, operand_count):
    """None for an instruction that isn't modelled."""
    return library().find_handler(name.encode(), operand_count)
