"""Loads to time on a server."""

import random
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from tensorfold.probe.client import Client

ResultT = TypeVar("ResultT")

# Each is one token after a space in common vocabularies, so a count of words is about one of tokens.
_WORDS = """
    time year people way day man thing woman life child world school state family student group country problem hand
    part place case week company system program question work number night point home water room mother area money
    story fact month lot right study book eye job word business issue side kind head house service friend father
    """.split()  # noqa: SIM905


def filler(words: int, rng: random.Random) -> str:
    """Text that no cache has seen, unless `rng` has made it before."""
    return "".join(f" {word}" for word in rng.choices(_WORDS, k=words))


def at_once(calls: Iterable[Callable[[], ResultT]]) -> list[ResultT]:
    calls = list(calls)
    with ThreadPoolExecutor(len(calls)) as pool:
        return list(pool.map(lambda call: call(), calls))


def decode_rate(client: Client, streams: int, tokens: int, rng: random.Random, **fields: Any) -> float:
    """Tokens a second over all streams, from the first token of any to the last of all."""
    prompts = [filler(8, rng) for _ in range(streams)]
    with ThreadPoolExecutor(streams) as pool:
        replies = list(pool.map(lambda prompt: client.complete(prompt, tokens, **fields), prompts))
    elapsed_s = max(reply.arrivals_s[-1] for reply in replies) - min(reply.arrivals_s[0] for reply in replies)
    return sum(reply.completion_tokens - 1 for reply in replies) / elapsed_s


def prompt_rate(client: Client, tokens: int, rng: random.Random) -> float:
    """Tokens a second through a cold prompt, from sending it to its first token."""
    reply = client.complete(filler(tokens, rng), 1)
    return (reply.prompt_tokens or tokens) / reply.first_token_s
