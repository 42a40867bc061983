import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.ranks import exchanges


def piece(rank, gather):
    rng = random.Random(f"{rank} {gather}")
    return rng.randbytes(rng.choice([0, 1, 300, 4096]))


def test_uneven_pieces_arrive_whole_however_far_ahead_a_rank_runs():
    def run(exchange):
        for gather in range(500):
            exchange.start(piece(exchange.rank, gather))
            exchange.wait()
            for rank in range(3):
                assert exchange.piece(rank, len(piece(rank, gather))) == piece(rank, gather)

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(run, exchanges(3, piece_bytes=4096)))


def test_a_timeout_names_the_missing_rank():
    first, second, _ = exchanges(3, timeout_s=0.05)
    first.start(b"a")
    second.start(b"b")
    with pytest.raises(TimeoutError, match="rank 2"):
        first.wait()


def test_an_oversized_piece_is_refused():
    with pytest.raises(ValueError, match="larger"):
        exchanges(1, piece_bytes=8)[0].start(bytes(9))
