"""The leader's choice of one transport for all ranks."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from tensorfold.errors import StartError
from tensorfold.ranks.messages import Surveyed
from tensorfold.transport import verbs
from tensorfold.transport.network import roce_links


class Choice(NamedTuple):
    name: str
    reason: str


def choose_transport(asked: str, names: Sequence[str], surveys: Sequence[Surveyed], *, one_host: bool) -> Choice:
    """A transport that was asked for and can't work is an error."""
    on_gpus = surveys[0].device.backend == "cuda"
    own_gpus = on_gpus and len({survey.device.memory.id for survey in surveys}) == len(surveys)
    obstacles = {
        "shm": None if one_host else "the ranks are on several hosts",
        "nccl": None if own_gpus else "it needs a GPU for each rank",
        "roce": roce_obstacle(names, surveys),
    }
    if obstacle := obstacles.get(asked):
        raise StartError(f"--transport {asked} can't start: {obstacle}. Leave it out, or run `tfrank doctor`.")
    if asked != "auto":
        return Choice(asked, "as asked")
    if one_host and own_gpus and len(surveys) > 1:
        return Choice("nccl", "since each rank has a GPU of one host")
    if one_host:
        return Choice("shm", "slowly, since ranks share a GPU" if on_gpus else "since the ranks are on one host")
    if obstacles["roce"] is None:
        return Choice("roce", "since every two ranks have a link")
    return Choice("nccl" if own_gpus else "tcp", f"and not RoCE: {obstacles['roce']}")


def roce_obstacle(names: Sequence[str], surveys: Sequence[Surveyed]) -> str | None:
    for name, survey in zip(names, surveys, strict=True):
        if not survey.network.ports:
            return f"{name} has no RoCE port that is up"
        if not survey.has_verbs:
            return f"{name} lacks pyverbs. {verbs.REMEDY}"
    for (name, ours), (other, theirs) in itertools.combinations(zip(names, surveys, strict=True), 2):
        if not roce_links(ours.network, theirs.network):
            return f"no RoCE port of {name} shares a subnet with one of {other}"
    return None
