"""Matrix products on tensor cores.

Each output is one chain of tensor-core steps along the input, in float32, and no sum is split between
programs. So the tile may follow the row count without changing a bit. One row fills the chip with
narrow tiles and a deep pipeline.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from tensorfold.backends.cuda.kernels.launch import launch

LARGE_SHARED_BYTES = 200 << 10  # Hopper has more than this for a block; GB10 and Ada have 99 KiB


class Tile(NamedTuple):
    rows: int
    outputs: int
    inputs: int
    warps: int
    stages: int


def tile_for(rows: int, dtype: torch.dtype, shared_bytes: int) -> Tile:
    if dtype == torch.float32:  # no tensor core keeps all of its bits
        return Tile(32, 64, 32, warps=4, stages=2)
    if rows <= 16:
        return Tile(16, 32, 128, warps=4, stages=5)
    if rows <= 128:
        return Tile(64, 32, 128, warps=4, stages=4)
    if rows <= 512 or shared_bytes < LARGE_SHARED_BYTES:
        return Tile(128, 128, 64, warps=8, stages=3)
    return Tile(128, 256, 64, warps=8, stages=3)


@triton.jit(do_not_specialize=["rows"])
def _product(
    x: tl.tensor,
    weights: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    outputs: tl.tensor,
    x_stride: tl.tensor,
    out_stride: tl.tensor,
    INPUTS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_OUTPUTS: tl.constexpr,
    TILE_INPUTS: tl.constexpr,
) -> None:
    # Programs go through the tiles in bands of 8 row tiles, so that neighbours share operands in L2.
    output_tiles = tl.cdiv(outputs, TILE_OUTPUTS)
    row_tile, output_tile = tl.swizzle2d(
        tl.program_id(0) // output_tiles, tl.program_id(0) % output_tiles, tl.cdiv(rows, TILE_ROWS), output_tiles, 8
    )
    row = row_tile * TILE_ROWS + tl.arange(0, TILE_ROWS)[:, None]
    output = output_tile * TILE_OUTPUTS + tl.arange(0, TILE_OUTPUTS)[None, :]
    step = tl.arange(0, TILE_INPUTS)
    x_tile = x + row.to(tl.int64) * x_stride + step[None, :]
    weight_tile = weights + output.to(tl.int64) * INPUTS + step[:, None]

    total = tl.zeros((TILE_ROWS, TILE_OUTPUTS), tl.float32)
    for first in range(0, INPUTS, TILE_INPUTS):
        x_mask, weight_mask = row < rows, output < outputs
        if INPUTS % TILE_INPUTS != 0:
            x_mask = x_mask & (step[None, :] < INPUTS - first)
            weight_mask = weight_mask & (step[:, None] < INPUTS - first)
        total = tl.dot(
            tl.load(x_tile, x_mask, 0.0), tl.load(weight_tile, weight_mask, 0.0), total, input_precision="ieee"
        )
        x_tile += TILE_INPUTS
        weight_tile += TILE_INPUTS
    if bias is not None:
        # Not `+`: where the loop runs once, Triton would make the bias the sum's first term.
        total = tl.fma(total, 1.0, tl.load(bias + output, output < outputs, 0.0))
    tl.store(out + row.to(tl.int64) * out_stride + output, total, (row < rows) & (output < outputs))


def product(
    rows: int, x: torch.Tensor, weights: torch.Tensor, bias: torch.Tensor | None, out: torch.Tensor, shared_bytes: int
) -> None:
    outputs, inputs = weights.shape
    tile = tile_for(rows, weights.dtype, shared_bytes)
    launch(
        _product,
        (triton.cdiv(rows, tile.rows) * triton.cdiv(outputs, tile.outputs),),
        *(x, weights, bias, out, rows, outputs, x.stride(0), out.stride(0)),
        *(inputs, tile.rows, tile.outputs, tile.inputs),
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
