"""The leader's choice of one transport for all ranks."""

from collections.abc import Sequence
from typing import NamedTuple

from tensorfold.backends.device import Device
from tensorfold.errors import StartError


class Choice(NamedTuple):
    name: str
    reason: str


def choose_transport(asked: str, devices: Sequence[Device]) -> Choice:
    on_gpus = devices[0].backend == "cuda"
    own_gpus = on_gpus and len({device.memory.id for device in devices}) == len(devices)
    if asked == "nccl" and not own_gpus:
        raise StartError("--transport nccl needs a GPU for each rank. Lower --tp, or leave --transport out.")
    if asked == "gloo" and not on_gpus:
        raise StartError("--transport gloo needs GPUs. Leave --transport out.")
    if asked != "auto":
        return Choice(asked, "as asked")
    if own_gpus and len(devices) > 1:
        return Choice("nccl", "since each rank has a GPU")
    return Choice("shm", "which is slow, since ranks share a GPU" if on_gpus else "since the ranks are on one host")
