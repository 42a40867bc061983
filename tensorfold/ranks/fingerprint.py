"""All that ranks must agree on. It is compared before any weights load."""

import hashlib
import logging
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path

import msgspec

from tensorfold.backends.device import Device
from tensorfold.backends.interface import PAGE_ROWS
from tensorfold.errors import StartError
from tensorfold.models.checkpoint import Checkpoint
from tensorfold.models.digest import weights_digest
from tensorfold.models.spec import ModelFiles
from tensorfold.ranks.step import DRAFTER, TARGET, Capacity

LAYOUT_VERSION = 1  # raise it when steps, shards or pages change their meaning
_OF_DEVICE = "kv_dtype", "backend", "architecture", "toolchain"


class Fingerprint(msgspec.Struct, frozen=True):
    layout_version: int
    code_version: str
    checkpoint_digest: str
    drafter_digest: str | None
    config_digest: str
    shares: tuple[float, ...]
    weight_dtypes: tuple[str, ...]
    kv_dtype: str
    rope: str
    page_rows: int
    chunk_rows: int
    solo_rows: int
    backend: str
    architecture: str
    toolchain: str

    @classmethod
    def of_this_process(
        cls, models: Sequence[ModelFiles], shares: Sequence[float], capacity: Capacity, device: Device
    ) -> "Fingerprint":
        checkpoints = [Checkpoint.in_folder(Path(model.folder)) for model in models]
        digests = [weights_digest(checkpoint.files, _log_hashing) for checkpoint in checkpoints]
        spec = models[TARGET].spec
        return cls(
            layout_version=LAYOUT_VERSION,
            code_version=metadata.version("tensorfold"),
            checkpoint_digest=digests[TARGET],
            drafter_digest=digests[DRAFTER] if len(models) > DRAFTER else None,
            config_digest=_digest(spec),
            shares=tuple(map(float, shares)),
            weight_dtypes=tuple(checkpoints[TARGET].dtypes),
            kv_dtype="BF16" if device.backend == "cuda" and "BF16" in checkpoints[TARGET].dtypes else "F16",
            rope=f"{spec.rope.kind} {_digest(spec.rope)}",
            page_rows=PAGE_ROWS,
            chunk_rows=capacity.chunk_rows,
            solo_rows=capacity.solo_rows,
            backend=device.backend,
            architecture=device.architecture,
            toolchain=device.toolchain,
        )

    @property
    def layout_digest(self) -> str:
        return _digest(self)

    def require_same(self, other: "Fingerprint", other_name: str) -> None:
        for field in self.__struct_fields__:
            ours, theirs = getattr(self, field), getattr(other, field)
            if ours != theirs:
                raise StartError(
                    f"{other_name} has {field} = {theirs}, but {'rank 0' if field in _OF_DEVICE else 'the leader'} "
                    f"has {ours}. Give every rank the same release, checkpoint and kind of device."
                )


def _log_hashing(path: Path) -> None:
    logging.getLogger(__name__).info("Hashing %s, which is new or has changed", path.name)


def _digest(value: msgspec.Struct) -> str:
    return hashlib.sha256(msgspec.msgpack.encode(value)).hexdigest()[:16]
