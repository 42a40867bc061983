"""Activations in a buffer that a pass lends out."""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Generic, Self, TypeVar

BufferT = TypeVar("BufferT")


@dataclass(eq=False)
class LentRows(Generic[BufferT]):
    """When the model drops them, and all views of them, later operations of the pass reuse their buffer."""

    buffer: BufferT
    width: int
    spares: list[BufferT]
    first_column: int = 0
    viewed: "LentRows[BufferT] | None" = None

    def columns(self, start: int, stop: int) -> Self:
        assert 0 <= start <= stop <= self.width
        return replace(self, width=stop - start, first_column=self.first_column + start, viewed=self)

    def split(self, widths: Iterable[int]) -> list[Self]:
        return list(itertools.starmap(self.columns, itertools.pairwise(itertools.accumulate(widths, initial=0))))

    def __del__(self) -> None:
        if self.viewed is None:
            self.spares.append(self.buffer)
