"""Activations in a buffer that a pass lends out."""

from dataclasses import dataclass
from typing import Generic, TypeVar

BufferT = TypeVar("BufferT")


@dataclass(eq=False)
class LentRows(Generic[BufferT]):
    """When the model drops them, later operations of the pass reuse their buffer."""

    buffer: BufferT
    width: int
    spares: list[BufferT]

    def __del__(self) -> None:
        self.spares.append(self.buffer)
