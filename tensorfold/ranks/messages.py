"""What the leader and a rank say to each other, as msgpack over one ZeroMQ socket.

    rank    Hello          Joined        Loaded        Done
    leader        Assign          Load          Step ...

A busy rank also sends Working, and one that can't go on sends Failed.
"""

import msgspec

from tensorfold.models.spec import ModelFiles
from tensorfold.ranks.fingerprint import Fingerprint
from tensorfold.ranks.step import Capacity, Outcome, Step
from tensorfold.transport.shm import ShmAddress


class Invitation(msgspec.Struct, frozen=True):
    """A line of JSON on the rank's standard input, where other users can't read it."""

    address: str
    identity: str  # a secret: the leader ignores any other


class CpuShare(msgspec.Struct, frozen=True):
    threads: int
    cores: list[int]  # to stay on; empty leaves that to the kernel
    spin_us: int  # how long a wait spins before it sleeps


class _Message(msgspec.Struct, frozen=True, tag=True):
    pass


class Assign(_Message, frozen=True):
    rank: int
    epoch: int
    models: list[ModelFiles]  # by a step's model number
    shares: tuple[float, ...]
    capacity: Capacity
    pages: int
    known_tokens: int
    cpu: CpuShare
    gathers: ShmAddress


class Load(_Message, frozen=True):
    pass


class Hello(_Message, frozen=True):
    pass


class Joined(_Message, frozen=True):
    fingerprint: Fingerprint
    kernels: str


class Working(_Message, frozen=True):
    weight_bytes: int = 0


class Loaded(_Message, frozen=True):
    weight_bytes: int


class Done(_Message, frozen=True):
    """From rank 0 alone: all ranks have the same picks."""

    sequence: int
    outcome: Outcome


class Failed(_Message, frozen=True):
    reason: str


Order = Assign | Load | Step
Report = Hello | Joined | Working | Loaded | Done | Failed

encode = msgspec.msgpack.encode
decode_order = msgspec.msgpack.Decoder(Order).decode
decode_report = msgspec.msgpack.Decoder(Report).decode
