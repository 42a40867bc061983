"""What the leader and a rank say to each other, as msgpack over one ZeroMQ socket.

    rank    Hello          Joined        Loaded            Ready        Done
    leader        Assign          Load          Allocate         Step ...

A busy rank also sends Working, and one that can't go on sends Failed.
"""

import msgspec

from tensorfold.backends.sampling import Pick
from tensorfold.models.spec import ModelSpec
from tensorfold.ranks.fingerprint import Fingerprint
from tensorfold.ranks.step import Capacity, Step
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
    folder: str
    spec: ModelSpec
    shares: tuple[float, ...]
    capacity: Capacity
    known_tokens: int
    cpu: CpuShare
    gathers: ShmAddress


class Load(_Message, frozen=True):
    pass


class Allocate(_Message, frozen=True):
    pages: int


class Hello(_Message, frozen=True):
    pass


class Joined(_Message, frozen=True):
    fingerprint: Fingerprint
    kernels: str


class Working(_Message, frozen=True):
    weight_bytes: int = 0


class Loaded(_Message, frozen=True):
    weight_bytes: int
    page_bytes: int


class Ready(_Message, frozen=True):
    pass


class Done(_Message, frozen=True):
    """From rank 0 alone: all ranks have the same picks."""

    sequence: int
    picks: list[Pick]


class Failed(_Message, frozen=True):
    reason: str


Order = Assign | Load | Allocate | Step
Report = Hello | Joined | Working | Loaded | Ready | Done | Failed

encode = msgspec.msgpack.encode
decode_order = msgspec.msgpack.Decoder(Order).decode
decode_report = msgspec.msgpack.Decoder(Report).decode
