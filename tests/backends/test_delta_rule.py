"""The kernel contract for recurrent layers."""

import numpy as np
import pytest
import torch
from torch.nn.functional import conv1d, silu, softplus

from tensorfold.backends.shapes import DeltaShape, QueryHeads
from tests.support.backend import assert_same_bits, normal, run_lanes, vector


class Layer:
    def __init__(self, target, heads, shape, rows):
        self.heads, self.shape = heads, shape
        keys = heads.kv_heads * shape.key_dim
        self.widths = [keys, keys, heads.owned * shape.value_dim, heads.owned, heads.owned * shape.decays]
        self.inputs = normal(target, rows, sum(self.widths))
        self.filters = normal(target, shape.taps, sum(self.widths[:3]), seed=1) / 2
        self.log_rates, self.biases = (
            normal(target, heads.owned, seed=2) / 2,
            normal(target, self.widths[4], seed=3) - 3,
        )

    def run(self, backend, sequences, chunk_rows, rejected=0):
        weights = backend.load_vector(vector(np.concatenate([self.filters.ravel(), self.log_rates, self.biases])))
        slots = backend.allocate(len(sequences), self.heads.owned, backend.state_bytes(self.shape))

        def prepare(batch, page_count):
            return lambda inputs: backend.delta_rule(inputs, self.heads, self.shape, weights, slots, batch)

        return run_lanes(backend, prepare, sequences, chunk_rows, rejected)

    def keep_last_head(self):
        shape, ends = self.shape, np.cumsum(self.widths)
        sizes = shape.key_dim, shape.key_dim, shape.value_dim, 1, shape.decays
        columns = np.concatenate([range(end - size, end) for end, size in zip(ends, sizes, strict=True)])
        self.inputs, self.filters = self.inputs[:, columns], self.filters[:, columns[: sum(sizes[:3])]]
        self.log_rates, self.biases = self.log_rates[-1:], self.biases[-shape.decays :]
        self.heads = self.heads._replace(owned=1, skipped=self.heads.per_kv_head - 1)

    def in_float64(self):
        heads, shape, rows = self.heads, self.shape, len(self.inputs)
        inputs, filters = torch.from_numpy(self.inputs).double(), torch.from_numpy(self.filters).double()
        channels = filters.shape[1]
        convolved = conv1d(inputs.T[:channels], filters.T[:, None], padding=shape.taps - 1, groups=channels)
        queries, keys, values = silu(convolved.T[:rows]).split(self.widths[:3], 1)
        key_head = (np.arange(heads.owned) + heads.skipped) // heads.per_kv_head
        queries, keys = (x.view(rows, -1, shape.key_dim)[:, key_head] for x in (queries, keys))
        queries, keys = (x / (x.square().sum(2, keepdim=True) + 1e-6).sqrt() for x in (queries, keys))
        strengths, openings = inputs[:, channels:].split(self.widths[3:], 1)
        openings = (openings + torch.from_numpy(self.biases)).view(rows, heads.owned, -1)
        rates = torch.from_numpy(self.log_rates).double().exp()[:, None]
        log_decays = (
            shape.least_log_decay * (rates * openings).sigmoid()
            if shape.least_log_decay
            else -rates * softplus(openings)
        )

        state, outs = torch.zeros(heads.owned, shape.key_dim, shape.value_dim).double(), []
        for row in range(rows):
            state = state * log_decays[row, :, :, None].exp()
            error = values[row].view(heads.owned, 1, -1) - keys[row, :, None] @ state
            state = state + keys[row, :, :, None] * error * strengths[row, :, None, None].sigmoid()
            outs.append((queries[row, :, None] @ state).flatten() / shape.key_dim**0.5)
        return torch.stack(outs).numpy()


@pytest.mark.parametrize(
    ("heads", "shape"),
    [(QueryHeads(3, 2, 1), DeltaShape(18, 37, 4, 1)), (QueryHeads(2, 1, 0), DeltaShape(128, 32, 8, 128, -5.0))],
)
@pytest.mark.kernels("_prepare", "_scan")
def test_the_delta_rule_is_right_whatever_the_chunks_lanes_rejected_drafts_and_shard(target, heads, shape):
    layer = Layer(target, heads, shape, rows=200)
    inputs = layer.inputs
    [expected] = layer.run(target.reference(), [inputs], [len(inputs)])
    np.testing.assert_allclose(expected, layer.in_float64(), rtol=target.rounding, atol=1e-6 + target.exp_error)

    for lane in layer.run(target.lone(threads=2), [inputs[:3], inputs], [2, 16]):
        assert_same_bits(lane, expected[: len(lane)])
    layer.keep_last_head()
    for lane in layer.run(target.lone(), [layer.inputs] * 2, [31, 1], rejected=7):
        assert_same_bits(lane, expected[:, -shape.value_dim :])
