"""The leader's choice of one transport for all ranks."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from tensorfold.errors import StartError
from tensorfold.ranks.messages import Surveyed
from tensorfold.transport import verbs
from tensorfold.transport.nccl_settings import nccl_obstacle
from tensorfold.transport.network import roce_links

LEAST_LOCKABLE_BYTES = 1 << 30  # RoCE locks two slots a rank, each for a whole prompt step


class Choice(NamedTuple):
    name: str
    reason: str


def choose_transport(asked: str, names: Sequence[str], surveys: Sequence[Surveyed], *, one_host: bool) -> Choice:
    """A transport that was asked for and can't work is an error."""
    for name, survey in zip(names, surveys, strict=True):  # now, and not after a download
        if survey.device.kind != surveys[0].device.kind:
            raise StartError(
                f"{name} has {survey.device.kind}, but {names[0]} has {surveys[0].device.kind}. "
                "Give every host the same kind of GPU and the same torch, or use --device cpu."
            )
    on_gpus, networks = surveys[0].device.backend == "cuda", [survey.network for survey in surveys]
    own_gpus = on_gpus and len({survey.device.memory.id for survey in surveys}) == len(surveys)
    versions = [survey.device.nccl_version for survey in surveys]
    obstacles = {
        "shm": None if one_host else "the ranks are on several hosts",
        "nccl": nccl_obstacle(networks, versions) if own_gpus else "it needs a GPU for each rank",
        "roce": roce_obstacle(names, surveys),
    }
    if obstacle := obstacles.get(asked):
        raise StartError(f"--transport {asked} can't start: {obstacle}. Leave it out, or run `tfrank doctor`.")
    if asked != "auto":
        return Choice(asked, "as asked")
    if own_gpus and len(surveys) > 1 and (one_host or all(network.has_infiniband for network in networks)):
        return Choice("nccl", f"since each rank has a GPU {'of one host' if one_host else 'and InfiniBand'}")
    if one_host:
        return Choice("shm", "slowly, since ranks share a GPU" if on_gpus else "since the ranks are on one host")
    if obstacles["roce"] is None:
        return Choice("roce", "since every two ranks have a link")
    if obstacles["nccl"] is None:
        return Choice("nccl", f"and not RoCE: {obstacles['roce']}")
    return Choice("tcp", f"and not RoCE: {obstacles['roce']}" + (f"; nor NCCL: {obstacles['nccl']}" if on_gpus else ""))


def roce_obstacle(names: Sequence[str], surveys: Sequence[Surveyed]) -> str | None:
    for name, survey in zip(names, surveys, strict=True):
        if not survey.network.ports:
            return f"{name} has no RoCE port that is up"
        if not survey.has_verbs:
            return f"{name} lacks pyverbs. {verbs.REMEDY}"
        if survey.lockable_bytes is not None and survey.lockable_bytes < LEAST_LOCKABLE_BYTES:
            return f"{name} may lock only {survey.lockable_bytes >> 20} MiB"
    for (name, ours), (other, theirs) in itertools.combinations(zip(names, surveys, strict=True), 2):
        if not roce_links(ours.network, theirs.network):
            return f"no RoCE port of {name} shares a subnet with one of {other}"
    return None
