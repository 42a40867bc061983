"""Where a step's rows sit in the pool, in the form that the attention kernels read."""

import itertools

import numpy as np
import torch

from tensorfold.backends.cuda.gpu import Gpu
from tensorfold.backends.cuda.kernels.attention import TILE_FIELDS, Geometry
from tensorfold.backends.cuda.recording import MAX_GRAPH_ROWS, Recording
from tensorfold.backends.interface import PAGE_ROWS, Batch, Indices


class Places:
    """One for all the layers of a pass.

    The lanes with the fewest rows are split by strand, as far as the scratch space goes. That takes in
    every row of a graph, and the streams beside a prompt.
    """

    def __init__(self, gpu: Gpu, recording: Recording, batch: Batch, geometry: Geometry) -> None:
        self._gpu, self._batch, self._geometry = gpu, batch, geometry
        self.scratch_rows = min(recording.max_rows, MAX_GRAPH_ROWS)
        self.page_tables = torch.zeros(batch.page_tables.shape, dtype=torch.int32, device=gpu.place)
        self._sent_page_tables = np.zeros_like(batch.page_tables)
        self._split: list[range] = []
        self._whole: list[range] = []
        self.whole_tile_count = 0
        self.slots = recording.input(recording.max_rows, self._fill_slots)  # first: the others use what it finds
        self.split_tiles = recording.input(self.scratch_rows * TILE_FIELDS.value, self._fill_split_tiles)
        self.whole_tiles = recording.input(recording.max_rows * TILE_FIELDS.value, self._fill_whole_tiles)

    def _fill_slots(self, slots: Indices, rows: int) -> None:
        lanes, positions = self._batch.lanes[:rows], self._batch.positions[:rows]
        slots[:rows] = self._batch.page_tables[lanes, positions // PAGE_ROWS] * PAGE_ROWS + positions % PAGE_ROWS

        edges = [0, *(np.flatnonzero(lanes[1:] != lanes[:-1]) + 1).tolist(), rows]
        stretches = sorted(itertools.starmap(range, itertools.pairwise(edges)), key=len)
        fitting = sum(total <= self.scratch_rows for total in itertools.accumulate(map(len, stretches)))
        self._split, self._whole = stretches[:fitting], stretches[fitting:]
        for stretch in stretches:
            self._send_new_pages(int(lanes[stretch[0]]), int(positions[stretch[-1]]) // PAGE_ROWS + 1)

    def _send_new_pages(self, lane: int, pages: int) -> None:
        table, sent = self._batch.page_tables[lane, :pages], self._sent_page_tables[lane, :pages]
        differs = table != sent
        if differs[first := int(differs.argmax())]:
            sent[first:] = table[first:]
            self.page_tables[lane, first:pages] = self._gpu.upload(table[first:])

    def _fill_split_tiles(self, tiles: Indices, rows: int) -> None:
        self._fill_tiles(tiles, self._split, self._geometry.tile_rows(split=True))

    def _fill_whole_tiles(self, tiles: Indices, rows: int) -> None:
        self.whole_tile_count = self._fill_tiles(tiles, self._whole, self._geometry.tile_rows(split=False))

    def _fill_tiles(self, tiles: Indices, stretches: list[range], tile_rows: int) -> int:
        fields: list[int] = []
        scratch_row = 0
        for stretch in stretches:
            for row in reversed(stretch[::tile_rows]):  # the longest histories start first
                count = min(tile_rows, stretch.stop - row)
                fields += row, count, self._batch.lanes[row], self._batch.positions[row], scratch_row
                scratch_row += count
        tiles[: len(fields)] = fields
        return len(fields) // int(TILE_FIELDS.value)
