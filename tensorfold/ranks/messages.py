"""What the leader and a rank say to each other, as msgpack over one ZeroMQ socket.

    rank    Hello          Surveyed          Joined        Loaded        Done
    leader        Survey            Assign          Load          Step ...

A busy rank also sends Working, and one that can't go on sends Failed. While ranks connect to each other,
each round of Share is answered with Shared.
"""

import msgspec

from tensorfold.backends.device import Device
from tensorfold.models.spec import ModelFiles
from tensorfold.ranks.fingerprint import Fingerprint
from tensorfold.ranks.step import Capacity, Outcome, Step


class Invitation(msgspec.Struct, frozen=True):
    """A line of JSON on the rank's standard input, where other users can't read it."""

    address: str
    identity: str  # a secret: the leader ignores any other


class _Message(msgspec.Struct, frozen=True, tag=True):
    pass


class Survey(_Message, frozen=True):
    device: str
    threads: int | None
    local_rank: int  # among the ranks that share its cores and GPUs
    local_ranks: int


class Assign(_Message, frozen=True):
    rank: int
    epoch: int
    models: list[ModelFiles]  # by a step's model number
    shares: tuple[float, ...]
    capacity: Capacity
    pages: int
    known_tokens: int
    transport: str


class Load(_Message, frozen=True):
    pass


class Shared(_Message, frozen=True):
    notes: list[bytes]  # by rank


class Hello(_Message, frozen=True):
    machine_id: str
    cores: tuple[int, ...]


class Surveyed(_Message, frozen=True):
    device: Device
    threads: int


class Joined(_Message, frozen=True):
    fingerprint: Fingerprint


class Share(_Message, frozen=True):
    note: bytes


class Heat(_Message, frozen=True):
    too_hot: bool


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


Order = Survey | Assign | Load | Shared | Step
Report = Hello | Surveyed | Joined | Share | Heat | Working | Loaded | Done | Failed

encode = msgspec.msgpack.encode
decode_order = msgspec.msgpack.Decoder(Order).decode
decode_report = msgspec.msgpack.Decoder(Report).decode
