"""Each operation against float64, and its bits against every other way of running it."""

import numpy as np
import pytest

from tensorfold import _kernels
from tensorfold.backends.cpu.backend import PAGE_ROWS
from tensorfold.backends.interface import Batch, QueryHeads
from tests.support.backend import Weights, apply, assert_same_bits, lone_backend, vector

pytestmark = pytest.mark.parametrize("path", _kernels.supported_paths())


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def linear(backend, x, weights, bias=None):
    matrix = backend.load_matrix([weights], [] if bias is None else vector(bias))
    return apply(backend, lambda rows: backend.linear(rows, matrix), x)


@pytest.mark.parametrize("dtype", ["BF16", "F16", "F32"])
@pytest.mark.parametrize(("outputs", "inputs"), [(1, 1), (17, 33), (150, 64), (64, 2900)])
def test_a_product_is_right_whatever_the_rows_shard_and_threads(path, dtype, outputs, inputs):
    weights, x = Weights.random(np.random.default_rng(1), (outputs, inputs), dtype), normal(61, inputs)
    bias = normal(outputs, seed=2)
    expected = linear(lone_backend(), x, weights, bias)
    np.testing.assert_allclose(expected, x @ weights.tensor.double().numpy().T + bias, atol=3e-7 * inputs + 1e-6)

    for rows in (*range(1, 15), 25, 61):
        assert_same_bits(linear(lone_backend(path, threads=1 + rows % 3), x[-rows:], weights, bias), expected[-rows:])
    cut = outputs // 3
    assert_same_bits(linear(lone_backend(path), x, Weights(weights.tensor[cut:], dtype), bias[cut:]), expected[:, cut:])


def test_nan_stays_in_its_own_row(path):
    x = normal(7, 40)
    x[3, 5] = np.nan
    out = linear(lone_backend(path), x, Weights.random(np.random.default_rng(1), (20, 40), "BF16"))
    assert np.isnan(out).any(axis=1).tolist() == [row == 3 for row in range(7)]


@pytest.mark.parametrize("width", [1, 15, 16, 97])
def test_rms_norm(path, width):
    x, weight = normal(5, width) * 30, normal(width, seed=1)

    def run(backend):
        return apply(backend, lambda rows: backend.rms_norm(rows, backend.load_vector(vector(weight)), 1e-5), x)

    exact = x / np.sqrt((x.astype(float) ** 2).mean(axis=1, keepdims=True) + 1e-5) * weight
    np.testing.assert_allclose(run(lone_backend(path)), exact, rtol=1e-6)
    assert_same_bits(run(lone_backend(path)), run(lone_backend()))


def test_silu_gate_over_the_whole_range_of_exp(path):
    gate = np.linspace(-120, 120, 4001, dtype=np.float32)[None]
    up = normal(1, 4001)

    def run(backend):
        return apply(backend, backend.silu_gate, np.hstack([gate, up]))

    np.testing.assert_allclose(run(lone_backend(path)), gate / (1 + np.exp(-gate.astype(float))) * up, 5e-7, 1e-30)
    assert_same_bits(run(lone_backend(path)), run(lone_backend()))


def test_rope_angles_at_far_positions(path):
    backend, positions = lone_backend(path), np.array([0, 1, 77, 8191, 1_000_000], np.int32)
    frequencies = np.float32(1e4) ** -np.linspace(0, 1, 9, dtype=np.float32)
    out = apply(backend, lambda _: backend.rope_angles(positions, frequencies.tolist(), 1.5), normal(5, 1))
    angles = np.outer(positions.astype(np.float32), frequencies).astype(float)
    np.testing.assert_allclose(out, 1.5 * np.hstack([np.cos(angles), np.sin(angles)]), atol=2e-7)


def attend(backend, qkv, heads, kv_heads, chunk_rows):
    """One sequence, in chunks, over shuffled pages that start out full of NaN. Its RoPE turns nothing."""
    head_dim, page_count = qkv.shape[1] // (heads.owned + 2 * kv_heads), -(-len(qkv) // PAGE_ROWS)
    pages = backend.allocate_pages(page_count, kv_heads, head_dim)
    pages[:] = np.float16("nan").view(np.uint16)
    page_tables = np.random.default_rng(chunk_rows).permutation(page_count).astype(np.int32)[None]
    outputs = []
    for first in range(0, len(qkv), chunk_rows):
        chunk = qkv[first : first + chunk_rows]
        zeros = np.zeros(len(chunk), np.int32)
        batch = Batch(zeros, np.arange(first, first + len(chunk), dtype=np.int32), zeros, page_tables, zeros)

        def operation(rows, batch=batch):
            angles = backend.rope_angles(batch.positions, [0.0] * (head_dim // 2), 1.0)
            return backend.attention(rows, angles, heads, pages, batch)

        outputs.append(apply(backend, operation, chunk))
    return np.vstack(outputs)


@pytest.mark.parametrize(
    ("head_dim", "heads"), [(64, QueryHeads(4, 3, 1)), (20, QueryHeads(2, 1, 0)), (128, QueryHeads(7, 8, 5))]
)
def test_attention_is_right_whatever_the_chunks_pages_and_threads(path, head_dim, heads):
    rows, kv_heads = 290, 2  # past the first block of keys
    qkv = normal(rows, (heads.owned + 2 * kv_heads) * head_dim)
    expected = attend(lone_backend(), qkv, heads, kv_heads, rows)

    queries, keys, values = np.split(qkv.reshape(rows, -1, head_dim), [heads.owned, heads.owned + kv_heads], axis=1)
    kv_head = (np.arange(heads.owned) + heads.skipped) // heads.per_kv_head
    keys, values = (stored.astype(np.float16).astype(float)[:, kv_head] for stored in (keys, values))
    weights = np.tril(np.exp(np.einsum("qhd,khd->hqk", queries, keys) / np.sqrt(head_dim)))
    exact = np.einsum("hqk,khd->qhd", weights / weights.sum(-1, keepdims=True), values)
    np.testing.assert_allclose(expected, exact.reshape(rows, -1), atol=1e-5)

    for chunk_rows, threads in ((1, 1), (23, 3), (rows, 2)):
        assert_same_bits(attend(lone_backend(path, threads), qkv, heads, kv_heads, chunk_rows), expected)


def test_the_cache_rounds_as_ieee_float16_does_and_saturates(path):
    halves = np.arange(0x7BFF, dtype=np.uint16)
    lower, upper = halves.view(np.float16).astype(np.float32), (halves + 1).view(np.float16).astype(np.float32)
    ties = (lower + upper) / 2
    values = np.concatenate(
        [lower, ties, np.nextafter(ties, 0), -np.nextafter(ties, np.inf), [7e4, -1e30]], dtype=np.float32
    )
    values = np.resize(values, (1, 500 * 256))
    # A lone row attends only to itself, so it gets its value back as stored.
    out = attend(lone_backend(path), np.hstack([0 * values, 0 * values, values]), QueryHeads(500, 1, 0), 500, 1)
    np.testing.assert_array_equal(out, values.clip(-65504, 65504).astype(np.float16))
