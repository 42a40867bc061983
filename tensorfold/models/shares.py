"""How a model splits across ranks. Every matrix is cut by its output rows, and heads stay whole."""

import itertools
import math
from collections.abc import Sequence
from fractions import Fraction

import msgspec

from tensorfold.backends.interface import Bounds, QueryHeads
from tensorfold.models.spec import ModelSpec

ROW_GRAIN = 16  # cuts fall on multiples of this, so that no rank computes a part-filled panel


def split(count: int, shares: Sequence[float], grain: int = 1) -> Bounds:
    """Cuts `count` items in proportion to `shares`, as nearly as whole grains allow."""
    grains, total = math.ceil(count / grain), sum(map(Fraction, shares))
    due = [grains * Fraction(share) / total for share in shares]
    sizes = [math.floor(amount) for amount in due]
    most_owed_first = sorted(range(len(shares)), key=lambda rank: sizes[rank] - due[rank])
    for rank in most_owed_first[: grains - sum(sizes)]:
        sizes[rank] += 1
    return tuple(min(count, end * grain) for end in itertools.accumulate(sizes, initial=0))


def owned(bounds: Bounds, rank: int) -> range:
    return range(bounds[rank], bounds[rank + 1])


class Layout(msgspec.Struct, frozen=True):
    """Every rank's part of each sharded dimension. A part may be empty."""

    query_heads: Bounds
    hidden: Bounds
    mlp: Bounds
    vocabulary: Bounds
    queries_per_kv_head: int

    @classmethod
    def of(cls, spec: ModelSpec, shares: Sequence[float]) -> "Layout":
        return cls(
            query_heads=split(spec.query_heads, shares),
            hidden=split(spec.hidden_size, shares, ROW_GRAIN),
            mlp=split(spec.mlp_size, shares, ROW_GRAIN),
            vocabulary=split(spec.vocab_size, shares, ROW_GRAIN),
            queries_per_kv_head=spec.query_heads // spec.kv_heads,
        )

    def kv_heads(self, rank: int) -> range:
        """Those that the rank's query heads read. One whose group straddles ranks lives on each."""
        heads = owned(self.query_heads, rank)
        if not heads:
            return range(0)
        return range(heads[0] // self.queries_per_kv_head, heads[-1] // self.queries_per_kv_head + 1)

    def heads(self, rank: int) -> QueryHeads:
        heads = owned(self.query_heads, rank)
        return QueryHeads(len(heads), self.queries_per_kv_head, heads.start % self.queries_per_kv_head)
