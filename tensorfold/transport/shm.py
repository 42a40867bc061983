"""The all-gather between ranks on one host, through shared memory.

The region is an anonymous file with no name in /dev/shm, so the kernel frees it when its last
process ends, however that happens.
"""

import mmap
import os

import msgspec
import numpy as np

from tensorfold._kernels import Exchange, ShmExchange


class ShmAddress(msgspec.Struct, frozen=True):
    path: str
    ranks: int
    piece_bytes: int


class ShmRegion:
    """Holds a region open for ranks of the same user to attach to."""

    def __init__(self, ranks: int, piece_bytes: int) -> None:
        self._fd = os.memfd_create("tensorfold-gathers")
        os.ftruncate(self._fd, ShmExchange.region_bytes(ranks, piece_bytes))
        self.address = ShmAddress(f"/proc/{os.getpid()}/fd/{self._fd}", ranks, piece_bytes)

    def close(self) -> None:
        os.close(self._fd)


def attach(address: ShmAddress, rank: int, timeout_s: float, spin_us: int = 0) -> Exchange:
    with open(address.path, "r+b") as file:
        region = mmap.mmap(file.fileno(), 0)
    return ShmExchange(np.frombuffer(region, np.uint8), rank, address.ranks, address.piece_bytes, timeout_s, spin_us)
