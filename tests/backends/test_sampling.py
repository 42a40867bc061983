from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import transformers

from tensorfold import _kernels
from tensorfold.backends.cpu.backend import CpuBackend
from tensorfold.backends.interface import Draw
from tensorfold.backends.sampling import NO_TOKEN, Sampling
from tests.support.backend import as_rows, exchanges

LOGITS = np.random.default_rng(0).standard_normal(50).astype(np.float32) * 2


def sample(samplings, logits=LOGITS, history=(0,), bounds=None, known_tokens=None, path=None):
    bounds = bounds or (0, len(logits))

    def on_rank(exchange):
        backend = CpuBackend(exchange, path or _kernels.supported_paths()[0], 1)
        shard = np.tile(logits[bounds[exchange.rank] : bounds[exchange.rank + 1]], (len(samplings), 1))
        rows = backend.record(lambda: as_rows(backend, shard), len(samplings)).output
        draws = [Draw(backend.sampler(sampling), np.array(history, np.int32)) for sampling in samplings]
        return backend.sample(rows, bounds, known_tokens or len(logits), draws)

    with ThreadPoolExecutor(len(bounds)) as pool:
        first, *others = pool.map(on_rank, exchanges(len(bounds) - 1))
    assert all(picks == first for picks in others)
    return first


@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": 1.0},
        {"temperature": 1.9},
        {"temperature": 0.7, "top_k": 5},
        {"temperature": 1.3, "top_p": 0.8},
        {"temperature": 1.0, "min_p": 0.1},
        {"temperature": 1.5, "top_k": 20, "top_p": 0.9, "min_p": 0.05, "repetition_penalty": 1.4},
    ],
)
def test_draws_follow_the_distribution_that_transformers_gives(settings):
    history, count = np.argsort(LOGITS)[[-1, -3, 0]].tolist(), 12000
    scores = torch.tensor(LOGITS[None])
    for name, warper in (
        ("repetition_penalty", transformers.RepetitionPenaltyLogitsProcessor),
        ("temperature", transformers.TemperatureLogitsWarper),
        ("top_k", transformers.TopKLogitsWarper),
        ("top_p", transformers.TopPLogitsWarper),
        ("min_p", transformers.MinPLogitsWarper),
    ):
        if name in settings:
            scores = warper(settings[name])(torch.tensor([history]), scores)
    expected = scores[0].softmax(0).numpy() * count

    picks = sample([Sampling(seed=seed, **settings) for seed in range(count)], history=history)
    seen = np.bincount([pick.token for pick in picks], minlength=len(LOGITS))
    assert not seen[expected == 0].any()
    assert (np.abs(seen - expected) <= 4 * np.sqrt(expected) + 1).all()


def test_picks_do_not_depend_on_shards_paths_or_asking_for_logprobs():
    settings = [{"temperature": 0.0}, {"temperature": 1.2}, {"temperature": 0.9, "top_p": 0.7}]
    common = {"frequency_penalty": 0.5, "logit_bias": ((7, 2.0), (40, 1.0))}
    samplings = [
        Sampling(seed=seed, logprobs=logprobs, **common, **one)
        for seed in range(40)
        for one in settings
        for logprobs in (None, 3)
    ]
    expected = sample(samplings, history=[3, 7, 7, 45])
    assert [pick.token for pick in expected[::2]] == [pick.token for pick in expected[1::2]]
    for path in _kernels.supported_paths():
        assert sample(samplings, history=[3, 7, 7, 45], bounds=(0, 16, 16, 33, 50), path=path) == expected


def test_noise_changes_with_choice_and_position():
    flat = np.zeros(5000, np.float32)
    tokens = [pick.token for pick in sample([Sampling(1.0, choice=choice) for choice in range(4)], flat)]
    tokens += [sample([Sampling(1.0)], flat, history=[0] * length)[0].token for length in (2, 3, 4)]
    assert len(set(tokens)) == 7


def test_logprobs_are_the_models_own_whatever_the_settings():
    [pick] = sample([Sampling(temperature=0.3, top_k=4, logit_bias=((9, 100.0),), logprobs=3)])
    exact = torch.tensor(LOGITS).double().log_softmax(0)
    assert (pick.token, pick.logprob) == (9, pytest.approx(exact[9].item(), abs=1e-6))
    assert [token for token, _ in pick.likeliest] == exact.topk(3).indices.tolist()
    assert [value for _, value in pick.likeliest] == pytest.approx(exact.topk(3).values.tolist(), abs=1e-6)


@pytest.mark.parametrize(
    ("penalty", "winner"),
    [
        ({"presence_penalty": 0.9}, 0),
        ({"presence_penalty": 1.1}, 1),
        ({"frequency_penalty": 0.4}, 0),
        ({"frequency_penalty": 0.6}, 1),
    ],
)
def test_presence_and_frequency_count_the_reply_alone(penalty, winner):
    [pick] = sample([Sampling(prompt_length=3, **penalty)], np.float32([2, 1, 0]), history=[1, 1, 0, 0, 0])
    assert pick.token == winner


def test_ties_go_to_the_lower_token():
    logits = np.float32([0, 5, 5, 5])
    picks = sample([Sampling(), Sampling(1.0, top_k=1), Sampling(1.0, top_p=0.0, logprobs=2)], logits, bounds=(0, 2, 4))
    assert [pick.token for pick in picks] == [1, 1, 1]
    assert [token for token, _ in picks[2].likeliest] == [1, 2]


def test_padding_rows_never_come_out():
    samplings = [Sampling(2.0, seed=seed, logprobs=5 if seed % 2 else None) for seed in range(200)]
    picks = sample(samplings, np.float32([0, 0, 0, 9, 9, 9]), bounds=(0, 2, 4, 6), known_tokens=3)
    assert {pick.token for pick in picks} == {token for pick in picks for token, _ in pick.likeliest} == {0, 1, 2}


def test_a_row_of_nan_gives_no_token():
    picks = sample([Sampling(), Sampling(1.0), Sampling(1.0, top_p=0.5, logprobs=1)], np.full(20, np.nan, np.float32))
    assert [pick.token for pick in picks] == [NO_TOKEN] * 3
