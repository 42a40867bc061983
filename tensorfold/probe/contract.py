"""Proves the exactness contract against a running server, by asking for the same replies in several ways."""

import hashlib
import itertools
import secrets
from collections.abc import Iterator
from functools import partial
from typing import Any, Literal, NamedTuple

import msgspec

from tensorfold.probe.client import Client, ProbeError, TimedReply
from tensorfold.probe.hashes import HASHES_VERSION, Hashes, known_causes
from tensorfold.probe.loads import at_once

REPLY_TOKENS = 24

# Saved files hold these cases' replies: a change in them needs a new HASHES_VERSION, and must keep the old ones.
_PROMPTS = {
    "prose": "The lighthouse keeper climbed the stairs each evening, trimmed the wick, and wrote the weather in a book "
    "that nobody read. One night in November the book was already open, and the next line said",
    "code": "".join(f"def add_{n}(values):\n    return [value + {n} for value in values]\n\n" for n in (1, 2, 3))
    + "def add_4(",
}
_SETTINGS: dict[str, dict[str, Any]] = {
    "greedy": {"temperature": 0},
    "sampled": {"temperature": 0.8, "top_p": 0.95, "seed": 1},
}
CASES = {f"{name}, {way}": (prompt, fields) for name, prompt in _PROMPTS.items() for way, fields in _SETTINGS.items()}


class Check(msgspec.Struct):
    name: str
    result: Literal["pass", "fail", "untested"]
    detail: str


class _Way(NamedTuple):
    cache_prompt: bool = False
    draft: bool = False


class Verifier:
    def __init__(self, client: Client) -> None:
        self._client = client
        self._plain = {case: self._ask(case, _Way()) for case in CASES}
        prompts = {
            name: hashlib.sha256(str(client.tokenize(text)).encode()).hexdigest() for name, text in _PROMPTS.items()
        }
        self.hashes = Hashes(HASHES_VERSION, client.model, _hashed(self._plain), client.arithmetic(), prompts)

    def checks(self, saved: Hashes | None = None) -> Iterator[Check]:
        expected = self.hashes.replies
        concurrent = self._all_at_once(_Way())
        yield _compare("concurrent = solo", concurrent, expected, overlaps=_overlaps(concurrent))

        for case in CASES:  # nothing has been stored so far
            self._ask(case, _Way(cache_prompt=True))
        cached = {case: self._ask(case, _Way(cache_prompt=True)) for case in CASES}
        yield _compare("resumed = fresh", cached, expected, cached_tokens=_cached_tokens(cached))

        turns = {case: self._plain[case].text + f"\n{secrets.token_hex(4)}" for case in CASES}
        resumed = {case: self._ask(case, _Way(cache_prompt=True), turns[case]) for case in CASES}
        fresh = {case: self._ask(case, _Way(), turns[case]) for case in CASES}
        of_replies = sum(max(0, resumed[case].cached_tokens - self._plain[case].prompt_tokens) for case in CASES)
        yield _compare("resumed after a reply = fresh", resumed, _hashed(fresh), cached_reply_tokens=of_replies)

        drafted = {case: self._ask(case, _Way(draft=True)) for case in CASES}
        drafts = sum(reply.drafted_tokens for reply in drafted.values())
        yield _compare("drafted = plain", drafted, expected, drafted_tokens=drafts)

        mixed = self._all_at_once(_Way(cache_prompt=True, draft=True))
        yield _compare(
            "all together = plain", mixed, expected, overlaps=_overlaps(mixed), cached_tokens=_cached_tokens(mixed)
        )
        if saved is not None:
            check = _compare(f"this deployment = the saved one ({saved.model})", self._plain, saved.replies)
            if check.result == "fail":
                check.detail = ". ".join([check.detail, *known_causes(saved, self.hashes)])
            yield check

    def _ask(self, case: str, way: _Way, appended: str = "") -> TimedReply:
        prompt, fields = CASES[case]
        # Every setting is stated, so that a deployment's defaults don't count.
        neutral = {"top_k": 0, "top_p": 1, "min_p": 0, "stop": [], "logprobs": 0}
        neutral |= {"repetition_penalty": 1, "presence_penalty": 0, "frequency_penalty": 0}
        reply = self._client.complete(prompt + appended, REPLY_TOKENS, **neutral | fields | way._asdict())
        if "token_sha256" not in reply.tensorfold or not reply.logprobs:
            raise ProbeError(f"{self._client.url} is not a TensorFold server: its replies carry no token hash.")
        return reply

    def _all_at_once(self, way: _Way) -> dict[str, TimedReply]:
        return dict(zip(CASES, at_once(partial(self._ask, case, way) for case in CASES), strict=True))


def _hashed(replies: dict[str, TimedReply]) -> dict[str, str]:
    """Of each reply's tokens, and of every bit of their logprobs."""
    return {
        case: hashlib.sha256(
            " ".join([reply.tensorfold["token_sha256"], *map(float.hex, reply.logprobs)]).encode()
        ).hexdigest()
        for case, reply in replies.items()
    }


def _overlaps(replies: dict[str, TimedReply]) -> int:
    """Pairs in which one reply was half done while the other was under way."""
    return sum(
        one.arrivals_s[0] < other.arrivals_s[len(other.arrivals_s) // 2] < one.arrivals_s[-1]
        for one, other in itertools.permutations(replies.values(), 2)
    )


def _cached_tokens(replies: dict[str, TimedReply]) -> int:
    return sum(reply.cached_tokens for reply in replies.values())


def _compare(name: str, replies: dict[str, TimedReply], expected: dict[str, str], **evidence: int) -> Check:
    """A check passes only if each count in `evidence` shows that a feature took part."""
    if differing := [case for case, value in _hashed(replies).items() if value != expected.get(case)]:
        return Check(name, "fail", f"these differ: {'; '.join(differing)}")
    counts = (f"{count} {what.replace('_', ' ')}" for what, count in evidence.items())
    detail = "; ".join([f"{len(replies)} replies are equal to the bit", *counts])
    return Check(name, "pass" if all(evidence.values()) else "untested", detail)
