"""Races tfrank against llama.cpp on the same cores, over HTTP. docs/performance.md has the method."""

import argparse
import contextlib
import os
import random
import statistics
from collections.abc import Callable
from pathlib import Path

from servers import TFRANK, serving

from tensorfold.probe.client import Client
from tensorfold.probe.loads import Bench

REPLY_TOKENS = 96

Load = Callable[[Bench], float]


def streams(count: int, tokens: int = REPLY_TOKENS) -> Load:
    return lambda bench: bench.streams(count, tokens)["tokens_per_second"]


LOADS: dict[str, Load] = {
    "One stream": streams(1),
    "Four streams": streams(4),
    "Eight streams": streams(8),
    "512-token prompt": lambda bench: bench.cold_and_cached(512)["cold_tokens_per_second"],
}


def race(name: str, load: Load, ours: Client, theirs: Client, pairs: int) -> None:
    rates: dict[Client, list[float]] = {ours: [], theirs: []}
    for pair in range(pairs + 1):
        seed = random.getrandbits(64)  # both get the same prompts, which neither has cached
        for client in (ours, theirs) if pair % 2 else (theirs, ours):
            rate = load(Bench(client, seed))
            if pair > 0:  # the first pair warms both up
                rates[client].append(rate)
    ratios = [a / b for a, b in zip(rates[ours], rates[theirs], strict=True)]
    medians = " | ".join(f"{statistics.median(rates[client]):.1f}" for client in (ours, theirs))
    print(f"| {name} | {medians} | {statistics.median(ratios):.2f} | {min(ratios):.2f}-{max(ratios):.2f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer", help="the path of llama-server, or the URL of one that is running")
    parser.add_argument(
        "--gguf", type=Path, help="the model as a GGUF file (f16, or Q8_0 against int8), if the peer is a path"
    )
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--quantize", choices=["int8", "int4"], help="and race it against 16 bits too")
    parser.add_argument("--pairs", type=int, default=5)
    arguments = parser.parse_args()
    if "://" not in arguments.peer and arguments.gguf is None:
        parser.error("give --gguf with the path of llama-server")

    tfrank = TFRANK, "launch", "--no-drafts", "--model", arguments.model
    threads = str(len(os.sched_getaffinity(0)))
    with contextlib.ExitStack() as servers:
        packing = ["--quantize", arguments.quantize] if arguments.quantize else []
        ours = servers.enter_context(serving(*tfrank, "--tp", "2", *packing))
        variant = servers.enter_context(serving(*tfrank, "--tp", "2" if packing else "3"))
        if "://" in arguments.peer:
            peer = Client(arguments.peer)
        else:
            flags = "--model", arguments.gguf, "--threads", threads, "--parallel", "8", "--ctx-size", "8192"
            peer = servers.enter_context(serving(arguments.peer, *flags))
        print("| Load | tfrank, tokens/s | Peer, tokens/s | Ratio | Spread |\n|---|---|---|---|---|")
        for name, load in LOADS.items():
            race(name, load, ours, peer, arguments.pairs)
        if packing:
            race("One stream, against our own 16 bits", streams(1), ours, variant, arguments.pairs)
        else:
            race("One stream, `--tp 3` against `--tp 2`", streams(1), variant, ours, arguments.pairs)


if __name__ == "__main__":
    main()
