"""What a rank needs to connect to the others."""

from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class Meeting:
    rank: int
    ranks: int
    share: Callable[[bytes], list[bytes]]  # a slow all-gather through the leader, for addresses and keys
    piece_bytes: int  # the most that a rank puts into one gather
    timeout_s: float
    spin_us: int = 0  # how long a wait spins before it sleeps
    address: str = "127.0.0.1"  # where the others can reach this rank
