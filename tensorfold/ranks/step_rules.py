"""A rank's check on each step. The kernels trust the indices that pass it."""

from tensorfold.errors import TensorFoldError
from tensorfold.ranks.step import Capacity, Part, Step


class StepRefused(TensorFoldError):
    pass


class StepRules:
    def __init__(self, epoch: int, layout_digest: str, capacity: Capacity, pages: int, vocab_size: int) -> None:
        self._epoch, self._layout_digest = epoch, layout_digest
        self._capacity, self._pages, self._vocab_size = capacity, pages, vocab_size
        self._next_sequence = 0
        self._rows_and_pages: dict[int, tuple[int, int]] = {}  # of each open lane

    def accept(self, step: Step) -> None:
        """Takes note of a sound step. One that is refused changes nothing."""
        try:
            _require(step.epoch == self._epoch, f"its epoch is {step.epoch}, not {self._epoch}")
            _require(step.layout_digest == self._layout_digest, "its layout digest is another group's")
            _require(step.sequence == self._next_sequence, f"step {self._next_sequence} was due")
            _require(len({part.lane for part in step.parts}) == len(step.parts), "a lane has two parts")
            rows = sum(len(part.tokens) for part in step.parts)
            _require(0 < rows <= self._capacity.step_rows, f"it has {rows} rows")
            after = {part.lane: self._after(part) for part in step.parts}
        except StepRefused as reason:
            raise StepRefused(f"step {step.sequence} was refused: {reason}") from None
        self._rows_and_pages.update(after)
        self._next_sequence += 1

    def _after(self, part: Part) -> tuple[int, int]:
        capacity = self._capacity
        _require(0 <= part.lane < capacity.lanes, "a part names no lane")
        if part.opening is None:
            _require(part.lane in self._rows_and_pages, "a part's lane was never opened")
            rows, pages = self._rows_and_pages[part.lane]
        else:
            _require(_all_below(part.opening.earlier_tokens, self._vocab_size), "a token is outside the vocabulary")
            rows, pages = len(part.opening.earlier_tokens), 0
        pages += len(part.new_pages)
        _require(0 <= part.position <= rows, "a part skips rows")
        _require(part.position < part.end <= capacity.window, "a part is empty or runs past the window")
        _require(_all_below(part.tokens + part.scored_tokens, self._vocab_size), "a token is outside the vocabulary")
        _require(_all_below(part.new_pages, self._pages), "a page is outside the pool")
        _require(capacity.pages_for(part.end) <= pages, "a part's rows have no page")
        _require(pages <= capacity.pages_for(capacity.window), "a lane has more pages than a window")
        _require(part.drawn_rows >= 0 and part.picks <= len(part.tokens), "a part has more picks than rows")
        return part.end, pages


def _require(holds: bool, otherwise: str) -> None:
    if not holds:
        raise StepRefused(otherwise)


def _all_below(indices: list[int], limit: int) -> bool:
    return not indices or (min(indices) >= 0 and max(indices) < limit)
