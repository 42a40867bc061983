"""Loads pyverbs, whichever release the host's distribution ships."""

import contextlib
import ctypes
import importlib
import importlib.machinery
import importlib.util
import sys
from typing import Any

REMEDY = "Install the distribution's python3-pyverbs, and run tfrank on that same Python version"

_VERSION = f"python{sys.version_info.major}.{sys.version_info.minor}"
_SYSTEM_FOLDERS = ["/usr/lib/python3/dist-packages", f"/usr/lib64/{_VERSION}/site-packages"]


def is_available() -> bool:
    with contextlib.suppress(ImportError):
        return bool(module("qp"))
    return False


def library_finds_devices() -> bool:
    """Whether libibverbs does, which NCCL loads without pyverbs."""
    count = ctypes.c_int()
    with contextlib.suppress(OSError):
        library = ctypes.CDLL("libibverbs.so.1")
        library.ibv_get_device_list.restype = ctypes.c_void_p
        if devices := library.ibv_get_device_list(ctypes.byref(count)):
            library.ibv_free_device_list(ctypes.c_void_p(devices))
    return count.value > 0


def module(name: str) -> Any:
    # A private environment doesn't see system packages. This takes that one and leaves the others out.
    if importlib.util.find_spec("pyverbs") is None:
        spec = importlib.machinery.PathFinder.find_spec("pyverbs", _SYSTEM_FOLDERS)
        if spec is not None and spec.loader is not None:
            sys.modules["pyverbs"] = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(sys.modules["pyverbs"])
    return importlib.import_module(f"pyverbs.{name}")


def constant(name: str) -> int:
    """Older releases have `enums`. Newer ones have `libibverbs_enums`, and may group its names in classes."""
    try:
        names = module("libibverbs_enums")
    except ImportError:
        names = module("enums")
    return int(next(getattr(holder, name) for holder in (names, *vars(names).values()) if hasattr(holder, name)))
