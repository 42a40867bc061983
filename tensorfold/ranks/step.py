"""A step: one pass through the model, as plain data. The leader decides everything in it."""

import msgspec

from tensorfold.backends.sampling import Sampling


class Opening(msgspec.Struct, frozen=True, array_like=True):
    """Gives a lane to a new sequence. What the lane held before is forgotten."""

    sampling: Sampling
    earlier_tokens: list[int] = []  # before the part's position; their keys and values are in its pages


class Part(msgspec.Struct, frozen=True, array_like=True):
    """Consecutive rows of one lane. It yields a pick for each scored row, then for each drawn one."""

    lane: int
    position: int
    tokens: list[int]
    new_pages: list[int] = []  # appended to the lane's page table
    opening: Opening | None = None
    scored_tokens: list[int] = []  # the first rows each score one of these
    drawn_rows: int = 0  # the last rows each draw a token

    @property
    def end(self) -> int:
        return self.position + len(self.tokens)

    @property
    def picks(self) -> int:
        return len(self.scored_tokens) + self.drawn_rows


class Step(msgspec.Struct, frozen=True, tag=True):
    epoch: int
    sequence: int
    layout_digest: str
    parts: list[Part]


class Capacity(msgspec.Struct, frozen=True):
    """The sizes that a rank's buffers are made for."""

    lanes: int
    step_rows: int
    page_rows: int
    window: int

    def pages_for(self, rows: int) -> int:
        return -(-rows // self.page_rows)
