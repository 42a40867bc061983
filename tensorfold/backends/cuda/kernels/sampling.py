"""Sampling's kernels. Its only sums are of integers, so no order or shard can change them."""

import torch
import triton
import triton.language as tl

from tensorfold.backends.cuda.kernels.launch import launch

WEIGHT_UNIT = 2**40  # the likeliest token's weight; a row of up to 2**23 tokens sums within 64 bits
TOKEN_MASK = 2**31 - 1
BLOCK_TOKENS = 2048

_WEIGHT_UNIT, _TOKEN_MASK, _BLOCK = tl.constexpr(WEIGHT_UNIT), tl.constexpr(TOKEN_MASK), tl.constexpr(BLOCK_TOKENS)


def blocks_in(tokens: int) -> int:
    return int(triton.cdiv(tokens, BLOCK_TOKENS))


@triton.jit
def _own_block(logits: tl.tensor, stride: tl.tensor, width: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * _BLOCK + tl.arange(0, _BLOCK)
    return row, column, tl.load(logits + row * stride + column, column < width, -float("inf"))


@triton.jit
def _order_key(logit: tl.tensor, token: tl.tensor) -> tl.tensor:
    """Larger for a likelier token, and of two that tie, for the lower. NaN comes last."""
    plain = tl.where(logit != logit, -float("inf"), tl.where(logit == 0, 0.0, logit))
    bits = plain.to(tl.int32, bitcast=True)
    return (tl.where(bits < 0, bits ^ 0x7FFFFFFF, bits).to(tl.int64) << 32) | (token ^ _TOKEN_MASK).to(tl.int64)


@triton.jit(do_not_specialize=["stride", "width"])
def _order_keys(logits: tl.tensor, out: tl.tensor, stride: tl.tensor, width: tl.tensor) -> None:
    row, token, logit = _own_block(logits, stride, width)
    tl.store(out + row * width + token, _order_key(logit, token), token < width)


def order_keys(logits: torch.Tensor) -> torch.Tensor:
    """Distinct integers that sort as the tokens rank. `TOKEN_MASK - (key & TOKEN_MASK)` is the token."""
    rows, width = logits.shape
    out = logits.new_empty((rows, width), dtype=torch.int64)
    launch(_order_keys, (rows, blocks_in(width)), logits, out, logits.stride(0), width)
    return out


@triton.jit(do_not_specialize=["stride", "width"])
def _weigh(
    logits: tl.tensor, peaks: tl.tensor, sharpnesses: tl.tensor, out: tl.tensor, stride: tl.tensor, width: tl.tensor
) -> None:
    row, column, logit = _own_block(logits, stride, width)
    weight = tl.exp((logit - tl.load(peaks + row)) * tl.load(sharpnesses + row))
    tl.store(out + row * width + column, tl.where(weight <= 1, weight * _WEIGHT_UNIT + 0.5, 0.0), column < width)


def weigh(logits: torch.Tensor, peaks: torch.Tensor, sharpnesses: torch.Tensor) -> torch.Tensor:
    """exp((logit - peak) * sharpness), in whole multiples of 1 / WEIGHT_UNIT."""
    rows, width = logits.shape
    out = logits.new_empty((rows, width), dtype=torch.int64)
    launch(_weigh, (rows, blocks_in(width)), logits, peaks, sharpnesses, out, logits.stride(0), width)
    return out


@triton.jit(do_not_specialize=["count"])
def _adjust(logits: tl.tensor, places: tl.tensor, edits: tl.tensor, count: tl.tensor) -> None:
    edit = tl.program_id(0) * _BLOCK + tl.arange(0, _BLOCK)
    inside = edit < count
    place = logits + tl.load(places + edit, inside, 0)
    logit, repetition = tl.load(place, inside, 0.0), tl.load(edits + edit, inside, 1.0)
    logit = tl.where(logit > 0, tl.div_rn(logit, repetition), logit * repetition)
    tl.store(
        place,
        logit - tl.load(edits + count + edit, inside, 0.0) + tl.load(edits + 2 * count + edit, inside, 0.0),
        inside,
    )


def adjust(logits: torch.Tensor, places: torch.Tensor, edits: torch.Tensor) -> None:
    """`edits` has three rows: each place's repetition penalty, its other penalties and its bias."""
    launch(_adjust, (blocks_in(len(places)),), logits, places, edits, len(places))


@triton.jit(do_not_specialize=["stride", "width", "first_token", "out_stride"])
def _race(
    logits: tl.tensor,
    temperatures: tl.tensor,
    noise_keys: tl.tensor,
    least_keys: tl.tensor,
    out: tl.tensor,
    stride: tl.tensor,
    width: tl.tensor,
    first_token: tl.tensor,
    out_stride: tl.tensor,
) -> None:
    row, column, logit = _own_block(logits, stride, width)
    token = first_token + column
    if least_keys is not None:
        logit = tl.where(_order_key(logit, token) >= tl.load(least_keys + row), logit, -float("inf"))
    score = tl.where(logit != logit, -float("inf"), logit).to(tl.float64)
    temperature = tl.load(temperatures + row)
    if temperature > 0:
        # SplitMix64 and Gumbel noise, as in kernels/sampling.cpp.
        z = tl.load(noise_keys + row).to(tl.uint64, bitcast=True) + (token + 1).to(tl.uint64) * 0x9E3779B97F4A7C15
        z = (z ^ (z >> 30)) * 0xBF58476D1CE4E5B9
        z = (z ^ (z >> 27)) * 0x94D049BB133111EB
        uniform = (((z ^ (z >> 31)) >> 12).to(tl.float64) + 0.5) * 2.0**-52
        score -= temperature * tl.log(-tl.log(uniform))
    best = tl.max(score)
    winner = tl.min(tl.where(score == best, token, _TOKEN_MASK))
    place = out + row * out_stride + 2 * tl.program_id(1)
    tl.store(place, best)
    tl.store(place + 1, tl.where(best > -float("inf"), winner, -1).to(tl.float64))


def race(
    logits: torch.Tensor,
    first_token: int,
    temperatures: torch.Tensor,
    noise_keys: torch.Tensor,
    least_keys: torch.Tensor | None = None,
) -> torch.Tensor:
    """The best score and its token, for each block of each row. Tokens below `least_keys` don't run."""
    rows, width = logits.shape
    out = logits.new_empty((rows, 2 * blocks_in(width)), dtype=torch.float64)
    launch(
        _race,
        (rows, blocks_in(width)),
        *(logits, temperatures, noise_keys, least_keys, out, logits.stride(0), width, first_token, out.stride(0)),
        num_warps=8,
    )
    return out
