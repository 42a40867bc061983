"""Three streams, greedy and sampled, whose bits a test compares with an undisturbed run's."""

import functools
import itertools
import json
import time
from concurrent.futures import ThreadPoolExecutor

from tensorfold import Engine
from tests.support.checkpoints import REAL_TEXT, SMALL_MODEL
from tests.support.server import wait_for

COMMON = {"max_tokens": 40, "ignore_eos": True, "logprobs": 0}
REQUESTS = [
    (REAL_TEXT[:900], {"temperature": 0}),
    ("Once upon a time", {"temperature": 1.0, "seed": 1}),
    ("def fibonacci(n):", {"temperature": 0.8, "seed": 2, "top_p": 0.9, "frequency_penalty": 0.3}),
]


@functools.cache
def undisturbed():
    """From one rank."""
    with Engine(SMALL_MODEL, device="cpu") as engine:
        replies = [engine.generate(prompt, **COMMON, **options) for prompt, options in REQUESTS]
    return [(reply.token_sha256, reply.logprobs) for reply in replies]


class Streams:
    def __init__(self, server):
        self._server, self.arrivals_s = server, []
        pool = ThreadPoolExecutor(len(REQUESTS))
        self._replies = [pool.submit(self._read, *request) for request in REQUESTS]
        pool.shutdown(wait=False)

    def wait_until_decoding(self, tokens=1):
        def counts():
            return [request["completion_tokens"] for request in self._server.status()["requests"]]

        wait_for(lambda: len(now := counts()) == len(REQUESTS) and max(now) >= tokens)

    def assert_undisturbed(self):
        assert [reply.result() for reply in self._replies] == undisturbed(), self._server.log

    def longest_silence_s(self):
        return max(later - earlier for earlier, later in itertools.pairwise(sorted(self.arrivals_s)))

    def _read(self, prompt, options):
        body, logprobs = {"prompt": prompt, "stream": True, "cache_prompt": False, **COMMON, **options}, []
        with self._server.http.stream("POST", "/v1/completions", json=body) as response:
            assert response.status_code == 200, response.read()
            for line in response.iter_lines():
                if line.startswith("data: {"):
                    chunk = json.loads(line.removeprefix("data: "))
                    assert "error" not in chunk, chunk
                    logprobs += chunk["choices"][0]["logprobs"]["token_logprobs"]
                    self.arrivals_s.append(time.monotonic())
        return chunk["tensorfold"]["token_sha256"], logprobs
