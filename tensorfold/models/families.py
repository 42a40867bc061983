"""The families that we serve, and what a rank expects of one."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from tensorfold.backends.interface import Batch, Rows
from tensorfold.errors import StartError
from tensorfold.models.layers import Shard
from tensorfold.models.llama import Llama


class LayerCache(Protocol):
    """What one layer keeps between steps."""

    page_bytes: int

    def allocate(self, pages: int) -> None: ...

    def read(self, pages: Sequence[int]) -> NDArray[np.uint8]:
        """As [page, KV head, byte]."""

    def write(self, pages: Sequence[int], content: NDArray[np.uint8]) -> None: ...


class Model(Protocol):
    @property
    def caches(self) -> Sequence[LayerCache]: ...

    def body(self, batch: Batch) -> Rows:
        """Every row's last hidden state."""

    def head(self, hidden: Rows) -> Rows:
        """This rank's shard of the logits."""


class Family(NamedTuple):
    architectures: tuple[str, ...]
    load: Callable[[Shard], Model]


FAMILIES = {"llama": Family(("LlamaForCausalLM", "LLaMAForCausalLM"), Llama)}  # by config.json's model_type

_RECOMPUTED_SUFFIX = "rotary_emb.inv_freq"  # saved by older tools, and ignored by transformers too


def load_model(shard: Shard) -> Model:
    model = FAMILIES[shard.spec.family].load(shard)
    if unused := [name for name in shard.checkpoint.unused_names if not name.endswith(_RECOMPUTED_SUFFIX)]:
        raise StartError(
            f"The checkpoint holds {min(unused)}, which config.json does not call for. Check that they belong together."
        )
    return model
