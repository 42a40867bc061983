"""A rank's way from its assignment to being ready for steps."""

from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from tensorfold.backends.cpu.sizes import FLOAT_BYTES
from tensorfold.models.checkpoint import Checkpoint
from tensorfold.models.digest import weights_digest
from tensorfold.models.families import load_model
from tensorfold.models.shard import Shard
from tensorfold.models.shares import Layout, owned
from tensorfold.ranks import messages
from tensorfold.ranks.channel import RankEnd
from tensorfold.ranks.disk_worker import DiskWorker
from tensorfold.ranks.fingerprint import Fingerprint
from tensorfold.ranks.hardware import Hardware
from tensorfold.ranks.runner import Runner, largest_piece_values
from tensorfold.ranks.step import TARGET
from tensorfold.ranks.step_rules import StepRules
from tensorfold.ranks.weights.finding import mirrored_shard, own_copy
from tensorfold.ranks.weights.wire import Access
from tensorfold.transport.meeting import Meeting
from tensorfold.transport.network import Network

GATHER_TIMEOUT_S = 20


class LoadedRank(NamedTuple):
    number: int
    runners: list[Runner]  # by a step's model number
    rules: StepRules
    disks: list[DiskWorker]  # of pages, then of any states


def load(leader: RankEnd, assigned: messages.Assign, hardware: Hardware, network: Network) -> LoadedRank:
    def report_hashing(path: Path) -> None:
        leader.still_working(f"is hashing {path.name}")

    def report_loading() -> None:
        leader.still_working(f"has loaded {backend.weight_bytes / 2**20:,.0f} MiB")

    def ask_for_access() -> Access:
        leader.send(messages.NeedsWeights())
        return leader.expect(messages.WeightsAt).access

    rank, capacity, shares = assigned.rank, assigned.capacity, assigned.shares
    copies = [own_copy(model) for model in assigned.models]
    models = [
        replace(model, digest=weights_digest(paths, report_hashing)) if paths else model
        for model, paths in zip(assigned.models, copies, strict=True)
    ]
    fingerprint = Fingerprint.of_this_process(models, shares, capacity, hardware.device)
    leader.send(messages.Joined(fingerprint))

    leader.expect(messages.Load)
    piece_bytes = max(largest_piece_values(model.spec, shares, capacity) for model in models) * FLOAT_BYTES
    meeting = Meeting(rank, len(shares), leader.share, piece_bytes, GATHER_TIMEOUT_S, hardware.spin_us, network)
    backend = hardware.open_backend(assigned.transport, meeting, models[TARGET].dtypes, leader.still_working)
    loaded = []
    for model, paths in zip(models, copies, strict=True):
        paths = paths or mirrored_shard(model, shares, rank, ask_for_access, leader.still_working)
        shard = Shard(model.spec, Layout.of(model.spec, shares), Checkpoint.of_files(paths), backend, report_loading)
        loaded.append((shard, load_model(shard)))
    runners = [Runner(*each, capacity, assigned.pages, assigned.known_tokens) for each in loaded]

    disks = (
        [] if assigned.cache_dir is None else _disk_workers(Path(assigned.cache_dir).expanduser(), loaded[TARGET][0])
    )
    try:
        found = [disk.find(lambda: leader.still_working("is listing the pages on disk")) for disk in disks]
        leader.send(messages.Loaded(backend.weight_bytes, found))
    except OSError as error:
        leader.send(messages.Loaded(backend.weight_bytes, [[] for _ in disks], error.strerror or str(error)))

    vocab_sizes = [model.spec.vocab_size for model in models]
    rules = StepRules(
        assigned.epoch,
        fingerprint.layout_digest,
        capacity,
        assigned.pages,
        vocab_sizes,
        draft_head=models[TARGET].spec.draft_head,
    )
    return LoadedRank(rank, runners, rules, disks)


def _disk_workers(cache_dir: Path, shard: Shard) -> list[DiskWorker]:
    backend, layout = shard.backend, shard.layout
    workers = [DiskWorker(cache_dir, backend, shard.caches_of("page"), layout.attention.kv_heads(backend.rank))]
    if states := shard.caches_of("state"):
        workers.append(DiskWorker(cache_dir, backend, states, owned(layout.delta_rule.bounds, backend.rank)))
    return workers
