"""Mixed load with cancels, bad requests and rank faults. No request may be lost, and no bit may change."""

import argparse
import os
import random
import signal
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import httpx
import psutil
from servers import TFRANK, serving
from soak_cases import TEMPLATE, conversation

from tensorfold.engine.roster import MAX_FAILURES_IN_A_ROW, SETTLED_AFTER_S
from tensorfold.probe.client import Client, TimedReply
from tensorfold.probe.loads import filler

CLIENTS, CASES = 5, 40
WEIGHTS = {"completed": 3, "conversed": 4, "cancelled": 2, "refused": 1}
FAULTS = [signal.SIGKILL] * 4 + [signal.SIGTERM, signal.SIGSTOP]
BAD_BODIES = [b"{", b'{"prompt": "a", "top_p": 7}', b'{"prompt": [99999999]}', b"[" * 5000]


class Usage(NamedTuple):
    memory_mib: int
    descriptors: int
    threads: int


MOST_GROWTH = Usage(memory_mib=20, descriptors=2, threads=4)  # the pools' threads start as they are first needed


class Soak:
    def __init__(self, client: Client, rng: random.Random) -> None:
        self._client, self._rng, self._http = client, rng, httpx.Client(base_url=client.url, timeout=300)
        self._leader = psutil.Process(self.status()["ranks"][0]["pid"]).parent()
        self.counts: Counter[str] = Counter()
        self.stopping = threading.Event()
        prefixes = [filler(length, rng) for length in (0, 60, 250)]
        self._cases: list[dict[str, Any]] = [
            {"prompt": rng.choice(prefixes) + filler(rng.randint(1, 40), rng), "max_tokens": rng.randint(1, 48)}
            | {"temperature": rng.choice([0, 0.8, 1.2]), "top_p": rng.choice([1, 0.9]), "seed": seed, "logprobs": 0}
            for seed in range(CASES)
        ]
        self._expected = [_bits(client.complete(**case, draft=False, cache_prompt=False)) for case in self._cases]
        self._conversations = [conversation(seed, rng) for seed in range(CASES)]
        self._expected_turns = [self._converse(number, draft=False, cache_prompt=False) for number in range(CASES)]

    def _converse(self, number: int, **fields: bool) -> Any:
        route, body = self._conversations[number]
        return self._http.post(route, json=body | fields).raise_for_status().json()["tensorfold"]["token_sha256"]

    def status(self) -> Any:
        return self._http.get("/status").json()

    def be_a_client(self, seed: int) -> None:
        rng = random.Random(seed)
        while not self.stopping.wait(rng.uniform(0, 4)):
            number, kind = rng.randrange(CASES), rng.choices(*zip(*WEIGHTS.items(), strict=True))[0]
            if kind == "conversed":
                tokens_hash = self._converse(number, cache_prompt=rng.random() < 0.8)
                kind = kind if tokens_hash == self._expected_turns[number] else "WRONG"
            elif kind == "completed":
                reply = self._client.complete(**self._cases[number], cache_prompt=rng.random() < 0.8)
                kind = kind if _bits(reply) == self._expected[number] else "WRONG"
            elif kind == "cancelled":
                body = {"prompt": filler(rng.randint(1, 200), rng), "max_tokens": 500}
                route, body = rng.choice([("/v1/completions", body), self._conversations[number]])
                with self._http.stream("POST", route, json=body | {"stream": True}) as response:
                    response.raise_for_status()
                    time.sleep(rng.uniform(0, 1))
            elif self._http.post("/v1/completions", content=rng.choice(BAD_BODIES)).status_code != 400:
                kind = "WRONG"
            self.counts[kind] += 1

    def cause_faults(self, count: int, seconds: float) -> None:
        """Every few faults it waits long enough for the server to stop counting them."""
        end_s = time.monotonic() + seconds
        for left in range(count, 0, -1):
            settles = left % (MAX_FAILURES_IN_A_ROW - 1) == 0
            share_s = max(0.0, end_s - time.monotonic()) / left
            time.sleep(SETTLED_AFTER_S + 2 if settles else self._rng.uniform(0.2, 1.4) * share_s)
            pids, fault = [rank["pid"] for rank in self.status()["ranks"]], self._rng.choice(FAULTS)
            os.kill(self._rng.choice(pids), fault)
            self.counts[fault.name] += 1
            while (status := self.status())["state"] != "ready" or status["ranks"][0]["pid"] in pids:
                time.sleep(0.2)

    def run(self, faults: int, seconds: float) -> Usage:
        """Returns the leader's usage, once all is quiet again."""
        self.stopping.clear()
        with ThreadPoolExecutor(CLIENTS) as pool:
            clients = [pool.submit(self.be_a_client, self._rng.getrandbits(32)) for _ in range(CLIENTS)]
            try:
                self.cause_faults(faults, seconds - SETTLED_AFTER_S)
                time.sleep(SETTLED_AFTER_S)  # a leak would show only in a pool that has been used
            finally:
                self.stopping.set()
        for client in clients:
            client.result()  # a lost request raises here
        time.sleep(2)
        status = self.status()
        assert (status["pages"]["live"], status["requests"]) == (0, []), status
        assert status["pages"]["free"] + status["pages"]["cached"] == status["pages"]["total"], status
        assert self._leader is not None
        assert len(self._leader.children()) == len(status["ranks"])
        clients_sockets = sum(bool(each.raddr) for each in self._leader.net_connections("tcp"))
        leader = self._leader
        return Usage(leader.memory_info().rss >> 20, leader.num_fds() - clients_sockets, leader.num_threads())


def _bits(reply: TimedReply) -> tuple[Any, ...]:
    return reply.tensorfold["token_sha256"], *reply.logprobs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=30)
    parser.add_argument("--faults", type=int, default=30)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, tempfile.NamedTemporaryFile(suffix=".log", delete=False) as log:
        print(f"The server's log is {log.name}", flush=True)
        (template := Path(folder, "template.jinja")).write_text(TEMPLATE)
        tight = "--memory-gib", "0.02", "--cache-dir", f"{folder}/cache", "--cache-disk-gib", "0.2"
        with serving(TFRANK, "launch", "--tp", "3", "--chat-template", template, *tight, log=log) as client:
            soak, usages = Soak(client, random.Random(arguments.seed)), []
            for _ in range(3):
                usages.append(soak.run(arguments.faults // 3, arguments.minutes * 20))
                print(f"{dict(soak.counts)}; the leader's {usages[-1]}", flush=True)
    if soak.counts["WRONG"]:
        sys.exit("Some answers were wrong.")
    if any(last - first > most for first, last, most in zip(usages[0], usages[-1], MOST_GROWTH, strict=True)):
        sys.exit("The leader has grown.")
    print("Passed.")


if __name__ == "__main__":
    main()
