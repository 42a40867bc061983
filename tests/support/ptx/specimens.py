"""Small kernels, some of them faulty, for testing the emulator itself."""

import triton
import triton.language as tl


@triton.jit
def copy(source, target, source_offset, target_offset, SIZE: tl.constexpr):
    place = tl.arange(0, SIZE)
    tl.store(target + target_offset + place, tl.load(source + source_offset + place))


@triton.jit
def copy_as_if_aligned(source, target, offsets):
    place = tl.arange(0, 1024)
    tl.store(target + place, tl.load(source + tl.multiple_of(tl.load(offsets), 16) + place))


@triton.jit
def sum_by_tiles(x, out, SIZE: tl.constexpr, TILE: tl.constexpr):
    total = 0.0
    for first in range(0, SIZE, TILE):
        total += tl.sum(tl.load(x + tl.program_id(0) * SIZE + first + tl.arange(0, TILE)))
    tl.store(out + tl.program_id(0), total)


@triton.jit
def product(x, y, out, SIZE: tl.constexpr, TILE: tl.constexpr, CHAINED: tl.constexpr):
    """Unless `CHAINED`, each tile's sum starts from zero."""
    side, total = tl.arange(0, 16), tl.zeros((16, 16), tl.float32)
    for first in range(0, SIZE, TILE):
        place = side[:, None] * SIZE + first + tl.arange(0, TILE)[None, :]
        left, right = tl.load(x + place), tl.trans(tl.load(y + place))
        total = tl.dot(left, right, total) if CHAINED else tl.fma(tl.dot(left, right), 1.0, total)
    tl.store(out + side[:, None] * 16 + side[None, :], total)


@triton.jit
def count(counter):
    tl.atomic_add(counter, 1.0)
