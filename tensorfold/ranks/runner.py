"""Runs steps on one rank's shard of a model."""

from collections.abc import Sequence

import numpy as np

from tensorfold.backends.interface import Batch, Draw, Sampler
from tensorfold.backends.sampling import Pick
from tensorfold.models.families import Model
from tensorfold.models.layers import Shard
from tensorfold.models.shares import ROW_GRAIN, Layout
from tensorfold.models.spec import ModelSpec
from tensorfold.ranks.step import LAST_DRAWN, Capacity, Part

HEAD_ROWS = 48  # rows of logits held at once; a step with more picks takes them in turns


class Runner:
    def __init__(self, shard: Shard, model: Model, capacity: Capacity, pages: int, known_tokens: int) -> None:
        self._backend, self._token_bounds, self._known_tokens = shard.backend, shard.layout.vocabulary, known_tokens
        self._batch = batch = Batch(
            tokens=np.zeros(capacity.step_rows, np.int32),
            positions=np.zeros(capacity.step_rows, np.int32),
            lanes=np.zeros(capacity.step_rows, np.int32),
            page_tables=np.zeros((capacity.lanes, capacity.pages_for(capacity.window)), np.int32),
            head_rows=np.zeros(HEAD_ROWS, np.int32),
        )
        self._histories = np.zeros((capacity.lanes, capacity.window), np.int32)
        self._page_counts = [0] * capacity.lanes
        self._last_drawn = [0] * capacity.lanes
        self._samplers: dict[int, Sampler] = {}

        for cache in model.caches:
            cache.allocate(pages)
        backend = shard.backend
        self._body = backend.record(lambda: model.body(batch), capacity.step_rows)
        self._head = backend.record(
            lambda: model.head(backend.select_rows(self._body.output, batch.head_rows)), HEAD_ROWS
        )

    def run(self, parts: list[Part]) -> list[Pick]:
        rows = 0
        head_rows: list[int] = []
        draws: list[Draw] = []
        for part in parts:
            self._place(part, rows)
            count = len(part.tokens)
            drawn = ((offset, None) for offset in range(count - part.drawn_rows, count))
            for offset, given in (*enumerate(part.scored_tokens), *drawn):
                head_rows.append(rows + offset)
                history = self._histories[part.lane, : part.position + offset + 1]
                draws.append(Draw(self._samplers[part.lane], history, given))
            rows += count
        self._body.run(rows)

        for first in range(0, len(draws), HEAD_ROWS):
            turn = draws[first : first + HEAD_ROWS]
            self._batch.head_rows[: len(turn)] = head_rows[first : first + HEAD_ROWS]
            self._head.run(len(turn))
            self._backend.sample(self._head.output, self._token_bounds, self._known_tokens, turn)
        picks, unread = self._backend.finish_step(), 0
        for part in parts:
            unread += part.picks
            if part.drawn_rows:  # a lane that drew no token is about to end, and any will do
                self._last_drawn[part.lane] = max(0, picks[unread - 1].token)
        return picks

    def _place(self, part: Part, first_row: int) -> None:
        batch, lane = self._batch, part.lane
        if part.opening is not None:
            self._samplers[lane] = self._backend.sampler(part.opening.sampling)
            self._histories[lane, : len(part.opening.earlier_tokens)] = part.opening.earlier_tokens
            self._page_counts[lane] = 0
        if part.new_pages:
            held = self._page_counts[lane]
            self._page_counts[lane] += len(part.new_pages)
            batch.page_tables[lane, held : self._page_counts[lane]] = part.new_pages
        rows = slice(first_row, first_row + len(part.tokens))
        tokens = [self._last_drawn[lane]] if part.tokens == [LAST_DRAWN] else part.tokens
        batch.tokens[rows] = self._histories[lane, part.position : part.end] = tokens
        batch.positions[rows] = np.arange(part.position, part.end)
        batch.lanes[rows] = lane


def largest_piece_values(spec: ModelSpec, shares: Sequence[float], capacity: Capacity) -> int:
    """An upper bound on the values that one rank puts into one gather."""
    layout = Layout.of(spec, shares)
    mlp, heads, tokens = (int(np.diff(bounds).max()) for bounds in (layout.mlp, layout.query_heads, layout.vocabulary))
    widest = max(spec.hidden_size + ROW_GRAIN, mlp, heads * spec.head_dim)  # an embedding crosses whole, and padded
    return max(capacity.step_rows * widest, HEAD_ROWS * max(tokens, ROW_GRAIN))
