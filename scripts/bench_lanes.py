"""Measures the lane rules on real servers: a cached turn beside a cold prompt, and what drafts gain and cost."""

import argparse
import random
import statistics
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

from servers import TFRANK, serving

from tensorfold.probe.client import Client, TimedReply
from tensorfold.probe.loads import at_once, filler

SMALL_MODEL, LARGER_MODEL = (f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M"))
CODE = '''def summarize(orders):
    """Returns the revenue and the best customer."""
    revenue = 0
    by_customer = {}
    for order in orders:
        if order.status == "cancelled":
            continue
        amount = order.price * order.quantity - order.discount
        revenue += amount
        by_customer[order.customer] = by_customer.get(order.customer, 0) + amount
    best = max(by_customer, key=by_customer.get, default=None)
    return {"revenue": round(revenue, 2), "best_customer": best}
'''
EDIT = f"Repeat this code with one change: rename the function to summarize_orders.\n\n```python\n{CODE}```"
QUESTIONS = [
    "Why is the sky blue?",
    "Tell me a story about a lighthouse keeper.",
    "How should I prepare for a job interview?",
    "What caused the fall of the Roman Empire?",
    "Describe a walk through a city at night.",
]
REPLY_TOKENS = 112


def chat_prompt(question: str) -> str:
    return f"<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n"


def report(name: str, values: Iterable[float]) -> None:
    values = list(values)
    print(f"| {name} | {statistics.median(values):.3f} | {min(values):.3f}-{max(values):.3f} |", flush=True)


def alternate(pairs: int, measure: Callable[[int, bool], float]) -> list[float]:
    """For each pair, the measure with a feature over the measure without. The order swaps each time."""
    results = [{on: measure(pair, on) for on in (pair % 2 == 0, pair % 2 == 1)} for pair in range(pairs)]
    return [result[True] / result[False] for result in results]


def beside_a_cold_prompt(client: Client, pairs: int) -> None:
    rng = random.Random()
    history = filler(2048, rng)
    client.complete(history, 1)
    waits, longest_gaps_s = [], []
    with ThreadPoolExecutor(1) as pool:

        def cold_prompt_s(pair: int, with_turn: bool) -> float:
            cold = pool.submit(client.complete, filler(4096, rng), 1)
            if with_turn:
                time.sleep(1)
                waits.append(client.complete(history + filler(20, rng), 1).first_token_s / cold.result().first_token_s)
            return cold.result().first_token_s

        report("The cold prompt's time, with the turn over without", alternate(pairs, cold_prompt_s))
        report("The turn's first token, over the cold prompt's time", waits)
        for _ in range(pairs):
            stream = pool.submit(client.complete, filler(8, rng), 600, draft=False)
            time.sleep(0.3)
            cold = client.complete(filler(4096, rng), 1)
            assert stream.result().arrivals_s[-1] > cold.arrivals_s[0], "the stream must outlast the prompt"
            longest_gaps_s.append(max(stream.result().gaps_s))
    report("A stream's longest gap beside the cold prompt, s", longest_gaps_s)


def drafted_over_plain(
    client: Client, pairs: int, questions: list[str], streams: int = 1, **fields: Any
) -> list[float]:
    def ask(number: int, draft: bool) -> TimedReply:
        prompt = chat_prompt(questions[number % len(questions)])
        return client.complete(prompt, REPLY_TOKENS, ignore_eos=False, seed=number, draft=draft, **fields)

    def decode_rate(pair: int, draft: bool) -> float:
        replies = at_once(partial(ask, pair + stream, draft) for stream in range(streams))
        return sum(float(reply.tensorfold["tokens_per_second"]) for reply in replies)

    return alternate(pairs, decode_rate)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["turn", "copies", "drafter"])
    parser.add_argument("--pairs", type=int, default=5)
    arguments = parser.parse_args()
    pairs = arguments.pairs
    models = {"turn": [SMALL_MODEL], "copies": [LARGER_MODEL], "drafter": [LARGER_MODEL, "--drafter", SMALL_MODEL]}
    with serving(TFRANK, "launch", "--tp", "2", "--model", *models[arguments.part]) as client:
        print("| Measure | Median | Spread |\n|---|---|---|")
        if arguments.part == "turn":
            return beside_a_cold_prompt(client, pairs)
        report("A code edit", drafted_over_plain(client, pairs, [EDIT]))
        report("Chat, greedy", drafted_over_plain(client, pairs, QUESTIONS))
        report("Chat at temperature 1", drafted_over_plain(client, pairs, QUESTIONS, temperature=1))
        if arguments.part == "drafter":
            report("Chat at temperature 2", drafted_over_plain(client, pairs, QUESTIONS, temperature=2))
            report("Eight streams at temperature 1", drafted_over_plain(client, pairs, QUESTIONS, 8, temperature=1))


if __name__ == "__main__":
    main()
