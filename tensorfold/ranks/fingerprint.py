"""All that ranks must agree on. It is compared before any weights load."""

import hashlib
from collections.abc import Sequence
from importlib import metadata

import msgspec

from tensorfold.backends.cpu import backend as cpu
from tensorfold.errors import StartError
from tensorfold.models.checkpoint import Checkpoint
from tensorfold.models.digest import weights_digest
from tensorfold.models.spec import ModelSpec
from tensorfold.ranks.step import Capacity

LAYOUT_VERSION = 1  # raise it when steps, shards or pages change their meaning


class Fingerprint(msgspec.Struct, frozen=True):
    layout_version: int
    code_version: str
    checkpoint_digest: str
    config_digest: str
    shares: tuple[float, ...]
    weight_dtypes: tuple[str, ...]
    kv_dtype: str
    rope: str
    page_rows: int
    step_rows: int
    backend: str
    toolchain: str

    @classmethod
    def of_this_process(
        cls, checkpoint: Checkpoint, spec: ModelSpec, shares: Sequence[float], capacity: Capacity
    ) -> "Fingerprint":
        return cls(
            layout_version=LAYOUT_VERSION,
            code_version=metadata.version("tensorfold"),
            checkpoint_digest=weights_digest(checkpoint.files),
            config_digest=_digest(spec),
            shares=tuple(map(float, shares)),
            weight_dtypes=tuple(checkpoint.dtypes),
            kv_dtype="F16",
            rope=f"{spec.rope.kind} {_digest(spec.rope)}",
            page_rows=cpu.PAGE_ROWS,
            step_rows=capacity.step_rows,
            backend="cpu",
            toolchain=cpu.TOOLCHAIN,
        )

    @property
    def layout_digest(self) -> str:
        return _digest(self)

    def require_same(self, other: "Fingerprint", other_name: str) -> None:
        for field in self.__struct_fields__:
            ours, theirs = getattr(self, field), getattr(other, field)
            if ours != theirs:
                raise StartError(
                    f"{other_name} has {field} = {theirs}, but the leader has {ours}. "
                    "Give every rank the same release and the same checkpoint."
                )


def _digest(value: msgspec.Struct) -> str:
    return hashlib.sha256(msgspec.msgpack.encode(value)).hexdigest()[:16]
