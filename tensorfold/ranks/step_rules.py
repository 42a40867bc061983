"""A rank's check on each step. The kernels trust the indices that pass it."""

from collections.abc import Sequence
from typing import NamedTuple

from tensorfold.backends.sampling import Sampling
from tensorfold.errors import TensorFoldError
from tensorfold.ranks.step import LAST_DRAWN, PAGE_NAME, Capacity, DiskWork, Part, Step


class StepRefused(TensorFoldError):
    pass


class _LaneState(NamedTuple):
    rows: int
    pages: int
    drew: bool


class StepRules:
    def __init__(
        self, epoch: int, layout_digest: str, capacity: Capacity, pages: int, vocab_sizes: Sequence[int]
    ) -> None:
        self._epoch, self._layout_digest = epoch, layout_digest
        self._capacity, self._pages, self._vocab_sizes = capacity, pages, vocab_sizes
        self._next_sequence = 0
        self._lanes: dict[tuple[int, int], _LaneState] = {}  # by model and open lane

    def accept(self, step: Step) -> None:
        """Takes note of a sound step. One that is refused changes nothing."""
        try:
            _require(step.epoch == self._epoch, f"its epoch is {step.epoch}, not {self._epoch}")
            _require(step.layout_digest == self._layout_digest, "its layout digest is another group's")
            _require(step.sequence == self._next_sequence, f"step {self._next_sequence} was due")
            _require(0 <= step.model < len(self._vocab_sizes), "it names no model")
            _require(len({part.lane for part in step.parts}) == len(step.parts), "a lane has two parts")
            self._check_rows(step.parts)
            after = {(step.model, part.lane): self._after(step.model, part) for part in step.parts}
        except StepRefused as reason:
            raise StepRefused(f"step {step.sequence} was refused: {reason}") from None
        self._lanes.update(after)
        self._next_sequence += 1

    def accept_disk_work(self, work: DiskWork) -> None:
        moves = work.saves + work.restores
        _require(_all_below([page for _, page in moves], self._pages), "disk work names a page outside the pool")
        names = work.deletions + [name for name, _ in moves]
        _require(all(map(PAGE_NAME.fullmatch, names)), "disk work names no page on disk")

    def _check_rows(self, parts: list[Part]) -> None:
        rows = sum(len(part.tokens) for part in parts)
        _require(0 < rows <= self._capacity.step_rows, f"it has {rows} rows")
        prompt_rows = sum(len(part.tokens) for part in parts if part.drawn_rows < len(part.tokens))
        if prompt_rows == rows:
            _require(rows <= self._capacity.solo_rows, "it is longer than a solo pass")
        else:
            _require(prompt_rows <= self._capacity.chunk_rows, "it has more than a chunk of prompt beside a stream")

    def _after(self, model: int, part: Part) -> _LaneState:
        capacity, vocab_size = self._capacity, self._vocab_sizes[model]
        _require(0 <= part.lane < capacity.lanes, "a part names no lane")
        if part.opening is None:
            _require((model, part.lane) in self._lanes, "a part's lane was never opened")
            rows, pages, drew = self._lanes[model, part.lane]
        else:
            _require(_all_below(part.opening.earlier_tokens, vocab_size), "a token is outside the vocabulary")
            _require(_is_in_range(part.opening.sampling, vocab_size), "a sampling setting is out of range")
            rows, pages, drew = len(part.opening.earlier_tokens), 0, False
        pages += len(part.new_pages)
        _require(0 <= part.position <= rows <= capacity.window, "a part skips rows")
        _require(part.position < part.end <= capacity.window, "a part is empty or runs past the window")
        tokens = [] if part.tokens == [LAST_DRAWN] and drew and part.position == rows else part.tokens
        _require(_all_below(tokens + part.scored_tokens, vocab_size), "a token is outside the vocabulary")
        _require(_all_below(part.new_pages, self._pages), "a page is outside the pool")
        _require(capacity.pages_for(part.end) <= pages, "a part's rows have no page")
        _require(pages <= capacity.pages_for(capacity.window), "a lane has more pages than a window")
        _require(part.drawn_rows >= 0 and part.picks <= len(part.tokens), "a part has more picks than rows")
        return _LaneState(part.end, pages, part.drawn_rows > 0)


def _require(holds: bool, otherwise: str) -> None:
    if not holds:
        raise StepRefused(otherwise)


def _is_in_range(sampling: Sampling, vocab_size: int) -> bool:
    counts = [sampling.top_k, sampling.choice, sampling.logprobs or 0, sampling.prompt_length]
    biased = [token for token, _ in sampling.logit_bias]
    return sampling.seed >= 0 and _all_below(counts, 2**31) and _all_below(biased, vocab_size)


def _all_below(indices: list[int], limit: int) -> bool:
    return not indices or (min(indices) >= 0 and max(indices) < limit)
