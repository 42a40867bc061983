"""Ranks as threads of the test."""

import threading
from concurrent.futures import ThreadPoolExecutor

from tensorfold.transport import shm
from tensorfold.transport.meeting import Meeting


def on_each(function, items):
    with ThreadPoolExecutor(len(items)) as pool:
        return list(pool.map(function, items))


def meetings(ranks, piece_bytes=1 << 22, timeout_s=120):
    barrier, notes = threading.Barrier(ranks, timeout=60), [b""] * ranks

    def meeting(rank):
        def share(note):
            notes[rank] = note
            barrier.wait()
            shared = list(notes)
            barrier.wait()
            return shared

        return Meeting(rank, ranks, share, piece_bytes, timeout_s)

    return [meeting(rank) for rank in range(ranks)]


def exchanges(ranks, **limits):
    return on_each(shm.connect, meetings(ranks, **limits))
